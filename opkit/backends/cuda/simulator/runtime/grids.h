// The barrier of a whole grid, in a cooperative launch. Blocks still run one at a time: one that
// reaches the barrier is parked, by copying out all its state, and is put back once all have come.
#pragma once
#include "collectives.h"
#include "stacks.h"

struct Parked {
  char* state;     // null unless the block waits at the barrier
  Party waiting;   // its last thread to arrive
  double seconds;  // that it has run for
};
static Parked* parked;  // for each block
static Party arrival;   // with site 0, unless the running block is coming to the barrier

EXPORT int opkit_is_cooperative(int) { return launch->is_cooperative; }

// It makes the opkit_barrier that follows it, which checks the block's own threads, the grid's.
EXPORT void opkit_grid_barrier(int site) {
  if (launch->is_cooperative) arrival = party(site);
  else report({"not cooperative", party(site)});
}

// Visits all that a block owns. A count comes before what it counts, so this can restore it too.
template <class Visit> static void each_part_of_block(Visit visit) {
  constexpr int RED_ZONE = 128;  // a function may use this much below its stack pointer
  auto whole = [&](auto& part) { visit(&part, sizeof part); };
  visit(threads, thread_count * sizeof(Thread));
  for (int id = 0; id < thread_count; id++) {
    char* lowest = (char*)threads[id].context.stack - RED_ZONE;
    if (threads[id].state < RETURNED) visit(lowest, stack_top(threads[id]) - lowest);
    whole(guesses[id].count);
    visit(guesses[id].latest, smaller<u64>(guesses[id].count, MOST_GUESSES) * sizeof(Guess));
    whole(commits[id]), whole(in_flight[id].count);
    if (in_flight[id].count) visit(in_flight[id].items, in_flight[id].count * sizeof(Copy));
  }
  whole(barriers), whole(has_copies), whole(origin_count), whole(phased_count);
  visit(origins, (origin_count + 1) * sizeof(Fault));
  for (int i = 0; i < phased_count; i++) whole(*phased[i]);
  Store& shared = launch->stores[0];
  visit(shared.data, shared.size), visit(shared.written, shared.size);
  whole(is_shared_shadowed);
  if (is_shared_shadowed) visit(shared_shadow.bytes, shared.size);
}

static void park_block() {
  i64 total = 0;
  each_part_of_block([&](void*, i64 size) { total += size; });
  char* at = parked[block].state = zeroed<char>(total);
  each_part_of_block([&](void* part, i64 size) { __builtin_memcpy(at, part, size), at += size; });
  parked[block].waiting = arrival;
  for (int id = 0; id < thread_count; id++) in_flight[id].count = 0;
  has_copies = phased_count = 0;
}

static void restore_block() {
  char* at = parked[block].state;
  each_part_of_block([&](void* part, i64 size) { __builtin_memcpy(part, at, size), at += size; });
  free(parked[block].state);
  parked[block].state = nullptr;
  close_windows();  // this block's shared memory may have shadows
}

// Once every block has had its turn. False if all have ended, or on a fault.
static bool release_grid() {
  const Parked* waiting = nullptr;
  i64 ended = -1;
  for (i64 i = block_count - 1; i >= 0; i--) {
    if (parked[i].state) waiting = parked + i;
    else ended = i;
  }
  if (!waiting) return false;
  if (ended >= 0) {
    Fault fault = {"skipped grid barrier", waiting->waiting, {0, ended}};
    if (!launch->keep_going) return launch->fault = fault, false;
    add_fault(fault);
  }
  last_grid_barrier = ++now;
  return true;
}
