// Floating-point functions. `opkit_c_exp` is the host's `exp`. Those for float work in double and
// round once, so they agree from one machine to the next, and are a little more exact than a GPU's.

namespace opkit_detail {
// An integer argument means double, as in <cmath>.
template <class T, bool = __is_arithmetic(T)> struct Real {};
template <class T> struct Real<T, true> {
  typedef double type;
};
}  // namespace opkit_detail

// This only marks the arithmetic inside these functions, which flops.py does not count. Nothing is
// fused, since llvm_ir.py drops the mark.
#pragma clang fp contract(fast)

#define OPKIT_UNARY(name, result)                                                  \
  OPKIT_INLINE double name(double x) { return result; }                            \
  OPKIT_INLINE float name##f(float x) { return name(double(x)); }                  \
  OPKIT_INLINE float name(float x) { return name(double(x)); }                     \
  template <class T> OPKIT_INLINE typename opkit_detail::Real<T>::type name(T x) { \
    return name(double(x));                                                        \
  }
#define OPKIT_BINARY(name, result)                                                    \
  OPKIT_INLINE double name(double x, double y) { return result; }                     \
  OPKIT_INLINE float name##f(float x, float y) { return name(double(x), double(y)); } \
  OPKIT_INLINE float name(float x, float y) { return name(double(x), double(y)); }    \
  template <class A, class B, class = typename opkit_detail::Real<B>::type>           \
  OPKIT_INLINE typename opkit_detail::Real<A>::type name(A x, B y) {                  \
    return name(double(x), double(y));                                                \
  }
#define OPKIT_C1(name)                      \
  extern "C" double opkit_c_##name(double); \
  OPKIT_UNARY(name, opkit_c_##name(x))
#define OPKIT_C2(name)                              \
  extern "C" double opkit_c_##name(double, double); \
  OPKIT_BINARY(name, opkit_c_##name(x, y))

OPKIT_C1(exp)
OPKIT_C1(exp2)
OPKIT_C1(expm1)
OPKIT_C1(log)
OPKIT_C1(log2)
OPKIT_C1(log10)
OPKIT_C1(log1p)
OPKIT_C1(sin)
OPKIT_C1(cos)
OPKIT_C1(tan)
OPKIT_C1(asin)
OPKIT_C1(acos)
OPKIT_C1(atan)
OPKIT_C1(logb)
OPKIT_C1(sinh)
OPKIT_C1(cosh)
OPKIT_C1(tanh)
OPKIT_C1(asinh)
OPKIT_C1(acosh)
OPKIT_C1(atanh)
OPKIT_C1(sqrt)
OPKIT_C1(cbrt)
OPKIT_C1(erf)
OPKIT_C1(erfc)
OPKIT_C1(tgamma)
OPKIT_C1(lgamma)
OPKIT_C1(floor)
OPKIT_C1(ceil)
OPKIT_C1(trunc)
OPKIT_C1(round)
OPKIT_C1(rint)
OPKIT_C1(nearbyint)
OPKIT_C2(pow)
OPKIT_C2(atan2)
OPKIT_C2(hypot)
OPKIT_C2(fmod)
OPKIT_C2(remainder)
OPKIT_C2(fdim)
extern "C" {
double opkit_c_fma(double, double, double), opkit_c_nextafter(double, double),
    opkit_c_ldexp(double, int);
float opkit_c_fmaf(float, float, float), opkit_c_nextafterf(float, float);
}

OPKIT_UNARY(fabs, __builtin_fabs(x))
OPKIT_BINARY(copysign, __builtin_copysign(x, y))
OPKIT_BINARY(fmin, y != y || x < y || (x == y && __builtin_signbit(x)) ? x : y)
OPKIT_BINARY(fmax, y != y || x > y || (x == y && !__builtin_signbit(x)) ? x : y)
OPKIT_BINARY(rhypot, 1 / hypot(x, y))
OPKIT_UNARY(rsqrt, 1 / sqrt(x))
OPKIT_UNARY(rcbrt, 1 / cbrt(x))
OPKIT_UNARY(exp10, pow(10.0, x))
OPKIT_UNARY(sinpi, x == rint(x) && x - x == 0 ? copysign(0.0, x)
                                              : sin(3.141592653589793 * remainder(x, 2.0)))
OPKIT_UNARY(cospi, sinpi(0.5 - fabs(remainder(x, 2.0))))
OPKIT_UNARY(normcdf, erfc(-x * 0.7071067811865476) / 2)

namespace opkit_detail {
// Newton's method on log(erfc), which is concave, so that it converges from the right.
OPKIT_INLINE double inverse_erfc(double y) {
  if (!(y > 0 && y < 2)) return y == 0 ? INFINITY : y == 2 ? -INFINITY : NAN;
  double tail = y > 1 ? 2 - y : y, x = sqrt(-log(tail));
  for (int i = 0; i < 12; i++) x += log(erfc(x) / tail) * erfc(x) * exp(x * x) * 0.886226925452758;
  return y > 1 ? -x : x;
}
OPKIT_INLINE double inverse_erf(double y) {
  double x = copysign(inverse_erfc(1 - fabs(y)), y);  // the subtraction loses digits near 0
  return fabs(y) < 0.5 ? x - (erf(x) - y) * exp(x * x) * 0.886226925452758 : x;
}
}  // namespace opkit_detail
OPKIT_UNARY(erfcinv, opkit_detail::inverse_erfc(x))
OPKIT_UNARY(erfinv, opkit_detail::inverse_erf(x))
OPKIT_UNARY(normcdfinv, -1.4142135623730951 * erfcinv(2 * x))

// `f` is the suffix of the C name.
#define OPKIT_NAMED(T, f, c)                                                                       \
  OPKIT_INLINE T fma##f(T x, T y, T z) { return opkit_c_fma##c(x, y, z); }                         \
  OPKIT_INLINE T nextafter##f(T x, T y) { return opkit_c_nextafter##c(x, y); }                     \
  OPKIT_INLINE T ldexp##f(T x, int power) { return opkit_c_ldexp(x, power); }                      \
  OPKIT_INLINE T scalbn##f(T x, int power) { return opkit_c_ldexp(x, power); }                     \
  OPKIT_INLINE int ilogb##f(T x) { return x == x ? int(logb(x)) : -2147483647 - 1; }               \
  OPKIT_INLINE T frexp##f(T x, int* power) {                                                       \
    return opkit_c_ldexp(x, -(*power = x != 0 && x - x == 0 ? int(logb(x)) + 1 : 0));              \
  }                                                                                                \
  OPKIT_INLINE T modf##f(T x, T* whole) {                                                          \
    return *whole = trunc(x), copysign(x == trunc(x) ? T(0) : x - trunc(x), x);                    \
  }                                                                                                \
  OPKIT_INLINE void sincos##f(T x, T* sine, T* cosine) { *sine = sin(x), *cosine = cos(x); }       \
  OPKIT_INLINE void sincospi##f(T x, T* sine, T* cosine) { *sine = sinpi(x), *cosine = cospi(x); } \
  OPKIT_INLINE long lrint##f(T x) { return rint(x); }                                              \
  OPKIT_INLINE long lround##f(T x) { return round(x); }                                            \
  OPKIT_INLINE long long llrint##f(T x) { return rint(x); }                                        \
  OPKIT_INLINE long long llround##f(T x) { return round(x); }                                      \
  OPKIT_INLINE T norm3d##f(T x, T y, T z) { return hypot(hypot(double(x), y), z); }                \
  OPKIT_INLINE T norm4d##f(T x, T y, T z, T w) { return hypot(hypot(double(x), y), hypot(z, w)); } \
  OPKIT_INLINE T rnorm3d##f(T x, T y, T z) { return 1 / hypot(hypot(double(x), y), z); }
OPKIT_NAMED(double, , )
OPKIT_NAMED(float, f, f)
OPKIT_NAMED(float, , f)

#define OPKIT_OVERLOADS(T)                                          \
  OPKIT_INLINE bool isnan(T x) { return x != x; }                   \
  OPKIT_INLINE bool isinf(T x) { return __builtin_isinf(x); }       \
  OPKIT_INLINE bool isfinite(T x) { return __builtin_isfinite(x); } \
  OPKIT_INLINE bool signbit(T x) { return __builtin_signbit(x); }   \
  OPKIT_INLINE T abs(T x) { return fabs(x); }                       \
  OPKIT_INLINE T pow(T x, int y) { return pow(double(x), double(y)); }
#define OPKIT_REAL_MIN_MAX(R, A, B)                   \
  OPKIT_INLINE R min(A x, B y) { return fmin(x, y); } \
  OPKIT_INLINE R max(A x, B y) { return fmax(x, y); }
OPKIT_OVERLOADS(float)
OPKIT_OVERLOADS(double)
OPKIT_REAL_MIN_MAX(float, float, float)
OPKIT_REAL_MIN_MAX(double, double, double)
OPKIT_REAL_MIN_MAX(double, float, double)
OPKIT_REAL_MIN_MAX(double, double, float)
OPKIT_INLINE float nanf(const char*) { return NAN; }
OPKIT_INLINE double nan(const char*) { return NAN; }

namespace opkit_detail {
// For __powf, which gives NaN below 0.
OPKIT_INLINE float fast_power(float x, float y) { return exp2(y * log2(double(x))); }
OPKIT_INLINE double relu(double x) { return x < 0 ? 0 : x; }
}  // namespace opkit_detail

#pragma clang fp contract(off)

#include "intrinsics.h"
