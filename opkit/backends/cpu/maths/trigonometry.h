// sin, cos, tan and their inverses, from Taylor series. Floats are worked out in double.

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

// size = (quadrant + 4n) pi/2 + r, with |r| <= pi/4.
//
// Subtracting multiples of a rounded pi/2 would leave nothing true of sin(1e22). So size is
// multiplied by 2/pi digit by digit (the method of Payne and Hanek). The leading digits add only
// whole turns, and are skipped: how many depends on the exponent.
struct Turned { int quadrant; double r; };

OK_INLINE double less_whole_turns(double quarters) { return quarters - 4 * round(quarters / 4); }

// From a whole number below 2^51, by the shift that `reduce` uses. NaN does no harm.
OK_INLINE int quadrant_of(double whole) { return int(bit_cast<int64>(whole + 0x3p51)) & 3; }

// A float times a digit is exact in a double.
OK_INLINE Turned turn(float size) {
  const int skipped = maximum((bit_cast<int32>(size) >> 23) - 127 - 25, 0) / 26;
  const double x = size * power_of_two<double>(-26 * skipped);
  const double leading = less_whole_turns(x * digit(skipped) * 0x1p-26);
  const double most = fma(x * 0x1p-52, digit(skipped + 1), leading);
  const double rest = x * 0x1p-78 * fma(digit(skipped + 3), 0x1p-26, digit(skipped + 2));
  const double whole = round(most + rest);
  return {quadrant_of(whole), (most - whole + rest) * half_pi.high};
}

// A double is cut into three digits of its own, so each column of the product is exact.
OK_INLINE Turned turn(double size) {
  const int place = (maximum(exponent_of(size), -1) + 26) / 26 - 3;  // of its last digit
  const double x = size * power_of_two<double>(-26 * place);
  const double top = round(x * 0x1p-52), below = x - top * 0x1p52;
  const double middle = round(below * 0x1p-26), last = below - middle * 0x1p26;
  const auto column = [&](int c) __attribute__((always_inline)) {  // worth 2^(-26 c)
    const int k = place + c - 1;
    return fma(top, digit(k + 2), fma(middle, digit(k + 1), last * digit(k)));
  };
  const double first = less_whole_turns(column(1) * 0x1p-26) + less_whole_turns(column(0));
  const double second = column(2) * 0x1p-52, whole = round(first + second);
  // A double can be within 2^-61 of a multiple of pi/2, and then all of these columns count.
  const Pair upper = exact_sum(first - whole + second, column(3) * 0x1p-78);
  const Pair lower = exact_sum(column(4) * 0x1p-104, column(5) * 0x1p-130);
  const Pair r = (upper + lower + Pair{column(6) * 0x1p-156, 0}) * half_pi;
  return {size < 0.5 ? 0 : quadrant_of(whole), size < 0.5 ? size : r.high + r.low};
}

constexpr double sin_term(int k) { return (k % 2 ? -1 : 1) / factorial(2 * k + 1); }
constexpr double cos_term(int k) { return (k % 2 ? -1 : 1) / factorial(2 * k); }

// sin(quadrant pi/2 + r), to the precision of T.
template <class T> OK_INLINE double sine(int quadrant, double r) {
  constexpr int last = by_precision<T>(4, 8);
  const double z = r * r, sin = fma(r * z, series<sin_term, 1, last>(z), r);
  const double cos = series<cos_term, 0, by_precision<T>(5, 8)>(z);
  const double size = quadrant & 1 ? cos : sin;
  return quadrant & 2 ? -size : size;
}

template <class T> OK_INLINE T sin(T x) {
  const auto [quadrant, r] = turn(abs(x));
  return T(sine<T>(quadrant, r)) * copysign(T(1), x);
}

template <class T> OK_INLINE T cos(T x) {
  const auto [quadrant, r] = turn(abs(x));
  return T(sine<T>(quadrant + 1, r));
}

template <class T> OK_INLINE T tan(T x) {
  const auto [quadrant, r] = turn(abs(x));
  return T(sine<T>(quadrant, r) / sine<T>(quadrant + 1, r)) * copysign(T(1), x);
}

constexpr double atan_term(int k) { return (k % 2 ? -1.0 : 1.0) / (2 * k + 1); }

// The angle of the point (x, y), to the precision of T. It is measured from the nearest axis or
// diagonal, so the series sees a tangent of tan(pi/8) at most.
template <class T> OK_INLINE T angle(double y, double x) {
  const bool is_steep = abs(y) > abs(x), is_left = copysign(1.0, x) < 0;
  const double near = is_steep ? abs(x) : abs(y), far = is_steep ? abs(y) : abs(x);
  const bool is_diagonal = (near > far * 0.41421356237309503) | ((near == far) & (far != 0));
  const double scale = far > 1 ? 0.5 : 1;  // or the sum could overflow
  const double rise = is_diagonal ? (near - far) * scale : near;
  const double run = is_diagonal ? near * scale + far * scale : far;
  const double ratio = rise / run, t = near == far ? 0 : ratio;  // also for two zeros or infinities
  const double small = fma(t * t * t, series<atan_term, 1, by_precision<T>(8, 20)>(t * t), t);
  const double right = is_diagonal ? 0.5 : is_steep ? 1 : 0, quarters = is_left ? 2 - right : right;
  const double offset = fma(quarters, half_pi.low, is_steep != is_left ? -small : small);
  return T(copysign(fma(quarters, half_pi.high, offset), y));
}

// sqrt(1 - x^2), without the cancellation near 1.
OK_INLINE double other_side(double x) {
  const Pair square = exact_product(x, x);
  return sqrt(1 - square.high - square.low);
}

template <class T> OK_INLINE T atan2(T y, T x) { return angle<T>(y, x); }
template <class T> OK_INLINE T atan(T x) { return angle<T>(x, 1); }
template <class T> OK_INLINE T asin(T x) { return angle<T>(x, other_side(x)); }
template <class T> OK_INLINE T acos(T x) { return angle<T>(other_side(x), x); }

}  // namespace ok
