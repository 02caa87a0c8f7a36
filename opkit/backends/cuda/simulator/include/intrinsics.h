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
OPKIT_INLINE float __powf(float x, float y) { return exp2(y * log2(double(x))); }  // NaN below 0
OPKIT_INLINE void __sincosf(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
OPKIT_INLINE float __fdividef(float x, float y) { return x / y; }
OPKIT_INLINE float fdividef(float x, float y) { return x / y; }
OPKIT_INLINE float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
OPKIT_INLINE float __frsqrt_rn(float x) { return rsqrtf(x); }
OPKIT_INLINE int __isnanf(float x) { return isnan(x); }
OPKIT_INLINE int __isinff(float x) { return isinf(x); }
OPKIT_INLINE int __finitef(float x) { return isfinite(x); }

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

#define OPKIT_TO_INTEGER(name, From, To)                         \
  OPKIT_INLINE To name##_rn(From x) { return rint(double(x)); }  \
  OPKIT_INLINE To name##_rz(From x) { return double(x); }        \
  OPKIT_INLINE To name##_rd(From x) { return floor(double(x)); } \
  OPKIT_INLINE To name##_ru(From x) { return ceil(double(x)); }
#define OPKIT_CONVERSIONS(T, name)                          \
  OPKIT_TO_INTEGER(__float2##name, float, T)                \
  OPKIT_TO_INTEGER(__double2##name, double, T)              \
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
