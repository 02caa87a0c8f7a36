// Vectors, for the loops that a compiler may not vectorise by itself.
//
// Float addition is not associative, so without fast-math a plain `sum += x[i]` stays one element
// at a time, each waiting for the last. Here the order is spelled out: each lane of a few vectors
// keeps a sum of its own, and the lanes meet at the end. That is faster, and more accurate too.

#include "cpu/chunks.h"
#include "cpu/vectors.h"

// Joins the halves of a vector until one element is left.
template <class T, int count, class Join>
OK_INLINE T reduce_lanes(Vector<T, count> vector, Join join) {
  if constexpr (count == 2) {
    const Vector<T, 2> swapped = {vector[1], vector[0]};
    return join(vector, swapped)[0];
  } else {
    struct Halves { Vector<T, count / 2> low, high; };
    const auto [low, high] = ok::bit_cast<Halves>(vector);
    return reduce_lanes<T, count / 2>(join(low, high), join);
  }
}

// Reduces `of(x[i])` with `join`. Both functions take vectors.
template <class T, class Of, class Join> struct Chains {
  static constexpr int width = lanes<T>;
  const T* x;
  int64 n;
  T neutral;
  Of of;
  Join join;

  int64 steps() const { return uint64(n) / (4 * width); }

  // It keeps four accumulators, since each step of one must wait for the step before. In a long
  // chunk each takes a quarter, because the processor fetches four streams from memory faster than
  // one.
  OK_METHOD Vector<T> four(int64 begin, int64 end) const {
    const bool is_long = n * sizeof(T) >= 65536;
    const int64 gap = is_long ? steps() * width : width, advance = is_long ? width : 4 * width;
    const T* next = x + begin * advance;
    Vector<T> a = of(load(next)), b = of(load(next + gap));
    Vector<T> c = of(load(next + 2 * gap)), d = of(load(next + 3 * gap));
    OK_SCALAR_LOOP for (int64 step = begin + 1; step < end; ++step) {
      next += advance;
      a = join(a, of(load(next))), b = join(b, of(load(next + gap)));
      c = join(c, of(load(next + 2 * gap))), d = join(d, of(load(next + 3 * gap)));
    }
    return join(join(a, b), join(c, d));
  }

  // Reduces everything from step `begin` on, including the elements after the last whole step.
  OK_METHOD T from(int64 begin) const {
    const Vector<T> nothing = repeated(neutral);
    Vector<T> all = nothing;
    if (n < width) {
      OK_SCALAR_LOOP for (int64 i = 0; i < n; ++i) all = join(all, of(repeated(x[i])));
      return all[0];
    }
    if (begin < steps()) all = four(begin, steps());
    int64 i = steps() * 4 * width;
    OK_SCALAR_LOOP for (; i + width <= n; i += width) all = join(all, of(load(x + i)));
    if (i < n) {  // The last vector overlaps the one before, so its repeated lanes are masked out.
      Vector<T> lane;
      for (int k = 0; k < width; ++k) lane[k] = k;
      all = join(all, lane < repeated(T(i + width - n)) ? nothing : of(load(x + n - width)));
    }
    return reduce_lanes<T, width>(all, join);
  }
};

template <class T, class Of, class Join>
OK_INLINE T reduce_chunk(const T* x, int64 n, T neutral, Of of, Join join) {
  return Chains<T, Of, Join>{x, n, neutral, of, join}.from(0);
}

// A bit for each byte of a comparison's result, whose lanes are all ones where it is true.
template <class Mask> OK_INLINE unsigned true_bytes(Mask mask) {
#if defined(__AVX2__)
  return __builtin_ia32_pmovmskb256(Vector<char>(mask));
#elif __clang_major__ >= 15  // NEON has no such instruction, but Clang makes it out of a few
  using Bits = bool __attribute__((ext_vector_type(32)));
  return ok::bit_cast<unsigned>(__builtin_convertvector(Vector<ok::int8>(mask) < 0, Bits));
#else
  const auto words = Vector<uint64>(mask) & 0x8040201008040201;  // byte k keeps its bit k
  unsigned bits = 0;
  for (int k = 0; k < 4; ++k) bits |= unsigned(words[k] * 0x0101010101010101 >> 56) << 8 * k;
  return bits;
#endif
}

// out[i] = f(x[i], more[i]...). `f` takes vectors and scalars, and `out` may be one of the inputs.
template <class T, class F, class... More>
OK_INLINE void map_chunk(T* out, int64 n, F f, const T* x, const More*... more) {
  constexpr int width = lanes<T>;
  if (n < width) {
    OK_SCALAR_LOOP for (int64 i = 0; i < n; ++i) out[i] = f(x[i], more[i]...);
    return;
  }
  // Computing a few elements twice is quicker than a scalar loop for what is left over.
  const Vector<T> last = f(load(x + n - width), load(more + n - width)...);
  OK_SCALAR_LOOP for (int64 i = 0; i < n - width; i += width) {
    store(out + i, f(load(x + i), load(more + i)...));
  }
  store(out + n - width, last);
}

constexpr auto itself = [](auto x) { return x; };
constexpr auto plus = [](auto a, auto b) { return a + b; };
constexpr auto minus = [](auto a, auto b) { return a - b; };
constexpr auto times = [](auto a, auto b) { return a * b; };
constexpr auto larger = [](auto a, auto b) { return a > b ? a : b; };  // b, if either is NaN
constexpr auto smaller = [](auto a, auto b) { return a < b ? a : b; };

// A running total with more precision than T, so that it does not drift.
template <class T> struct Total {
  T value;
  Total operator+(Total other) const { return {value + other.value}; }
  T rounded() const { return value; }
};
template <> struct Total<float> {
  double value;
  Total operator+(Total other) const { return {value + other.value}; }
  double rounded() const { return value; }
};
template <> struct Total<double> {
  double value, lost;  // what rounding has taken from the value
  Total operator+(Total other) const {
    const ok::Pair sum = ok::exact_sum(value, other.value);
    return {sum.high, sum.low + (lost + other.lost)};
  }
  // `lost` is NaN if the value is infinite.
  double rounded() const { return lost == lost ? value + lost : value; }
};

// The sum of `of(x[i])`. No lane adds more than 16 numbers in T before it joins the wider total.
template <class T, class Of> OK_INLINE Total<T> sum_chunk(const T* x, int64 n, Of of) {
  const Chains<T, Of, decltype(plus)> chains = {x, n, 0, of, plus};
  Total<T> total = {};
  int64 step = 0;
  OK_SCALAR_LOOP for (; is_float<T> && step + 16 < chains.steps(); step += 16) {
    total = total + Total<T>{reduce_lanes<T, lanes<T>>(chains.four(step, step + 16), plus)};
  }
  return total + Total<T>{chains.from(step)};
}
