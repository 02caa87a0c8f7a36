// Pooling over two axes. Eight results are computed at once, one in each lane of a pack: eight
// channels of a pixel if the result is channels-last, else eight neighbours in a row.

#include "cpu/packs.h"

// The part of a window that lies inside the image, along one axis.
struct Span { ok::int64 first, count, divisor; };

// How windows move along one axis. A size of 0 is adaptive pooling. `margin` is how much of the
// padding an average counts, and `step` the input's stride.
struct Slide {
  ok::int64 length, count, size, stride, padding, dilation, margin, step;

  Span span(ok::int64 i) const {
    if (size == 0) {
      const ok::int64 first = i * length / count, end = ((i + 1) * length + count - 1) / count;
      return {first, end - first, end - first};
    }
    const ok::int64 start = i * stride - padding;
    ok::int64 first = start, last = start + (size - 1) * dilation, inside = size;
    for (; first < 0; first += dilation) --inside;
    for (; last >= length; last -= dilation) --inside;
    return {first, inside, lesser(start + size, length + margin) - greater(start, -margin)};
  }
};

struct Image { ok::int64 channels, batch_step, channel_step; Slide down, across; };

// N windows of one shape. In the input, each is `step` further on than the one before, and
// `columns_apart` columns to its right.
template <class T> struct Windows {
  const T* plane;
  Span rows, columns;
  ok::int64 step, columns_apart;

  // Call `take` with each tap's values, and with its place in the plane for the first window.
  template <int N, int Step, class Take>
  __attribute__((always_inline)) void each_tap(const Image& image, Take take) const {
    const Slide &down = image.down, &across = image.across;
    for (ok::int64 i = 0, y = rows.first; i < rows.count; ++i, y += down.dilation)
      for (ok::int64 j = 0, x = columns.first; j < columns.count; ++j, x += across.dilation)
        take(load_every<N, Step>(plane + y * down.step + x * across.step, step), y * across.length + x);
  }
};

template <class T, bool with_indices> struct Maximum {
  T* out;
  ok::int64* indices;
  Widened<T> lowest;

  template <int N, int Step> __attribute__((always_inline))
  void pool(const Image& image, const Windows<T>& windows, ok::int64 at) const {
    using Places = Pack<int, N>;
    const ok::int64 width = image.across.length;
    // If nothing beats `lowest`, the first tap has it. Dilation can leave a window with no tap.
    const bool has_taps = windows.rows.count > 0 && windows.columns.count > 0;
    Places place = splat<N, int>(windows.rows.first * width + windows.columns.first);
    auto best = splat<N>(lowest);
    windows.template each_tap<N, Step>(image, [&](auto values, int tap) OK_LAMBDA {
      // As in PyTorch, the first of equal values wins, but the last of NaNs.
      const auto wins = (values > best) | (values != values);
      best = wins ? values : best;
      if (with_indices) place = __builtin_convertvector(wins, Places) < 0 ? splat<N>(tap) : place;
    });
    store_narrowed<N>(out + at, best);
    if (!with_indices) return;
    for (int lane = 0; lane < N; ++lane) place[lane] += lane * int(windows.columns_apart);
    if (!has_taps) place = splat<N, int>(image.down.length * width - 1);
    store_pack(indices + at, __builtin_convertvector(place, Pack<ok::int64, N>));
  }
};

template <class T> struct Average {
  using Sum = Widened<T>;
  T* out;
  ok::int64 divisor;  // or 0 for the window's own

  template <int N, int Step> __attribute__((always_inline))
  void pool(const Image& image, const Windows<T>& windows, ok::int64 at) const {
    auto sums = splat<N>(Sum(0));
    if (N == 1 && windows.columns.count >= 8 && image.across.step == 1) sums += wide_sum(image, windows);
    else windows.template each_tap<N, Step>(image, [&](auto values, int) OK_LAMBDA { sums += values; });
    const Sum by = divisor ? divisor : windows.rows.divisor * windows.columns.divisor;
    // The lowest integer over -1 would trap.
    store_narrowed<N>(out + at, by == -1 ? -sums : sums / by);
  }

  // A window on its own that is wide enough fills the lanes by itself.
  static Sum wide_sum(const Image& image, const Windows<T>& window) {
    auto sums = splat<8>(Sum(0));
    Sum rest = 0;
    for (ok::int64 i = 0; i < window.rows.count; ++i) {
      const T* x = window.plane + (window.rows.first + i) * image.down.step + window.columns.first;
      auto row = splat<8>(Sum(0));
      ok::int64 j = 0;
      for (; j + 8 <= window.columns.count; j += 8) row += load_every<8, 1>(x + j, 1);
      for (; j < window.columns.count; ++j) rest += ok::widen(x[j]);
      sums += row;
    }
    for (int lane = 0; lane < 8; ++lane) rest += sums[lane];
    return rest;
  }
};

// Results `begin` to `end`, at least eight, from windows that are evenly spaced.
template <class T, class Pool>
OK_INLINE void pool_run(const Image& image, Windows<T> first, ok::int64 count, ok::int64 at, Pool how) {
  const auto nth = [&](ok::int64 i) OK_LAMBDA {
    Windows<T> windows = first;
    if (first.columns_apart) windows.columns.first += i * first.columns_apart;
    else windows.plane += i * first.step;
    return windows;
  };
  if (count < 8)
    for (ok::int64 i = 0; i < count; ++i) how.template pool<1, 1>(image, nth(i), at + i);
  else if (first.step == 1)
    in_runs_of<8>(0, count, [&](ok::int64 i) OK_LAMBDA { how.template pool<8, 1>(image, nth(i), at + i); });
  else if (first.step == 2)
    in_runs_of<8>(0, count, [&](ok::int64 i) OK_LAMBDA { how.template pool<8, 2>(image, nth(i), at + i); });
  else
    in_runs_of<8>(0, count, [&](ok::int64 i) OK_LAMBDA { how.template pool<8, any_step>(image, nth(i), at + i); });
}

// An item is a row of results, with all its channels if they are last. Of its windows, those from
// `whole[0]` to `whole[1]` touch no padding, and so have one shape.
template <class T, class Pool>
OK_INLINE void pool_rows(ok::Range items, const T* x, const ok::int64* geometry, const ok::int64* whole,
                         bool channels_last, Pool how) {
  const Image image = *reinterpret_cast<const Image*>(geometry);
  const Slide &down = image.down, &across = image.across;
  const ok::int64 planes = channels_last ? 1 : image.channels, depth = image.channels / planes;
  for (ok::int64 item = items.begin; item < items.end; ++item) {
    const ok::int64 plane = item / down.count;
    const T* start = x + plane / planes * image.batch_step + plane % planes * image.channel_step;
    const Span rows = down.span(item % down.count);
    for (ok::int64 column = 0; column < across.count;) {
      const ok::int64 columns = !channels_last && column == whole[0] ? whole[1] - column : 1;
      const Windows<T> first{start, rows, across.span(column),
                             channels_last ? image.channel_step : across.stride * across.step,
                             channels_last ? 0 : across.stride};
      pool_run(image, first, columns * depth, (item * across.count + column) * depth, how);
      column += columns;
    }
  }
}

template <class T, bool with_indices>
void max_pool(ok::Range items, const T* x, const ok::int64* geometry, const ok::int64* whole,
              bool channels_last, T* out, ok::int64* indices) {
  using Value = Widened<T>;
  Value lowest;
  if constexpr (Value(0.5) != 0) lowest = -ok::infinity<Value>;
  else lowest = Value(-1) > 0 ? 0 : Value(1ull << (8 * sizeof(T) - 1));
  pool_rows(items, x, geometry, whole, channels_last, Maximum<T, with_indices>{out, indices, lowest});
}

template <class T>
void avg_pool(ok::Range items, const T* x, const ok::int64* geometry, const ok::int64* whole,
              bool channels_last, T* out, ok::int64 divisor) {
  pool_rows(items, x, geometry, whole, channels_last, Average<T>{out, divisor});
}
