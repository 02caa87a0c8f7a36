// Barriers, shuffles and votes: a thread leaves its request and yields, and the scheduler answers
// once all who must take part have arrived.
#pragma once
#include "copies.h"
#include "matrices.h"

// As in include/warps.h. The last two are steps of the tensor cores' operations, in matrices.h.
enum Operation { SYNC, SHUFFLE, BALLOT, MATCH, ACTIVE, MATRIX, MATRIX_IN_MEMORY };

// What a shuffle gives for a lane that took no part: a NaN at every width.
constexpr u64 UNDEFINED = 0x7ff77ff77ff77ff7;

// These two stand around each call of a function that may reach a barrier.
EXPORT u64 opkit_call(int site, u64 turns) {
  constexpr u64 MIXER = 0x9e3779b97f4a7c15;
  u64 path = me->path;
  me->path = ((path + site) * MIXER + turns) * MIXER;
  if (me->call_count < MOST_CALLS) me->calls[me->call_count] = site;
  me->call_count++;
  return path;
}

EXPORT void opkit_back(int, u64 path) {
  me->path = path;
  me->call_count--;
}

// Returns how many threads came, times 2**16, plus how many of them said yes.
EXPORT u32 opkit_barrier(int site, int predicate, u64 turns) {
  require_no_doubt(site);
  me->turns = turns;
  me->site = site;
  me->value = predicate != 0;
  me->is_returning = false;
  yield(AT_BARRIER);
  return me->value;
}

EXPORT u64 opkit_warp(int site, int operation, u32 mask, u64 value, int source) {
  require_no_doubt(site);
  if (!(mask >> me->id % WARP & 1)) fail({"not in mask", party(site), {}, 0, 0, 0, mask});
  me->site = site;
  me->operation = operation;
  me->mask = mask;
  me->value = value;
  me->source = source;
  me->is_returning = false;
  yield(AT_WARP);
  return me->value;
}

EXPORT u64 opkit_shuffle(int site, u32 mask, u64 value, int source, u64* shadow) {
  me->shadow = *shadow;
  value = opkit_warp(site, SHUFFLE, mask, value, source);
  *shadow = me->shadow;
  return value;
}

// All 32 lanes must come to this very site, and none is excused by having returned.
static void converge(int site, bool orders_memory) {
  int count = thread_count - me->id / WARP * WARP;
  if (count < WARP) fail({"short warp", party(site), {}, 0, 0, count});
  opkit_warp(site, orders_memory ? MATRIX_IN_MEMORY : MATRIX, ~0u, 0, 0);
}

// Leaving by `return` excuses a thread from later barriers. Merely passing one by does not.
EXPORT void opkit_returning(int) { me->is_returning = true; }

static bool diverge(const char* reason, Thread& waiting, Thread& other) {
  if (waiting.state == AT_WARP && waiting.operation >= MATRIX) reason = "partial warp";
  if (!launch->fault.reason)
    launch->fault = {reason, party_of(waiting), party_of(other), 0, 0, 0, waiting.mask};
  return false;
}

// Both wait at the same instruction, but they came to it by different ways.
static bool diverge_on_the_way(Thread& first, Thread& other) {
  for (int i = 0; i < smaller(MOST_CALLS, smaller(first.call_count, other.call_count)); i++) {
    if (first.calls[i] == other.calls[i]) continue;
    launch->fault = {"other call", party_of(first), party_of(other), 0, 0, 0, first.calls[i]};
    launch->fault.other.site = other.calls[i];
    return false;
  }
  return diverge("other turn", first, other);
}

static bool finish_block() {
  abandon_copies();
  forget_phases();
  return false;
}

// False if all threads have finished, or on a fault.
static bool release_barrier() {
  Thread *first = nullptr, *passed_by = nullptr;
  u32 tally = 0;
  for (Thread* thread = threads; thread < threads + thread_count; thread++) {
    if (thread->state == ENDED && !passed_by) passed_by = thread;
    if (thread->state != AT_BARRIER) continue;
    if (!first) first = thread;
    if (thread->site != first->site) return diverge("other barrier", *first, *thread);
    if (thread->path != first->path || thread->turns != first->turns)
      return diverge_on_the_way(*first, *thread);
    tally += (1 << 16) + thread->value;
  }
  if (!first) return finish_block();
  if (passed_by) return diverge("skipped barrier", *first, *passed_by);
  last_barrier = ++now;
  barriers++;
  pool(threads, thread_count, ~0u, true);
  for (Thread* thread = threads; thread < threads + thread_count; thread++) {
    if (thread->state != AT_BARRIER) continue;
    thread->state = READY;
    thread->value = tally;
  }
  return true;
}

struct Lanes {
  Thread* lane;
  int count;

  template <class Test> u32 where(Test test) const {
    u32 found = 0;
    for (int i = 0; i < count; i++) found |= u32(test(lane[i])) << i;
    return found;
  }
  u32 in(State state) const {
    return where([&](Thread& t) { return t.state == state; });
  }
  Thread& first_of(u32 lanes) const { return lane[__builtin_ctz(lanes)]; }
  Warp& warp() const { return warps[lane->id / WARP]; }
};

static u64 shuffled(const Lanes& lanes, u32 group, Thread& thread, u64& shadow) {
  if (group >> thread.source & 1) {
    shadow = lanes.lane[thread.source].shadow;
    return lanes.lane[thread.source].value;
  }
  Party absent = {0, block, lanes.lane->id + thread.source};
  shadow = add_origin({"absent lane", party_of(thread), absent}) * 0x0101010101010101ull;
  return UNDEFINED;
}

static void answer(const Lanes& lanes, u32 group, u32 alive) {
  int operation = lanes.first_of(group).operation;
  u32 yes =
      operation == BALLOT ? group & lanes.where([](Thread& t) { return t.value != 0; }) : group;
  u64 answers[WARP], shadows[WARP];
  for (u32 rest = group; rest; rest &= rest - 1) {
    Thread& thread = lanes.first_of(rest);
    u64& answer = answers[thread.id % WARP] = yes;
    if (operation == SHUFFLE) answer = shuffled(lanes, group, thread, shadows[thread.id % WARP]);
    if (operation == MATCH)
      answer &= lanes.where([&](Thread& t) { return t.value == thread.value; });
  }
  for (u32 rest = group; rest; rest &= rest - 1) {
    lanes.first_of(rest).value = answers[__builtin_ctz(rest)];
    if (operation == SHUFFLE) lanes.first_of(rest).shadow = shadows[__builtin_ctz(rest)];
    lanes.first_of(rest).state = READY;
  }
  if (operation == ACTIVE) return;
  // Only __syncwarp orders writes. After a shuffle or a vote, earlier loads have at least returned.
  now++;
  join(lanes.warp().reads, group, group == alive);
  if (operation == SYNC || operation == MATRIX_IN_MEMORY)
    join(lanes.warp().writes, group, group == alive);
  pool(lanes.lane, lanes.count, group, false);
  if (group == alive) count_requests();
}

// Answers the warp operations that are complete. False if there were none.
static bool release_lanes(const Lanes& lanes) {
  explain_early_read();
  u32 waiting = lanes.in(AT_WARP);
  if (!waiting) return false;
  u32 ended = lanes.in(ENDED), alive = lanes.where([](Thread& t) { return t.state < RETURNED; });
  u32 asking = waiting & lanes.where([](Thread& t) { return t.operation == ACTIVE; });
  u32 absent = 0;
  Thread* stuck = nullptr;
  bool any = false;
  for (u32 rest = waiting & ~asking; rest;) {
    Thread& first = lanes.first_of(rest);
    u32 group = rest & lanes.where([&](Thread& t) {
      return t.operation == first.operation && t.mask == first.mask &&
             (t.operation < MATRIX || t.site == first.site);
    });
    rest &= ~group;
    if (first.operation >= MATRIX && ~alive)
      return diverge("partial warp", first, lanes.first_of(~alive));
    if (first.mask & ended)
      return diverge("skipped warp", first, lanes.first_of(first.mask & ended));
    if (group == (first.mask & alive)) answer(lanes, group, alive), any = true;
    else if (!stuck) stuck = &first, absent = first.mask & alive & ~group;
  }
  if (any) return true;
  if (asking) {  // __activemask: those at the earliest such call go on, and may catch up with
                 // others
    int site = lanes.first_of(asking).site;
    for (u32 rest = asking; rest; rest &= rest - 1) site = smaller(site, lanes.first_of(rest).site);
    answer(lanes, asking & lanes.where([&](Thread& t) { return t.site == site; }), alive);
    return true;
  }
  return lanes.in(READY) ? false : diverge("other warp", *stuck, lanes.first_of(absent));
}
