// What a C expression may use, for CUDA: the names of the CPU's prelude, over the device's own
// maths. NVRTC has no math.h, no <cstdint> and no INFINITY, so nothing here needs them.

// The headers of the 16-bit floats take longer to compile than most kernels, so only a kernel that
// uses such a type includes its header.
struct __half;
struct __nv_bfloat16;

// A fused a * b + c rounds once where the CPU's rounds twice. nvrtc.py makes this --fmad=false.
#pragma STDC FP_CONTRACT OFF

#define OK_INLINE static __device__ __forceinline__
#define OK_METHOD __device__ __forceinline__

namespace ok {

using uint8 = unsigned char;
using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint64 = unsigned long long;
using float16 = __half;
using bfloat16 = __nv_bfloat16;
using float32 = float;
using float64 = double;

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_integer = !is_same<T, float> && !is_same<T, double>;
template <class T> constexpr T infinity = T(__builtin_bit_cast(float, 0x7f800000));
template <class T> constexpr T nan = T(__builtin_bit_cast(float, 0x7fc00000));

// ---- Conversions. The 16-bit floats are storage only: arithmetic is done in float.

template <class T> constexpr bool is_narrow = is_same<T, float16> || is_same<T, bfloat16>;

template <class T> OK_INLINE auto widen(T x) {
  if constexpr (is_narrow<T>) return float(x);
  else return x;
}

template <class To, class From> OK_INLINE To to(From x) {
  if constexpr (is_same<To, From>) return x;
  else if constexpr (is_narrow<To>) return To(float(widen(x)));
  // A GPU saturates where a CPU wraps. By way of a wider integer, -1.0 is 255 on both.
  else if constexpr (is_same<To, uint8>) return To(int64(widen(x)));
  else if constexpr (is_same<To, int8> || is_same<To, int16>) return To(int32(widen(x)));
  else return To(widen(x));
}

// ---- The device's maths library, whose float functions end in f.

#define OK_UNARY(name, call)                                  \
  OK_INLINE float name(float x) { return ::call##f(x); }      \
  OK_INLINE double name(double x) { return ::call(x); }
#define OK_BINARY(name)                                               \
  OK_INLINE float name(float a, float b) { return ::name##f(a, b); }  \
  OK_INLINE double name(double a, double b) { return ::name(a, b); }

OK_UNARY(abs, fabs) OK_UNARY(sqrt, sqrt) OK_UNARY(erf, erf)
OK_UNARY(exp, exp) OK_UNARY(expm1, expm1)
OK_UNARY(log, log) OK_UNARY(log1p, log1p) OK_UNARY(log2, log2) OK_UNARY(log10, log10)
OK_UNARY(sin, sin) OK_UNARY(cos, cos) OK_UNARY(tan, tan)
OK_UNARY(asin, asin) OK_UNARY(acos, acos) OK_UNARY(atan, atan)
OK_UNARY(sinh, sinh) OK_UNARY(cosh, cosh) OK_UNARY(tanh, tanh)
OK_UNARY(asinh, asinh) OK_UNARY(acosh, acosh) OK_UNARY(atanh, atanh)
OK_UNARY(floor, floor) OK_UNARY(ceil, ceil) OK_UNARY(trunc, trunc)
OK_UNARY(round, rint)  // halves go to the even neighbour, as in PyTorch
OK_BINARY(atan2) OK_BINARY(copysign) OK_BINARY(fmod) OK_BINARY(pow)

template <class T> OK_INLINE T fma(T a, T b, T c) { return a * b + c; }
OK_INLINE float fma(float a, float b, float c) { return ::fmaf(a, b, c); }
OK_INLINE double fma(double a, double b, double c) { return ::fma(a, b, c); }

// 1 / (1 + exp(-x)). As it stands, that would overflow where the result is subnormal.
template <class T> OK_INLINE T sigmoid(T x) {
  const T small = exp(-abs(x));
  return (x < 0 ? small : 1) / (1 + small);
}
template <class T> OK_INLINE T gelu(T x) { return x / 2 * (1 + erf(x * T(0.7071067811865476))); }

template <class T> OK_INLINE T abs(T integer) { return integer < 0 ? -integer : integer; }
template <class T> OK_INLINE T floor(T integer) { return integer; }
template <class T> OK_INLINE T ceil(T integer) { return integer; }
template <class T> OK_INLINE T trunc(T integer) { return integer; }
template <class T> OK_INLINE T round(T integer) { return integer; }

template <class T> OK_INLINE bool isinf(T x) {
  if constexpr (is_integer<T>) return false;
  else return abs(x) == infinity<T>;
}

// Unlike fmax and fmin, these keep a NaN. Of 0 and -0 they keep the first.
template <class T> OK_INLINE T maximum(T a, T b) { return a < b || b != b ? b : a; }
template <class T> OK_INLINE T minimum(T a, T b) { return b < a || b != b ? b : a; }

// ---- Integer powers, division and shifts, defined for every operand.

// By repeated squaring, wrapping on overflow. A negative power truncates to 0, unless of 1 or -1.
template <class T> OK_INLINE T pow(T base, T exponent) {
  if (exponent < 0) return abs(base) != 1 ? 0 : exponent & 1 ? base : 1;
  uint64 result = 1, square = base;
  for (int64 rest = exponent; rest != 0; rest >>= 1, square *= square) {
    if (rest & 1) result *= square;
  }
  return T(result);
}

// A GPU does not trap on 1 / 0 or INT_MIN / -1; it gives some value. Here it is the CPU's.
template <class T> OK_INLINE T fmod(T a, T b) { return b == 0 || b == -1 ? T(0) : T(a % b); }
template <class T> OK_INLINE T trunc_divide(T a, T b) {
  if constexpr (is_integer<T>) return b == 0 || b == -1 ? T(uint64(a) * uint64(b)) : T(a / b);
  else return trunc(a / b);
}

template <class T> OK_INLINE bool floor_is_lower(T rest, T b) {
  return rest != 0 && (rest < 0) != (b < 0);
}
template <class T> OK_INLINE T remainder(T a, T b) {
  const T rest = fmod(a, b);
  return floor_is_lower(rest, b) ? T(rest + b) : rest;
}
// Not floor(a / b): 1 / 0.1 rounds to 10, but 0.1 is a little over a tenth, and goes in 9 times.
template <class T> OK_INLINE T floor_divide(T a, T b) {
  const T rest = fmod(a, b);
  if constexpr (is_integer<T>) {
    return T(trunc_divide(a, b) - floor_is_lower(rest, b));
  } else {
    const T nearly = (a - rest) / b - (floor_is_lower(rest, b) ? T(1) : T(0));
    const T below = floor(nearly), whole = nearly - below > T(0.5) ? below + 1 : below;
    return b == 0 ? a / b : copysign(whole, a / b);
  }
}

template <class T> OK_INLINE bool shifts_all_out(T count) { return uint64(count) >= 8 * sizeof(T); }
template <class T> OK_INLINE T left_shift(T a, T count) {
  return shifts_all_out(count) ? T(0) : T(uint64(a) << count);
}
template <class T> OK_INLINE T right_shift(T a, T count) {
  return shifts_all_out(count) ? T(-(a < 0)) : T(a >> count);
}

// ---- Where a search for the largest or the smallest starts. T is float, double or int64.

template <class T> OK_INLINE T highest() {
  if constexpr (is_integer<T>) return T(~0ULL >> 1);
  else return infinity<T>;
}
template <class T> OK_INLINE T lowest() { return -highest<T>() - is_integer<T>; }

}  // namespace ok
