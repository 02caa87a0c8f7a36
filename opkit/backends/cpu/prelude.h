// What a C expression may use: the element types, conversions, and maths of opkit's own.
//
// No function here branches or calls a library, so the compiler can turn a loop over any of them
// into vector instructions. A `? :` between two computed values becomes a blend.

#define OK_INLINE static inline __attribute__((always_inline))

namespace ok {

using uint8 = unsigned char;
using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using float32 = float;
using float64 = double;
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };

template <class To, class From> OK_INLINE To bit_cast(From x) { return __builtin_bit_cast(To, x); }

// ---- Conversions. The 16-bit floats are storage only: arithmetic is done in float.

template <class T> OK_INLINE T widen(T x) { return x; }
OK_INLINE float widen(bfloat16 x) { return bit_cast<float>(unsigned(x.bits) << 16); }
OK_INLINE float widen(float16 x) {
  const unsigned sign = unsigned(x.bits & 0x8000) << 16, rest = x.bits & 0x7fff;
  // Multiplying corrects the exponent's bias, and normalises a subnormal on the way.
  const unsigned finite = bit_cast<unsigned>(bit_cast<float>(rest << 13) * 0x1p112f);
  return bit_cast<float>(sign | (rest >= 0x7c00 ? 0x7f800000 | rest << 13 : finite));
}

template <class To> struct Narrow {
  template <class From> OK_INLINE To from(From x) { return static_cast<To>(x); }
};
template <> struct Narrow<bfloat16> {
  OK_INLINE bfloat16 from(float x) {
    const unsigned bits = bit_cast<unsigned>(x);
    const unsigned nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return {static_cast<unsigned short>(x != x ? 0x7fc0 : nearest_even)};
  }
};
template <> struct Narrow<float16> {
  OK_INLINE float16 from(float x) {
    const unsigned bits = bit_cast<unsigned>(x), rest = bits & 0x7fffffff;
    const float size = bit_cast<float>(rest);
    const unsigned normal = (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
    // Next to 0.5 a float's last bit is worth 2^-24, as a subnormal half's is: the sum rounds.
    const unsigned subnormal = bit_cast<unsigned>(size + 0.5f) - bit_cast<unsigned>(0.5f);
    const unsigned finite = size < 0x1p-14f ? subnormal : normal;
    const unsigned half = x != x ? 0x7e00 : size >= 65520.0f ? 0x7c00 : finite;
    return {static_cast<unsigned short>(half | (bits >> 16 & 0x8000))};
  }
};

template <class To, class From> OK_INLINE To to(From x) { return Narrow<To>::from(widen(x)); }

// ---- Maths, written once for float and double.

template <class T> struct Format;
template <> struct Format<float> {
  using Bits = int32;
  static constexpr int mantissa = 23, bias = 127, exp_terms = 7, log_terms = 5;
  static constexpr float exp_limit = 104;  // beyond it, exp is 0 or infinite
  static constexpr float ln2_high = 0x1.62ep-1f, ln2_low = 0x1.0bfbe8p-15f;
};
template <> struct Format<double> {
  using Bits = int64;
  static constexpr int mantissa = 52, bias = 1023, exp_terms = 13, log_terms = 11;
  static constexpr double exp_limit = 746;
  static constexpr double ln2_high = 0x1.62e42feep-1, ln2_low = 0x1.a39ef35793c76p-33;
};

template <class T> constexpr T infinity = T(__builtin_inf());
template <class T> constexpr T nan = T(__builtin_nan(""));

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
OK_INLINE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
OK_INLINE double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
#else
template <class T> OK_INLINE T fma(T a, T b, T c) { return a * b + c; }
#endif

template <class T> OK_INLINE T abs(T x) { return x < 0 ? -x : x; }
OK_INLINE float abs(float x) { return __builtin_fabsf(x); }
OK_INLINE double abs(double x) { return __builtin_fabs(x); }
OK_INLINE float copysign(float x, float sign) { return __builtin_copysignf(x, sign); }
OK_INLINE double copysign(double x, double sign) { return __builtin_copysign(x, sign); }
OK_INLINE float sqrt(float x) { return __builtin_sqrtf(x); }
OK_INLINE double sqrt(double x) { return __builtin_sqrt(x); }

template <class T> OK_INLINE T maximum(T a, T b) { return (a < b) | (b != b) ? b : a; }
template <class T> OK_INLINE T minimum(T a, T b) { return (b < a) | (b != b) ? b : a; }

template <class T> OK_INLINE bool isinf(T) { return false; }
OK_INLINE bool isinf(float x) { return abs(x) == infinity<float>; }
OK_INLINE bool isinf(double x) { return abs(x) == infinity<double>; }

template <class T> OK_INLINE T power_of_two(int n) {
  using F = Format<T>;
  return bit_cast<T>(typename F::Bits(n + F::bias) << F::mantissa);
}

constexpr double factorial(int n) { return n < 2 ? 1 : n * factorial(n - 1); }

// 1/k! + r/(k+1)! + r^2/(k+2)! + ..., by Horner's rule.
template <int k, class T> OK_INLINE T exp_series(T r) {
  constexpr T term = 1 / factorial(k);
  if constexpr (k == Format<T>::exp_terms) return term;
  else return fma(exp_series<k + 1>(r), r, term);
}

// x = n ln 2 + r, with r so small that a short series gives exp(r).
template <class T> struct Reduced { int n; T r; };
template <class T> OK_INLINE Reduced<T> reduce(T x) {
  using F = Format<T>;
  // Adding a number this large leaves no bits for a fraction, so the sum's low bits are n.
  constexpr T shift = T(3LL << (F::mantissa - 1));
  const T shifted = fma(x, T(1.4426950408889634), shift), n = shifted - shift;
  const int whole = int(bit_cast<typename F::Bits>(shifted) - bit_cast<typename F::Bits>(shift));
  // ln 2 comes in two parts, the first so short that n times it is exact.
  return {whole, fma(n, -F::ln2_low, fma(n, -F::ln2_high, x))};
}

template <class T> OK_INLINE T exp(T x) {
  constexpr T limit = Format<T>::exp_limit;
  x = x > limit ? limit : x;  // written so that NaN passes through
  x = x < -limit ? -limit : x;
  const auto [n, r] = reduce(x);
  // 2^n may not be a normal number, but its two halves are.
  return exp_series<0>(r) * power_of_two<T>(n >> 1) * power_of_two<T>(n - (n >> 1));
}

template <class T> OK_INLINE T tanh(T x) {
  const T size = abs(x);
  const auto [n, r] = reduce(2 * (size > 20 ? T(20) : size));
  // exp(2|x|) - 1, without the cancellation that subtracting would bring near 0.
  const T scale = power_of_two<T>(n);
  const T grown = fma(scale, fma(r * r, exp_series<2>(r), r), scale - 1);
  const T ratio = grown / (grown + 2), half = grown / 2;
  // The ratio is tanh. So is half - half * ratio, which near 0 shrinks the ratio's rounding errors.
  return copysign(grown < 1 ? fma(-half, ratio, half) : ratio, x);
}

// 2/(2k+1) + 2z/(2k+3) + ...
template <int k, class T> OK_INLINE T log_series(T z) {
  constexpr T term = 2.0 / (2 * k + 1);
  if constexpr (k == Format<T>::log_terms) return term;
  else return fma(log_series<k + 1>(z), z, term);
}

template <class T> OK_INLINE T log(T x) {
  using F = Format<T>;
  using Bits = typename F::Bits;
  const bool subnormal = x < power_of_two<T>(1 - F::bias);
  const Bits bits = bit_cast<Bits>(subnormal ? x * power_of_two<T>(F::mantissa) : x);
  // x = 2^n (1 + f), with 1 + f between the square roots of 1/2 and 2.
  const Bits exponent = (bits - bit_cast<Bits>(T(0.7071067811865476))) >> F::mantissa;
  const T f = bit_cast<T>(bits - exponent * (Bits(1) << F::mantissa)) - 1;
  const T n = T(int(exponent) - (subnormal ? F::mantissa : 0));
  // log(1 + f) = 2 atanh(s) = f - s (f - tail): the exact f leads, and only a correction rounds.
  const T s = f / (2 + f), tail = s * s * log_series<1>(s * s);
  const T result = fma(n, F::ln2_high, f + fma(s, tail - f, n * F::ln2_low));
  const T special = x == 0 ? -infinity<T> : x < 0 ? nan<T> : x;
  return (x > 0) & (x < infinity<T>) ? result : special;
}

}  // namespace ok
