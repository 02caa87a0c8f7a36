// Convolution with few filters. Each unfolded number is then used so few times that writing the
// whole matrix for BLAS, which copies it once more, would be much of the work.
// So the windows are unfolded one panel at a time, and never leave the near caches.

#include "cpu/iterator.h"
#include "cpu/panels.h"
#include "cpu/transpose.h"

constexpr int most_taps = 1152, most_filters = 128;

// Eight columns of a panel: `panel[k][j] = x[taps[k] + pixels[j]]`.
template <class T>
OK_INLINE void unfold(const T* x, const int64* taps, int64 count, const int64* pixels, T* panel) {
  constexpr int width = panel_width<T>;
  const int64 step = pixels[1] - pixels[0];
  bool is_even = true;  // The pixels are evenly spaced unless they cross the end of a row.
  for (int j = 2; j < 8; ++j) is_even &= pixels[j] - pixels[j - 1] == step;
  const T* first = x + pixels[0];
  if (is_even && step == 1) {
    for (int64 k = 0; k < count; ++k) store(panel + k * width, load<8>(first + taps[k]));
  } else if (is_even && step == 2) {
    for (int64 k = 0; k < count; ++k)
      store(panel + k * width, load_every<8, 2>(first + taps[k], 2));
  } else {
    for (int64 k = 0; k < count;) {
      const int64* next = taps + k;
      if (is_even && k + 4 <= count && next[1] == next[0] + 1 && next[2] == next[0] + 2 &&
          next[3] == next[0] + 3) {
        transpose_block(first + taps[k], step, panel + k * width, width);  // channels are last
        k += 4;
      } else {
        for (int j = 0; j < 8; ++j) panel[k * width + j] = x[taps[k] + pixels[j]];
        k += 1;
      }
    }
  }
}

// Transposes `sums`, which has a row of pixels for each filter, into a channels-last result.
template <class T>
OK_INLINE void store_pixels(const T* sums, int64 filters, int64 pixels, T* out, int64 step) {
  constexpr int width = panel_width<T>;
  if (filters >= 8 && pixels == width) {
    for (int j = 0; j < width; j += 4)
      in_blocks_of<8>(0, filters, [&](int64 i) OK_METHOD {
        transpose_block(sums + i * width + j, width, out + j * step + i, step);
      });
  } else {
    for (int64 j = 0; j < pixels; ++j)
      OK_SCALAR_LOOP for (int64 i = 0; i < filters; ++i) out[j * step + i] = sums[i * width + j];
  }
}

// The counts of one group in one image, and the result's strides between filters and pixels.
struct Sizes { int64 filters, taps, pixels, filter_step, pixel_step; };

// An item is a panel of pixels in one group of one image. `item_axes` counts the panels and
// the groups, in the order that they have in memory, and then the images. The weight is dense.
template <class T>
void few_filters(ok::Range items, const T* x, const T* weight, const T* bias, T* out,
                 const int64* sizes, const int64* taps, const int64* item_axes,
                 const int64* pixel_axes, int64 rank, int group_axis) {
  constexpr int width = panel_width<T>;
  const Sizes n = *reinterpret_cast<const Sizes*>(sizes);
  alignas(64) T panel[most_taps * width], sums[most_filters * width];
  Iterator item(item_axes, 3, items.begin);
  for (int64 left = items.end - items.begin; left > 0; --left, item.advance()) {
    const int64 group = item.index[group_axis], first = item.index[1 - group_axis] * width;
    const int64 columns = least<int64>(n.pixels - first, width);
    int64 pixels[width];
    Iterator pixel(pixel_axes, rank, first);  // past the last pixel, it starts again at the first
    OK_SCALAR_LOOP for (int j = 0; j < width; ++j, pixel.advance())
      pixels[j] = pixel.from;
    OK_SCALAR_LOOP for (int j = 0; j < width; j += 8)
      unfold(x + item.from, taps, n.taps, pixels + j, panel + j);

    const Matrix<const T> filters{weight + group * n.filters * n.taps, n.taps, 1};
    const T* own_bias = bias ? bias + group * n.filters : nullptr;
    if (n.pixel_step == 1) {
      multiply_panel<2, width / 2>(filters, n.filters, panel, n.taps, own_bias, out + item.to,
                                   n.filter_step, columns);
    } else {
      multiply_panel<2, width / 2>(filters, n.filters, panel, n.taps, own_bias, sums, width, width);
      store_pixels(sums, n.filters, columns, out + item.to, n.pixel_step);
    }
  }
}
