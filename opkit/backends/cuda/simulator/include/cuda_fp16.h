// __half and __half2.
#pragma once

#define OPKIT_H __half
#define OPKIT_H2 __half2
#define OPKIT_RAW __half_raw
#define OPKIT_FRACTION 10
#define OPKIT_NAME(before, after) before##half##after
#define OPKIT_DOUBLED __half2half2
#include "narrow.h"

typedef __half half;
typedef __half2 half2;
