// From a kernel's pointer to real memory, if it may go there.
#pragma once
#include "races.h"

HOT bool is_private(u64 address) {
  u64 tag = address >> REGION_SHIFT;
  return tag == 0 || tag >= u64(launch->region_count);
}

// Gives a local array a pointer that names it, so that its bounds hold wherever it is passed.
EXPORT u64 opkit_local(int site, char* data, i64 size) {
  // A function that is called again finds its old entry; a recursive call has its data elsewhere.
  int index = 0;
  while (index < me->local_count &&
         (me->locals[index].site != site || me->locals[index].data != data))
    index++;
  if (index == MOST_LOCALS) return u64(data);
  me->local_count = larger(me->local_count, index + 1);
  me->locals[index] = {data, size, site};
  return ((LOCAL_TAG + index) << REGION_SHIFT) + MIDDLE;
}

// A thread's own variables. No other thread can reach them, so only their bounds are checked.
static char* private_memory(int site, Access access, u64 address, i64 size, i64 align) {
  u64 index = (address >> REGION_SHIFT) - LOCAL_TAG;
  if (index < u64(me->local_count)) {
    Local& local = me->locals[index];
    i64 offset = i64(address % (2 * MIDDLE)) - MIDDLE;
    Party array = {local.site};
    if (offset < 0 || offset > local.size - size)
      fail({"local", party(site, access), array, 0, offset, size});
    if (offset & (align - 1))
      fail({"local misaligned", party(site, access), array, 0, offset, size, align});
    return local.data + offset;
  }
  bool is_on_stack = address - u64(me->stack) <= u64(launch->stack_bytes - size);
  bool is_position = access == READ && address - u64(launch->position) < 12 * sizeof(u32);
  if (is_on_stack || is_position) return (char*)address;
  bool is_null = address + (1ull << 32) < 1ull << 33;
  fail({is_null ? "null" : "wild", party(site, access)});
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
    fail({"out-of-bounds", party(site, access), {}, number, outside, size});
  }
  if (offset & (align - 1))
    fail({"misaligned", party(site, access), {}, number, offset, size, align});
  for (i64 done = 0; region.axes && done < size; done += region.itemsize)
    if (is_in_a_gap(region, offset + done))
      fail({"gap", party(site, access), {}, number, offset + done, size});
  Store* store = launch->stores + region.store;
  if (access != READ && store->space == CONSTANT)
    fail({"constant", party(site, access), {}, number, offset, size});
  return {store, region.origin + offset, size, site, number};
}
