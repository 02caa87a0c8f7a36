// What convolution.cpp and winograd.cpp share: their items, and windows in channels-last images.
//
// A window is a few runs of channels, one for each tap. Where a tap falls on the padding, a run of
// zeros stands in for it, so the image is never copied.

#include "cpu/epilogue.h"

// An item is a part of the windows, times a strip of the filters. Tiles divide both these limits.
constexpr int most_windows = 60, strip_panels = 4;
template <class T> constexpr int strip_width = strip_panels * panel_width<T>;

// The batch and three spatial axes, innermost first. `count` windows lie `stride` apart in an input
// of `length`. From a window's place, its taps reach from `first` to `last`. The steps are in
// elements of the input, and in pixels of the result.
struct Axis { int64 length, count, stride, first, last, step, out_step; };
// A position in the window: its number among the weights, and how far it reaches along each axis.
struct Tap { int64 number, shift[3]; };
// `filters` is their number in a group, and `depth` the length of a run. A filter has weights for
// `area` taps, of which the windows use `taps`.
struct Sizes { int64 groups, filters, depth, area, taps, windows, parts; };

struct Window {
  int64 from, to, place[3];  // where it is in the input, in the result, and on each axis
  bool is_inner;             // whether no tap falls on the padding
};

// The windows of one part. A tile that hangs over the end finds the last one repeated.
struct Part {
  int64 number = -1, count = 0;
  Window windows[most_windows + tile_rows];

  __attribute__((noinline)) void list(const Sizes& n, const Axis* axes, int64 part) {
    const int64 tiles = ceiling_divide(n.windows, tile_rows);
    int64 first = tiles * part / n.parts * tile_rows, index[4];
    number = part, count = least(tiles * (part + 1) / n.parts * tile_rows, n.windows) - first;
    if (count <= 0) return;
    for (int a = 0; a < 4; first /= axes[a++].count) index[a] = first % axes[a].count;
    const auto moved = [&](Window window, int a) OK_METHOD {
      const int64 place = window.place[a] = index[a] * axes[a].stride;
      window.from += place * axes[a].step, window.to += index[a] * axes[a].out_step;
      window.is_inner &= (place + axes[a].first >= 0) & (place + axes[a].last < axes[a].length);
      return window;
    };
    for (int64 i = 0; i < count;) {
      const Window image{index[3] * axes[3].step, index[3] * axes[3].out_step, {}, true};
      const Window line = moved(moved(image, 2), 1);
      OK_SCALAR_LOOP for (; index[0] < axes[0].count && i < count; ++index[0])
        windows[i++] = moved(line, 0);
      for (int a = 0; a < 3 && index[a] == axes[a].count; ++a) index[a] = 0, ++index[a + 1];
    }
    for (int i = 0; i < tile_rows; ++i) windows[count + i] = windows[count - 1];
  }
};

// Some filters of a group. `panel` counts the panels before them, and `next_panel` those before the
// columns that come next.
struct Columns { int64 group, first, count, panel, next_panel; };

// Calls `body(part, columns)` with up to `most` columns, which is a tile's or a strip's width. The
// strip changes fastest, so a part's input stays in the cache.
template <class T, class Body>
OK_INLINE void for_each_item(ok::Range items, const Sizes& n, const Axis* axes, int64 most,
                             Body body) {
  constexpr int width = panel_width<T>;
  const int64 panels = ceiling_divide(n.filters, width);
  const int64 strips = ceiling_divide(panels, strip_panels);
  Part part;
  for (int64 item = items.begin; item < items.end; ++item) {
    const int64 number = item / strips / n.groups, group = item / strips % n.groups;
    if (number != part.number) part.list(n, axes, number);
    const int64 start = item % strips * strip_width<T>;
    const int64 end = least(start + strip_width<T>, n.filters);
    for (int64 first = start; first < end; first += most) {
      const int64 count = least(end - first, most);
      const int64 panel = group * panels + first / width;
      const int64 next = (panel + ceiling_divide(count, width)) % (n.groups * panels);
      body(part, Columns{group, first, count, panel, next});
    }
  }
}

// The last few windows of a part go two at a time, so that a tile wastes one row at most.
constexpr int low_rows = 2;
OK_INLINE int rows_for(int64 windows) { return windows > 2 * low_rows ? tile_rows : low_rows; }

// Calls `body(rows, vectors)` with the constants of the tile for so many windows and columns.
template <class T, class Body> OK_INLINE void with_tile(int64 windows, int64 columns, Body body) {
  with_count<tile_vectors>(ceiling_divide(columns, register_lanes<T>), [&](auto vectors) OK_METHOD {
    if (rows_for(windows) == low_rows) body(Count<low_rows>(), vectors);
    else body(Count<tile_rows>(), vectors);
  });
}

template <class T> struct Image {
  const T *data, *zeros;
  const Axis* axes;

  // The run that each of so many windows has under the tap.
  template <int N>
  OK_METHOD void find(const Window* windows, const Tap& tap, const T** runs) const {
    int64 offset = 0;
    for (int a = 0; a < 3; ++a) offset += tap.shift[a] * axes[a].step;
    OK_UNROLLED for (int i = 0; i < N; ++i) {
      runs[i] = data + windows[i].from + offset;
      if (windows[i].is_inner) continue;
      bool is_inside = true;  // a negative place is a huge unsigned one
      for (int a = 0; a < 3; ++a)
        is_inside &= uint64(windows[i].place[a] + tap.shift[a]) < uint64(axes[a].length);
      runs[i] = is_inside ? runs[i] : zeros;
    }
  }
};

// `Tile::accumulate` on the weights from `column` on. It also fetches those that lie `next`
// elements further on, since at batch 1 they come from memory.
template <class Sums, class Left, class T>
OK_INLINE void accumulate_and_fetch(Sums& tile, int64 depth, Left left, Panels<T> weights,
                                    int64 column, int64 next, Ahead ahead) {
  const Panels<T> own = weights.from(0, column);
  tile.accumulate(depth, left, [&](int64 k, int j) OK_METHOD {
    if (j == 0) ahead.fetch(weights.data + next, k);
    return own(k, j);
  });
}

// Fetches what `finish` will read and write of a pixel, while the sums are still being made.
template <class T>
OK_INLINE void fetch(const Epilogue<T>& e, int64 pixel, int64 first, int64 count) {
  const T* out = e.out.at(pixel, first);
  const T* residual = e.residual.data ? e.residual.at(pixel, first) : nullptr;
  OK_UNROLLED for (int j = 0; j < strip_width<T>; j += panel_width<T>) {
    if (j >= count) return;
    __builtin_prefetch(out + j, 1);
    if (residual) __builtin_prefetch(residual + j);
  }
}
