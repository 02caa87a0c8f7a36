// Convolution as a matrix product whose left matrix, that of im2col, is never stored.
//
// It would have a row for each window, and the pieces of that row lie in the image already. So a
// tile takes a pointer for each of its rows, multiplies those runs, and moves on to the next tap.

#include "aten/conv/windows.h"

// All of an item's tiles read a slice of its weights before any reads the next. With this many
// rows, a slice stays in the second-level cache.
constexpr int slice_rows = 1024;
// With so few terms, the epilogue is much of a tile's cost. Then a whole strip shares one.
constexpr int short_sum = 256;

// Some taps, and some columns of the weights. The next slice is `next` elements further on.
template <class T> struct Slice {
  const Tap *begin, *end;
  Panels<T> weights;
  int64 depth, next;
  bool is_first, is_last;
};

// Adds a slice's terms to the tile of `sums` at `column`, which the first slice sets.
template <bool is_depthwise, int Rows, int Vectors, class T>
OK_APART void add_slice(const Image<T>& image, const Window* windows, const Slice<T>& slice,
                        T* sums, int64 column, Ahead ahead) {
  constexpr int N = register_lanes<T>;
  Tile<T, Rows, Vectors> tile;
  for (const Tap* tap = slice.begin; tap < slice.end; ++tap) {
    const T* runs[Rows];
    image.template find<Rows>(windows, *tap, runs);
    const Panels<T> weights{slice.weights.from(tap->number * slice.depth, 0).data, panel_width<T>,
                            slice.weights.panel};
    if constexpr (is_depthwise) {  // each filter reads its own channel, so both factors are vectors
      const Panels<T> own = weights.from(0, column);
      tile.for_each([&](int i, int j, Register<T>& sum) OK_METHOD {
        sum = multiply_add(load<N>(runs[i] + column + j), own(0, j / N), sum);
      });
    } else {
      const auto left = [&](int i, int64 k) OK_METHOD { return runs[i][k]; };
      accumulate_and_fetch(tile, slice.depth, left, weights, column, slice.next, ahead);
    }
  }
  if (!slice.is_first) tile.add(sums + column, strip_width<T>);
  tile.write(sums + column, strip_width<T>);
}

// The pixels of a tile are `step` apart, except where a transposed convolution starts a new line.
template <class T>
OK_INLINE void finish_tile(const Epilogue<T>& e, T* sums, const Window* windows, int64 step,
                           Block block) {
  const bool is_even = windows[block.rows - 1].to - windows[0].to == (block.rows - 1) * step;
  const int64 pitch = step * e.out.pitch, rows = is_even ? block.rows : 1;
  OK_SCALAR_LOOP for (int64 i = 0; i < block.rows; i += rows) {
    Epilogue<T> own = e;
    own.out = {e.out.at(windows[i].to, 0), pitch};
    if (e.residual.data) own.residual = {e.residual.at(windows[i].to, 0), pitch};
    const DenseRows<T> own_sums{sums + i * strip_width<T>, strip_width<T>};
    finish(own, own_sums, {0, block.column, rows, block.columns});
  }
}

// One slice, for all the tiles of a part. Between slices, `sums` keeps the sums of every tile.
template <bool is_depthwise, class T>
OK_INLINE void convolve_slice(const Image<T>& image, const Part& part, const Slice<T>& slice,
                              T* sums, const Epilogue<T>& e, int64 channel, int64 columns) {
  Turns<T> turns(part.count, columns);
  for (int64 i = 0; i < part.count; i += rows_for(part.count - i)) {
    const Window* windows = part.windows + i;
    const int64 left = part.count - i, used = least(left, rows_for(left));
    T* own = slice.is_first && slice.is_last ? sums : sums + i * strip_width<T>;
    for (int row = 0; slice.is_last && row < used; ++row)
      fetch(e, windows[row].to, channel, columns);
    for (int64 j = 0; j < columns; j += tile_columns<T>) {
      const Ahead ahead = turns.take(slice.depth, slice.weights.panel);
      with_tile<T>(left, columns - j, [&](auto rows, auto vectors) OK_METHOD {
        add_slice<is_depthwise, rows, vectors>(image, windows, slice, own, j, ahead);
      });
    }
    if (slice.is_last)
      finish_tile(e, own, windows, image.axes[0].out_step, {0, channel, used, columns});
  }
}

// `weights` has the axes (group, panel, tap, depth, column). `out` and `residual` are dense.
// The depthwise kernel loads whole vectors, so `x` must have room for that after its last channel.
template <class T, bool is_depthwise>
void convolve(ok::Range items, const T* x, const T* weights, const T* bias, const T* residual,
              T* out, const T* zeros, const int64* sizes, const int64* axis_fields,
              const int64* tap_fields, int activation, T alpha, T beta) {
  const Sizes n = *reinterpret_cast<const Sizes*>(sizes);
  const auto* axes = reinterpret_cast<const Axis*>(axis_fields);
  const auto* taps = reinterpret_cast<const Tap*>(tap_fields);
  const int64 channels = n.groups * n.filters;
  const Epilogue<T> epilogue{{out, channels}, bias, {residual, channels},
                             Activation(activation), alpha, beta};
  const int64 per_tap = n.depth * panel_width<T>, per_panel = n.area * per_tap;
  const int64 slice_taps = greatest<int64>(slice_rows / n.depth, 1);
  alignas(64) T sums[(most_windows + tile_rows) * strip_width<T>];
  const int64 most = n.taps * n.depth <= short_sum ? strip_width<T> : tile_columns<T>;

  for_each_item<T>(items, n, axes, most, [&](const Part& part, Columns columns) OK_METHOD {
    const Image<T> image{x + (is_depthwise ? columns.first : columns.group * n.depth), zeros, axes};
    const Panels<T> panels{weights + columns.panel * per_panel, panel_width<T>, per_panel};
    const int64 channel = columns.group * n.filters + columns.first;
    for (int64 tap = 0; tap == 0 || tap < n.taps; tap += slice_taps) {  // no taps leave the bias
      const int64 end = least(tap + slice_taps, n.taps);
      const int64 next = end < n.taps ? end : (columns.next_panel - columns.panel) * n.area;
      const Slice<T> slice{taps + tap, taps + end, panels, n.depth, (next - tap) * per_tap,
                           tap == 0, end == n.taps};
      convolve_slice<is_depthwise>(image, part, slice, sums, epilogue, channel, columns.count);
    }
  });
}
