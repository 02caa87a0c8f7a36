// Asynchronous copies into shared memory. A copy may write at any moment from its start to the wait
// for it, so it counts as a write at both, and in between its destination counts as unwritten.
#pragma once
#include "phases.h"
#include "registers.h"

constexpr int WIDEST_COPY = 16;

struct Copy {
  Place place;
  const char* source;  // null unless it is in global memory
  int source_size;
  char value[WIDEST_COPY];
  u32 group;        // how many groups its thread had committed before it
  Phased* barrier;  // if one waits for it, in `phase`
  u32 phase;
};

static List<Copy> in_flight[MOST_THREADS];
static u32 commits[MOST_THREADS];
static bool has_copies;  // whether this block has started any

// A suspect read of unwritten memory has a better name if a copy was on its way there.
static void explain_early_read() {
  if (!has_copies || !suspected.reason || __builtin_strcmp(suspected.reason, "uninitialised"))
    return;
  const Region& region = launch->regions[suspected.region];
  i64 at = region.origin + suspected.offset;
  for (int thread = 0; thread < thread_count; thread++) {
    for (i64 i = 0; i < in_flight[thread].count; i++) {
      const Copy& copy = in_flight[thread][i];
      const Place& place = copy.place;
      if (place.store != launch->stores + region.store) continue;
      if (at < place.at || at >= place.at + place.size) continue;
      suspected.reason = "early read";
      suspected.other = {place.site, block, thread, WRITE};
      return;
    }
  }
}

// The first `filled` bytes come from the source, and the rest are zeros.
static void start_copy(int site, u64 to, u64 from, int size, int filled) {
  Copy copy = {{}, nullptr, filled, {}, commits[me->id]};
  u64 strays = stray_count;
  if (filled) {
    const char* source = opkit_read(site, from, filled, size, AT_ONCE, 0);
    move(copy.value, source, filled);
    if (is_in(GLOBAL, from)) copy.source = source;
  }
  opkit_write(site, to, copy.value, nullptr, size, size, 0);
  if (!is_in(SHARED, to) || stray_count != strays) return;  // a card copies to global at once, too
  copy.place = locate(site, WRITE, to, size, size);
  set(copy.place.store->written + copy.place.at, NOTHING, size);
  in_flight[me->id].add() = copy;
  has_copies = true;
}

static bool is_overwritten(const Copy& copy) {
  return __builtin_memcmp(copy.place.store->data + copy.place.at, copy.value, copy.place.size);
}

static Fault spoilt(const char* reason, const Copy& copy, int thread) {
  const Place& place = copy.place;
  i64 offset = place.at - launch->regions[place.region].origin;
  return {reason, {place.site, block, thread, WRITE}, {}, place.region, offset, place.size};
}

// Ends those of a thread's copies that pass the test.
template <class Test> static void land(int thread, Test is_due) {
  List<Copy>& copies = in_flight[thread];
  i64 kept = 0;
  for (i64 i = 0; i < copies.count; i++) {
    Copy& copy = copies[i];
    if (!is_due(copy)) {
      copies[kept++] = copy;
      continue;
    }
    if (is_overwritten(copy)) report(spoilt("overwritten copy", copy, thread));
    if (copy.source && __builtin_memcmp(copy.source, copy.value, copy.source_size))
      report(spoilt("changed source", copy, thread));
    set(copy.place.store->written + copy.place.at, VALUE, copy.place.size);
  }
  copies.count = kept;
}

// At the end of a block. A copy that nobody waited for could still have spoilt a later write.
static void abandon_copies() {
  for (int thread = 0; has_copies && thread < thread_count; thread++) {
    for (i64 i = 0; i < in_flight[thread].count && !launch->fault.reason; i++)
      if (is_overwritten(in_flight[thread][i]))
        launch->fault = spoilt("overwritten copy", in_flight[thread][i], thread);
    in_flight[thread].count = 0;
  }
  has_copies = false;
}

// One cp.async instruction, if `is_on`.
EXPORT void opkit_cp_async(int site, u64 to, u64 from, u64 size, u64 filled, int is_on) {
  if (!is_on) return;
  if ((size != 4 && size != 8 && size != WIDEST_COPY) || filled > size)
    fail({"copy size", party(site), {}, 0, 0, i64(size), i64(filled)});
  if (filled && (is_in(SHARED, from) || is_in(CONSTANT, from) || i64(from) < 0))
    fail({"not global", party(site)});
  start_copy(site, opkit_shared_operand(site, to, true), from, size, filled);
}

// The share of the thread with this rank, in a copy of any size by `count` threads. `align` is what
// the caller has promised of both addresses and of the size.
EXPORT void opkit_memcpy_async(int site, u64 to, u64 from, u64 size, int align, u32 rank,
                               u32 count) {
  if (size % align) fail({"odd copy", party(site), {}, 0, 0, i64(size), align});
  int piece = larger(1 << __builtin_ctzll(to | from | size | WIDEST_COPY),
                     smaller(align, WIDEST_COPY));
  u64 strays = stray_count;  // the size may be absurd, so the first bad address is the last
  for (u64 at = u64(rank) * piece; at < size && stray_count == strays; at += u64(count) * piece)
    start_copy(site, to + at, from + at, piece, piece);
}

EXPORT void opkit_commit_copies(int) { commits[me->id]++; }

// For all but the thread's newest `pending` groups. Other threads must be ordered after this wait.
EXPORT void opkit_wait_copies(int site, u32 pending) {
  require_no_doubt(site);
  explain_early_read();
  land(me->id, [&](Copy& copy) {
    if (commits[me->id] - copy.group <= pending) return false;
    Place at_wait = copy.place;
    at_wait.site = site;
    check_write(at_wait, copy.value);
    return true;
  });
}

// cuda::barrier. Its own eight bytes are written and read, so that `init` too must be ordered.

EXPORT void opkit_phased_init(int site, u64 address, int expected) {
  opkit_write(site, address, (const char*)&address, nullptr, 8, 8, 0);
  start_phased(address, expected);
}

static Phased& barrier_at(int site, u64 address) {
  opkit_read(site, address, 8, 8, 0, 0);
  Phased* barrier = find_phased(address);
  if (!barrier) fail({"no barrier", party(site)});
  return *barrier;
}

// The current phase will not be complete before the thread's copies so far are.
EXPORT void opkit_phased_bind(int site, u64 address) {
  Phased& barrier = barrier_at(site, address);
  entrust(barrier, ++now);
  List<Copy>& copies = in_flight[me->id];
  for (i64 i = copies.count - 1; i >= 0 && !copies[i].barrier; i--)
    copies[i].barrier = &barrier, copies[i].phase = barrier.phase;
}

EXPORT u32 opkit_phased_arrive(int site, u64 address, int count, int will_wait, int drops_out) {
  Phased& barrier = barrier_at(site, address);
  barrier.expected -= drops_out;
  return arrive(site, barrier, count, will_wait);
}

EXPORT void opkit_phased_wait(int site, u64 address, u32 parity) {
  Phased& barrier = barrier_at(site, address);
  await(site, barrier, parity);
  if (barrier.awaited == barrier.phase) return;
  barrier.awaited = barrier.phase;
  explain_early_read();
  auto is_due = [&](Copy& copy) { return copy.barrier == &barrier && copy.phase < barrier.phase; };
  for (int thread = 0; has_copies && thread < thread_count; thread++) land(thread, is_due);
}
