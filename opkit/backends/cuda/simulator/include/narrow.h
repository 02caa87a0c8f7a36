// A 16-bit float and its pair. cuda_fp16.h and cuda_bf16.h each include this, having defined:
//   OPKIT_H, OPKIT_H2   the two types
//   OPKIT_FRACTION      the bits in the fraction
//   OPKIT_NAME(a, b)    a name with the type's word in the middle: __float2 half _rn
// Arithmetic is done in double, where it is exact or nearly so, and rounded once.

#pragma clang force_cuda_host_device begin

struct OPKIT_RAW {
  unsigned short x;
};
struct __align__(4) OPKIT_RAW2 {
  unsigned short x, y;
};

struct __align__(2) OPKIT_H {
  OPKIT_H() = default;
  OPKIT_INLINE constexpr OPKIT_H(const OPKIT_RAW& raw) : __x(raw.x) {}
  template <class Number, class = typename opkit_detail::Real<Number>::type>
  OPKIT_INLINE OPKIT_H(Number value)
      : __x(opkit_narrow(opkit_detail::widened(value), OPKIT_FRACTION, 0)) {}
  OPKIT_INLINE operator OPKIT_RAW() const { return {__x}; }
  OPKIT_INLINE operator OPKIT_RAW() const volatile { return {__x}; }
  OPKIT_INLINE operator float() const { return opkit_widen(__x, OPKIT_FRACTION); }
  OPKIT_INLINE operator bool() const { return __x & 0x7fff; }
#define OPKIT_CAST(T) \
  OPKIT_INLINE operator T() const { return opkit_detail::saturated<T>(*this); }
  OPKIT_CAST(char)
  OPKIT_CAST(signed char)
  OPKIT_CAST(unsigned char)
  OPKIT_CAST(short)
  OPKIT_CAST(unsigned short)
  OPKIT_CAST(int)
  OPKIT_CAST(unsigned)
  OPKIT_CAST(long)
  OPKIT_CAST(unsigned long)
  OPKIT_CAST(long long)
  OPKIT_CAST(unsigned long long)
  template <class = void> OPKIT_INLINE void operator=(const OPKIT_RAW& raw) volatile {
    __x = raw.x;
  }

 protected:
  unsigned short __x;
};

struct __align__(4) OPKIT_H2 {
  OPKIT_H x, y;
  OPKIT_H2() = default;
  OPKIT_INLINE constexpr OPKIT_H2(const OPKIT_H& x, const OPKIT_H& y) : x(x), y(y) {}
  OPKIT_INLINE OPKIT_H2(const OPKIT_RAW2& raw) : x(OPKIT_RAW{raw.x}), y(OPKIT_RAW{raw.y}) {}
  OPKIT_INLINE operator OPKIT_RAW2() const { return {OPKIT_RAW(x).x, OPKIT_RAW(y).x}; }
};

// Conversions. The last argument of opkit_narrow is the rounding: nearest, to zero, down, up.
#define OPKIT_ROUNDED(name, T, rounding)                                            \
  OPKIT_INLINE OPKIT_H name(T x) {                                                  \
    double wide = opkit_detail::widened(x);                                         \
    return OPKIT_RAW{(unsigned short)opkit_narrow(wide, OPKIT_FRACTION, rounding)}; \
  }
#define OPKIT_FROM(word, T)                         \
  OPKIT_ROUNDED(OPKIT_NAME(__##word##2, _rn), T, 0) \
  OPKIT_ROUNDED(OPKIT_NAME(__##word##2, _rz), T, 1) \
  OPKIT_ROUNDED(OPKIT_NAME(__##word##2, _rd), T, 2) \
  OPKIT_ROUNDED(OPKIT_NAME(__##word##2, _ru), T, 3)
#define OPKIT_EXPANDED(macro, ...) macro(__VA_ARGS__)
#define OPKIT_BOTH_WAYS(word, T) \
  OPKIT_FROM(word, T)            \
  OPKIT_EXPANDED(OPKIT_TO_INTEGER, OPKIT_NAME(__, 2##word), OPKIT_H, T, opkit_detail::saturated<T>)
OPKIT_FROM(float, float)
OPKIT_ROUNDED(OPKIT_NAME(__float2, ), float, 0)
OPKIT_ROUNDED(OPKIT_NAME(__double2, ), double, 0)
OPKIT_BOTH_WAYS(short, short)
OPKIT_BOTH_WAYS(ushort, unsigned short)
OPKIT_BOTH_WAYS(int, int)
OPKIT_BOTH_WAYS(uint, unsigned)
OPKIT_BOTH_WAYS(ll, long long)
OPKIT_BOTH_WAYS(ull, unsigned long long)
OPKIT_INLINE float OPKIT_NAME(__, 2float)(OPKIT_H a) { return a; }
OPKIT_INLINE signed char OPKIT_NAME(__, 2char_rz)(OPKIT_H a) { return a; }
OPKIT_INLINE unsigned char OPKIT_NAME(__, 2uchar_rz)(OPKIT_H a) { return a; }
OPKIT_AS(OPKIT_NAME(__, _as_short), OPKIT_H, short)
OPKIT_AS(OPKIT_NAME(__, _as_ushort), OPKIT_H, unsigned short)
OPKIT_AS(OPKIT_NAME(__short_as_, ), short, OPKIT_H)
OPKIT_AS(OPKIT_NAME(__ushort_as_, ), unsigned short, OPKIT_H)

// Making pairs and taking them apart.
OPKIT_INLINE OPKIT_H2 OPKIT_NAME(make_, 2)(OPKIT_H a, OPKIT_H b) { return {a, b}; }
OPKIT_INLINE OPKIT_H2 OPKIT_NAME(__halves2, 2)(OPKIT_H a, OPKIT_H b) { return {a, b}; }
OPKIT_INLINE OPKIT_H2 OPKIT_NAME(__floats2, 2_rn)(float a, float b) { return {a, b}; }
OPKIT_INLINE OPKIT_H2 OPKIT_NAME(__float2, 2_rn)(float a) { return {a, a}; }
OPKIT_INLINE OPKIT_H2 OPKIT_NAME(__float22, 2_rn)(float2 a) { return {a.x, a.y}; }
OPKIT_INLINE OPKIT_H2 OPKIT_DOUBLED(OPKIT_H a) { return {a, a}; }
OPKIT_INLINE float2 OPKIT_NAME(__, 22float2)(OPKIT_H2 a) { return {a.x, a.y}; }
OPKIT_INLINE float __low2float(OPKIT_H2 a) { return a.x; }
OPKIT_INLINE float __high2float(OPKIT_H2 a) { return a.y; }
OPKIT_INLINE OPKIT_H OPKIT_NAME(__low2, )(OPKIT_H2 a) { return a.x; }
OPKIT_INLINE OPKIT_H OPKIT_NAME(__high2, )(OPKIT_H2 a) { return a.y; }
OPKIT_INLINE OPKIT_H2 OPKIT_NAME(__low2, 2)(OPKIT_H2 a) { return {a.x, a.x}; }
OPKIT_INLINE OPKIT_H2 OPKIT_NAME(__high2, 2)(OPKIT_H2 a) { return {a.y, a.y}; }
OPKIT_INLINE OPKIT_H2 OPKIT_NAME(__lows2, 2)(OPKIT_H2 a, OPKIT_H2 b) { return {a.x, b.x}; }
OPKIT_INLINE OPKIT_H2 OPKIT_NAME(__highs2, 2)(OPKIT_H2 a, OPKIT_H2 b) { return {a.y, b.y}; }
OPKIT_INLINE OPKIT_H2 __lowhigh2highlow(OPKIT_H2 a) { return {a.y, a.x}; }

// Each of these defines a function of one number, and the same for both numbers of a pair.
#define OPKIT_OF_ONE(one, pair, result) \
  OPKIT_INLINE OPKIT_H one(OPKIT_H h) { \
    double a = h;                       \
    return result;                      \
  }                                     \
  OPKIT_INLINE OPKIT_H2 pair(OPKIT_H2 a) { return {one(a.x), one(a.y)}; }
#define OPKIT_OF_TWO(one, pair, result)            \
  OPKIT_INLINE OPKIT_H one(OPKIT_H g, OPKIT_H h) { \
    double a = g, b = h;                           \
    return result;                                 \
  }                                                \
  OPKIT_INLINE OPKIT_H2 pair(OPKIT_H2 a, OPKIT_H2 b) { return {one(a.x, b.x), one(a.y, b.y)}; }
#define OPKIT_OF_THREE(one, pair, result)                          \
  OPKIT_INLINE OPKIT_H one(OPKIT_H f, OPKIT_H g, OPKIT_H h) {      \
    double a = f, b = g, c = h;                                    \
    return result;                                                 \
  }                                                                \
  OPKIT_INLINE OPKIT_H2 pair(OPKIT_H2 a, OPKIT_H2 b, OPKIT_H2 c) { \
    return {one(a.x, b.x, c.x), one(a.y, b.y, c.y)};               \
  }
#define OPKIT_FUNCTION(name) OPKIT_OF_ONE(h##name, h2##name, name(a))
#define OPKIT_OPERATOR(T, sign, function)                                         \
  OPKIT_INLINE T operator sign(const T& a, const T& b) { return function(a, b); } \
  OPKIT_INLINE T& operator sign## = (T & a, const T& b) { return a = function(a, b); }
#define OPKIT_ARITHMETIC(name, pair, sign)                             \
  OPKIT_OF_TWO(name, pair, a sign b)                                   \
  OPKIT_OF_TWO(name##_rn, pair##_rn, a sign b)                         \
  OPKIT_OF_TWO(name##_sat, pair##_sat, fmin(fmax(a sign b, 0.0), 1.0)) \
  OPKIT_OPERATOR(OPKIT_H, sign, name)                                  \
  OPKIT_OPERATOR(OPKIT_H2, sign, pair)
#define OPKIT_PAIRS(word)                                                     \
  OPKIT_INLINE OPKIT_H2 __h##word##2(OPKIT_H2 a, OPKIT_H2 b) {                \
    return {__h##word(a.x, b.x), __h##word(a.y, b.y)};                        \
  }                                                                           \
  OPKIT_INLINE bool __hb##word##2(OPKIT_H2 a, OPKIT_H2 b) {                   \
    return __h##word(a.x, b.x) && __h##word(a.y, b.y);                        \
  }                                                                           \
  OPKIT_INLINE unsigned __h##word##2_mask(OPKIT_H2 a, OPKIT_H2 b) {           \
    return __h##word(a.x, b.x) * 0xffffu | __h##word(a.y, b.y) * 0xffff0000u; \
  }
#define OPKIT_COMPARISON(word, sign)                                      \
  OPKIT_INLINE bool operator sign(const OPKIT_H& a, const OPKIT_H& b) {   \
    return float(a) sign float(b);                                        \
  }                                                                       \
  OPKIT_INLINE bool __h##word##u(OPKIT_H a, OPKIT_H b) {                  \
    return __hisnan(a) || __hisnan(b) || a sign b;                        \
  }                                                                       \
  OPKIT_INLINE bool __h##word(OPKIT_H a, OPKIT_H b) {                     \
    return !__hisnan(a) && !__hisnan(b) && a sign b;                      \
  }                                                                       \
  OPKIT_PAIRS(word)                                                       \
  OPKIT_PAIRS(word##u)                                                    \
  OPKIT_INLINE bool operator sign(const OPKIT_H2& a, const OPKIT_H2& b) { \
    return a.x sign b.x && a.y sign b.y;                                  \
  }

OPKIT_INLINE bool __hisnan(OPKIT_H a) { return isnan(float(a)); }
OPKIT_INLINE int __hisinf(OPKIT_H a) { return isinf(float(a)) ? (float(a) < 0 ? -1 : 1) : 0; }
OPKIT_INLINE OPKIT_H2 __hisnan2(OPKIT_H2 a) { return {__hisnan(a.x), __hisnan(a.y)}; }
OPKIT_ARITHMETIC(__hadd, __hadd2, +)
OPKIT_ARITHMETIC(__hsub, __hsub2, -)
OPKIT_ARITHMETIC(__hmul, __hmul2, *)
OPKIT_OF_TWO(__hdiv, __h2div, a / b)
OPKIT_OPERATOR(OPKIT_H, /, __hdiv)
OPKIT_OPERATOR(OPKIT_H2, /, __h2div)
OPKIT_COMPARISON(eq, ==)
OPKIT_COMPARISON(ne, !=)
OPKIT_COMPARISON(lt, <)
OPKIT_COMPARISON(le, <=)
OPKIT_COMPARISON(gt, >)
OPKIT_COMPARISON(ge, >=)
OPKIT_OF_ONE(__hneg, __hneg2, -a)
OPKIT_OF_ONE(__habs, __habs2, fabs(a))
OPKIT_OF_ONE(hrcp, h2rcp, 1 / a)
OPKIT_OF_TWO(__hmax, __hmax2, fmax(a, b))
OPKIT_OF_TWO(__hmax_nan, __hmax2_nan, a != a || a > b ? a : b)
OPKIT_OF_TWO(__hmin, __hmin2, fmin(a, b))
OPKIT_OF_TWO(__hmin_nan, __hmin2_nan, a != a || a < b ? a : b)
#if OPKIT_FRACTION == 10 || OPKIT_HAS_SM(80)  // bfloat16 has no fused multiply-add before that
OPKIT_OF_THREE(__hfma, __hfma2, a* b + c)
OPKIT_OF_THREE(__hfma_sat, __hfma2_sat, fmin(fmax(a* b + c, 0.0), 1.0))
OPKIT_OF_THREE(__hfma_relu, __hfma2_relu, opkit_detail::relu(a* b + c))
#endif
OPKIT_FUNCTION(exp)
OPKIT_FUNCTION(exp2)
OPKIT_FUNCTION(exp10)
OPKIT_FUNCTION(log)
OPKIT_FUNCTION(log2)
OPKIT_FUNCTION(log10)
OPKIT_FUNCTION(sqrt)
OPKIT_FUNCTION(rsqrt)
OPKIT_FUNCTION(sin)
OPKIT_FUNCTION(cos)
OPKIT_FUNCTION(tanh)
OPKIT_OF_ONE(htanh_approx, h2tanh_approx, tanh(a))
OPKIT_FUNCTION(floor)
OPKIT_FUNCTION(ceil)
OPKIT_FUNCTION(trunc)
OPKIT_FUNCTION(rint)
OPKIT_INLINE OPKIT_H operator-(const OPKIT_H& a) { return __hneg(a); }
OPKIT_INLINE OPKIT_H2 operator-(const OPKIT_H2& a) { return __hneg2(a); }
OPKIT_INLINE OPKIT_H operator+(const OPKIT_H& a) { return a; }
OPKIT_INLINE OPKIT_H& operator++(OPKIT_H& a) { return a += OPKIT_H(1); }
OPKIT_INLINE OPKIT_H& operator--(OPKIT_H& a) { return a -= OPKIT_H(1); }
OPKIT_INLINE OPKIT_H operator++(OPKIT_H& a, int) {
  OPKIT_H old = a;
  return ++a, old;
}
OPKIT_INLINE OPKIT_H operator--(OPKIT_H& a, int) {
  OPKIT_H old = a;
  return --a, old;
}

OPKIT_CACHED(OPKIT_H)
OPKIT_CACHED(OPKIT_H2)
OPKIT_SHUFFLES(OPKIT_H)
OPKIT_SHUFFLES(OPKIT_H2)
OPKIT_INLINE OPKIT_H opkit_observed(OPKIT_H old) { return old; }  // it serves as no flag
OPKIT_INLINE OPKIT_H2 opkit_observed(OPKIT_H2 old) { return old; }
OPKIT_ATOMIC_AS(atomicAdd, OPKIT_H, 0, 1, old + value)
OPKIT_ATOMIC_AS(atomicAdd, OPKIT_H2, 0, 1, old + value)

#pragma clang force_cuda_host_device end

#undef OPKIT_H
#undef OPKIT_H2
#undef OPKIT_RAW
#undef OPKIT_RAW2
#undef OPKIT_FRACTION
#undef OPKIT_NAME
#undef OPKIT_DOUBLED
