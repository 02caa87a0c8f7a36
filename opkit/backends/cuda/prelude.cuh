// Put before every kernel's source, on both devices. NVRTC has no C or C++ library headers, so
// this gives the part of them that kernels use, and an #include of one of them is dropped.

typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
typedef long long intptr_t;
typedef unsigned long long uintptr_t;
typedef unsigned int uint;
typedef unsigned short ushort;

#ifndef INFINITY
#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#define NAN __builtin_bit_cast(float, 0x7fffffff)
#endif
#define HUGE_VALF INFINITY
#define HUGE_VAL double(INFINITY)
#define FLT_MAX 3.402823466e+38f
#define FLT_MIN 1.175494351e-38f
#define FLT_EPSILON 1.192092896e-07f
#define DBL_MAX 1.7976931348623157e+308
#define DBL_MIN 2.2250738585072014e-308
#define DBL_EPSILON 2.2204460492503131e-16
#define CHAR_BIT 8
#define SCHAR_MAX 127
#define SCHAR_MIN (-SCHAR_MAX - 1)
#define UCHAR_MAX 255
#define SHRT_MAX 32767
#define SHRT_MIN (-SHRT_MAX - 1)
#define USHRT_MAX 65535
#define SIZE_MAX (~size_t(0))
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u
#define LONG_MAX long(ULONG_MAX >> 1)
#define LONG_MIN (-LONG_MAX - 1)
#define ULONG_MAX (~0ul)
#define LLONG_MAX 9223372036854775807ll
#define LLONG_MIN (-LLONG_MAX - 1)
#define ULLONG_MAX 18446744073709551615ull
#define INT8_MAX SCHAR_MAX
#define INT8_MIN SCHAR_MIN
#define UINT8_MAX UCHAR_MAX
#define INT16_MAX SHRT_MAX
#define INT16_MIN SHRT_MIN
#define UINT16_MAX USHRT_MAX
#define INT32_MAX INT_MAX
#define INT32_MIN INT_MIN
#define UINT32_MAX UINT_MAX
#define INT64_MAX LLONG_MAX
#define INT64_MIN LLONG_MIN
#define UINT64_MAX ULLONG_MAX
#define M_E 2.71828182845904523536
#define M_LOG2E 1.44269504088896340736
#define M_LOG10E 0.43429448190325182765
#define M_LN2 0.69314718055994530942
#define M_LN10 2.30258509299404568402
#define M_PI 3.14159265358979323846
#define M_PI_2 1.57079632679489661923
#define M_PI_4 0.78539816339744830962
#define M_1_PI 0.31830988618379067154
#define M_2_PI 0.63661977236758134308
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440
#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN
#define CUDART_PI_F 3.141592654f

// As in <cmath>, an integer among the arguments means double. The simulator's maths.h has these.
#ifndef __clang__
namespace opkit_detail {
template <class T> struct Real {};
template <> struct Real<float> { typedef double type; };
template <> struct Real<double> : Real<float> {};
template <> struct Real<int> : Real<float> {};
template <> struct Real<unsigned> : Real<float> {};
template <> struct Real<long> : Real<float> {};
template <> struct Real<unsigned long> : Real<float> {};
template <> struct Real<long long> : Real<float> {};
template <> struct Real<unsigned long long> : Real<float> {};
}  // namespace opkit_detail
#define OPKIT_REAL(T) typename opkit_detail::Real<decltype(+T())>::type
#define OPKIT_UNARY(name) \
  template <class T> __device__ OPKIT_REAL(T) name(T x) { return name(double(x)); }
#define OPKIT_BINARY(name)                           \
  template <class A, class B, class = OPKIT_REAL(B)> \
  __device__ OPKIT_REAL(A) name(A x, B y) { return name(double(x), double(y)); }
OPKIT_UNARY(exp) OPKIT_UNARY(exp2) OPKIT_UNARY(exp10) OPKIT_UNARY(expm1) OPKIT_UNARY(log)
OPKIT_UNARY(log2) OPKIT_UNARY(log10) OPKIT_UNARY(log1p) OPKIT_UNARY(logb) OPKIT_UNARY(sin)
OPKIT_UNARY(cos) OPKIT_UNARY(tan) OPKIT_UNARY(asin) OPKIT_UNARY(acos) OPKIT_UNARY(atan)
OPKIT_UNARY(sinh) OPKIT_UNARY(cosh) OPKIT_UNARY(tanh) OPKIT_UNARY(asinh) OPKIT_UNARY(acosh)
OPKIT_UNARY(atanh) OPKIT_UNARY(sqrt) OPKIT_UNARY(rsqrt) OPKIT_UNARY(cbrt) OPKIT_UNARY(rcbrt)
OPKIT_UNARY(erf) OPKIT_UNARY(erfc) OPKIT_UNARY(tgamma) OPKIT_UNARY(lgamma) OPKIT_UNARY(floor)
OPKIT_UNARY(ceil) OPKIT_UNARY(trunc) OPKIT_UNARY(round) OPKIT_UNARY(rint) OPKIT_UNARY(nearbyint)
OPKIT_UNARY(fabs) OPKIT_UNARY(sinpi) OPKIT_UNARY(cospi) OPKIT_UNARY(normcdf) OPKIT_UNARY(erfinv)
OPKIT_UNARY(erfcinv) OPKIT_UNARY(normcdfinv)
OPKIT_BINARY(pow) OPKIT_BINARY(atan2) OPKIT_BINARY(hypot) OPKIT_BINARY(fmod) OPKIT_BINARY(fdim)
OPKIT_BINARY(remainder) OPKIT_BINARY(copysign) OPKIT_BINARY(fmin) OPKIT_BINARY(fmax)
#endif

namespace std {
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t;
using ::abs, ::fabs, ::min, ::max, ::fmin, ::fmax, ::floor, ::ceil, ::round, ::fmod, ::fma;
using ::exp, ::expm1, ::log, ::log1p, ::log2, ::pow, ::sqrt, ::sin, ::cos, ::tanh, ::erf;
using ::exp2, ::log10, ::cbrt, ::hypot, ::tan, ::asin, ::acos, ::atan, ::atan2, ::sinh, ::cosh;
using ::erfc, ::trunc, ::rint, ::copysign, ::signbit;
using ::asinh, ::acosh, ::atanh, ::tgamma, ::lgamma, ::logb, ::nearbyint, ::remainder, ::fdim;
using ::ldexp, ::frexp, ::modf, ::nextafter, ::lround, ::llround, ::lrint, ::llrint;
using ::expf, ::logf, ::sqrtf, ::powf, ::sinf, ::cosf, ::tanhf, ::fabsf, ::fminf, ::fmaxf;
using ::floorf, ::ceilf, ::roundf, ::intptr_t, ::uintptr_t, ::ptrdiff_t, ::clock_t;
using ::isnan, ::isinf, ::isfinite, ::size_t;
}  // namespace std
