// Convolution with few filters. Each unfolded number is then used so few times that writing the
// whole matrix for BLAS, which copies it once more, would take half as long as the products do.
// So the windows are unfolded one panel at a time, and never leave the near caches.

#include "cpu/odometer.h"
#include "cpu/panels.h"
#include "cpu/transpose.h"

constexpr int most_taps = 1152, most_filters = 128;
template <class T> constexpr int panel_width = 64 / sizeof(T);

// Eight columns of a panel: `panel[k][j] = x[taps[k] + pixels[j]]`.
template <class T>
OK_INLINE void unfold(const T* x, const ok::int64* taps, ok::int64 count, const ok::int64* pixels, T* panel) {
  constexpr int width = panel_width<T>;
  const ok::int64 step = pixels[1] - pixels[0];
  bool is_even = true;  // unless they go round the end of a row
  for (int j = 2; j < 8; ++j) is_even &= pixels[j] - pixels[j - 1] == step;
  const T* first = x + pixels[0];
  if (is_even && step == 1) {
    for (ok::int64 k = 0; k < count; ++k) store_pack(panel + k * width, load_pack<8>(first + taps[k]));
  } else if (is_even && step == 2) {
    for (ok::int64 k = 0; k < count; ++k) store_pack(panel + k * width, load_every<8, 2>(first + taps[k], 2));
  } else {
    for (ok::int64 k = 0; k < count;) {
      const ok::int64* next = taps + k;
      if (is_even && k + 4 <= count && next[1] == next[0] + 1 && next[2] == next[0] + 2 && next[3] == next[0] + 3) {
        transpose_block(first + taps[k], step, panel + k * width, width);  // channels are last
        k += 4;
      } else {
        for (int j = 0; j < 8; ++j) panel[k * width + j] = x[taps[k] + pixels[j]];
        k += 1;
      }
    }
  }
}

// From a row of `width` for each filter, to the filters of each pixel.
template <class T>
OK_INLINE void store_pixels(const T* sums, ok::int64 filters, ok::int64 pixels, T* out, ok::int64 step) {
  constexpr int width = panel_width<T>;
  if (filters >= 8 && pixels == width) {
    for (int j = 0; j < width; j += 4)
      in_runs_of<8>(0, filters, [&](ok::int64 i) OK_METHOD { transpose_block(sums + i * width + j, width, out + j * step + i, step); });
  } else {
    for (ok::int64 j = 0; j < pixels; ++j)
      OK_ROLLED for (ok::int64 i = 0; i < filters; ++i) out[j * step + i] = sums[i * width + j];
  }
}

// The counts of one group in one image, and the result's strides between filters and pixels.
struct Sizes { ok::int64 filters, taps, pixels, filter_step, pixel_step; };

// An item is a panel of pixels in one group of one image. `item_axes` counts the panels and
// the groups, in the order that they have in memory, and then the images. The weight is dense.
template <class T>
void few_filters(ok::Range items, const T* x, const T* weight, const T* bias, T* out, const ok::int64* sizes,
                 const ok::int64* taps, const ok::int64* item_axes, const ok::int64* pixel_axes, ok::int64 rank,
                 int group_axis) {
  constexpr int width = panel_width<T>;
  const Sizes n = *reinterpret_cast<const Sizes*>(sizes);
  alignas(64) T panel[most_taps * width], sums[most_filters * width];
  Odometer item(item_axes, 3, items.begin);
  for (ok::int64 left = items.end - items.begin; left > 0; --left, item.advance()) {
    const ok::int64 group = item.index[group_axis], first = item.index[1 - group_axis] * width;
    const ok::int64 columns = lesser<ok::int64>(n.pixels - first, width);
    ok::int64 pixels[width];
    Odometer pixel(pixel_axes, rank, first);  // past the last pixel, it starts again at the first
    OK_ROLLED for (int j = 0; j < width; ++j, pixel.advance()) pixels[j] = pixel.from;
    OK_ROLLED for (int j = 0; j < width; j += 8) unfold(x + item.from, taps, n.taps, pixels + j, panel + j);

    const Matrix<const T> filters{weight + group * n.filters * n.taps, n.taps, 1};
    const T* own_bias = bias ? bias + group * n.filters : nullptr;
    if (n.pixel_step == 1) {
      multiply_panel<2, width / 2>(filters, n.filters, panel, n.taps, own_bias, out + item.to, n.filter_step, columns);
    } else {
      multiply_panel<2, width / 2>(filters, n.filters, panel, n.taps, own_bias, sums, width, width);
      store_pixels(sums, n.filters, columns, out + item.to, n.pixel_step);
    }
  }
}
