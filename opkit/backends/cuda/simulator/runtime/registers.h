// What inline PTX asks about the machine: special registers, and 32-bit addresses in shared memory.
#pragma once
#include "addresses.h"

// As in ptx.py. The first 12 are the axes of threadIdx, blockIdx, blockDim and gridDim.
enum Special { LANE = 12, WARP_ID, LANES_EQ, LANES_LT, LANES_LE, LANES_GT, LANES_GE };

EXPORT u64 opkit_special(int, int which) {
  if (which < LANE) return launch->position[which];
  u32 lane = me->id % WARP, own = 1u << lane, below = own - 1;
  u32 values[] = {lane, u32(me->id / WARP), own, below, below | own, ~(below | own), ~below};
  return values[which - LANE];
}

// A short address is a region and an offset, as a pointer is, so it keeps its variable's bounds.
constexpr int SHORT_REGION_SHIFT = 22;
constexpr i64 SHORT_MIDDLE = 1 << (SHORT_REGION_SHIFT - 1);

static bool is_in(Space space, u64 address) {
  if (is_private(address)) return false;
  return launch->stores[launch->regions[address >> REGION_SHIFT].store].space == space;
}

// A pointer to other memory, or one that is megabytes out of bounds, gives 0: that is in no region.
EXPORT u64 opkit_to_shared(int, u64 address) {
  u64 offset = address % (2 * MIDDLE) - MIDDLE + SHORT_MIDDLE;
  if (!is_in(SHARED, address) || offset >= 2 * SHORT_MIDDLE) return 0;
  return (address >> REGION_SHIFT << SHORT_REGION_SHIFT) + offset;
}

// A whole pointer passes through, since a card looks only at its low bits.
EXPORT u64 opkit_from_shared(int, u64 address) {
  if (address >> REGION_SHIFT) return address;
  u64 region = u32(address) >> SHORT_REGION_SHIFT;
  return (region << REGION_SHIFT) + MIDDLE + address % (2 * SHORT_MIDDLE) - SHORT_MIDDLE;
}

// The pointer for an instruction that works on shared memory alone.
EXPORT u64 opkit_shared_operand(int site, u64 address, int is_used) {
  address = opkit_from_shared(site, address);
  if (is_used && !is_in(SHARED, address)) fail({"not shared", party(site)});
  return address;
}
