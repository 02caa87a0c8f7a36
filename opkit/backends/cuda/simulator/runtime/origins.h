// Where undefined values come from. shadows.py follows them through the kernel: each byte of a
// shadow is 0 for a defined byte, and otherwise the number of its origin.
#pragma once
#include "bytes.h"
#include "state.h"

constexpr u8 UNWRITTEN = 255;  // a byte of a variable that nothing has written, or read yet

// For each site that has made an undefined value, the fault to raise if that value is used.
static Fault origins[UNWRITTEN];
static int origin_count;

static u8 add_origin(const Fault& fault) {
  int origin = 1;
  while (origin <= origin_count && origins[origin].party.site != fault.party.site) origin++;
  if (origin == UNWRITTEN) origin--;  // no room: the latest sites share a number
  const Party &old = origins[origin].party, &party = fault.party;
  bool is_repeat = origin <= origin_count && old.site == party.site && old.thread == party.thread;
  if (!is_repeat) origins[origin] = fault;
  origin_count = larger(origin_count, origin);
  return origin;
}

static Fault use_of(u8 origin, int site) {
  Fault fault = origin == UNWRITTEN ? Fault{"unwritten copy", party(site)} : origins[origin];
  fault.detail = site;
  return fault;
}

static u8 origin_in(u64 shadow) { return shadow >> (__builtin_ctzll(shadow) & ~7); }

// The shadow of a read of the local variable that `declaration` declares.
static void name_unwritten(u8* shadow, i64 size, int site, int declaration, i64 offset) {
  u8 origin = 0;
  for (i64 i = 0; i < size; i++) {
    if (shadow[i] != UNWRITTEN) continue;
    if (!origin) origin = add_origin({"unwritten", party(site), {declaration}, 0, offset + i});
    shadow[i] = origin;
  }
}

EXPORT u64 opkit_unwritten(int site, u64 shadow, int declaration, int offset) {
  name_unwritten((u8*)&shadow, sizeof shadow, site, declaration, offset);
  return shadow;
}

COLD void report_use(u8 origin, int site) { report(use_of(origin, site)); }

EXPORT void opkit_use(int site, u64 shadow) { report_use(origin_in(shadow), site); }

// A branch on an undefined value. `before` is 0 unless an earlier one waits for the same join.
EXPORT u8 opkit_doubt(int, u64 shadow, int before) {
  if (!before && !me->doubts++) me->doubt = origin_in(shadow);
  return origin_in(shadow);
}

EXPORT void opkit_end_doubt(int) { me->doubts--; }

// Before an effect that other threads could see.
HOT void require_no_doubt(int site) {
  if (me->doubts) report_use(me->doubt, site);
}

// Room for a shadow that is made up for one access.
struct Scratch {
  u8* bytes;
  i64 room;
  INLINE u8* at_least(i64 size) {
    if (size > room) free(bytes), bytes = zeroed<u8>(room = 2 * size);
    return bytes;
  }
};
static Scratch all_defined, made_up;

HOT bool is_defined(const u8* shadow, i64 size) { return are_all(shadow, 0, size); }
