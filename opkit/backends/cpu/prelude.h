// What a C expression may use. This part has the element types, conversions and the simplest
// functions; the maths is in the headers of `maths/`, which codegen.py joins to it.
//
// Nothing calls a library, and all but a few exact algorithms are free of branches, so the compiler
// can turn a loop over them into vector instructions. A `? :` between two values becomes a blend.

#define OK_INLINE static inline __attribute__((always_inline))

namespace ok {

using uint8 = unsigned char;
using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;
struct float16 { unsigned short bits; };
struct bfloat16 { unsigned short bits; };

template <class To, class From> OK_INLINE To bit_cast(From x) { return __builtin_bit_cast(To, x); }

// ---- Conversions. The 16-bit floats are storage only: arithmetic is done in float.

template <class T> OK_INLINE T widen(T x) { return x; }
OK_INLINE float widen(bfloat16 x) { return bit_cast<float>(unsigned(x.bits) << 16); }

// GCC is left out on x86, where it would convert one element at a time.
#if (defined(__F16C__) && __clang_major__ >= 15) || defined(__aarch64__)
OK_INLINE float widen(float16 x) { return bit_cast<_Float16>(x.bits); }
OK_INLINE float16 nearest_half(float x) { return {bit_cast<unsigned short>(_Float16(x))}; }
#else
// The same bits as the instructions give. They make a NaN quiet, and keep what fits of the rest.
OK_INLINE float widen(float16 x) {
  const unsigned sign = unsigned(x.bits & 0x8000) << 16, rest = x.bits & 0x7fff;
  // Multiplying corrects the exponent's bias, and normalises a subnormal on the way.
  const unsigned finite = bit_cast<unsigned>(bit_cast<float>(rest << 13) * 0x1p112f);
  const unsigned special = (rest > 0x7c00 ? 0x7fc00000 : 0x7f800000) | rest << 13;
  return bit_cast<float>(sign | (rest >= 0x7c00 ? special : finite));
}
OK_INLINE float16 nearest_half(float x) {
  const unsigned bits = bit_cast<unsigned>(x), rest = bits & 0x7fffffff;
  const float size = bit_cast<float>(rest);
  const unsigned normal = (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
  // Next to 0.5 a float's last bit is worth 2^-24, as a subnormal half's is: the sum rounds.
  const unsigned subnormal = bit_cast<unsigned>(size + 0.5f) - bit_cast<unsigned>(0.5f);
  const unsigned finite = size < 0x1p-14f ? subnormal : normal;
  const unsigned half = x != x ? 0x7e00 | (rest >> 13 & 0x1ff) : size >= 65520 ? 0x7c00 : finite;
  return {static_cast<unsigned short>(half | (bits >> 16 & 0x8000))};
}
#endif

// A float's whole part, as an int32 or an int64. C++ leaves it undefined for NaN and for what does
// not fit. x86's instruction then gives the lowest integer, while Arm's saturates and takes NaN to
// 0. So that results agree, every processor follows x86.
template <class To, class From> OK_INLINE To whole_part(From x) {
#if defined(__x86_64__)
  return To(x);
#else
  constexpr From limit = 1ULL << (8 * sizeof(To) - 1);
  return To(x < limit && x > -limit ? x : -limit);
#endif
}

template <class To> struct Narrow {
  template <class From> OK_INLINE To from(From x) {
    // A float reaches a small integer through a larger one, so that it wraps, as in PyTorch.
    constexpr bool is_float = __is_same(From, float) || __is_same(From, double);
    if constexpr (is_float && (__is_same(To, uint8) || __is_same(To, int64)))
      return To(whole_part<int64>(x));
    else if constexpr (is_float && (__is_same(To, int8) || __is_same(To, int16) ||
                                    __is_same(To, int32)))
      return To(whole_part<int32>(x));
    else return static_cast<To>(x);
  }
};
template <> struct Narrow<bfloat16> {
  OK_INLINE bfloat16 from(float x) {
    const unsigned bits = bit_cast<unsigned>(x);
    const unsigned nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return {static_cast<unsigned short>(x != x ? 0x7fc0 : nearest_even)};
  }
};
template <> struct Narrow<float16> {
  OK_INLINE float16 from(float x) { return nearest_half(x); }
};

template <class To, class From> OK_INLINE To to(From x) { return Narrow<To>::from(widen(x)); }

// ---- What processors have instructions for.

template <class T> constexpr T infinity = T(__builtin_inf());
template <class T> constexpr T nan = T(__builtin_nan(""));

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
constexpr bool has_fma = true;
OK_INLINE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
OK_INLINE double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
#else
constexpr bool has_fma = false;
OK_INLINE float fma(float a, float b, float c) { return a * b + c; }
OK_INLINE double fma(double a, double b, double c) { return a * b + c; }
#endif

template <class T> OK_INLINE T abs(T x) { return x < 0 ? -x : x; }
OK_INLINE float abs(float x) { return __builtin_fabsf(x); }
OK_INLINE double abs(double x) { return __builtin_fabs(x); }
OK_INLINE float copysign(float x, float sign) { return __builtin_copysignf(x, sign); }
OK_INLINE double copysign(double x, double sign) { return __builtin_copysign(x, sign); }
OK_INLINE float sqrt(float x) { return __builtin_sqrtf(x); }
OK_INLINE double sqrt(double x) { return __builtin_sqrt(x); }

template <class T> OK_INLINE bool isinf(T) { return false; }
OK_INLINE bool isinf(float x) { return abs(x) == infinity<float>; }
OK_INLINE bool isinf(double x) { return abs(x) == infinity<double>; }

// `x`, or a NaN if `other` is one. Merging bits is quicker than a blend, above all when `other` is
// the same for a whole loop, as the bounds of clamp are.
template <class T> OK_INLINE T or_nan(T integer, T) { return integer; }
OK_INLINE float or_nan(float x, float other) {
  return bit_cast<float>(bit_cast<int32>(x) | (other != other ? bit_cast<int32>(other) : 0));
}
OK_INLINE double or_nan(double x, double other) {
  return bit_cast<double>(bit_cast<int64>(x) | (other != other ? bit_cast<int64>(other) : 0));
}

// Unlike C's fmax and fmin, these keep a NaN. Of 0 and -0 they keep the first.
template <class T> OK_INLINE T maximum(T a, T b) { return or_nan(a < b ? b : a, b); }
template <class T> OK_INLINE T minimum(T a, T b) { return or_nan(b < a ? b : a, b); }

template <class T> OK_INLINE T floor(T integer) { return integer; }
OK_INLINE float floor(float x) { return __builtin_floorf(x); }
OK_INLINE double floor(double x) { return __builtin_floor(x); }
template <class T> OK_INLINE T ceil(T integer) { return integer; }
OK_INLINE float ceil(float x) { return __builtin_ceilf(x); }
OK_INLINE double ceil(double x) { return __builtin_ceil(x); }
template <class T> OK_INLINE T trunc(T integer) { return integer; }
OK_INLINE float trunc(float x) { return __builtin_truncf(x); }
OK_INLINE double trunc(double x) { return __builtin_trunc(x); }
// Halves go to the even neighbour, as in PyTorch. C's round takes them away from 0.
template <class T> OK_INLINE T round(T integer) { return integer; }
OK_INLINE float round(float x) { return __builtin_rintf(x); }
OK_INLINE double round(double x) { return __builtin_rint(x); }

}  // namespace ok
