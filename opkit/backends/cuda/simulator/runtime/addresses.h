// From a kernel's pointer to real memory, if it may go there.
#pragma once
#include "origins.h"
#include "races.h"

HOT bool is_private(u64 address) {
  u64 tag = address >> REGION_SHIFT;
  return tag == 0 || tag >= u64(launch->region_count);
}

// What builder.py puts in front of a local variable whose address is taken. The variable's shadow,
// if it has one, comes after it. A pointer to it has the top bit set, then 23 bits of the header's
// address, and then an offset.
struct alignas(16) LocalHeader {
  u64 size : 24, site : 16, has_shadow : 1, magic : 23;
};
constexpr u64 LOCAL_MAGIC = 0x2c5a3b, LOCAL_SPAN = 1ull << 40, STACK_SPAN = 1 << 27;

struct Private {
  char* data;
  u8* shadow;  // or null
  int declaration;
  i64 offset;
};

static u64 stray_count;

// Reports a bad address. To keep going, a read there gives zeros and a write is lost.
COLD char* stray(const Fault& fault, i64 size) {
  if (size < 0 || size > nowhere.size) fail(fault);
  report(fault);
  stray_count++;
  __builtin_memset(nowhere.data, 0, size);
  return nowhere.data;
}

COLD Place stray_place(const Fault& fault) {
  stray(fault, fault.size);
  return {&nowhere, 0, fault.size, int(fault.party.site)};
}

COLD Private outside_variables(int site, Access access, u64 address, i64 size) {
  if (access == READ && address - u64(launch->position) < 13 * sizeof(u32)) return {(char*)address};
  bool is_null = address + (1ull << 32) < 1ull << 33;
  return {stray({is_null ? "null" : "wild", party(site, access)}, size)};
}

// A thread's own variables. No other thread can reach them, so they cannot race.
HOT Private private_memory(int site, Access access, u64 address, i64 size, i64 align) {
  u64 depth = (address / LOCAL_SPAN * sizeof(LocalHeader) - u64(me->stack)) % STACK_SPAN;
  LocalHeader* header = (LocalHeader*)(me->stack + depth);
  if (i64(address) >= 0 || depth >= u64(launch->stack_bytes) || header->magic != LOCAL_MAGIC)
    return outside_variables(site, access, address, size);
  i64 offset = i64(address % LOCAL_SPAN - LOCAL_SPAN / 2), length = header->size;
  int declaration = header->site;
  if (offset < 0 || offset > length - size || size < 0)
    return {stray({"local", party(site, access), {declaration}, 0, offset, size}, size)};
  if (offset & (align - 1)) {
    Fault fault = {"local misaligned", party(site, access), {declaration}, 0, offset, size, align};
    return {stray(fault, size)};
  }
  char* data = (char*)(header + 1) + offset;
  return {data, header->has_shadow ? (u8*)data + length : nullptr, declaration, offset};
}

static bool is_in_a_gap(const Region& region, i64 offset) {
  i64 rest = (offset - region.low) / region.itemsize;
  for (int axis = 0; axis < region.axes; axis++) {
    if (rest / region.strides[axis] >= region.lengths[axis]) return true;
    rest %= region.strides[axis];
  }
  return rest != 0;
}

HOT Place locate(int site, Access access, u64 address, i64 size, i64 align) {
  int number = address >> REGION_SHIFT;
  const Region& region = launch->regions[number];
  i64 offset = i64(address % (2 * MIDDLE)) - MIDDLE;
  if (offset < region.low || offset > region.high - size || size < 0) {
    // Of a vector that straddles the end, name the first element that is outside.
    i64 outside = offset < region.low ? offset : larger(offset, region.high);
    return stray_place({"out-of-bounds", party(site, access), {}, number, outside, size});
  }
  if (offset & (align - 1))
    return stray_place({"misaligned", party(site, access), {}, number, offset, size, align});
  for (i64 done = 0; region.axes && done < size; done += region.itemsize)
    if (is_in_a_gap(region, offset + done))
      return stray_place({"gap", party(site, access), {}, number, offset + done, size});
  Store* store = launch->stores + region.store;
  if (access != READ && store->space == CONSTANT)
    return stray_place({"constant", party(site, access), {}, number, offset, size});
  return {store, region.origin + offset, size, site, number};
}
