// Sums, means, products and `any`, as operations for reduce.h.

#include "aten/reduce/reduce.h"

template <class T> struct Sum : Basic<T> {
  using Partial = Total<T>;
  static constexpr bool can_overflow = is_float<T>, has_wider_type = sizeof(T) < sizeof(double);
  double divisor;     // a mean's
  double shrink = 1;  // a power of 2, so it is exact, that keeps a mean's sum of doubles in range
  Sum(int64, double divisor) : divisor(divisor) {
    while (!has_wider_type && divisor * shrink > 1) shrink /= 2;
  }

  Partial start() const { return {}; }
  Partial join(Partial a, Partial b) const { return a + b; }

  void add_run(Partial& total, const T* x, int64 n, int64, int64) const {
    total = total + sum_run(x, n, itself);
  }

  template <int lines>
  void add_lines(Partial* totals, const T* x, int64 gap, int64 n, int64, int64) const {
    OK_VECTOR_LOOP_BY_8 for (int64 j = 0; j < n; ++j) {
      totals[j] = totals[j] + Partial{reduce_column<lines>(x + j, gap, itself, plus)};
    }
  }

  bool is_finite(Partial total) const { return ok::abs(total.value) < ok::infinity<double>; }

  static Partial scaled(Partial total, double factor) {
    if constexpr (has_wider_type) return total;
    else return {total.value * factor, total.lost * factor};
  }
  Partial shrunk(Partial total) const { return scaled(total, shrink); }

  template <class Each> Partial carefully(Each each) const {
    constexpr double small = has_wider_type ? 1 : 0x1p-64;
    Partial total = {};
    each([&](T x) { total = total + Partial{x * small}; });
    return scaled(total, shrink / small);
  }

  // Divided while still wide: the sum of a few float16s may be too large for one.
  T first(Partial total, int64) const {
    if constexpr (is_float<T>) return T(total.rounded() / (divisor * shrink));
    else return total.rounded();
  }
};

template <class T> struct Product : Basic<T> {
  using Partial = T;
  static constexpr bool can_overflow = is_float<T>;  // one lane may hold all the large factors
  Product(int64, double) {}

  T start() const { return 1; }
  T join(T a, T b) const { return a * b; }

  void add_run(T& product, const T* x, int64 n, int64, int64) const {
    product *= reduce_run(x, n, T(1), itself, times);
  }

  template <int lines>
  void add_lines(T* products, const T* x, int64 gap, int64 n, int64, int64) const {
    OK_VECTOR_LOOP for (int64 j = 0; j < n; ++j) {
      products[j] *= reduce_column<lines>(x + j, gap, itself, times);
    }
  }

  bool is_finite(T product) const { return ok::abs(product) < ok::infinity<T>; }

  template <class Each> T carefully(Each each) const {
    double product = 1;
    each([&](T x) { product *= x; });
    return T(product);
  }

  T first(T product, int64) const { return product; }
};

// A sum or a product of floats, whose input is integers.
template <class Op> struct OfIntegers : Op {
  using Op::Op;
  static constexpr bool reads_integers = true;
};

// A number is true if any of its bits is set, other than a float's sign. So T is an integer of the
// same size, and the bits are simply ORed together.
template <class T> struct Any : Basic<T> {
  using Partial = T;
  using Result = ok::uint8;
  static constexpr bool reads_integers = false;
  static constexpr int run_bytes = 1 << 15;  // it stops after the run that settles it
  static constexpr auto either = [](auto a, auto b) { return a | b; };
  T mask;
  Any(int64 mask, double) : mask(T(mask)) {}

  T start() const { return 0; }
  T join(T a, T b) const { return a | b; }
  bool is_settled(T bits) const { return bits & mask; }

  void add_run(T& bits, const T* x, int64 n, int64, int64) const {
    bits |= reduce_run(x, n, T(0), itself, either);
  }

  template <int lines> void add_lines(T* bits, const T* x, int64 gap, int64 n, int64, int64) const {
    OK_VECTOR_LOOP for (int64 j = 0; j < n; ++j) {
      bits[j] |= reduce_column<lines>(x + j, gap, itself, either);
    }
  }

  Result first(T bits, int64) const { return (bits & mask) != 0; }
};
