// The 8-bit floats e4m3 and e5m2, alone and in twos and fours. They have conversions, and no
// arithmetic.
#pragma once
#include "cuda_bf16.h"
#include "cuda_fp16.h"
#pragma clang force_cuda_host_device begin

typedef unsigned char __nv_fp8_storage_t;
typedef unsigned short __nv_fp8x2_storage_t;
typedef unsigned __nv_fp8x4_storage_t;
enum __nv_saturation_t { __NV_NOSAT, __NV_SATFINITE };
enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };

namespace opkit_detail {
OPKIT_INLINE double power_of_two(int exponent) {
  return __builtin_bit_cast(double, (exponent + 1023ull) << 52);
}

// e5m2 is the top half of a half. e4m3 has no infinity, and one NaN of each sign.
OPKIT_INLINE float from_fp8(unsigned char bits, __nv_fp8_interpretation_t format) {
  if (format == __NV_E5M2) return opkit_widen(bits << 8, 10);
  unsigned as_half = (bits & 0x80) << 8 | (bits & 0x7f) << 7;  // whose exponent's bias is 8 more
  return (bits & 0x7f) == 0x7f ? NAN : opkit_widen(as_half, 10) * 256;
}
}  // namespace opkit_detail

// To nearest, and a tie to even.
OPKIT_INLINE __nv_fp8_storage_t __nv_cvt_double_to_fp8(double x, __nv_saturation_t saturation,
                                                       __nv_fp8_interpretation_t format) {
  if (x != x) return 0x7f;
  bool is_e4m3 = format == __NV_E4M3;
  int fraction = is_e4m3 ? 3 : 2, lowest = is_e4m3 ? -6 : -14, most = is_e4m3 ? 0x7e : 0x7b;
  double size = fmin(fabs(x), 0x1p17);
  int exponent = int(__builtin_bit_cast(long long, size) >> 52) - 1023;
  exponent = exponent < lowest ? lowest : exponent;
  int steps = rint(size * opkit_detail::power_of_two(fraction - exponent));
  int code = ((exponent - lowest) << fraction) + steps;  // a carry raises the exponent
  code = code > most ? most + (saturation == __NV_NOSAT) : code;
  return __builtin_bit_cast(unsigned long long, x) >> 63 << 7 | code;
}

#define OPKIT_TO_FP8(name, From, number)                                        \
  OPKIT_INLINE __nv_fp8_storage_t __nv_cvt_##name##_to_fp8(                     \
      From x, __nv_saturation_t saturation, __nv_fp8_interpretation_t format) { \
    return __nv_cvt_double_to_fp8(number, saturation, format);                  \
  }
OPKIT_TO_FP8(float, float, x)
OPKIT_TO_FP8(halfraw, __half_raw, float(__half(x)))
OPKIT_TO_FP8(bfloat16raw, __nv_bfloat16_raw, float(__nv_bfloat16(x)))

OPKIT_INLINE __nv_fp8x2_storage_t __nv_cvt_float2_to_fp8x2(float2 x, __nv_saturation_t saturation,
                                                           __nv_fp8_interpretation_t format) {
  return __nv_cvt_float_to_fp8(x.x, saturation, format) |
         __nv_cvt_float_to_fp8(x.y, saturation, format) << 8;
}

OPKIT_INLINE __half_raw __nv_cvt_fp8_to_halfraw(__nv_fp8_storage_t bits,
                                                __nv_fp8_interpretation_t format) {
  return __half(opkit_detail::from_fp8(bits, format));
}

// A constructor saturates.
#define OPKIT_FP8(suffix, format)                                                                \
  struct __nv_fp8_##suffix {                                                                     \
    __nv_fp8_storage_t __x;                                                                      \
    __nv_fp8_##suffix() = default;                                                               \
    template <class Number, class = typename opkit_detail::Real<Number>::type>                   \
    OPKIT_INLINE explicit __nv_fp8_##suffix(Number x)                                            \
        : __x(__nv_cvt_double_to_fp8(x, __NV_SATFINITE, format)) {}                              \
    OPKIT_INLINE explicit __nv_fp8_##suffix(__half x) : __nv_fp8_##suffix(float(x)) {}           \
    OPKIT_INLINE explicit __nv_fp8_##suffix(__nv_bfloat16 x) : __nv_fp8_##suffix(float(x)) {}    \
    OPKIT_INLINE explicit operator float() const { return opkit_detail::from_fp8(__x, format); } \
    OPKIT_INLINE explicit operator double() const { return float(*this); }                       \
    OPKIT_INLINE explicit operator int() const { return int(__half(float(*this))); }             \
    OPKIT_INLINE explicit operator __half() const { return float(*this); }                       \
    OPKIT_INLINE explicit operator __nv_bfloat16() const { return float(*this); }                \
  };                                                                                             \
  struct __nv_fp8x2_##suffix {                                                                   \
    __nv_fp8x2_storage_t __x;                                                                    \
    __nv_fp8x2_##suffix() = default;                                                             \
    OPKIT_INLINE explicit __nv_fp8x2_##suffix(float2 x)                                          \
        : __x(__nv_cvt_float2_to_fp8x2(x, __NV_SATFINITE, format)) {}                            \
    OPKIT_INLINE explicit __nv_fp8x2_##suffix(__half2 x)                                         \
        : __nv_fp8x2_##suffix(__half22float2(x)) {}                                              \
    OPKIT_INLINE explicit operator float2() const {                                              \
      return {opkit_detail::from_fp8(__x, format), opkit_detail::from_fp8(__x >> 8, format)};    \
    }                                                                                            \
    OPKIT_INLINE explicit operator __half2() const { return __float22half2_rn(float2(*this)); }  \
  };                                                                                             \
  struct __nv_fp8x4_##suffix {                                                                   \
    __nv_fp8x4_storage_t __x;                                                                    \
    __nv_fp8x4_##suffix() = default;                                                             \
    OPKIT_INLINE explicit __nv_fp8x4_##suffix(float4 x)                                          \
        : __x(__nv_cvt_float2_to_fp8x2({x.x, x.y}, __NV_SATFINITE, format) |                     \
              __nv_cvt_float2_to_fp8x2({x.z, x.w}, __NV_SATFINITE, format) << 16) {}             \
    OPKIT_INLINE explicit operator float4() const {                                              \
      using opkit_detail::from_fp8;                                                              \
      return {from_fp8(__x, format), from_fp8(__x >> 8, format), from_fp8(__x >> 16, format),    \
              from_fp8(__x >> 24, format)};                                                      \
    }                                                                                            \
  };
OPKIT_FP8(e4m3, __NV_E4M3)
OPKIT_FP8(e5m2, __NV_E5M2)

#pragma clang force_cuda_host_device end
