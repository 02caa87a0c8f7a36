// The scheduler. Blocks run one after another; within a block, each warp runs until all its lanes
// are at a barrier, and each lane until it has to wait. So a launch is the same every time.
#include "collectives.h"
#include "grids.h"
#include "guards.h"
#include "narrow.h"
#include "printing.h"
#include "recovery.h"
#include "windows.h"

static void thread_main() {
  launch->kernel(launch->arguments);
  yield(me->is_returning ? RETURNED : ENDED);
}

static void run_thread(Thread& thread) {
  if (thread.state == NEW) {
    thread.stack = take_stack(thread);
    thread.context = starting(stack_top(thread), thread_main);
  }
  __builtin_memcpy(launch->position, thread.index, sizeof thread.index);
  // The stacks of a block do not all stay in the cache, so fetch the next one ahead of its turn.
  char* next = (char*)threads[(thread.id + 1u) % MOST_THREADS].context.stack;
  for (int line = 0; line < 4; line++) __builtin_prefetch(next + 64 * line);
  me = &thread;
  OnFiber on_fiber;
  switch_context(&scheduler, &thread.context);
  me = nullptr;
  if (thread.state >= RETURNED) give_stack_back(thread);
}

// True if a lane only paused, to let the threads that it is polling for run.
static bool run_warp(const Lanes& lanes) {
  do {
    for (int i = 0; i < lanes.count && !launch->fault.reason; i++)
      if (lanes.lane[i].state <= READY) run_thread(lanes.lane[i]);
  } while (!launch->fault.reason && (release_lanes(lanes) || recover()) &&
           !lanes.where([](Thread& t) { return t.is_paused; }));
  count_requests();
  return lanes.in(READY);
}

static void start_block() {
  barriers = 0;
  for (Thread* thread = threads; thread < threads + thread_count; thread++) {
    thread->state = NEW;
    is_asleep[thread->id] = false;
    thread->site = thread->polls = thread->path = thread->call_count = 0;
    thread->acquired.latest = thread->acquired.forgotten = thread->acquired.count = 0;
    thread->doubts = guesses[thread->id].count = 0;
    thread->is_paused = thread->is_returning = thread->has_fenced = thread->has_unpublished_fence =
        false;
  }
  origin_count = 0;
  is_shared_shadowed = false;
  Store& shared = launch->stores[0];
  __builtin_memset(shared.written, 0, shared.size);
}

// Once past a barrier, no write can race with a read of shared memory from before it.
static bool is_over() {
  return launch->fault.reason || doomed.reason || (suspected.reason && suspected.detail == SHARED);
}

static bool has_seen_enough() {
  return launch->most_blocks &&
         (block == launch->most_blocks || launch->touch_count >= launch->touch_room);
}

// Until it ends. True if it stops at the grid's barrier instead.
static bool run_block() {
  const i64* grid = launch->grid;
  launch->position[3] = block % grid[0];
  launch->position[4] = block / grid[0] % grid[1];
  launch->position[5] = block / grid[0] / grid[1];
  arrival = {};
  start_watch();
  do {
    for (bool is_polling = true; is_polling;) {
      is_polling = false;
      for (int first = 0; first < thread_count; first += WARP) {
        is_polling |= run_warp({threads + first, smaller(WARP, thread_count - first)});
        if (launch->fault.reason) return false;
      }
    }
    if (is_over() || !pass_barrier()) return false;
  } while (!arrival.site);
  return true;
}

// A loop around the grid's barrier takes many turns, so the block's time is added up here.
static void run_cooperating_block() {
  double start = processor_seconds();
  if (!run_block()) return;
  park_block();
  parked[block].seconds += processor_seconds() - start;
  if (parked[block].seconds > launch->timeout) launch->fault = {"timeout", arrival};
}

// Gives each block a turn. Only a cooperative launch has more than one round.
static void run_round(bool is_first) {
  constexpr u32 LATEST_START = 15u << 28;  // so that `now` does not wrap within a block
  for (block = 0; block < block_count && !is_over() && !has_seen_enough(); block++) {
    if (now > LATEST_START) launch->fault = {"too long", {0, block}};
    block_starts.add() = block_start = last_barrier = ++now;
    if (launch->fault.reason || !(is_first || parked[block].state)) continue;
    is_first ? start_block() : restore_block();
    if (parked) run_cooperating_block();
    else run_block();
    if (launch->blocks_done && !(parked && parked[block].state))
      *launch->blocks_done = *launch->blocks_done + 1;
  }
}

static void start_launch() {
  const i64* size = launch->block;
  thread_count = size[0] * size[1] * size[2];
  for (int id = 0; id < thread_count; id++) {
    Thread& thread = threads[id];
    thread.id = id;
    thread.index[0] = id % size[0];
    thread.index[1] = id / size[0] % size[1];
    thread.index[2] = id / size[0] / size[1];
  }
  for (int axis = 0; axis < 3; axis++) {
    launch->position[6 + axis] = size[axis];
    launch->position[9 + axis] = launch->grid[axis];
  }
  block_count = launch->grid[0] * launch->grid[1] * launch->grid[2];
  if (launch->blocks_done) *launch->blocks_done = 0;
  if (launch->is_cooperative) parked = zeroed<Parked>(block_count);
  size_stacks();
  launch->printed = printed;
  __builtin_memset(warps, 0, (thread_count + WARP - 1) / WARP * sizeof(Warp));
  now = last_grid_barrier = block_starts.count = publications.count = passed_on.count = 0;
  passed_on.add() = {};
  has_any_fence = false;
  suspected = doomed = {};
  start_counting();
}

static void finish_launch() {
  close_windows();
  hand_over_faults();
  forget_history(nowhere);
  for (i64 i = 0; i < launch->store_count; i++) forget_history(launch->stores[i]);
  finish_counting();
  free(parked);
  parked = nullptr;
  const char* reason = launch->fault.reason;
  if (suspected.reason && !(reason && !__builtin_strcmp(reason, "race"))) launch->fault = suspected;
}

// After a fault the worker exits, so abandoned fibers and parked blocks need no clearing up.
EXPORT void opkit_launch(Launch* next) {
  launch = next;
  start_launch();
  run_round(true);
  while (parked && !is_over() && !suspected.reason && release_grid()) run_round(false);
  launch->blocks_run = block;
  finish_launch();
}
