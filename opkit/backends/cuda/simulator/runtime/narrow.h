// Conversions for half and bfloat16, which not every processor has instructions for.
#pragma once
#include "platform.h"

enum Rounding { NEAREST, TOWARDS_ZERO, DOWN, UP };  // as in include/narrow.h

static double power_of_two(int exponent) {
  return __builtin_bit_cast(double, u64(exponent + 1023) << 52);
}

EXPORT float opkit_widen(int, u32 bits, int fraction_bits) {
  if (fraction_bits == 7) return __builtin_bit_cast(float, bits << 16);
  u32 sign = bits >> 15 << 31, exponent = bits >> 10 & 31, fraction = bits & 1023;
  if (exponent == 0) return (sign ? -0x1p-24f : 0x1p-24f) * fraction;
  return __builtin_bit_cast(float,
                            sign | (exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
}

EXPORT u32 opkit_narrow(int, double value, int fraction_bits, int rounding) {
  u64 bits = __builtin_bit_cast(u64, value);
  u32 sign = bits >> 63 << 15, infinity = 0x7fff >> fraction_bits << fraction_bits;
  int exponent = int(bits >> 52 & 2047) - 1023, lowest = fraction_bits == 7 ? -126 : -14;
  if (exponent == 1024) return bits << 12 ? 0x7fff : sign | infinity;  // a GPU makes one NaN only
  if (exponent < lowest) exponent = lowest;
  double steps = __builtin_fabs(value) * power_of_two(fraction_bits - exponent);
  u32 whole = u32(steps);
  double rest = steps - whole;
  bool is_outwards = rounding == (sign ? DOWN : UP);
  whole += rounding == NEAREST ? rest > 0.5 || (rest == 0.5 && whole % 2) : is_outwards && rest > 0;
  u32 magnitude = (u32(exponent - lowest) << fraction_bits) + whole;  // a carry raises the exponent
  if (magnitude >= infinity) magnitude = infinity - (rounding != NEAREST && !is_outwards);
  return sign | magnitude;
}
