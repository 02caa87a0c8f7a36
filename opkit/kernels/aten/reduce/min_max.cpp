// The largest and smallest elements, and where they are, as operations for reduce.h.
//
// There is only a maximum. Flipping a float's sign, or all the bits of an integer, reverses the
// order, so a minimum is the maximum of flipped elements, flipped back. Flipping the top bit alone
// likewise lets uint8 stand in for int8. What is flipped is a run-time value.

#include "aten/reduce/reduce.h"

// The integer of T's size, and the largest type of T's kind.
template <class T> struct Kin { using Bits = T; using Widest = int64; };
template <> struct Kin<float> { using Bits = ok::int32; using Widest = double; };
template <> struct Kin<double> { using Bits = int64; using Widest = double; };

template <class T> struct Largest : Basic<T> {
  using Partial = T;
  using Bits = typename Kin<T>::Bits;
  static constexpr bool reads_integers = false;
  Bits flip;
  Largest(int64 flip, double) : flip(Bits(flip)) {}

  T key(T x) const { return ok::bit_cast<T>(Bits(ok::bit_cast<Bits>(x) ^ flip)); }
  Vector<T> key(Vector<T> x) const { return Vector<T>(Vector<Bits>(x) ^ flip); }
  auto keys() const { return [*this](auto x) { return key(x); }; }

  // The processor's maximum drops a NaN in `a`. A true comparison is all ones, which is a NaN too.
  static constexpr auto larger_or_nan = [](auto a, auto b) {
    using V = decltype(a);
    const V most = larger(a, b);
    if constexpr (!is_float<T>) return most;
    else if constexpr (sizeof(V) > sizeof(T)) return V(decltype(a != a)(most) | (a != a));
    else return ok::bit_cast<T>(ok::bit_cast<Bits>(most) | -Bits(a != a));
  };

  static T lowest() {
    if constexpr (is_float<T>) return -ok::infinity<T>;
    else return T(-1) > 0 ? 0 : T(1ULL << (8 * sizeof(T) - 1));
  }
  T start() const { return lowest(); }
  T join(T a, T b) const { return ok::maximum(a, b); }
  T of_run(const T* x, int64 n) const { return reduce_run(x, n, lowest(), keys(), larger_or_nan); }

  void add_run(T& best, const T* x, int64 n, int64, int64) const {
    best = join(best, of_run(x, n));
  }

  template <int lines> void add_lines(T* best, const T* x, int64 gap, int64 n, int64, int64) const {
    const auto of = keys();
    OK_VECTOR_LOOP for (int64 j = 0; j < n; ++j) {
      best[j] = larger_or_nan(best[j], reduce_column<lines>(x + j, gap, of, larger_or_nan));
    }
  }

  T first(T best, int64) const { return best == best ? key(best) : ok::abs(best); }
};

// NaN beats every number, and among equals the first wins.
template <class T> struct LargestAndWhere : Largest<T> {
  using Values = Largest<T>;
  using Values::Values, Values::key;
  using Bits = typename Values::Bits;
  using Second = int64;
  // The value is as wide as the position, so that one comparison of vectors chooses both.
  struct Partial { typename Kin<T>::Widest value; int64 position; };
  static constexpr int width = lanes<T>, block = 4 * width;
  static constexpr int run_bytes = 1 << 15;  // so that a byte can number its blocks
  static constexpr bool has_second = true, has_position = true;

  template <class U> static bool beats(U a, U b) { return !(a <= b) & (b == b); }

  // So far on that it loses even to an element of the same value.
  Partial start() const { return {Values::lowest(), 1LL << 62}; }

  // Elements do not come in the order of their positions, so "the first" has to be spelled out.
  Partial join(Partial a, Partial b) const {
    const bool is_earlier = b.position < a.position;
    const bool wins = beats(b.value, a.value) | (!beats(a.value, b.value) & is_earlier);
    return {wins ? b.value : a.value, wins ? b.position : a.position};
  }

  // Carrying a position for each element would slow the loop. Each lane notes only the block in
  // which it last rose, and the winning block is searched afterwards.
  void add_run(Partial& best, const T* x, int64 n, int64 position, int64 step) const {
    int64 begin = 0;
    T top;
    if (n < 2 * block) {
      top = Values::of_run(x, n);
    } else {
      const auto start_of = [n](int64 number) { return least(number * block, n - block); };
      Vector<T> tops = repeated(Values::lowest());
      Vector<Bits> leaders = {}, number = {}, nans = {};
      OK_SCALAR_LOOP for (int64 k = 0; k * block < n; ++k, number += 1) {
        const auto part = [&](int i) { return key(load(x + start_of(k) + i * width)); };
        const Vector<T> a = part(0), b = part(1), c = part(2), d = part(3);
        const Vector<T> most = larger(larger(a, b), larger(c, d));
        nans |= Vector<Bits>(((a != a) | (b != b)) | ((c != c) | (d != d)));
        leaders = most > tops ? number : leaders;
        tops = larger(tops, most);
      }
      top = reduce_lanes<T, width>(tops, larger);
      if constexpr (is_float<T>) top = true_bytes(nans) ? ok::nan<T> : top;
      if (beats<decltype(best.value)>(best.value, top)) return;
      if (top == top) {
        const Vector<Bits> candidates = tops == top ? leaders : number - 1;
        begin = start_of(reduce_lanes<Bits, width>(candidates, smaller)), n = block;
      }
    }
    const int64 i = begin + find(x + begin, n, key(top));
    best = join(best, {key(x[i]), position + i * step});
  }

  // The first element that is `wanted`, or a NaN.
  static int64 find(const T* x, int64 n, T wanted) {
    int64 first = 0;
    if (n < width || wanted != wanted) {
      OK_SCALAR_LOOP while (x[first] != wanted && x[first] == x[first]) ++first;
      return first;
    }
    // Backwards and to the very start, since a wrong guess of where to stop would cost more.
    const auto matches = [&](int64 i) { return true_bytes(load(x + i) == wanted); };
    OK_SCALAR_LOOP for (int64 i = n - width; i > 0; i -= width) first = matches(i) ? i : first;
    first = matches(0) ? 0 : first;
    return first + __builtin_ctz(matches(first)) / sizeof(T);
  }

  template <int lines>
  void add_lines(Partial* best, const T* x, int64 gap, int64 n, int64 position, int64 step) const {
    T tops[most_columns];
    Bits leaders[most_columns];
    const Values values = *this;
    OK_VECTOR_LOOP for (int64 j = 0; j < n; ++j) {
      T top = values.key(x[j]);
      Bits leader = 0;
      _Pragma("GCC unroll 8") for (int k = 1; k < lines; ++k) {
        const T value = values.key(x[k * gap + j]);
        const bool leads = beats(value, top);
        top = leads ? value : top, leader = leads ? k : leader;
      }
      tops[j] = top, leaders[j] = leader;
    }
    OK_VECTOR_LOOP for (int64 j = 0; j < n; ++j) {
      best[j] = join(best[j], {tops[j], position + leaders[j] * step});
    }
  }

  T first(Partial best, int64) const { return key(T(best.value)); }
  int64 second(Partial best, int64) const { return best.position; }
};
