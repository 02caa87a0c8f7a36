// The largest and smallest elements, and where they are, as operations for fold.h.
//
// There is only a maximum. Flipping a float's sign, or all the bits of an integer, reverses the
// order, so a minimum is the maximum of flipped elements, flipped back. Flipping the top bit alone
// likewise lets uint8 stand in for int8. What is flipped is a run-time value.

#include "cpu/fold.h"

template <class T> struct BitsOf { using type = T; };
template <> struct BitsOf<float> { using type = ok::int32; };
template <> struct BitsOf<double> { using type = int64; };

template <class T> struct Largest : Basic<T> {
  using Partial = T;
  using Bits = typename BitsOf<T>::type;
  static constexpr bool reads_integers = false;
  Bits flip;
  Largest(int64 flip, double) : flip(Bits(flip)) {}

  T key(T x) const { return ok::bit_cast<T>(Bits(ok::bit_cast<Bits>(x) ^ flip)); }
  Vector<T> key(Vector<T> x) const { return Vector<T>(Vector<Bits>(x) ^ flip); }
  auto keys() const { return [*this](auto x) { return key(x); }; }

  // The processor's maximum drops a NaN in `a`. A true comparison is all ones, which is a NaN too.
  static constexpr auto larger_or_nan = [](auto a, auto b) {
    using V = decltype(a);
    if constexpr (!is_float<T>) return larger(a, b);
    else if constexpr (sizeof(V) == sizeof(T)) return ok::bit_cast<T>(ok::bit_cast<Bits>(larger(a, b)) | -Bits(a != a));
    else return V(decltype(a != a)(larger(a, b)) | (a != a));
  };

  static T lowest() {
    if constexpr (is_float<T>) return -ok::infinity<T>;
    else return T(-1) > 0 ? 0 : T(1ULL << (8 * sizeof(T) - 1));
  }
  T start() const { return lowest(); }
  T join(T a, T b) const { return ok::maximum(a, b); }
  T of_run(const T* x, int64 n) const { return fold_run(x, n, lowest(), keys(), larger_or_nan); }

  void add_run(T& best, const T* x, int64 n, int64, int64) const { best = join(best, of_run(x, n)); }

  template <int lines> void add_lines(T* best, const T* x, int64 gap, int64 n, int64, int64) const {
    const auto of = keys();
    OK_VECTOR_LOOP for (int64 j = 0; j < n; ++j) {
      best[j] = larger_or_nan(best[j], fold_column<lines>(x + j, gap, of, larger_or_nan));
    }
  }

  T first(T best, int64) const { return best == best ? key(best) : ok::abs(best); }
};

// NaN beats every number, and among equals the first wins.
template <class T> struct LargestAndWhere : Largest<T> {
  using Values = Largest<T>;
  using Values::Values, Values::key;
  using Second = int64;
  struct Partial { T value; int64 position; };
  static constexpr bool has_second = true, has_position = true;

  static bool beats(T a, T b) { return !(a <= b) & (b == b); }

  // So far on that it loses even to an element of the same value.
  Partial start() const { return {Values::lowest(), 1LL << 62}; }

  // Memory's order may not be that of the positions, so "the first" has to be spelled out.
  Partial join(Partial a, Partial b) const {
    const bool wins = beats(b.value, a.value) | (!beats(a.value, b.value) & (b.position < a.position));
    return {wins ? b.value : a.value, wins ? b.position : a.position};
  }

  // Carrying positions through the vector loop would slow it. Few runs hold a new maximum, so those
  // are searched afterwards, while they are still in the cache.
  void add_run(Partial& best, const T* x, int64 n, int64 position, int64 step) const {
    const T top = Values::of_run(x, n);
    if (join(best, {top, position}).position != position) return;
    const int64 i = find(x, n, top);
    best = join(best, {key(x[i]), position + i * step});
  }

  int64 find(const T* x, int64 n, T top) const {
    const auto matches = [&](auto value) { return (value == top) | (value != value); };
    int64 i = 0;
    OK_SCALAR_LOOP for (; i + lanes<T> <= n; i += lanes<T>) {
      const auto words = Vector<int64>(matches(key(load(x + i))));
      if (words[0] | words[1] | words[2] | words[3]) break;
    }
    OK_SCALAR_LOOP while (!matches(key(x[i]))) ++i;
    return i;
  }

  template <int lines>
  void add_lines(Partial* best, const T* x, int64 gap, int64 n, int64 position, int64 step) const {
    // Line numbers are as wide as the values, so that one comparison chooses both.
    T tops[most_columns];
    typename Values::Bits winners[most_columns];
    const Values values = *this;
    OK_VECTOR_LOOP for (int64 j = 0; j < n; ++j) {
      T top = values.key(x[j]);
      typename Values::Bits winner = 0;
      _Pragma("GCC unroll 8") for (int k = 1; k < lines; ++k) {
        const T value = values.key(x[k * gap + j]);
        const bool wins = beats(value, top);
        top = wins ? value : top, winner = wins ? k : winner;
      }
      tops[j] = top, winners[j] = winner;
    }
    OK_SCALAR_LOOP for (int64 j = 0; j < n; ++j) {
      best[j] = join(best[j], {tops[j], position + winners[j] * step});
    }
  }

  T first(Partial best, int64) const { return key(best.value); }
  int64 second(Partial best, int64) const { return best.position; }
};
