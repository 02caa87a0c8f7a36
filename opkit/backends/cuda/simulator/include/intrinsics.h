// Floating-point intrinsics. The fast ones, such as __expf, are as exact here as the slow ones.

#define OPKIT_FAST(name) \
  OPKIT_INLINE float __##name(float x) { return name(x); }
OPKIT_FAST(expf)
OPKIT_FAST(exp10f)
OPKIT_FAST(logf)
OPKIT_FAST(log2f)
OPKIT_FAST(log10f)
OPKIT_FAST(sinf)
OPKIT_FAST(cosf)
OPKIT_FAST(tanf)
OPKIT_FAST(tanhf)
OPKIT_INLINE float __powf(float x, float y) { return opkit_detail::fast_power(x, y); }
OPKIT_INLINE void __sincosf(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
// It multiplies by 1 / y, which is flushed to zero for a huge y.
OPKIT_INLINE float __fdividef(float x, float y) {
  return fabsf(y) > 0x1p126f ? x * copysignf(0, y) : x / y;
}
OPKIT_INLINE float fdividef(float x, float y) { return x / y; }
OPKIT_INLINE float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
OPKIT_INLINE float __frsqrt_rn(float x) { return rsqrtf(x); }
OPKIT_INLINE int __isnanf(float x) { return isnan(x); }
OPKIT_INLINE int __isinff(float x) { return isinf(x); }
OPKIT_INLINE int __finitef(float x) { return isfinite(x); }
OPKIT_INLINE int __signbitf(float x) { return signbit(x); }
OPKIT_INLINE int __isnan(double x) { return isnan(x); }
OPKIT_INLINE int __isinf(double x) { return isinf(x); }
OPKIT_INLINE int __finite(double x) { return isfinite(x); }
OPKIT_INLINE int __signbit(double x) { return signbit(x); }

#define OPKIT_NEAREST(T, letter, fused)                         \
  OPKIT_INLINE T __##letter##add_rn(T x, T y) { return x + y; } \
  OPKIT_INLINE T __##letter##sub_rn(T x, T y) { return x - y; } \
  OPKIT_INLINE T __##letter##mul_rn(T x, T y) { return x * y; } \
  OPKIT_INLINE T __##letter##div_rn(T x, T y) { return x / y; } \
  OPKIT_INLINE T __##letter##rcp_rn(T x) { return 1 / x; }      \
  OPKIT_INLINE T __##letter##sqrt_rn(T x) { return sqrt(x); }   \
  OPKIT_INLINE T fused(T x, T y, T z) { return fma(x, y, z); }
OPKIT_NEAREST(float, f, __fmaf_rn)
OPKIT_NEAREST(double, d, __fma_rn)

// The rounded number keeps its type, which decides what a NaN becomes; see instrument.py.
#define OPKIT_TO_INTEGER(name, From, To, convert)                 \
  OPKIT_INLINE To name##_rn(From x) { return convert(rint(x)); }  \
  OPKIT_INLINE To name##_rz(From x) { return convert(x); }        \
  OPKIT_INLINE To name##_rd(From x) { return convert(floor(x)); } \
  OPKIT_INLINE To name##_ru(From x) { return convert(ceil(x)); }
#define OPKIT_CONVERSIONS(T, name)                          \
  OPKIT_TO_INTEGER(__float2##name, float, T, (T))           \
  OPKIT_TO_INTEGER(__double2##name, double, T, (T))         \
  OPKIT_INLINE float __##name##2float_rn(T x) { return x; } \
  OPKIT_INLINE double __##name##2double_rn(T x) { return x; }
OPKIT_CONVERSIONS(int, int)
OPKIT_CONVERSIONS(unsigned, uint)
OPKIT_CONVERSIONS(long long, ll)
OPKIT_CONVERSIONS(unsigned long long, ull)

OPKIT_INLINE float __double2float_rn(double x) { return x; }
OPKIT_INLINE float __double2float_rd(double x) {
  return float(x) > x ? nextafterf(x, -INFINITY) : float(x);
}
OPKIT_INLINE float __double2float_ru(double x) { return -__double2float_rd(-x); }
OPKIT_INLINE float __double2float_rz(double x) { return copysignf(__double2float_rd(fabs(x)), x); }

namespace opkit_detail {
// A cast of a float to char or short is cut from an int, but a 16-bit float's conversion saturates.
template <class T> OPKIT_INLINE T saturated(float x) {
  if constexpr (sizeof(T) >= 4) return x;
  constexpr int count = 1 << 8 * (sizeof(T) % 4), lowest = T(-1) < 0 ? -count / 2 : 0;
  return min(max(int(x), lowest), lowest + count - 1);
}

// An integer as a double. Lost bits set the last one, so a second rounding gives what one would.
template <class T> OPKIT_INLINE double widened(T x) {
  if constexpr (__is_integral(T) && sizeof(T) == 8) {
    bool is_long = x > T(1ll << 53) || (x < 0 && x < T(-(1ll << 53)));
    if (is_long && x & 2047) x = (x & ~T(2047)) | 2048;
  }
  return x;
}
}  // namespace opkit_detail

#define OPKIT_AS(name, From, To) \
  OPKIT_INLINE To name(From x) { return __builtin_bit_cast(To, x); }
OPKIT_AS(__float_as_int, float, int)
OPKIT_AS(__int_as_float, int, float)
OPKIT_AS(__float_as_uint, float, unsigned)
OPKIT_AS(__uint_as_float, unsigned, float)
OPKIT_AS(__double_as_longlong, double, long long)
OPKIT_AS(__longlong_as_double, long long, double)
OPKIT_INLINE int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
OPKIT_INLINE int __double2loint(double x) { return __double_as_longlong(x); }
OPKIT_INLINE double __hiloint2double(int high, int low) {
  return __longlong_as_double(OPKIT_I64(high) << 32 | unsigned(low));
}

// Addresses within one kind of memory, for inline PTX. See runtime/registers.h.
extern "C" {
size_t opkit_to_shared(const void*);
size_t opkit_from_shared(size_t);
}
OPKIT_INLINE size_t __cvta_generic_to_shared(const void* at) { return opkit_to_shared(at); }
OPKIT_INLINE void* __cvta_shared_to_generic(size_t at) { return (void*)opkit_from_shared(at); }
OPKIT_INLINE size_t __cvta_generic_to_global(const void* at) { return size_t(at); }
OPKIT_INLINE void* __cvta_global_to_generic(size_t at) { return (void*)at; }
