// The scheduler. Blocks run one after another; within a block, each warp runs until all its lanes
// are at a barrier, and each lane until it has to wait. So a launch is the same every time.
#include "collectives.h"
#include "guards.h"
#include "narrow.h"
#include "printing.h"
#include "recovery.h"
#include "windows.h"

// A finished thread's stack goes to the next one, so a kernel that never waits uses a single stack.
static List<char*> spare_stacks;
static i64 stack_bytes;

static void thread_main() {
  launch->kernel(launch->arguments);
  yield(me->is_returning ? RETURNED : ENDED);
}

static void run_thread(Thread& thread) {
  if (thread.state == NEW) {
    thread.stack =
        spare_stacks.count ? spare_stacks[--spare_stacks.count] : zeroed<char>(stack_bytes);
    // Staggered, or the tops of all stacks would compete for the same few cache lines.
    thread.context = starting(thread.stack + stack_bytes - thread.id % 64 * 64, thread_main);
  }
  __builtin_memcpy(launch->position, thread.index, sizeof thread.index);
  // The stacks of a block do not all stay in the cache, so fetch the next one ahead of its turn.
  char* next = (char*)threads[(thread.id + 1u) % MOST_THREADS].context.stack;
  for (int line = 0; line < 4; line++) __builtin_prefetch(next + 64 * line);
  me = &thread;
  OnFiber on_fiber;
  switch_context(&scheduler, &thread.context);
  me = nullptr;
  if (thread.state >= RETURNED) spare_stacks.add() = thread.stack;
}

static void end_thread(Thread& thread) {
  thread.state = RETURNED;
  spare_stacks.add() = thread.stack;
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
  const i64* grid = launch->grid;
  launch->position[3] = block % grid[0];
  launch->position[4] = block / grid[0] % grid[1];
  launch->position[5] = block / grid[0] / grid[1];
  block_starts.add() = block_start = last_barrier = ++now;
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
  start_watch();
}

// Once past a barrier, no write can race with a read of shared memory from before it.
static bool is_over() {
  return launch->fault.reason || doomed.reason || (suspected.reason && suspected.detail == SHARED);
}

static bool has_seen_enough() {
  return launch->most_blocks &&
         (block == launch->most_blocks || launch->touch_count >= launch->touch_room);
}

static void run_block() {
  start_block();
  for (bool is_polling = true; is_polling || (!is_over() && pass_barrier());) {
    is_polling = false;
    for (int first = 0; first < thread_count; first += WARP) {
      is_polling |= run_warp({threads + first, smaller(WARP, thread_count - first)});
      if (launch->fault.reason) return;
    }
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
  if (launch->stack_bytes > stack_bytes) {
    while (spare_stacks.count) free(spare_stacks[--spare_stacks.count]);
    stack_bytes = launch->stack_bytes;
  }
  launch->stack_bytes = stack_bytes;
  launch->printed = printed;
  __builtin_memset(warps, 0, (thread_count + WARP - 1) / WARP * sizeof(Warp));
  now = block_starts.count = publications.count = passed_on.count = 0;
  passed_on.add() = {};
  has_any_fence = false;
  suspected = doomed = {};
  if (launch->counters) instructions = zeroed<Instruction>(2 * launch->site_count);
}

static void finish_launch() {
  close_windows();
  hand_over_faults();
  forget_history(nowhere);
  for (i64 i = 0; i < launch->store_count; i++) forget_history(launch->stores[i]);
  for (i64 i = 0; instructions && i < 2 * launch->site_count; i++)
    free(instructions[i].requests.items);
  free(instructions);
  instructions = nullptr;
  const char* reason = launch->fault.reason;
  if (suspected.reason && !(reason && !__builtin_strcmp(reason, "race"))) launch->fault = suspected;
}

// After a fault the worker exits, so abandoned fibers need no clearing up.
EXPORT void opkit_launch(Launch* next) {
  constexpr u32 LATEST_START = 15u << 28;  // so that `now` does not wrap within a block
  launch = next;
  start_launch();
  i64 blocks = launch->grid[0] * launch->grid[1] * launch->grid[2];
  for (block = 0; block < blocks && !is_over() && !has_seen_enough(); block++) {
    if (launch->blocks_done) *launch->blocks_done = block;
    if (now > LATEST_START) launch->fault = {"too long", {0, block}};
    else run_block();
  }
  launch->blocks_run = block;
  finish_launch();
}
