// Remainders, rounded division and shifts. All are defined for every operand, which in C++ the
// operators %, / and << are not: 1 / 0 and INT_MIN / -1 kill the process on x86.

namespace ok {

// An integer divided by 0 gives 0, with the remainder 0. Operators refuse it beforehand.
template <class T> OK_INLINE bool could_trap(T divisor) { return divisor == 0 || divisor == -1; }

template <class T> OK_INLINE T trunc_divide(T a, T b) {
  if constexpr (is_integer<T>) return could_trap(b) ? T(uint64(a) * uint64(b)) : T(a / b);
  else return trunc(a / b);
}

// While the quotient's whole part fits in a T, rounding can only take it one too high, and with
// fma the rest is exact.
template <class T> OK_INLINE T short_fmod(T a, T b) {
  const T rest = fma(-trunc(a / b), b, a);
  return rest < 0 ? rest + b : rest;
}

// Long division in base 2^28, with as many steps as the largest quotient of two floats has digits.
// A digit times b is exact in a double.
template <int place> OK_INLINE double long_division(double rest, double b, double inverse) {
  const double unit = power_of_two<double>(28 * place), share = power_of_two<double>(-28 * place);
  rest = fma(-round(rest * (inverse * share)), b * unit, rest);
  if constexpr (place > 0) return long_division<place - 1>(rest, b, inverse);
  else return rest < 0 ? rest + b : rest;
}
template <class T> OK_INLINE float long_fmod(float a, T b) {
  return float(long_division<9>(a, b, 1.0 / b));
}

// The quotient of two doubles may have 2,000 bits, so this one loops for as long as it needs to,
// on the significands as integers, 11 bits at a time.
template <class T> OK_INLINE double long_fmod(double a, T b) {
  if (!(a >= b && b > 0 && a < infinity<T>)) return nan<T>;
  const auto place = [](double x) { return maximum(exponent_of(x), -1022) - 52; };
  const auto whole = [&](double x) { return uint64(int64(scaled(x, -place(x)))); };
  auto rest = whole(a);
  int bits = place(a) - place(b);
  do {
    rest = (rest << minimum(bits, 11)) % whole(b);
  } while ((bits -= 11) > 0);
  return scaled(double(int64(rest)), place(b));
}

// What trunc_divide leaves: it has the sign of a. It is exact, as a - b * trunc(a / b) is not.
template <class Path, class T> OK_INLINE T fmod(Path path, T a, T b) {
  if constexpr (is_integer<T>) {
    return could_trap(b) ? T(0) : T(a % b);
  } else {
    const bool is_ordinary = !(abs(a) >= abs(b) * power_of_two<T>(Format<T>::mantissa));
    const bool is_short = has_fma && path.is_short(is_ordinary);
    const T rest = is_short ? short_fmod(abs(a), abs(b)) : long_fmod(abs(a), abs(b));
    return abs(a) < abs(b) ? a : copysign(rest, a);
  }
}

// Whether the quotient is negative and not whole, so that its floor is one below its truncation.
template <class T> OK_INLINE bool floor_is_lower(T rest, T b) {
  return (rest != 0) & ((rest < 0) != (b < 0));
}

// What floor_divide leaves: it has the sign of b.
template <class Path, class T> OK_INLINE T remainder(Path path, T a, T b) {
  const T rest = fmod(path, a, b);
  return floor_is_lower(rest, b) ? T(rest + b) : rest;
}

// Not floor(a / b): 1 / 0.1 rounds to 10, but 0.1 is a little over a tenth, and goes in 9 times.
template <class Path, class T> OK_INLINE T floor_divide(Path path, T a, T b) {
  const T rest = fmod(path, a, b);
  if constexpr (is_integer<T>) {
    return T(trunc_divide(a, b) - floor_is_lower(rest, b));
  } else {
    const T nearly = (a - rest) / b - (floor_is_lower(rest, b) ? T(1) : T(0));
    const T below = floor(nearly), whole = nearly - below > T(0.5) ? below + 1 : below;
    return b == 0 ? a / b : copysign(whole, a / b);
  }
}

template <class T> OK_INLINE T fmod(T a, T b) { return fmod(Careful(), a, b); }
template <class T> OK_INLINE T remainder(T a, T b) { return remainder(Careful(), a, b); }
template <class T> OK_INLINE T floor_divide(T a, T b) { return floor_divide(Careful(), a, b); }

// A count that is negative, or as large as the type is wide, shifts every bit out.
template <class T> OK_INLINE bool shifts_all_out(T count) {
  return (count < 0) | (count >= T(8 * sizeof(T)));
}
template <class T> OK_INLINE T left_shift(T a, T count) {
  return shifts_all_out(count) ? T(0) : T(uint64(a) << count);
}
template <class T> OK_INLINE T right_shift(T a, T count) {
  return shifts_all_out(count) ? T(-(a < 0)) : T(a >> count);
}

}  // namespace ok
