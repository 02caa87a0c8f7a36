// Convolution with too few filters to fill a vector, such as a blur. The tile is turned around: its
// rows are the filters, and its lanes neighbouring pixels.
//
// Each channel is a padded plane, which is taken as one long row. A tap is then a fixed offset. The
// windows that wrap around the end of a line are computed too, and the caller drops them.

#include "cpu/tile.h"

constexpr int span = 64;  // the pixels of an item. Both `x` and `out` have room for whole spans

// `plane` and `spans` are the sizes of one channel, of `x` and of `out`.
struct Sizes { int64 groups, filters, depth, taps, plane, spans; };

template <int Rows, class T>
OK_INLINE void convolve_span(const Sizes& n, const T* x, const T* weights, const T* bias, T* out,
                             const int64* offsets) {
  constexpr int N = register_lanes<T>;
  OK_SCALAR_LOOP for (int first = 0; first < span; first += tile_columns<T>) {
    Tile<T, Rows> tile;
    OK_SCALAR_LOOP for (int64 channel = 0; channel < n.depth; ++channel) {
      const Matrix<const T> filters{weights + channel * n.taps, n.depth * n.taps, 1};
      const T* pixels = x + channel * n.plane + first;
      tile.accumulate(n.taps, filters, [&](int64 tap, int j) OK_METHOD {
        return load<N>(pixels + offsets[tap] + j * N);
      });
    }
    if (bias) tile.for_each([&](int i, int, Register<T>& sum) OK_METHOD { sum += bias[i]; });
    tile.write(out + first, n.spans * span);
  }
}

// An item is a span of one group in one image. The weights are dense, as aten has them.
template <class T>
void convolve_planes(ok::Range items, const T* x, const T* weights, const T* bias, T* out,
                     const int64* sizes, const int64* offsets) {
  const Sizes n = *reinterpret_cast<const Sizes*>(sizes);
  for (int64 item = items.begin; item < items.end;) {
    const int64 planes = item / n.spans, group = planes % n.groups;
    for (int64 place = item % n.spans; place < n.spans && item < items.end; ++place, ++item) {
      for (int64 i = 0; i < n.filters; i += tile_rows) {
        const int64 filter = group * n.filters + i;
        with_count<tile_rows>(n.filters - i, [&](auto rows) OK_METHOD {
          convolve_span<rows>(n, x + planes * n.depth * n.plane + place * span,
                              weights + filter * n.depth * n.taps, bias ? bias + filter : nullptr,
                              out + ((planes * n.filters + i) * n.spans + place) * span, offsets);
        });
      }
    }
  }
}
