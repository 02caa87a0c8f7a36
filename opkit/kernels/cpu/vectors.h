// Vectors of N lanes, loaded at any stride. Arithmetic and `? :` work on all their lanes at once.
// Both compilers have such types, and split or join them to suit the processor.

#include "cpu/hints.h"

// 32 bytes on every processor, so that the order of a sum does not depend on the machine.
template <class T> constexpr int lanes = 32 / sizeof(T);

// On Arm such a vector takes two of NEON's 32 registers. That is as much room as AVX's 16 have, but
// NEON's arithmetic cannot read an operand from memory, so fewer are left for running results.
#if defined(__aarch64__)
constexpr bool is_neon = true;
#else
constexpr bool is_neon = false;
#endif

template <class T, int N> struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = lanes<T>> using Vector = typename VectorOf<T, N>::type;

// The type in which arithmetic on T is done: float for the 16-bit floats, and otherwise T.
template <class T> using Widened = decltype(ok::widen(T()));

template <int N, class T> OK_INLINE Vector<T, N> repeated(T x) {
  Vector<T, N> vector;
  for (int lane = 0; lane < N; ++lane) vector[lane] = x;
  return vector;
}
template <class T> OK_INLINE Vector<T> repeated(T x) { return x - Vector<T>{}; }

// A copy of a known size becomes one instruction, and needs no alignment.
template <int N, class T> OK_INLINE Vector<T, N> load(const T* x) {
  Vector<T, N> vector;
  __builtin_memcpy(&vector, x, sizeof vector);
  return vector;
}
template <class T> OK_INLINE Vector<T> load(const T* x) { return load<lanes<T>>(x); }
template <class V, class T> OK_INLINE void store(T* out, V vector) {
  __builtin_memcpy(out, &vector, sizeof vector);
}

// N elements, `step` apart. Steps of 1, -1 and 2 are given as Step, and need no scalar loads.
constexpr int any_step = 1 << 30;
template <int N, int Step, class T>
OK_INLINE Vector<Widened<T>, N> load_every(const T* x, int64 step) {
  constexpr bool is_plain = __is_same(T, Widened<T>);
  if constexpr (is_plain && Step == 1) {
    return load<N>(x);
  } else if constexpr (is_plain && Step == -1 && N == 8) {
    const auto a = load<8>(x - 7);
    return Vector<T, 8>{a[7], a[6], a[5], a[4], a[3], a[2], a[1], a[0]};
  } else if constexpr (is_plain && Step == 2 && N == 8) {
    const auto a = load<8>(x), b = load<8>(x + 7);  // x[15] may not exist
    return Vector<T, 8>{a[0], a[2], a[4], a[6], b[1], b[3], b[5], b[7]};
  } else {
    Vector<Widened<T>, N> vector;
    for (int lane = 0; lane < N; ++lane)
      vector[lane] = ok::widen(x[lane * (Step == any_step ? step : Step)]);
    return vector;
  }
}

template <int N, class T> OK_INLINE void store_narrowed(T* out, Vector<Widened<T>, N> vector) {
  if constexpr (__is_same(T, Widened<T>)) store(out, vector);
  else
    for (int lane = 0; lane < N; ++lane) out[lane] = ok::to<T>(vector[lane]);
}

// a * b + c. The compiler may fuse only where the source says so.
template <class V> OK_INLINE V multiply_add(V a, V b, V c) {
#if __clang_major__ >= 17
  if constexpr (ok::has_fma) return __builtin_elementwise_fma(a, b, c);
#endif
  V result;
  for (int lane = 0; lane < int(sizeof a / sizeof a[0]); ++lane)
    result[lane] = ok::fma(a[lane], b[lane], c[lane]);
  return result;
}

// Calls `body` with the start of each block of N from `begin` to `end`, which is N or more. The
// last block overlaps the one before: doing a few elements twice is faster than doing the rest one
// by one.
template <int N, class Body> OK_INLINE void in_blocks_of(int64 begin, int64 end, Body body) {
  for (int64 i = begin; i < end; i += N) body(least(i, end - N));
}

// A number that a lambda can take and still use as a template argument.
template <int N> struct Count {
  constexpr operator int() const { return N; }
};
