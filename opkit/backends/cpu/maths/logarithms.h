// Logarithms, the inverse hyperbolic functions, and pow. All rest on one series:
// log(1 + f) = 2s + 2s^3/3 + 2s^5/5 + ..., where s = f / (2 + f).

namespace ok {

constexpr double log_term(int k) { return 2.0 / (2 * k + 1); }

// x = 2^n (1 + f), with 1 + f between the square roots of 1/2 and 2.
template <class T> struct Split { T n, f; };
template <class T> OK_INLINE Split<T> split(T x) {
  using F = Format<T>;
  using Bits = typename F::Bits;
  const bool subnormal = x < power_of_two<T>(1 - F::bias);
  const Bits bits = bit_cast<Bits>(subnormal ? x * power_of_two<T>(F::mantissa) : x);
  const Bits exponent = (bits - bit_cast<Bits>(T(0.7071067811865476))) >> F::mantissa;
  const T f = bit_cast<T>(bits - exponent * (Bits(1) << F::mantissa)) - 1;
  return {T(int(exponent) - (subnormal ? F::mantissa : 0)), f};
}

// `result`, unless x is not a positive number, or is infinite: then any logarithm of x.
template <class T> OK_INLINE T with_log_limits(T x, T result) {
  const T special = x == 0 ? -infinity<T> : x < 0 ? nan<T> : x;
  return (x > 0) & (x < infinity<T>) ? result : special;
}

// log(1 + f) - f. As 2s = f - s f, the exact f can lead, and only this correction rounds.
template <class T> OK_INLINE T log_correction(T f, T plus = 0) {
  const T s = f / (2 + f), tail = s * s * series<log_term, 1, by_precision<T>(4, 11)>(s * s);
  return fma(s, tail - f, plus);
}

template <class T> OK_INLINE T log(T x) {
  const auto [n, f] = split(x);
  return with_log_limits(x, fma(n, ln2_high<T>, f + log_correction(f, n * ln2_low<T>)));
}

// The logarithm of a positive, finite number, to some ten bits more than T has.
OK_INLINE Pair long_log(float x) {
  const auto [n, f] = split(x);
  const double s = f / (2.0 + f);
  return {fma(double(n), 0.6931471805599453, s * series<log_term, 0, 6>(s * s)), 0};
}
template <class T> OK_INLINE Pair long_log(T x) {
  const auto [n, f] = split(x);
  const Pair divisor = exact_sum(2, f);
  const double ratio = f / divisor.high;
  const Pair back = Pair{ratio, 0} * divisor;
  const Pair s = {ratio, (f - back.high - back.low) / divisor.high}, square = s * s;
  const Pair two_thirds = {0x1.5555555555555p-1, 0x1.5555555555555p-55};
  const Pair tail = two_thirds + Pair{square.high * series<log_term, 2, 13>(square.high), 0};
  const Pair sum = Pair{2 * s.high, 2 * s.low} + s * square * tail;
  return Pair{n, 0} * Pair{0x1.62e42fefa39efp-1, 0x1.abc9e3b39803fp-56} + sum;
}

// Extra bits make log2(8) and log10(1000) exactly 3. With fma, two floats hold enough of them.
template <class T> OK_INLINE T log_times(T x, Pair factor) {
  if constexpr (has_fma && sizeof(T) == sizeof(float)) {
    const auto [n, f] = split(x);
    const double step = factor.high * 0.6931471805599453;  // from x to 2x
    const T high = factor.high, low = factor.high - high, step_high = step;
    const T rest = fma(log_correction(f), high, fma(f, low, n * T(step - step_high)));
    return with_log_limits(x, fma(n, step_high, fma(f, high, rest)));
  } else {
    const Pair log = long_log(x), product = log * factor;
    const double result = by_precision<T>(log.high * factor.high, product.high + product.low);
    return with_log_limits(x, T(result));
  }
}
template <class T> OK_INLINE T log2(T x) {
  return log_times(x, {0x1.71547652b82fep+0, 0x1.777d0ffda0d24p-56});  // 1 / ln 2
}
template <class T> OK_INLINE T log10(T x) {
  return log_times(x, {0x1.bcb7b1526e50ep-2, 0x1.95355baaafad3p-57});  // 1 / ln 10
}

// log(1 + x) as a T. What rounding the sum has lost of x is put back along the slope.
template <class T, class Wide> OK_INLINE T log1p_as(Wide x) {
  const T sum = T(1 + x), lost = T(x - (Wide(sum) - 1));
  return with_log_limits(sum, log(sum) + lost / sum);
}
template <class T> OK_INLINE T log1p(T x) { return copysign(log1p_as<T>(x), x); }

// Above this, sqrt(x^2 + 1) and sqrt(x^2 - 1) round to x, and the square may overflow.
constexpr double huge = 0x1p28;

// log(x + sqrt(x^2 + 1)). Here and below, log1p is given a sum in which nothing cancels.
template <class T> OK_INLINE T asinh(T x) {
  const double size = abs(x), square = size * size;
  const double above_one = size > huge ? size - 1 : size + square / (1 + sqrt(1 + square));
  return copysign(log1p_as<T>(above_one) + T(size > huge ? 0.6931471805599453 : 0), x);
}

// log(x + sqrt(x^2 - 1))
template <class T> OK_INLINE T acosh(T x) {
  const double t = x - 1.0, above_one = t > huge ? t : t + sqrt(fma(t, t, 2 * t));
  return x < 1 ? nan<T> : log1p_as<T>(above_one) + T(t > huge ? 0.6931471805599453 : 0);
}

// log((1 + x) / (1 - x)) / 2
template <class T> OK_INLINE T atanh(T x) {
  const double size = abs(x);
  return copysign(log1p_as<T>(2 * size / (1 - size)) / 2, x);
}

// pow is exp(y log x). An error in the product grows by as much as the product is large, so the
// logarithm needs extra bits. With fma, a float can keep them in a second float, since
// fma(a, b, -a * b) is just what a product has lost. A vector holds twice as many as of doubles.
struct Floats { float high, low; };

constexpr double ln2 = 0.6931471805599453;
constexpr double log2_term(int k) { return log_term(k) / ln2; }
constexpr double exp2_term(int k) { return k == 0 ? 1 : exp2_term(k - 1) * ln2 / k; }
constexpr Floats in_floats(double x) { return {float(x), float(x - float(x))}; }

// Only the series' terms in s and s^3 are large enough to need both floats.
OK_INLINE Floats long_log2(float x) {
  constexpr Floats a = in_floats(log2_term(0)), b = in_floats(log2_term(1));
  const auto [n, f] = split(x);
  const float divisor = 2 + f, inverse = 1 / divisor, s = f * inverse;
  const float s_low = fma(-s, (2 - divisor) + f, fma(-s, divisor, f)) * inverse;
  const float square = s * s, cube = square * s;
  const float cube_low = fma(fma(s, s, -square), s, fma(square, s, -cube));
  const float first = s * a.high, sum = fma(cube, b.high, first);
  float low = fma(s, a.high, -first) + fma(cube, b.high, first - sum);
  low = fma(cube, fma(square, series<log2_term, 2, 5>(square), b.low), low);
  low = fma(s_low, fma(square, a.high, a.high), fma(s, a.low, fma(cube_low, b.high, low)));
  const float high = with_log_limits(x, n) + sum;
  return {high, ((n - high) + sum) + low};
}

// 2^(y log). The error before the last rounding is under half a step, so 3^2 is exactly 9.
OK_INLINE float exp2_of_product(float y, Floats log) {
  constexpr Floats a = in_floats(exp2_term(1));
  const auto [whole, n] = nearest_whole(within(y * log.high, -160.0f, 160.0f), 1.0f);
  const float rough = fma(y, log.high, -n), r = fma(y, log.low, rough);
  const float r_low = fma(y, log.low, rough - r), sum = fma(r, a.high, 1.0f);
  const float low = fma(r_low, a.high, fma(r, a.high, 1 - sum));
  const float found = sum + fma(r, fma(r, series<exp2_term, 2, 8>(r), a.low), low);
  return n == 160 ? infinity<float> : n == -160 ? 0 : scaled(found, whole);
}

// For x >= 0.
template <class T> OK_INLINE T positive_power(T x, T y) {
  if constexpr (has_fma && sizeof(T) == sizeof(float)) return exp2_of_product(y, long_log2(x));
  Pair log = long_log(x);
  log.high = with_log_limits(double(x), log.high);
  const Pair product = log * Pair{y, 0};
  constexpr double limit = exp_limit<T>;
  const auto [n, r] = reduce(within(product.high, -limit, limit));
  if constexpr (sizeof(T) == sizeof(float)) {
    return T(series<exp_term, 0, 8>(r) * power_of_two<double>(n));
  } else {
    return scaled(exp_series<0>(abs(product.high) < limit ? r + product.low : r), n);
  }
}

// By repeated squaring, wrapping on overflow. A negative power truncates to 0, unless of 1 or -1.
template <class T> OK_INLINE T integer_power(T base, T exponent) {
  if (exponent < 0) return abs(base) != 1 ? 0 : exponent & 1 ? base : 1;
  uint64 result = 1, square = base;
  for (int64 rest = exponent; rest != 0; rest >>= 1, square *= square) {
    result *= rest & 1 ? square : 1;
  }
  return T(result);
}

template <class T> OK_INLINE T pow(T x, T y) {
  if constexpr (is_integer<T>) {
    return integer_power(x, y);
  } else {
    const bool is_whole = trunc(y) == y, is_odd = is_whole & (trunc(y / 2) != y / 2);
    const T found = positive_power(abs(x), y), size = abs(x) == 1 ? 1 : found;
    const bool is_complex = (x < 0) & (x > -infinity<T>) & !is_whole;
    return y == 0 ? 1 : is_complex ? nan<T> : is_odd ? copysign(size, x) : size;
  }
}

}  // namespace ok
