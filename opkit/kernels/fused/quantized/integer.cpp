// The product of two matrices of bytes, each less its zero points. The inner loop multiplies the
// bytes as they are, and the zero points p and q are put right afterwards, once for each sum:
//
//   sum((a - p) * (b - q)) = sum(a * b) - q * sum(a) - p * sum(b - q)
//
// integer_packing.cpp has taken the last two sums. All of it wraps around in 32 bits, so a result
// is exact whenever it fits them.

#include "cpu/bands.h"
#include "fused/quantized/integer.h"

constexpr int N = register_lanes<int>, width = strip_width<int>;

// One tile, of up to `rows` by `columns`. It fetches its share of the `next` strip.
OK_APART void multiply_bytes(Matrix<const int> left, Panels<int> right, int64 rows, int64 words,
                             int64 columns, int* sums, const int* next, Ahead ahead) {
  with_count<tile_rows>(rows, [&](auto height) OK_METHOD {
    with_count<tile_vectors>(ceiling_divide(columns, N), [&](auto vectors) OK_METHOD {
      Tile<int, height, vectors> tile;
      const auto fetching = [&](int64 k, int j) OK_METHOD {
        if (j == 0) ahead.fetch(next, k);
        return right(header_words + k, j);
      };
      const Matrix<const int> bytes{&left(0, header_words), left.row, 1};
      accumulate_bytes(tile, words, bytes, fetching);
      tile.write(sums, width);
    });
  });
}

// Calls `body(i, j, sums)` with each vector of a block's sums, less what the zero points added.
template <class Body>
OK_INLINE void for_corrected(Matrix<const int> left, Panels<int> right, const int* sums,
                             Block block, Body body) {
  OK_SCALAR_LOOP for (int64 j = 0; j < block.columns; j += N) {
    const Ints q = right(0, j / N), right_sums = right(1, j / N);
    OK_SCALAR_LOOP for (int64 i = 0; i < block.rows; ++i)
      body(i, j, load<N>(sums + i * width + j) - q * left(i, 1) - left(i, 0) * right_sums);
  }
}

// There are `rows` in each product of a batch. With no `scale`, `out` holds the integer sums.
// Otherwise it holds floats: the sums times a scale for each column, and then the epilogue.
void multiply_integers(ok::Range items, const int* left, const int* right, void* out, int64 rows,
                       int64 words, int64 columns, const float* scale, int64 scale_step,
                       const float* bias, const float* residual, int64 residual_pitch,
                       const float* gate, int64 gate_pitch, int activation, float alpha,
                       float beta) {
  const Epilogue<float> epilogue{{static_cast<float*>(out), columns}, bias,
                                 {residual, residual_pitch}, Activation(activation), alpha, beta,
                                 {gate, gate_pitch}};
  const int64 lines = header_words + words, panel = lines * panel_width<int>;
  const int64 matrix = ceiling_divide(columns, panel_width<int>) * panel;
  alignas(64) int sums[tile_rows * width];
  alignas(64) float scaled[tile_rows * width], scales[width] = {};
  for (int64 item = items.begin; item < items.end; ++item) {
    const int64 product = item / count_blocks<int>(rows, columns);
    const Block band = block_at<int>(item, rows, columns);
    const Panels<int> whole{right + product * matrix, panel_width<int>, panel};
    const Panels<int> b = whole.from(0, band.column);
    for (int64 j = 0; scale && j < band.columns; ++j)
      scales[j] = scale[(band.column + j) * scale_step];

    Turns<int> turns(band.rows, band.columns);
    for (int64 i = 0; i < band.rows; i += tile_rows) {
      const Block block{product * rows + band.row + i, band.column,
                        least(band.rows - i, tile_rows), band.columns};
      const Matrix<const int> a{left + block.row * lines, lines, 1};
      for (int64 j = 0; j < block.columns; j += tile_columns<int>)
        multiply_bytes(a, b.from(0, j), block.rows, words, block.columns - j, sums + j,
                       b.data + strip_panels * panel, turns.take(words, panel));
      if (scale) {
        for_corrected(a, b, sums, block, [&](int64 i, int64 j, Ints x) OK_METHOD {
          const auto floats = __builtin_convertvector(x, Register<float>);
          store(scaled + i * width + j, floats * load<N>(scales + j));
        });
        finish(epilogue, {scaled, width}, block);
      } else {
        for_corrected(a, b, sums, block, [&](int64 i, int64 j, Ints x) OK_METHOD {
          int* to = static_cast<int*>(out) + (block.row + i) * columns + block.column + j;
          if (j + N <= block.columns) return store(to, x);
          OK_SCALAR_LOOP for (int lane = 0; j + lane < block.columns; ++lane) to[lane] = x[lane];
        });
      }
    }
  }
}
