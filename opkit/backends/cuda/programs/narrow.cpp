// The simulator's conversions of half and bfloat16, for host code. It has no sites.
#include "../simulator/runtime/narrow.h"

extern "C" float opkit_host_widen(u32 bits, int fraction) { return opkit_widen(0, bits, fraction); }
extern "C" u32 opkit_host_narrow(double value, int fraction, int rounding) {
  return opkit_narrow(0, value, fraction, rounding);
}
