// Pooling: a thread for each element of the result, in the order of the result's memory.
//
// Settings: T, as stored; Wide, the type to compute in.
// The iterator's operands are the outputs, the input's plane, and the result's y and x: a
// coordinate is an offset too, with a stride of 1 on its own axis and 0 on the others.

#include "total.cuh"
#include "iterator.cuh"

using Pair = ok::Numbers<2>;  // y, then x

extern "C" __global__ void max_pool(const T* input, T* out, long long* indices,
                                    ok::Iterator<4> iterator, Pair lens, Pair strides, Pair size,
                                    Pair step, Pair padding, Pair dilation, Wide lowest) {
  if (ok::thread_number() >= iterator.count) return;
  const auto at = iterator.at(ok::thread_number());
  Wide best = lowest;
  long long place = -1;
  for (Index i = 0, y = at[2] * step[0] - padding[0]; i < size[0]; ++i, y += dilation[0]) {
    for (Index j = 0, x = at[3] * step[1] - padding[1]; j < size[1]; ++j, x += dilation[1]) {
      if (y < 0 || y >= lens[0] || x < 0 || x >= lens[1]) continue;
      const Wide value = ok::widen(input[at[1] + y * strides[0] + x * strides[1]]);
      // Of equal values PyTorch keeps the first, but of NaNs the last.
      if (place < 0 || value > best || value != value) best = value, place = y * lens[1] + x;
    }
  }
  out[at[0]] = ok::to<T>(best);
  indices[at[0]] = place < 0 ? lens[0] * lens[1] - 1 : place;  // a window may hold only padding
}

struct Range { Index start, end; };

OK_INLINE Range clipped(Range range, Index length, Index margin) {
  return {ok::maximum(range.start, -margin), ok::minimum(range.end, length + margin)};
}

OK_INLINE Index area(Range ys, Range xs) { return (ys.end - ys.start) * (xs.end - xs.start); }

OK_INLINE Total window_sum(const T* plane, Pair strides, Range ys, Range xs) {
  Total sum = {};
  for (Index y = ys.start; y < ys.end; ++y) {
    for (Index x = xs.start; x < xs.end;) {
      Total run = {};  // apart, so that a large window's sum does not drift
      for (int k = 0; k < 256 && x < xs.end; ++k, ++x) {
        run = run + Total::of(ok::widen(plane[y * strides[0] + x * strides[1]]));
      }
      sum = sum + run;
    }
  }
  return sum;
}

// `margin` is how much of the padding counts towards the divisor, unless one is given.
extern "C" __global__ void avg_pool(const T* input, T* out, ok::Iterator<4> iterator, Pair lens,
                                    Pair strides, Pair size, Pair step, Pair padding, Pair margin,
                                    long long divisor) {
  if (ok::thread_number() >= iterator.count) return;
  const auto at = iterator.at(ok::thread_number());
  const Index top = at[2] * step[0] - padding[0], left = at[3] * step[1] - padding[1];
  const Range ys = clipped({top, top + size[0]}, lens[0], margin[0]);
  const Range xs = clipped({left, left + size[1]}, lens[1], margin[1]);
  const Total sum =
      window_sum(input + at[1], strides, clipped(ys, lens[0], 0), clipped(xs, lens[1], 0));
  const Wide count = Wide(divisor ? divisor : area(ys, xs));
  out[at[0]] = ok::to<T>(sum.over(count));
}

// One of `parts` equal parts of an axis, rounded outwards.
OK_INLINE Range part(long long k, Index parts, Index length) {
  return {Index(k * length / parts), Index(((k + 1) * length + parts - 1) / parts)};
}

extern "C" __global__ void adaptive_avg_pool(const T* input, T* out, ok::Iterator<4> iterator,
                                             Pair lens, Pair strides, Pair parts) {
  if (ok::thread_number() >= iterator.count) return;
  const auto at = iterator.at(ok::thread_number());
  const Range ys = part(at[2], parts[0], lens[0]), xs = part(at[3], parts[1], lens[1]);
  out[at[0]] = ok::to<T>(window_sum(input + at[1], strides, ys, xs).over(Wide(area(ys, xs))));
}
