// Winograd's convolution for 3 x 3 filters: 16 products give 2 x 2 results, in place of 36.
//
// Along one axis, four inputs d and three weights g give two results y from four products:
//
//     m0 = (d0 - d2) * g0                     y0 = m0 + m1 + m2
//     m1 = (d1 + d2) * (g0 + g1 + g2) / 2     y1 = m1 - m2 - m3
//     m2 = (d2 - d1) * (g0 - g1 + g2) / 2
//     m3 = (d1 - d3) * g2
//
// In two dimensions the same is done down and then across. Each product is summed over the channels
// before any y is made, so nearly all the work is 16 matrix products. A window here is 4 x 4.

#include "aten/conv/windows.h"

using V = Register<float>;
constexpr int N = register_lanes<float>, width = panel_width<float>, pitch = strip_width<float>;
constexpr int most_depth = 256;  // the channels that are taken at a time

// m0 to m3. The left factor is `d[first] + sign * d[second]`. `in_result` has the product's
// coefficients in y0 and y1.
struct Product { int first, second; float sign, in_result[2]; };
constexpr Product products[] = {
    {0, 2, -1, {1, 0}}, {1, 2, 1, {1, 1}}, {2, 1, -1, {1, -1}}, {1, 3, -1, {0, -1}}};

OK_INLINE void right_factors(const V* g, V* factors, int step) {
  const V ends = g[0] + g[2 * step];
  factors[0] = g[0], factors[3 * step] = g[2 * step];
  factors[step] = (ends + g[step]) * 0.5f, factors[2 * step] = (ends - g[step]) * 0.5f;
}

// The right factors of packed filters. An item is a panel, which has `count` numbers for each tap.
void transform_filters(ok::Range panels, const float* filters, float* out, int64 count) {
  for (int64 panel = panels.begin; panel < panels.end; ++panel) {
    OK_SCALAR_LOOP for (int64 k = 0; k < count; k += N) {
      V g[9], down[12], both[16];
      for (int tap = 0; tap < 9; ++tap) g[tap] = load<N>(filters + (panel * 9 + tap) * count + k);
      for (int j = 0; j < 3; ++j) right_factors(g + j, down + j, 3);
      for (int i = 0; i < 4; ++i) right_factors(down + 3 * i, both + 4 * i, 1);
      OK_UNROLLED for (int m = 0; m < 16; ++m) store(out + (panel * 16 + m) * count + k, both[m]);
    }
  }
}

// The left factors of one row of the 4 x 4 products, for a tile of windows and some channels.
struct Factors { alignas(64) float left[4][tile_rows][most_depth]; };
// A window's 2 x 2 results, for a strip's columns.
struct Results { alignas(64) float y[2][2][pitch]; };

OK_APART void transform_inputs(const Image<float>& image, const Tap* taps, const Window* windows,
                               int rows, Product down, int64 depth, Factors& factors) {
  const float *upper[4][tile_rows], *lower[4][tile_rows];
  OK_SCALAR_LOOP for (int j = 0; j < 4; ++j) {
    image.find<tile_rows>(windows, taps[4 * down.first + j], upper[j]);
    image.find<tile_rows>(windows, taps[4 * down.second + j], lower[j]);
  }
  OK_SCALAR_LOOP for (int i = 0; i < rows; ++i) {
    OK_SCALAR_LOOP for (int64 k = 0; k < depth; k += N) {
      V d[4];
      OK_UNROLLED for (int j = 0; j < 4; ++j)
        d[j] = multiply_add(down.sign - V{}, load<N>(lower[j][i] + k), load<N>(upper[j][i] + k));
      OK_UNROLLED for (int m = 0; m < 4; ++m) {
        const Product across = products[m];
        store(&factors.left[m][i][k], d[across.first] + across.sign * d[across.second]);
      }
    }
  }
}

// Makes one row of products for a tile, from `column` on, and adds them to the results. Their right
// factors lie `apart`.
template <int Rows, int Vectors>
OK_APART void add_products(const Factors& factors, Panels<float> right, int64 apart, int64 depth,
                           Product down, Results* results, int64 column, int64 next, Ahead ahead) {
  alignas(64) float m[4][Rows][Vectors * N];
  OK_SCALAR_LOOP for (int across = 0; across < 4; ++across) {
    Tile<float, Rows, Vectors> tile;
    const auto left = [&](int i, int64 k) OK_METHOD { return factors.left[across][i][k]; };
    const Panels<float> weights{right.data + across * apart, width, right.panel};
    accumulate_and_fetch(tile, depth, left, weights, column, next, ahead);
    tile.write(m[across][0], Vectors * N);
  }
  OK_SCALAR_LOOP for (int i = 0; i < Rows; ++i) {
    OK_UNROLLED for (int j = 0; j < Vectors * N; j += N) {
      const V m0 = load<N>(m[0][i] + j), m1 = load<N>(m[1][i] + j);
      const V m2 = load<N>(m[2][i] + j), m3 = load<N>(m[3][i] + j);
      const V y[] = {m0 + m1 + m2, m1 - m2 - m3};
      OK_UNROLLED for (int corner = 0; corner < 4; ++corner) {
        const float times = down.in_result[corner / 2];
        float* sum = results[i].y[corner / 2][corner % 2] + column + j;
        if (times != 0) store(sum, multiply_add(times - V{}, y[corner % 2], load<N>(sum)));
      }
    }
  }
}

OK_INLINE bool are_finite(const Results& results) {
  V zeros{};  // NaN, once a number has not been finite
  OK_UNROLLED for (int corner = 0; corner < 4; ++corner)
    OK_UNROLLED for (int j = 0; j < pitch; j += N)
      zeros += load<N>(results.y[corner / 2][corner % 2] + j) * 0;
  int has_nan = 0;
  for (int lane = 0; lane < N; ++lane) has_nan |= zeros[lane] != 0;
  return !has_nan;
}

// The differences turn an infinity into NaN, and may overflow. Such a window is done the plain way.
OK_APART void convolve_plainly(const Image<float>& image, const Tap* taps, const Window& window,
                               Panels<float> weights, int64 depth, int64 columns,
                               Results& results) {
  OK_SCALAR_LOOP for (int64 j = 0; j < columns; j += width) {
    Tile<float, 4, width / N> tile;
    OK_SCALAR_LOOP for (int tap = 0; tap < 9; ++tap) {
      const float* runs[4];
      OK_SCALAR_LOOP for (int corner = 0; corner < 4; ++corner) {
        const int row = tap / 3 + corner / 2, column = tap % 3 + corner % 2;
        image.find<1>(&window, taps[4 * row + column], runs + corner);
      }
      const auto left = [&](int corner, int64 k) OK_METHOD { return runs[corner][k]; };
      tile.accumulate(depth, left, weights.from(tap * depth, j));
    }
    tile.write(results.y[0][0] + j, pitch);
  }
}

// All 16 products for a part's windows, a row of four at a time. That keeps their left factors in
// the first-level cache for the whole strip. The next strip's are `next` elements further on.
OK_INLINE void multiply_part(Image<float> image, const Tap* taps, const Part& part, int64 depth,
                             Panels<float> right, int64 next, int64 columns, Results* results) {
  Factors factors;
  for (int64 i = 0; i <= part.count; ++i) results[i] = {};  // the last tile may have a spare row
  for (int row = 0; row < 4; ++row) {
    const int64 apart = depth * width, further = row < 3 ? 4 * apart : next - 12 * apart;
    for (int64 k = 0; k < depth; k += most_depth) {
      const Image<float> channels{image.data + k, image.zeros, image.axes};
      const Panels<float> weights = right.from(4 * row * depth + k, 0);
      const int64 some = least(depth - k, most_depth);
      const Product down = products[row];
      Turns<float> turns(part.count, columns);
      for (int64 i = 0; i < part.count; i += rows_for(part.count - i)) {
        const int64 left = part.count - i;
        transform_inputs(channels, taps, part.windows + i, rows_for(left), down, some, factors);
        for (int64 j = 0; j < columns; j += tile_columns<float>) {
          const Ahead ahead = turns.take(some, right.panel);
          with_tile<float>(left, columns - j, [&](auto rows, auto vectors) OK_METHOD {
            add_products<rows, vectors>(factors, weights, apart, some, down, results + i, j,
                                        further, ahead);
          });
        }
      }
    }
  }
}

// The arguments are those of convolution.cpp's kernel, and the right factors. The result is
// `height` by `length` pixels, so its last windows may have only one row or column.
void winograd(ok::Range items, const float* x, const float* weights, const float* bias,
              const float* residual, float* out, const float* zeros, const int64* sizes,
              const int64* axis_fields, const int64* tap_fields, int activation, float alpha,
              float beta, const float* factors, int64 height, int64 length) {
  const Sizes n = *reinterpret_cast<const Sizes*>(sizes);
  const auto* axes = reinterpret_cast<const Axis*>(axis_fields);
  const auto* taps = reinterpret_cast<const Tap*>(tap_fields);
  const int64 channels = n.groups * n.filters, per_tap = n.depth * width;
  const Epilogue<float> epilogue{{out, channels}, bias, {residual, channels},
                                 Activation(activation), alpha, beta};
  Results results[most_windows + tile_rows];

  for_each_item<float>(items, n, axes, pitch, [&](const Part& part, Columns columns) OK_METHOD {
    const Image<float> image{x + columns.group * n.depth, zeros, axes};
    const Panels<float> plain{weights + columns.panel * 9 * per_tap, width, 9 * per_tap};
    const Panels<float> right{factors + columns.panel * 16 * per_tap, width, 16 * per_tap};
    const int64 next = (columns.next_panel - columns.panel) * right.panel;
    const int64 channel = columns.group * n.filters + columns.first;
    multiply_part(image, taps, part, n.depth, right, next, columns.count, results);
    for (int64 i = 0; i < part.count; ++i) {
      const Window &window = part.windows[i], &later = part.windows[i + 2];
      for (int corner = 0; corner < 4; ++corner)
        fetch(epilogue, later.to + corner / 2 * length + corner % 2, channel, columns.count);
      if (!are_finite(results[i]))
        convolve_plainly(image, taps, window, plain, n.depth, columns.count, results[i]);
      Block line{window.to, channel, least(length - window.place[0], 2), columns.count};
      for (int k = 0; k < 2 && window.place[1] + k < height; ++k, line.row += length)
        finish(epilogue, {results[i].y[k][0], pitch}, line);
    }
  });
}
