// __nv_bfloat16 and __nv_bfloat162.
#pragma once

#define OPKIT_H __nv_bfloat16
#define OPKIT_H2 __nv_bfloat162
#define OPKIT_RAW __nv_bfloat16_raw
#define OPKIT_RAW2 __nv_bfloat162_raw
#define OPKIT_FRACTION 7
#define OPKIT_NAME(before, after) before##bfloat16##after
#define OPKIT_DOUBLED __bfloat162bfloat162
#include "narrow.h"

typedef __nv_bfloat16 nv_bfloat16;
typedef __nv_bfloat162 nv_bfloat162;

#define CUDART_INF_BF16 __ushort_as_bfloat16(0x7f80)
#define CUDART_NAN_BF16 __ushort_as_bfloat16(0x7fff)
#define CUDART_MIN_DENORM_BF16 __ushort_as_bfloat16(0x0001)
#define CUDART_MAX_NORMAL_BF16 __ushort_as_bfloat16(0x7f7f)
#define CUDART_NEG_ZERO_BF16 __ushort_as_bfloat16(0x8000)
#define CUDART_ZERO_BF16 __ushort_as_bfloat16(0x0000)
#define CUDART_ONE_BF16 __ushort_as_bfloat16(0x3f80)
