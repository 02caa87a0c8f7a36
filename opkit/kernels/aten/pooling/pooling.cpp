// Pooling over two axes. Each lane of a vector has a window of its own, and all are of one shape:
// they are neighbours in a row, or the same window in neighbouring channels.

#include "cpu/vectors.h"

constexpr int most_taps = 256;  // the largest window that is summed in float32

// The part of a window that lies inside the image, along one axis.
struct Span { int64 first, count, divisor; };

// How windows move along one axis. A size of 0 is adaptive pooling. `margin` is how much of the
// padding an average counts, and `step` the input's stride.
struct Slide {
  int64 length, count, size, stride, padding, dilation, margin, step;

  int64 taps() const { return size ? least(size, length) : length / count + 1; }  // an estimate

  Span span(int64 i) const {
    if (size == 0) {
      const int64 first = i * length / count, end = ((i + 1) * length + count - 1) / count;
      return {first, end - first, end - first};
    }
    const int64 start = i * stride - padding;
    int64 first = start, last = start + (size - 1) * dilation, inside = size;
    OK_SCALAR_LOOP for (; first < 0; first += dilation)
      --inside;
    OK_SCALAR_LOOP for (; last >= length; last -= dilation)
      --inside;
    return {first, inside, least(start + size, length + margin) - greatest(start, -margin)};
  }
};

struct Image { int64 channels, batch_step, channel_step; Slide down, across; };

// A strip is `count` windows of one shape. From one to the next, the input advances by `step`, the
// result by `out_step`, and the window by `columns_apart` within its plane.
template <class T> struct Strip {
  const T* plane;
  Span rows, columns;
  int64 count, step, columns_apart, out, out_step;
};

template <int N, class T, class V> OK_INLINE void put(T* out, int64 step, V vector) {
  if (step == 1) store_narrowed<N>(out, vector);
  else
    for (int lane = 0; lane < N; ++lane) out[lane * step] = ok::to<T>(vector[lane]);
}

template <class T, bool with_indices> struct Maximum {
  T* out;
  int64* indices;
  Widened<T> lowest;
  static constexpr bool is_ordinary = true;  // so it is worth compiling for each step

  // `place` is an index into the plane, computed as if the lane's window were the strip's first.
  template <int N> struct Lanes {
    Vector<Widened<T>, N> best;
    Vector<int, N> place;

    OK_METHOD void take(Vector<Widened<T>, N> values, int tap) {
      // As in PyTorch, the first of equal values wins, but the last of NaNs.
      const auto wins = (values > best) | (values != values);
      best = wins ? values : best;
      if (with_indices)  // True is not always negative: bytes compare to chars, unsigned on Arm.
        place = __builtin_convertvector(wins, Vector<int, N>) != 0 ? repeated<N>(tap) : place;
    }
  };

  // If no element exceeds `lowest`, the index is that of the first tap. With dilation, a window may
  // have no tap inside the image.
  template <int N> OK_METHOD Lanes<N> start(const Image& image, const Strip<T>& strip) const {
    const int64 width = image.across.length;
    const bool has_taps = strip.rows.count > 0 && strip.columns.count > 0;
    const int first =
        has_taps ? strip.rows.first * width + strip.columns.first : image.down.length * width - 1;
    return {repeated<N>(lowest), repeated<N>(first)};
  }

  template <int N> OK_METHOD void finish(Lanes<N> lanes, const Strip<T>& strip, int64 i) const {
    put<N>(out + strip.out + i * strip.out_step, strip.out_step, lanes.best);
    if (!with_indices) return;
    Vector<int, N> counting;
    for (int lane = 0; lane < N; ++lane) counting[lane] = lane;
    if (strip.columns_apart && strip.rows.count > 0)
      lanes.place += (counting + int(i)) * int(strip.columns_apart);
    put<N>(indices + strip.out + i * strip.out_step, strip.out_step,
           __builtin_convertvector(lanes.place, Vector<int64, N>));
  }
};

// With `is_precise` it adds in doubles, scaled down by a power of 2, so that the sum neither loses
// accuracy nor overflows.
template <class T, class Sum = Widened<T>, bool is_precise = false> struct Average {
  static constexpr bool is_ordinary = !is_precise;
  static constexpr Sum shrink = is_precise ? 0x1p-40 : 1;
  T* out;
  int64 divisor;                      // or 0 for the window's own
  mutable Vector<Sum, 8> nonfinite = {};  // NaN once any sum has not been finite

  template <int N> struct Lanes {
    Vector<Sum, N> sums;
    OK_METHOD void take(Vector<Widened<T>, N> values, int) {
      sums += __builtin_convertvector(values, Vector<Sum, N>) * shrink;
    }
  };

  template <int N> OK_METHOD Lanes<N> start(const Image&, const Strip<T>&) const {
    return {repeated<N>(Sum(0))};
  }

  template <int N> OK_METHOD void finish(Lanes<N> lanes, const Strip<T>& strip, int64 i) const {
    const Sum by = Sum(divisor ? divisor : strip.rows.divisor * strip.columns.divisor) * shrink;
    const bool could_trap = Sum(0.5) == 0 && by == -1;  // Dividing the lowest integer by -1 traps.
    const Vector<Sum, N> means = could_trap ? -lanes.sums : lanes.sums / by;
    put<N>(out + strip.out + i * strip.out_step, strip.out_step,
           __builtin_convertvector(means, Vector<Widened<T>, N>));
    if constexpr (N == 8) nonfinite += lanes.sums - lanes.sums;
    else nonfinite[0] += lanes.sums[0] - lanes.sums[0];
  }
};

// Several vectors at once share the cost of the loops, which for a small window is most of it.
template <int Vectors, int N, int Step, class T, class Pool>
OK_INLINE void pool_vectors(const Image& image, const Strip<T>& strip, const Pool& pool) {
  const Slide &down = image.down, &across = image.across;
  const int64 step = Step == any_step ? strip.step : Step;
  const int64 row_gap = down.dilation * down.step, gap = across.dilation * across.step;
  const T* corner = strip.plane + strip.rows.first * down.step + strip.columns.first * across.step;
  in_blocks_of<Vectors * N>(0, strip.count, [&](int64 i) OK_METHOD {
    typename Pool::template Lanes<N> lanes[Vectors];
    for (auto& each : lanes) each = pool.template start<N>(image, strip);
    OK_SCALAR_LOOP for (int64 row = 0; row < strip.rows.count; ++row) {
      const T* x = corner + i * strip.step + row * row_gap;
      int tap = (strip.rows.first + row * down.dilation) * across.length + strip.columns.first;
      OK_SCALAR_LOOP for (int64 left = strip.columns.count; left > 0;
                          --left, x += gap, tap += across.dilation)
        for (int k = 0; k < Vectors; ++k)
          lanes[k].take(load_every<N, Step>(x + k * N * step, step), tap);
    }
    for (int k = 0; k < Vectors; ++k) pool.template finish<N>(lanes[k], strip, i + k * N);
  });
}

template <class T, class Pool>
OK_INLINE void pool_strip(const Image& image, const Strip<T>& strip, const Pool& pool) {
  // With indices or doubles, the results of four vectors would not stay in NEON's registers.
  constexpr int bytes = sizeof(typename Pool::template Lanes<8>);
  constexpr int most = !is_neon || bytes <= 32 ? 4 : bytes <= 64 ? 2 : 1, half = (most + 1) / 2;
  if (strip.count < 8) pool_vectors<1, 1, 1>(image, strip, pool);
  else if constexpr (!Pool::is_ordinary) pool_vectors<1, 8, any_step>(image, strip, pool);
  else if (strip.step == 1 && strip.count >= 32) pool_vectors<most, 8, 1>(image, strip, pool);
  else if (strip.step == 1) pool_vectors<1, 8, 1>(image, strip, pool);
  else if (strip.step == 2 && strip.count >= 48) pool_vectors<half, 8, 2>(image, strip, pool);
  else if (strip.step == 2) pool_vectors<1, 8, 2>(image, strip, pool);
  else pool_vectors<1, 8, any_step>(image, strip, pool);
}

// The result's strides, and how the work is cut up. An item is one row of results in a block of
// channels. The windows from `whole` to `whole_end` touch no padding, and go along the row.
struct Split {
  int64 batch_step, channel_step, row_step, column_step, blocks, block, whole, whole_end;
};

template <class T, class Pool>
OK_INLINE void pool_rows(ok::Range items, const T* x, const int64* input, const int64* result,
                         const Pool& pool) {
  const Image image = *reinterpret_cast<const Image*>(input);
  const Split split = *reinterpret_cast<const Split*>(result);
  const Slide &down = image.down, &across = image.across;
  for (int64 item = items.begin; item < items.end; ++item) {
    const int64 row = item % down.count, blocks = item / down.count;
    const int64 n = blocks / split.blocks, block = blocks % split.blocks;
    const int64 channel = block * split.block;
    const int64 channels = block + 1 < split.blocks ? split.block : image.channels - channel;
    const T* plane = x + n * image.batch_step + channel * image.channel_step;
    const int64 out = n * split.batch_step + channel * split.channel_step + row * split.row_step;
    const Span rows = down.span(row);
    for (int64 column = 0; column < across.count; ++column) {
      Strip<T> strip{plane, rows, across.span(column), channels, image.channel_step, 0,
                     out + column * split.column_step, split.channel_step};
      int64 strips = 1;
      if (column == split.whole) {  // one strip along the row for each channel
        strips = channels, column = split.whole_end - 1;
        strip.count = split.whole_end - split.whole, strip.out_step = split.column_step;
        strip.step = across.stride * across.step, strip.columns_apart = across.stride;
      }
      for (; strips > 0; --strips) {
        pool_strip(image, strip, pool);
        strip.plane += image.channel_step, strip.out += split.channel_step;
      }
    }
  }
}

template <class T, bool with_indices>
void max_pool(ok::Range items, const T* x, const int64* input, const int64* result, T* out,
              int64* indices) {
  using Value = Widened<T>;
  Value lowest;
  if constexpr (Value(0.5) != 0) lowest = -ok::infinity<Value>;
  else lowest = Value(-1) > 0 ? 0 : Value(1ull << (8 * sizeof(T) - 1));
  pool_rows(items, x, input, result, Maximum<T, with_indices>{out, indices, lowest});
}

template <class T>
void avg_pool(ok::Range items, const T* x, const int64* input, const int64* result, T* out,
              int64 divisor) {
  const Image& image = *reinterpret_cast<const Image*>(input);
  const bool would_drift = sizeof(T) <= 4 && image.down.taps() * image.across.taps() > most_taps;
  const Average<T> average = {out, divisor};
  for (int64 item = items.begin; item < items.end; ++item) {
    average.nonfinite = Vector<Widened<T>, 8>{};
    if (!would_drift) pool_rows({item, item + 1}, x, input, result, average);
    if constexpr (Widened<T>(0.5) != 0) {
      bool again = would_drift;
      for (int lane = 0; lane < 8; ++lane) again |= average.nonfinite[lane] != 0;
      const Average<T, double, true> precise = {out, divisor};
      if (again) pool_rows({item, item + 1}, x, input, result, precise);
    }
  }
}
