// A pack is N numbers in one vector register. Arithmetic and `? :` work on all its lanes at once.
// Both compilers have such types, and split or join them to suit the processor.

template <class T, int N> struct PackOf { typedef T type __attribute__((vector_size(N * sizeof(T)))); };
template <class T, int N> using Pack = typename PackOf<T, N>::type;

// What arithmetic on a stored type is done in: float for the 16-bit floats.
template <class T> using Widened = decltype(ok::widen(T()));

template <class T> OK_INLINE T lesser(T a, T b) { return b < a ? b : a; }
template <class T> OK_INLINE T greater(T a, T b) { return b > a ? b : a; }

template <int N, class T> OK_INLINE Pack<T, N> splat(T x) {
  Pack<T, N> pack;
  for (int lane = 0; lane < N; ++lane) pack[lane] = x;
  return pack;
}

// A copy of a known size becomes one instruction, and needs no alignment.
template <int N, class T> OK_INLINE Pack<T, N> load_pack(const T* x) {
  Pack<T, N> pack;
  __builtin_memcpy(&pack, x, sizeof pack);
  return pack;
}
template <class P, class T> OK_INLINE void store_pack(T* out, P pack) {
  __builtin_memcpy(out, &pack, sizeof pack);
}

// N elements, `step` apart. Steps of 1, -1 and 2 are given as Step, and need no scalar loads.
constexpr int any_step = 1 << 30;
template <int N, int Step, class T>
OK_INLINE Pack<Widened<T>, N> load_every(const T* x, ok::int64 step) {
  constexpr bool is_plain = __is_same(T, Widened<T>);
  if constexpr (is_plain && Step == 1) {
    return load_pack<N>(x);
  } else if constexpr (is_plain && Step == -1 && N == 8) {
    const auto a = load_pack<8>(x - 7);
    return Pack<T, 8>{a[7], a[6], a[5], a[4], a[3], a[2], a[1], a[0]};
  } else if constexpr (is_plain && Step == 2 && N == 8) {
    const auto a = load_pack<8>(x), b = load_pack<8>(x + 7);  // x[15] may not exist
    return Pack<T, 8>{a[0], a[2], a[4], a[6], b[1], b[3], b[5], b[7]};
  } else {
    Pack<Widened<T>, N> pack;
    for (int lane = 0; lane < N; ++lane) pack[lane] = ok::widen(x[lane * (Step == any_step ? step : Step)]);
    return pack;
  }
}

template <int N, class T> OK_INLINE void store_narrowed(T* out, Pack<Widened<T>, N> pack) {
  if constexpr (__is_same(T, Widened<T>)) store_pack(out, pack);
  else for (int lane = 0; lane < N; ++lane) out[lane] = ok::to<T>(pack[lane]);
}

// a * b + c. The compiler may fuse only where the source says so.
template <class P> OK_INLINE P multiply_add(P a, P b, P c) {
  P result;
  for (int lane = 0; lane < int(sizeof a / sizeof a[0]); ++lane) result[lane] = ok::fma(a[lane], b[lane], c[lane]);
  return result;
}

// Call `body` for each run of N in [begin, end), which must hold one. The last run steps back over
// the one before it: doing a few elements twice is faster than doing the rest one by one.
template <int N, class Body> OK_INLINE void in_runs_of(ok::int64 begin, ok::int64 end, Body body) {
  for (ok::int64 i = begin; i < end; i += N) body(lesser(i, end - N));
}

// A number that a lambda can take and still use as a template argument.
template <int N> struct Count { constexpr operator int() const { return N; } };

#define OK_METHOD __attribute__((always_inline))  // OK_INLINE, for a method or a lambda

// For a short loop, where preparing to unroll it would take longer than running it.
#if defined(__clang__)
#define OK_ROLLED _Pragma("clang loop vectorize(disable) unroll(disable)")
#else
#define OK_ROLLED
#endif
