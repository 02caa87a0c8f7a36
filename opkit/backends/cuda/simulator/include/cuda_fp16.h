// __half and __half2.
#pragma once

#define OPKIT_H __half
#define OPKIT_H2 __half2
#define OPKIT_RAW __half_raw
#define OPKIT_RAW2 __half2_raw
#define OPKIT_FRACTION 10
#define OPKIT_NAME(before, after) before##half##after
#define OPKIT_DOUBLED __half2half2
#include "narrow.h"

typedef __half half;
typedef __half2 half2;

#define CUDART_INF_FP16 __ushort_as_half(0x7c00)
#define CUDART_NAN_FP16 __ushort_as_half(0x7fff)
#define CUDART_MIN_DENORM_FP16 __ushort_as_half(0x0001)
#define CUDART_MAX_NORMAL_FP16 __ushort_as_half(0x7bff)
#define CUDART_NEG_ZERO_FP16 __ushort_as_half(0x8000)
#define CUDART_ZERO_FP16 __ushort_as_half(0x0000)
#define CUDART_ONE_FP16 __ushort_as_half(0x3c00)
