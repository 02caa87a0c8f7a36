// The hooks that stand in for a kernel's loads, stores and atomics.
#pragma once
#include "addresses.h"
#include "counters.h"

enum Manner {  // as in instrument.py
  VOLATILE = 1,
  PEEK = 2,   // the look at an address that comes just before atomicCAS, atomicMin or atomicMax
  WHOLE = 4,  // a struct at once, whose padding need not have been written
  UNEXAMINED = 8,  // the value is only moved or dropped
};

// What a shuffle gives for a lane that took no part: a NaN at every width, so arithmetic keeps it.
constexpr u64 UNDEFINED = 0x7ff77ff77ff77ff7;

HOT void move(void* to, const void* from, i64 size) {
  if (size == 4) __builtin_memcpy(to, from, 4);  // by far the commonest, and worth having inline
  else __builtin_memmove(to, from, size);
}

HOT char* value_at(const Place& place, Access access, i64 step) {
  static char zeros[256];  // to go on with: the same on every run, and harmless as an index
  Store& store = *place.store;
  u32 four;
  if (!store.written) return store.data + place.at;
  if (place.size == 4 && (move(&four, store.written + place.at, 4), four == 0x01010101))
    return store.data + place.at;
  for (i64 at = place.at; at < place.at + place.size; at += step) {
    if (store.written[at]) continue;
    i64 offset = at - launch->regions[place.region].origin;
    Fault fault = {"uninitialised", party(place.site, access), {}, place.region, offset,
                   place.size};
    if (!store.is_watched) fail(fault);
    if (!suspected.reason) (suspected = fault).detail = store.space;
    if (place.size <= i64(sizeof zeros)) return zeros;
  }
  return store.data + place.at;
}

HOT void put(const Place& place, const char* value) {
  Warp& warp = warps[me->id / WARP];
  if (warp.undefined.site && place.size > 1 && place.size <= 8 &&
      !__builtin_memcmp(value, &UNDEFINED, place.size))
    fail({"undefined", warp.undefined, warp.absent, 0, 0, 0, place.site});
  move(place.store->data + place.at, value, place.size);
  if (u8* written = place.store->written) {
    if (place.size == 4) __builtin_memset(written + place.at, 1, 4);
    else __builtin_memset(written + place.at, 1, place.size);
  }
  me->is_returning = false;
}

// Returns where the kernel may then load from.
EXPORT char* opkit_read(int site, u64 address, i64 size, int align, int manner) {
  if (manner & VOLATILE) poll();
  if (is_private(address)) return private_memory(site, READ, address, size, align);
  Place place = locate(site, READ, address, size, align);
  if (place.store->is_watched) check_read(place, manner & (VOLATILE | PEEK), manner & VOLATILE);
  if (launch->counters) note(place, READ, align);
  if (manner & UNEXAMINED) return place.store->data + place.at;
  return value_at(place, READ, manner & WHOLE ? smaller(align, 8) : 1);
}

EXPORT void opkit_write(int site, u64 address, const char* value, i64 size, int align, int manner) {
  if (is_private(address))
    return move(private_memory(site, WRITE, address, size, align), value, size);
  Place place = locate(site, WRITE, address, size, align);
  place.store->is_watched = true;             // const can be cast away
  if (manner & VOLATILE && me->has_fenced) {  // raising a flag, as it was done before atomics
    publish();
    check_atomic(place);
  } else {
    check_write(place, value);
  }
  if (launch->counters) note(place, WRITE, align);
  put(place, value);
}

// memcpy looks at no value, so unwritten bytes may be copied, and are unwritten where they arrive.
EXPORT void opkit_copy(int site, u64 to, u64 from, i64 size) {
  if (size == 0) return;
  int align = 1 << __builtin_ctzll(to | from | size | 16);
  bool is_carried = !is_private(to) && !is_private(from);
  opkit_write(site + 1, to, opkit_read(site, from, size, align, is_carried ? UNEXAMINED : 0), size,
              align, 0);
  if (!is_carried) return;
  Place source = locate(site, READ, from, size, 1), target = locate(site, WRITE, to, size, 1);
  if (source.store->written && target.store->written)
    move(target.store->written + target.at, source.store->written + source.at, size);
}

EXPORT void opkit_fill(int site, u64 address, int byte, i64 size) {
  char value[16];
  __builtin_memset(value, byte, sizeof value);
  int part = 1 << __builtin_ctzll(address | size | 16);
  for (i64 done = 0; done < size; done += part)
    opkit_write(site, address + done, value, part, 1, 0);
}

static Place locate_atomic(int site, u64 address, int size) {
  if (is_private(address)) {
    private_memory(site, ATOMIC, address, size, size);
    fail({"local atomic", party(site, ATOMIC)});
  }
  return locate(site, ATOMIC, address, size, size);
}

// An atomic is these two with its arithmetic between them. No other thread runs in the meantime.
EXPORT u64 opkit_atomic_load(int site, u64 address, int size, int is_examined) {
  poll();
  Place place = locate_atomic(site, address, size);
  place.store->is_watched = true;
  publish();
  check_atomic(place);
  if (launch->counters) note(place, ATOMIC, size);
  u64 old = 0;
  move(&old, is_examined ? value_at(place, ATOMIC, 1) : place.store->data + place.at, size);
  return old;
}

EXPORT u64 opkit_atomic_compare(int site, u64 address, int size) {
  return opkit_atomic_load(site, address, size, true);
}

EXPORT void opkit_atomic_store(int site, u64 address, int size, u64 value) {
  put(locate_atomic(site, address, size), (char*)&value);
}
