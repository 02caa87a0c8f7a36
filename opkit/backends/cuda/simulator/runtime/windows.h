// The short way through the checks. An instruction mostly touches memory near where it did last, so
// each site keeps a window: a run of addresses that are known to be in bounds and aligned, with its
// data and its history looked up. An access goes this way only if it is plainly right, and leaves
// the same history as it would by memory.h. All others go there, so no fault is ever found here.
#pragma once
#include "memory.h"

// What a window shows where the store or the page has no such record.
static Pair no_history[PAGE];
static u8 all_written[PAGE];

// `address` is about to be accessed. Opens the site's window around it, if it can have one.
template <int SIZE> HOT bool open_window(int site, u64 address, Access access) {
  const Region& region = launch->regions[address >> REGION_SHIFT];
  Store& store = launch->stores[region.store];
  i64 offset = i64(address % (2 * MIDDLE)) - MIDDLE, at = region.origin + offset;
  if (offset < region.low || offset > region.high - SIZE || (offset | at) % SIZE) return false;
  if (region.axes || launch->counters || (store.space == SHARED && is_shared_shadowed))
    return false;
  if (access == WRITE && (!store.is_watched || store.space == CONSTANT)) return false;
  i64 low = (region.origin + region.low + SIZE - 1) & -SIZE, high = region.origin + region.high;
  if (store.is_watched || !store.written)
    low = larger(low, at & -PAGE), high = smaller(high, (at & -PAGE) + PAGE);
  Pair *reads = nullptr, *writes = nullptr;
  int pieces = 1;
  if (store.is_watched) {
    if (!store.pages) return false;
    const Page& page = store.pages[u64(at) / PAGE];
    if (!page.history[access] || page.history[ATOMIC] || !(pieces = SIZE >> page.shift))
      return false;
    if (access == WRITE && page.history[RELAXED_READ]) return false;
    u64 piece = u64(low) % PAGE >> page.shift;
    reads = page.history[READ] ? page.history[READ] + piece : no_history;
    writes = page.history[WRITE] ? page.history[WRITE] + piece : no_history;
  }
  if (!store.written && !all_written[0]) set(all_written, VALUE, PAGE);
  Window& window = opkit_windows[site];
  if (!window.count) open_sites.add() = site;
  window.first = address - (at - low);
  window.data = store.data + low;
  window.written = store.written ? store.written + low : all_written;
  window.reads = reads, window.writes = writes;
  window.pieces = pieces, window.space = store.space;
  window.count = smaller<u64>(u64(high - low) / SIZE, ~0u);
  window.whole_count = pieces == 1 ? window.count : 0;
  window.tile_count = reads ? window.whole_count : 0;
  return u64(at - low) / SIZE < window.count;
}

// Which element of the window is at `address`. The rotation makes a misaligned one seem far away.
template <int SIZE> HOT u64 index_in(const Window& window, u64 address) {
  return __builtin_rotateright64(address - window.first, __builtin_ctz(SIZE));
}

// What check_read does where there are no atomics. False if it takes more than that.
template <int SIZE> HOT bool read_through(const Window& window, u64 index, int site) {
  if (!are_all(window.written + index * SIZE, VALUE, SIZE)) return false;
  for (u64 i = index * window.pieces; window.reads && i < (index + 1) * window.pieces; i++) {
    const Seen& write = window.writes[i].first;
    Seen seen = this_access(site);
    seen.follows_write = write.time != 0;
    seen.is_settled = write.time <= last_grid_barrier ||
                      (write.time >= block_start && write.time < last_barrier);
    if (!seen.is_settled && !is_ordered(write, WRITE, window.space)) return false;
    Pair& reads = window.reads[i];
    (is_ordered(reads.first, READ, window.space) ? reads.first : reads.second) = seen;
  }
  return true;
}

template <int SIZE> APART char* read_in_window(int site, u64 address, int align, int manner) {
  const Window& window = opkit_windows[site];
  if (index_in<SIZE>(window, address) < window.count || open_window<SIZE>(site, address, READ)) {
    u64 index = index_in<SIZE>(window, address);
    if (read_through<SIZE>(window, index, site)) return window.data + index * SIZE;
  }
  return read_shared_or_global(site, address, SIZE, align, manner);
}

template <int SIZE> APART char* read_own(int site, u64 address, int align, int manner) {
  return read_private(site, address, SIZE, align, manner);
}

// Most reads are of an element that another thread has read since anyone last synchronised. A write
// would have wiped that read from the history, so its checks still hold for this one.
HOT bool repeat(const Seen& earlier, Pair& reads, int site) {
  if (RARELY(earlier.time != now) || RARELY(!earlier.is_settled)) return false;
  Seen seen = earlier;
  seen.site = site, seen.thread = me->id;
  reads.second = seen;
  return true;
}

// For tiles.py, which has the kernel do the same: a repeated read of the running thread, at site 0.
EXPORT u64 opkit_stamp(int) {
  Seen seen = this_access(0);
  seen.follows_write = seen.is_settled = true;
  return __builtin_bit_cast(u64, seen);
}

// In global memory, the first read is often an earlier block's, and the one to repeat the second.
template <int SIZE> APART char* read_otherwise(u32 site, u64 address, int align, int manner) {
  const Window& window = opkit_windows[site];
  u64 index = index_in<SIZE>(window, address);
  if (index < window.whole_count && window.reads) {
    Pair& reads = window.reads[index];
    if (reads.first.time < block_start && !me->acquired.latest && repeat(reads.second, reads, site))
      return window.data + index * SIZE;
  }
  if (is_private(address)) return read_own<SIZE>(site, address, align, manner);
  return read_in_window<SIZE>(site, address, align, manner);
}

// The commonest cases. It calls nothing, so it has no registers to save.
template <int SIZE> HOT char* read_sized(u32 site, u64 address, int align, int manner) {
  const Window& window = opkit_windows[site];
  u64 index = index_in<SIZE>(window, address);
  auto otherwise = [=] { return read_otherwise<SIZE>(site, address, align, manner); };
  if (RARELY(index >= window.whole_count)) return otherwise();
  if (window.reads) {
    Pair& reads = window.reads[index];
    if (RARELY(reads.first.thread == me->id) || RARELY(!repeat(reads.first, reads, site)))
      return otherwise();
  } else if (RARELY(!are_all(window.written + index * SIZE, VALUE, SIZE))) {
    return otherwise();
  }
  return window.data + index * SIZE;
}

// What check_write and `put` do for a write that follows all earlier accesses.
template <int SIZE>
HOT void write_through(const Window& window, u64 index, int pieces, int site, const char* value) {
  for (u64 i = index * pieces; i < (index + 1) * pieces; i++)
    window.writes[i] = {this_access(site), {}}, window.reads[i] = {};
  __builtin_memmove(window.data + index * SIZE, value, SIZE);
  __builtin_memset(window.written + index * SIZE, VALUE, SIZE);
  me->is_returning = false;
}

HOT bool follows_all(const Window& window, u64 index) {
  auto follows = [space = window.space](const Pair& pair, Access kind) {
    return is_ordered(pair.first, kind, space) && is_ordered(pair.second, kind, space);
  };
  for (u64 i = index * window.pieces; i < (index + 1) * window.pieces; i++)
    if (!follows(window.writes[i], WRITE) || !follows(window.reads[i], READ)) return false;
  return true;
}

template <int SIZE>
APART void write_in_window(int site, u64 address, const char* value, int align, int manner) {
  if (is_private(address)) return write_private(site, address, value, nullptr, SIZE, align);
  const Window& window = opkit_windows[site];
  if (index_in<SIZE>(window, address) < window.count || open_window<SIZE>(site, address, WRITE)) {
    u64 index = index_in<SIZE>(window, address);
    if (follows_all(window, index))
      return write_through<SIZE>(window, index, window.pieces, site, value);
  }
  opkit_write(site, address, value, nullptr, SIZE, align, manner);
}

// Whether nothing has touched a piece since the last barrier of all the threads that can reach it.
HOT bool is_untouched(const Window& window, u64 piece) {
  u32 since = window.space == SHARED ? last_barrier : last_grid_barrier + 1;
  const Pair &writes = window.writes[piece], &reads = window.reads[piece];
  return writes.first.time < since && writes.second.time < since && reads.first.time < since &&
         reads.second.time < since;
}

template <int SIZE>
HOT void write_sized(u32 site, u64 address, const char* value, const u8* shadow, int align,
                     int manner) {
  if (RARELY(me->doubts || (shadow && !is_defined(shadow, SIZE))))
    return opkit_write(site, address, value, shadow, SIZE, align, manner);
  const Window& window = opkit_windows[site];
  u64 index = index_in<SIZE>(window, address);
  if (index >= window.whole_count || !is_untouched(window, index))
    return write_in_window<SIZE>(site, address, value, align, manner);
  write_through<SIZE>(window, index, 1, site, value);
}

// For accesses that are not volatile, feed no atomicCAS, and are aligned to their size at most.
// The first is for a read that has no manner, no shadow, and the alignment of its size.
#define SIZED_HOOKS(SIZE)                                                                       \
  EXPORT char* opkit_read##SIZE(int site, u64 address) {                                        \
    return read_sized<SIZE>(site, address, SIZE, 0);                                            \
  }                                                                                             \
  EXPORT char* opkit_read_as##SIZE(int site, u64 address, int align, int manner, u64 shadow) {  \
    static const u8 defined[SIZE] = {};                                                         \
    if (shadow) return read_at_undefined(site, address, SIZE, manner, shadow);                  \
    *launch->shadow = defined;                                                                  \
    return read_sized<SIZE>(site, address, align, manner);                                      \
  }                                                                                             \
  EXPORT void opkit_write##SIZE(int site, u64 address, const char* value, const u8* shadow,     \
                                int align, int manner) {                                        \
    write_sized<SIZE>(site, address, value, shadow, align, manner);                             \
  }
SIZED_HOOKS(1)
SIZED_HOOKS(2)
SIZED_HOOKS(4)
SIZED_HOOKS(8)
SIZED_HOOKS(16)
