// exp, and what is made from it. The coefficients are those of its Taylor series.

namespace ok {

// ln 2 in two parts, the first so short that multiplying it by an exponent is exact.
template <class T> constexpr T ln2_high = by_precision<T>(0x1.62ep-1, 0x1.62e42feep-1);
template <class T> constexpr T ln2_low = by_precision<T>(0x1.0bfbe8p-15, 0x1.a39ef35793c76p-33);

constexpr double exp_term(int k) { return 1 / factorial(k); }

// 1/k! + r/(k+1)! + r^2/(k+2)! + ...
template <int k, class T> OK_INLINE T exp_series(T r) {
  return series<exp_term, k, by_precision<T>(7, 13)>(r);
}

// x = n ln 2 + r, with r so small that a short series gives exp(r).
template <class T> struct Reduced { int n; T r; };
template <class T> OK_INLINE Reduced<T> reduce(T x) {
  const auto [whole, n] = nearest_whole(x, T(1.4426950408889634));
  return {whole, fma(n, -ln2_low<T>, fma(n, -ln2_high<T>, x))};
}

// Written so that NaN passes through.
template <class T> OK_INLINE T within(T x, T lowest, T highest) {
  x = x > highest ? highest : x;
  return x < lowest ? lowest : x;
}

// 2^n may not be a normal number, but its two halves are.
template <class T> OK_INLINE T scaled(T x, int n) {
  return x * power_of_two<T>(n >> 1) * power_of_two<T>(n - (n >> 1));
}

template <class T> constexpr T exp_limit = by_precision<T>(104, 746);  // beyond it, 0 or infinite

template <class T> OK_INLINE T exp(T x) {
  const auto [n, r] = reduce(within(x, -exp_limit<T>, exp_limit<T>));
  return scaled(exp_series<0>(r), n);
}

// The same for x <= 0, in fewer steps: nothing can overflow.
template <class T> OK_INLINE T exp_of_negative(T x) {
  const auto [n, r] = reduce(x < -exp_limit<T> ? -exp_limit<T> : x);
  return exp_series<0>(r) * power_of_two<T>(n + 64) * T(0x1p-64);
}

// 1 / (1 + exp(-x)). As it stands, that would overflow where the result is subnormal.
template <class T> OK_INLINE T sigmoid(T x) {
  const T small = exp_of_negative(-abs(x)), top = x < 0 ? small : 1;
  const T ratio = top / (1 + small);
  // Rounding the sum costs up to 1 ULP. What the division leaves over wins it back.
  const T left_over = fma(-ratio, small, top - ratio);
  return fma(left_over, fma(small, T(-0.5), T(1)), ratio);
}

// (exp(x) - 1) / 2, to the precision of T. The half keeps it finite for as long as sinh is.
template <class T, class Wide> OK_INLINE Wide half_expm1(Wide x) {
  const auto [n, r] = reduce(within(x, Wide(-40), by_precision<Wide, Wide>(89.5, 710.6)));
  // Leaving the 1 out of the series avoids the cancellation that subtracting would bring near 0.
  const Wide grown = fma(r * r, series<exp_term, 2, by_precision<T>(8, 14)>(r), r);
  const Wide quarter = power_of_two<Wide>(n - 2);
  return 2 * fma(quarter, grown, quarter - Wide(0.25));
}

// Below this, functions with the slope 1 at 0 round to x. Halving it could lose a subnormal's bits.
constexpr double tiny = 0x1p-60;

template <class T> OK_INLINE T expm1(T x) {
  const T result = 2 * half_expm1<T>(x);
  return abs(x) < T(tiny) ? x : result;
}

// sinh and cosh work in double, where their sums cost a float nothing in accuracy.
template <class T> OK_INLINE T sinh(T x) {
  const double half = half_expm1<T, double>(abs(x)), finite = half > 1e20 ? 1e20 : half;
  const T result = T(half + finite / (2 * finite + 1));
  return abs(x) < T(tiny) ? x : copysign(result, x);
}

template <class T> OK_INLINE T cosh(T x) {
  const double half = half_expm1<T, double>(abs(x)) + 0.5;
  return T(half + 0.25 / half);
}

template <class T> OK_INLINE T tanh(T x) {
  const T size = abs(x);
  const auto [n, r] = reduce(2 * (size > 20 ? T(20) : size));
  // exp(2|x|) - 1, as in half_expm1.
  const T scale = power_of_two<T>(n);
  const T grown = fma(scale, fma(r * r, exp_series<2>(r), r), scale - 1);
  const T ratio = grown / (grown + 2), half = grown / 2;
  // The ratio is tanh. So is half - half * ratio, which near 0 shrinks the ratio's rounding errors.
  return copysign(grown < 1 ? fma(-half, ratio, half) : ratio, x);
}

}  // namespace ok
