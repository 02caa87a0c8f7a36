// __nv_bfloat16 and __nv_bfloat162.
#pragma once

#define OPKIT_H __nv_bfloat16
#define OPKIT_H2 __nv_bfloat162
#define OPKIT_RAW __nv_bfloat16_raw
#define OPKIT_FRACTION 7
#define OPKIT_NAME(before, after) before##bfloat16##after
#define OPKIT_DOUBLED __bfloat162bfloat162
#include "narrow.h"

typedef __nv_bfloat16 nv_bfloat16;
typedef __nv_bfloat162 nv_bfloat162;
