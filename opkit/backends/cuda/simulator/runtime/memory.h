// The hooks that stand in for a kernel's loads, stores and atomics.
#pragma once
#include "addresses.h"
#include "counters.h"
#include "guesses.h"

enum Manner {  // as in instrument.py
  VOLATILE = 1,
  SHADOWED = 2,    // the kernel follows this value's shadow, so the value may be undefined
  WHOLE = 4,       // a struct at once, which need not have been written in full
  UNEXAMINED = 8,  // the value is only moved or dropped
  AT_ONCE = 16,    // one request as wide as the alignment, even if fewer bytes are read
};
constexpr int SWAP_SHIFT = 8;  // the bits from here up name each atomicCAS that a load feeds

// Shared memory keeps the shadows of what is stored in it, as local variables do.
static Scratch shared_shadow;
static bool is_shared_shadowed;  // whether this block has stored anything undefined there

// For code that does not follow shadows, or an effect that others see. Of a struct, some may be
// unwritten: padding is, and a member may be of no interest. False after a fault.
static bool require_defined(const u8* shadow, i64 size, int site, int manner) {
  bool may_have_holes = manner & WHOLE && count_of(shadow, UNWRITTEN, size) < size;
  for (i64 i = 0; i < size; i++) {
    if (!shadow[i] || (may_have_holes && shadow[i] == UNWRITTEN)) continue;
    report_use(shadow[i], site);
    return false;
  }
  return true;
}

// Hands the kernel the shadow of a read whose bytes are not all defined.
COLD void give_shadow(const u8* shadow, i64 size, int site, int manner, int declaration,
                      i64 offset) {
  u8* copy = made_up.at_least(size);
  move(copy, shadow, size);
  if (declaration && !(manner & WHOLE)) name_unwritten(copy, size, site, declaration, offset);
  if (manner & SHADOWED) *launch->shadow = copy;
  else require_defined(copy, size, site, manner);
}

static void explain_early_read();  // in copies.h

static Fault unwritten_at(const Place& place, Access access, i64 at) {
  i64 offset = at - launch->regions[place.region].origin;
  return {"uninitialised", party(place.site, access), {}, place.region, offset, place.size};
}

// A read of shared or global memory, of which every `step`th byte must have been written.
COLD char* checked_value(const Place& place, Access access, i64 step, bool may_have_holes) {
  static char zeros[256];  // to go on with: the same on every run, and harmless as an index
  Store& store = *place.store;
  for (i64 at = place.at; at < place.at + place.size; at += step) {
    if (store.written[at] == VALUE || (may_have_holes && store.written[at] == HOLE)) continue;
    Fault fault = unwritten_at(place, access, at);
    if (!store.is_watched || me->doubts) report(fault);
    else if (!suspected.reason) (suspected = fault).detail = store.space;
    if (suspected.reason && launch->keep_going) {
      explain_early_read();
      add_fault(suspected);
      suspected = {};
    }
    if (place.size <= i64(sizeof zeros)) return zeros;
  }
  return store.data + place.at;
}

HOT bool is_written(const Place& place) {
  const u8* written = place.store->written;
  return !written || are_all(written + place.at, VALUE, place.size);
}

// A partly written struct may be copied. A float4 of a tensor is rather four reads at once.
static bool is_mere_copy(const Place& place, int align, int manner) {
  if (!(manner & SHADOWED) || !(manner & WHOLE)) return false;
  if (manner & UNEXAMINED) return true;
  bool is_vector = place.store->space == GLOBAL && align == place.size;
  return !is_vector && count_of(place.store->written + place.at, VALUE, place.size);
}

COLD char* read_undefined(const Place& place, int align, int manner) {
  Store& store = *place.store;
  char* data = store.data + place.at;
  bool is_whole = manner & WHOLE;
  if (!is_written(place) && !is_mere_copy(place, align, manner)) {
    // An integer may carry a struct too, on its way to a shuffle or an atomic.
    bool may_have_holes = is_whole || count_of(store.written + place.at, VALUE, place.size);
    data = checked_value(place, READ, is_whole ? smaller(align, 8) : 1, may_have_holes);
  }
  u8* shadow = made_up.at_least(place.size);
  bool has_shadow = store.space == SHARED && is_shared_shadowed;
  for (i64 i = 0, at = place.at; i < place.size; i++, at++) {
    if (store.written[at] == VALUE) shadow[i] = has_shadow ? shared_shadow.bytes[at] : 0;
    else shadow[i] = is_whole && data == store.data + place.at ? UNWRITTEN : 0;
    if (shadow[i] == UNWRITTEN && !is_whole) shadow[i] = add_origin(unwritten_at(place, READ, at));
  }
  give_shadow(shadow, place.size, place.site, manner, 0, 0);
  return data;
}

// Apart from opkit_read, so that a read of a local variable does not pay for its many registers.
APART char* read_shared_or_global(int site, u64 address, i64 size, int align, int manner) {
  if (manner & VOLATILE) poll();
  Place place = locate(site, READ, address, size, align);
  if (place.store->is_watched) {
    u32 swaps = u32(manner) >> SWAP_SHIFT;
    if (swaps && !(manner & VOLATILE)) note_guess(place, swaps);
    check_read(place, swaps || manner & VOLATILE, manner & VOLATILE);
  }
  if (launch->counters) note(place, READ, align, manner & AT_ONCE);
  if (!is_written(place) || (is_shared_shadowed && place.store->space == SHARED))
    return read_undefined(place, align, manner);
  if (manner & SHADOWED) *launch->shadow = all_defined.at_least(size);
  return place.store->data + place.at;
}

HOT char* read_private(int site, u64 address, i64 size, int align, int manner) {
  Private local = private_memory(site, READ, address, size, align);
  if (local.shadow && !is_defined(local.shadow, size))
    give_shadow(local.shadow, size, site, manner, local.declaration, local.offset);
  else if (manner & SHADOWED)
    *launch->shadow = local.shadow ? local.shadow : all_defined.at_least(size);
  return local.data;
}

// `a > b ? a : b` may pick either of two local variables. Any other undefined address is a fault.
COLD char* read_at_undefined(int site, u64 address, i64 size, int manner, u64 address_shadow) {
  if (i64(address) >= 0 || !(manner & SHADOWED)) {
    opkit_use(site, address_shadow);
    if (is_private(address)) return read_private(site, address, size, 1, manner);
    return read_shared_or_global(site, address, size, 1, manner);
  }
  u8 origin = opkit_doubt(site, address_shadow, 0);
  char* data = private_memory(site, READ, address, size, 1).data;
  opkit_end_doubt(site);
  set(made_up.at_least(size), origin, size);
  *launch->shadow = made_up.bytes;
  return data;
}

// Returns where the kernel may then load from.
EXPORT char* opkit_read(int site, u64 address, i64 size, int align, int manner,
                        u64 address_shadow) {
  if (address_shadow) return read_at_undefined(site, address, size, manner, address_shadow);
  if (is_private(address)) return read_private(site, address, size, align, manner);
  return read_shared_or_global(site, address, size, align, manner);
}

// The shadow that a store leaves: null if all of it is defined.
HOT const u8* shadow_to_store(const u8* shadow, i64 size) {
  if (!me->doubts) return shadow && !is_defined(shadow, size) ? shadow : nullptr;
  set(made_up.at_least(size), me->doubt, size);
  return made_up.bytes;
}

// On the host, a hole reads as unwritten memory does; see heap.py.
COLD void leave_holes(const Place& place, const u8* shadow) {
  bool is_empty = count_of(shadow, UNWRITTEN, place.size) == place.size;
  for (i64 i = 0, at = place.at; i < place.size; i++, at++) {
    if (!shadow[i]) continue;
    place.store->written[at] = is_empty ? NOTHING : HOLE;
    place.store->data[at] = at % 2 ? 0x7f : 0xf7;
  }
}

HOT void put(const Place& place, const char* value, const u8* shadow) {
  Store& store = *place.store;
  move(store.data + place.at, value, place.size);
  if (store.written) set(store.written + place.at, VALUE, place.size);
  if (store.space == SHARED && (shadow || is_shared_shadowed)) {
    if (!is_shared_shadowed) {
      close_windows();
      set(shared_shadow.at_least(store.size), 0, store.size);
    }
    is_shared_shadowed = true;
    if (shadow) move(shared_shadow.bytes + place.at, shadow, place.size);
    else set(shared_shadow.bytes + place.at, 0, place.size);
  } else if (shadow && store.written) {
    leave_holes(place, shadow);
  }
  me->is_returning = false;
}

HOT void write_private(int site, u64 address, const char* value, const u8* shadow, i64 size,
                       int align) {
  Private local = private_memory(site, WRITE, address, size, align);
  if (local.shadow && shadow) move(local.shadow, shadow, size);
  else if (local.shadow) set(local.shadow, 0, size);
  move(local.data, value, size);
}

EXPORT void opkit_write(int site, u64 address, const char* value, const u8* shadow, i64 size,
                        int align, int manner) {
  shadow = shadow_to_store(shadow, size);
  if (is_private(address)) return write_private(site, address, value, shadow, size, align);
  Place place = locate(site, WRITE, address, size, align);
  if (shadow && place.store->space != SHARED) {
    bool is_hole = manner & UNEXAMINED && count_of(shadow, UNWRITTEN, size) == size;
    if (!is_hole && !require_defined(shadow, size, site, manner)) shadow = nullptr;
  }
  if (manner & VOLATILE && me->has_fenced) {  // raising a flag, as it was done before atomics
    check_atomic(place, false);
  } else {
    check_write(place, value);
  }
  if (launch->counters) note(place, WRITE, align);
  put(place, value, shadow);
}

// memcpy looks at no value, so unwritten bytes may be copied, and are unwritten where they arrive.
EXPORT void opkit_copy(int site, u64 to, u64 from, i64 size) {
  if (size == 0) return;
  int align = 1 << __builtin_ctzll(to | from | size | 16);
  bool is_carried = !is_private(to) && !is_private(from);
  int manner = SHADOWED | WHOLE | (is_carried ? UNEXAMINED : 0);
  char* value = opkit_read(site, from, size, align, manner, 0);
  opkit_write(site + 1, to, value, *launch->shadow, size, align, manner);
}

EXPORT void opkit_fill(int site, u64 address, int byte, i64 size) {
  char value[16];
  __builtin_memset(value, byte, sizeof value);
  int part = 1 << __builtin_ctzll(address | size | 16);
  u64 strays = stray_count;  // the size may be absurd, so the first bad address is the last
  for (i64 done = 0; done < size && stray_count == strays; done += part)
    opkit_write(site, address + done, value, nullptr, part, 1, 0);
}

static Place locate_atomic(int site, u64 address, int size) {
  require_no_doubt(site);
  if (is_private(address)) {
    if (private_memory(site, ATOMIC, address, size, size).data == nowhere.data)
      return {&nowhere, 0, size, site};
    fail({"local atomic", party(site, ATOMIC)});
  }
  return locate(site, ATOMIC, address, size, size);
}

// An atomic is these two with its arithmetic between them. No other thread runs in the meantime.
EXPORT u64 opkit_atomic_load(int site, u64 address, int size, int is_for_block, int is_examined) {
  poll();
  Place place = locate_atomic(site, address, size);
  Store& store = *place.store;
  check_atomic(place, is_for_block);
  if (launch->counters) note(place, ATOMIC, size);
  const char* value = store.data + place.at;
  if (is_examined && !is_written(place)) value = checked_value(place, ATOMIC, 1, false);
  if (is_examined && is_shared_shadowed && store.space == SHARED)
    require_defined(shared_shadow.bytes + place.at, size, site, 0);
  u64 old = 0;
  move(&old, value, size);
  return old;
}

EXPORT void opkit_atomic_store(int site, u64 address, int size, u64 value) {
  put(locate_atomic(site, address, size), (char*)&value, nullptr);
}

// The load of an atomicCAS. It takes the expected value only so that dataflow.py can trace it.
EXPORT u64 opkit_atomic_swap(int site, u64 address, int size, int is_for_block, u64, u32 swap) {
  check_guesses(locate_atomic(site, address, size), swap);
  return opkit_atomic_load(site, address, size, is_for_block, true);
}

EXPORT int opkit_is_global(int site, u64 address) {
  return locate_atomic(site, address, 1).store->space == GLOBAL;
}
