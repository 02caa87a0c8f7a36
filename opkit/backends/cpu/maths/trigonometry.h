// sin, cos, tan and their inverses, from Taylor series.

namespace ok {

constexpr Pair half_pi = {0x1.921fb54442d18p+0, 0x1.1a62633145c07p-54};

// 2/pi in base 2^26. Digit k, from -4 up, is worth 2^(-26 (k + 1)).
constexpr double two_over_pi_digits[] = {
    0, 0, 0, 0, 0x28be60d, 0x2e4e441, 0x14a7f09, 0x357d1f5, 0x0d37703, 0x1b62959, 0x24f10e4,
    0x041fe51, 0x18eaf7a, 0x3bc561b, 0x1c91b8e, 0x2424dd2, 0x3801924, 0x2eea09d, 0x064873f,
    0x21deb1c, 0x2c4a69c, 0x3ee8823, 0x17d4bae, 0x34484e9, 0x271c09a, 0x345f7e4, 0x04e6475,
    0x2398353, 0x0e7d272, 0x045f8bb, 0x37e4a0e, 0x31ff897, 0x3ff7816, 0x180fef2, 0x3c462d6,
    0x20a6d1f, 0x1b4d9fb, 0x0f27cb0, 0x26dd3d1, 0x23f669e, 0x17fa8b5, 0x3527bac, 0x1faf97c,
    0x17b3d07, 0x0e7de29, 0x1292ea6, 0x2fed7ec, 0x11f8d5d, 0x021580c,
};
OK_INLINE double digit(int k) { return two_over_pi_digits[k + 4]; }

// size = (quadrant + 4n) pi/2 + r, with |r| about pi/4 at most.
template <class T> struct Turned { int quadrant; T r; };

// The short method (of Cody and Waite) subtracts a multiple of pi/2, which it knows to three times
// the length of T. It needs fma, so that the products are not rounded.
template <class T> OK_INLINE Turned<T> short_turn(T size) {
  constexpr T high = half_pi.high, middle = by_precision<T>(-0x1.777a5cp-25, half_pi.low);
  constexpr T low = by_precision<T>(-0x1.ee59dap-50, -0x1.f1976b7ed8fbcp-110);
  const auto [whole, n] = nearest_whole(size, T(1 / half_pi.high));
  return {whole, fma(n, -low, fma(n, -middle, fma(n, -high, size)))};
}

// That would leave nothing true of sin(1e22). So the long method (of Payne and Hanek) multiplies
// by 2/pi digit by digit. The leading digits add only whole turns, and are skipped: how many
// depends on the exponent.
OK_INLINE double less_whole_turns(double quarters) { return quarters - 4 * round(quarters / 4); }

// A float times a digit is exact in a double.
OK_INLINE Turned<double> long_turn(float size) {
  const int skipped = maximum((bit_cast<int32>(size) >> 23) - 127 - 25, 0) / 26;
  const double x = size * power_of_two<double>(-26 * skipped);
  const double leading = less_whole_turns(x * digit(skipped) * 0x1p-26);
  const double most = fma(x * 0x1p-52, digit(skipped + 1), leading);
  const double rest = x * 0x1p-78 * fma(digit(skipped + 3), 0x1p-26, digit(skipped + 2));
  const auto [quadrant, whole] = nearest_whole(most + rest, 1.0);
  return {quadrant, (most - whole + rest) * half_pi.high};
}

// A double is cut into three digits of its own, so each column of the product is exact.
OK_INLINE Turned<double> long_turn(double size) {
  const int place = (maximum(exponent_of(size), -1) + 26) / 26 - 3;  // of its last digit
  const double x = size * power_of_two<double>(-26 * place);
  const double top = round(x * 0x1p-52), below = x - top * 0x1p52;
  const double middle = round(below * 0x1p-26), last = below - middle * 0x1p26;
  const auto column = [&](int c) __attribute__((always_inline)) {  // worth 2^(-26 c)
    const int k = place + c - 1;
    return fma(top, digit(k + 2), fma(middle, digit(k + 1), last * digit(k)));
  };
  const double first = less_whole_turns(column(1) * 0x1p-26) + less_whole_turns(column(0));
  const double second = column(2) * 0x1p-52;
  const auto [quadrant, whole] = nearest_whole(first + second, 1.0);
  // A double can be within 2^-61 of a multiple of pi/2, and then all of these columns count.
  const Pair upper = exact_sum(first - whole + second, column(3) * 0x1p-78);
  const Pair lower = exact_sum(column(4) * 0x1p-104, column(5) * 0x1p-130);
  const Pair r = (upper + lower + Pair{column(6) * 0x1p-156, 0}) * half_pi;
  return {size < 0.5 ? 0 : quadrant, size < 0.5 ? size : r.high + r.low};
}

template <class Wide, class Path, class T> OK_INLINE Turned<Wide> turn(Path path, T size) {
  if (has_fma && path.is_short(!(size > 0x1p17f))) return short_turn<Wide>(size);
  const auto [quadrant, r] = long_turn(size);
  return {quadrant, Wide(r)};
}

constexpr double sin_term(int k) { return (k % 2 ? -1 : 1) / factorial(2 * k + 1); }
constexpr double cos_term(int k) { return (k % 2 ? -1 : 1) / factorial(2 * k); }

// sin(quadrant pi/2 + r), to the precision of T.
template <class T, class Wide> OK_INLINE Wide sine(int quadrant, Wide r) {
  const Wide z = r * r, sin = fma(r * z, series<sin_term, 1, by_precision<T>(4, 8)>(z), r);
  const Wide cos = series<cos_term, 0, by_precision<T>(5, 8)>(z);
  const Wide size = quadrant & 1 ? cos : sin;
  return quadrant & 2 ? -size : size;
}

template <class Path, class T> OK_INLINE T sin(Path path, T x) {
  const auto [quadrant, r] = turn<T>(path, abs(x));
  return sine<T>(quadrant, r) * copysign(T(1), x);
}

template <class Path, class T> OK_INLINE T cos(Path path, T x) {
  const auto [quadrant, r] = turn<T>(path, abs(x));
  return sine<T>(quadrant + 1, r);
}

// In double, or the errors of the two series and of their ratio would add up to over 2 ULP.
template <class Path, class T> OK_INLINE T tan(Path path, T x) {
  const auto [quadrant, r] = turn<double>(path, abs(x));
  const double sin = sine<T>(0, r), cos = sine<T>(1, r);
  return T((quadrant & 1 ? -cos : sin) / (quadrant & 1 ? sin : cos)) * copysign(T(1), x);
}

template <class T> OK_INLINE T sin(T x) { return sin(Careful(), x); }
template <class T> OK_INLINE T cos(T x) { return cos(Careful(), x); }
template <class T> OK_INLINE T tan(T x) { return tan(Careful(), x); }

// quarters pi/2 + lead + rest, with in effect one rounding.
template <class T> OK_INLINE T angle(T quarters, T lead, T rest) {
  constexpr T high = by_precision<T>(0x1.921fb8p+0, half_pi.high);  // short, so products are exact
  constexpr T low = half_pi.high - high + half_pi.low;
  const T sum = fma(quarters, high, lead), lost = fma(quarters, high, -sum) + lead;
  return sum + (lost + fma(quarters, low, rest));
}

constexpr double atan_term(int k) { return (k % 2 ? -1.0 : 1.0) / (2 * k + 1); }

// The angle is measured from an axis or a diagonal, so the series sees a tangent of 1/2 at most.
template <class T> OK_INLINE T atan2(T y, T x) {
  const bool is_steep = abs(y) > abs(x), is_left = copysign(T(1), x) < 0;
  const T near = is_steep ? abs(x) : abs(y), far = is_steep ? abs(y) : abs(x);
  const bool is_diagonal = (2 * near >= far) & (far != 0) & ((far < infinity<T>) | (near == far));
  const T scale = far > 1 ? 0.5 : 1;  // or the sum could overflow
  const T rise = is_diagonal ? (near - far) * scale : near;
  const T run = is_diagonal ? near * scale + far * scale : far;
  const T ratio = near == far ? 0 : rise / run;  // also for two zeros or infinities
  const T t = is_steep != is_left ? -ratio : ratio;
  const T rest = t * t * t * series<atan_term, 1, by_precision<T>(11, 25)>(t * t);
  const T right = is_diagonal ? 0.5 : is_steep ? 1 : 0;
  return copysign(angle(is_left ? 2 - right : right, t, rest), y);
}
template <class T> OK_INLINE T atan(T x) { return atan2(x, T(1)); }

constexpr double asin_term(int k) {
  return k == 0 ? 1 : asin_term(k - 1) * (2 * k - 1) * (2 * k - 1) / (2 * k * (2 * k + 1));
}

// quarters pi/2 + sign asin(size). Above 1/2 the series would be slow to converge, but there
// asin(size) = pi/2 - 2 asin(sqrt((1 - size) / 2)).
template <class T> OK_INLINE T plus_arcsine(T quarters, T sign, T size) {
  const bool is_large = size > T(0.5);
  const T z = is_large ? (1 - size) / 2 : size * size;
  const T lead = sign * (is_large ? -2 * sqrt(z) : size);
  const T rest = lead * z * series<asin_term, 1, by_precision<T>(10, 24)>(z);
  return angle(is_large ? quarters + sign : quarters, lead, rest);
}
template <class T> OK_INLINE T asin(T x) { return copysign(plus_arcsine(T(0), T(1), abs(x)), x); }
template <class T> OK_INLINE T acos(T x) { return plus_arcsine(T(1), copysign(T(1), -x), abs(x)); }

}  // namespace ok
