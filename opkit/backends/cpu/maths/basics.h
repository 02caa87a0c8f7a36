// What the maths is built from: the parts of a float, polynomials, and numbers of twice the length.

namespace ok {

template <class T> struct Format;
template <> struct Format<float> {
  using Bits = int32;
  static constexpr int mantissa = 23, bias = 127;
};
template <> struct Format<double> {
  using Bits = int64;
  static constexpr int mantissa = 52, bias = 1023;
};

template <class T> constexpr bool is_integer = T(0.5) != 0.5;

// A constant that depends on the precision, such as how many terms a series needs.
template <class T, class U> constexpr U by_precision(U for_float, U for_double) {
  return sizeof(T) == sizeof(float) ? for_float : for_double;
}

// Some functions have a short method for ordinary arguments and a long one for the rest. A vector
// loop with both would pay for both at every element. So such a function asks its `path` whether
// to take the short one, and a generated loop tries a block on the Quick path before it chooses.
// An ordinary element takes the short method on either path, so its neighbours cannot change it.
struct Careful {
  bool is_short(bool is_ordinary) const { return is_ordinary; }
};
struct Quick {
  int& misfits;  // not 0 once the short method has been given an argument that it cannot take
  bool is_short(bool is_ordinary) const {
    misfits |= is_ordinary ? 0 : -1;
    return true;
  }
};

// 2^n, which must be a normal number.
template <class T> OK_INLINE T power_of_two(int n) {
  using F = Format<T>;
  return bit_cast<T>(typename F::Bits(n + F::bias) << F::mantissa);
}

// The n with 2^n <= size < 2^(n+1). It is -1023 for 0 and subnormals, 1024 for infinity and NaN.
OK_INLINE int exponent_of(double size) { return int(bit_cast<int64>(size) >> 52 & 0x7ff) - 1023; }

// The whole number nearest to a b, as an int and as a T. It must be well below 2^mantissa.
template <class T> struct Whole { int integer; T value; };
template <class T> OK_INLINE Whole<T> nearest_whole(T a, T b) {
  using Bits = typename Format<T>::Bits;
  // Adding a number this large leaves no bits for a fraction, so the sum's low bits are the answer.
  constexpr T shift = T(3LL << (Format<T>::mantissa - 1));
  const T shifted = fma(a, b, shift);
  return {int(bit_cast<Bits>(shifted) - bit_cast<Bits>(shift)), shifted - shift};
}

constexpr double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

// term(first) + term(first + 1) x + ... + term(last) x^(last - first), by Horner's rule.
template <auto term, int first, int last, class T> OK_INLINE T series(T x) {
  constexpr T coefficient = term(first);
  if constexpr (first == last) return coefficient;
  else return fma(series<term, first + 1, last>(x), x, coefficient);
}

// table[first] + table[first + 2] z + table[first + 4] z^2 + ...
template <int first, class T, int count> OK_INLINE T every_other(const T (&table)[count], T z) {
  if constexpr (first + 2 >= count) return table[first];
  else return fma(every_other<first + 2>(table, z), z, table[first]);
}

// With coefficients from a table. Each step of Horner's rule waits for the one before, so the odd
// and the even terms are two chains, which the processor works on at once.
template <class T, int count> OK_INLINE T polynomial(const T (&table)[count], T x) {
  return fma(every_other<1>(table, x * x), x, every_other<0>(table, x * x));
}

// high + low, where low is what rounding to a double would lose: about 106 bits in all.
struct Pair { double high, low; };

OK_INLINE Pair exact_sum(double a, double b) {
  const double sum = a + b, from_b = sum - a;
  return {sum, (a - (sum - from_b)) + (b - from_b)};
}

OK_INLINE Pair exact_product(double a, double b) {
  const double product = a * b;
  if (has_fma) return {product, fma(a, b, -product)};
  // Halves are short enough to multiply without rounding.
  const auto half = [](double x) { return bit_cast<double>(bit_cast<int64>(x) & -(1LL << 27)); };
  const double a1 = half(a), a2 = a - a1, b1 = half(b), b2 = b - b1;
  return {product, a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2};
}

OK_INLINE Pair operator+(Pair a, Pair b) {
  const Pair sum = exact_sum(a.high, b.high);
  return {sum.high, sum.low + (a.low + b.low)};
}

OK_INLINE Pair operator*(Pair a, Pair b) {
  const Pair product = exact_product(a.high, b.high);
  return {product.high, product.low + fma(a.high, b.low, a.low * b.high)};
}

}  // namespace ok
