// Barriers that only some threads of a block take part in, or at which a thread may arrive now and
// wait later: cuda::barrier, the stages of a cuda::pipeline, and tiles of several warps.
// A phase is complete when enough threads have arrived. It then publishes what they had done, as a
// fence and a flag would (ordering.h), to each thread that waits for it.
#pragma once
#include "memory.h"

constexpr u32 UNTIL_COMPLETE = ~0u;  // for a thread that does nothing between arriving and waiting

struct Phased {
  u64 key;  // its address, or a small number if it has none
  int expected, missing;
  u32 phase, flag, completed_at;
  u32 awaited;                   // how many phases' copies have landed; see copies.h
  Acquired gathered, passed;     // what the threads of this phase, and of earlier ones, acquired
  Fence arrivals[MOST_THREADS];  // what each thread had done when it arrived
  u64 values[2][MOST_THREADS];   // what the threads of a tile share, by the parity of the phase
};

static List<Phased*> phased;  // only the first `phased_count` are this block's
static int phased_count;
static bool is_asleep[MOST_THREADS];

static Phased* find_phased(u64 key) {
  for (int i = 0; i < phased_count; i++)
    if (phased[i]->key == key) return phased[i];
  return nullptr;
}

static Phased& start_phased(u64 key, int expected) {
  Phased* barrier = find_phased(key);
  if (!barrier) {
    if (phased_count == phased.count) phased.add() = zeroed<Phased>(1);
    barrier = phased[phased_count++];
  }
  barrier->key = key;
  barrier->expected = barrier->missing = expected;
  barrier->phase = barrier->awaited = barrier->completed_at = 0;
  barrier->gathered = barrier->passed = {};
  barrier->flag = passed_on.count;
  passed_on.add() = {};
  __builtin_memset(barrier->arrivals, 0, thread_count * sizeof(Fence));
  return *barrier;
}

static void publish_phase(const Phased& barrier, int thread, Fence fence) {
  fence.thread = smaller(fence.thread, now);
  Publication& publication = publications.add() = {now, block_start, thread, fence};
  add_flag(publication.flags, barrier.flag, now);
}

static void complete(Phased& barrier) {
  barrier.completed_at = ++now;
  for (int first = 0; first < thread_count; first += WARP) {
    Fence* arrivals = barrier.arrivals + first;
    int count = smaller(WARP, thread_count - first), waiting = 0;
    for (int i = 0; i < count; i++) waiting += arrivals[i].thread == UNTIL_COMPLETE;
    // Every later access searches the publications, so a whole warp makes just one.
    if (waiting == count) publish_phase(barrier, first, {arrivals->block, now});
    for (int i = 0; i < count && waiting < count; i++)
      if (arrivals[i].thread) publish_phase(barrier, first + i, arrivals[i]);
    __builtin_memset(arrivals, 0, count * sizeof(Fence));
  }
  barrier.passed = barrier.gathered;
  barrier.missing = barrier.expected;
  barrier.phase++;
}

// What the running thread has done before `time` will be known to those who wait for this phase.
static void entrust(Phased& barrier, u32 time) {
  merge(barrier.gathered, me->acquired);
  barrier.arrivals[me->id] = {last_barrier, warps[me->id / WARP].writes.all, time};
}

// Returns the phase that it arrived in.
static u32 arrive(int site, Phased& barrier, int count, bool will_wait) {
  require_no_doubt(site);
  if (count < 1 || count > barrier.missing)
    fail({"extra arrival", party(site), {}, 0, 0, count, barrier.missing});
  u32 phase = barrier.phase;
  entrust(barrier, will_wait ? UNTIL_COMPLETE : ++now);
  if (!(barrier.missing -= count)) complete(barrier);
  return phase;
}

static bool can_any_thread_run() {
  for (int id = 0; id < thread_count; id++)
    if (threads[id].state <= READY && !is_asleep[id]) return true;
  return false;
}

// Until the latest phase of this parity is complete. The last thread to arrive pauses too, so that
// it stays in step with its warp.
static void await(int site, Phased& barrier, u32 parity) {
  require_no_doubt(site);
  me->is_returning = false;
  is_asleep[me->id] = true;
  int idle_rounds = 0;
  do {
    if (idle_rounds > 2 && !can_any_thread_run())
      fail({"deadlock", party(site), {}, 0, 0, barrier.expected, barrier.missing});
    u32 before = now;
    me->is_paused = true;
    yield(READY);
    me->is_paused = false;
    idle_rounds = now == before ? idle_rounds + 1 : 0;
  } while (barrier.phase % 2 == parity % 2);
  is_asleep[me->id] = false;
  merge(me->acquired, barrier.passed);
  if (barrier.phase) add_flag(me->acquired, barrier.flag, barrier.completed_at);
}

// At the end of a block. Its phases can be many, and mean nothing to other blocks.
static void forget_phases() {
  if (!phased_count) return;
  phased_count = 0;
  i64 kept = publications.count;
  while (kept && publications[kept - 1].block_start == block_start) kept--;
  for (i64 i = kept; i < publications.count; i++)
    if (publications[i].fence.is_for_grid) publications[kept++] = publications[i];
  publications.count = kept;
}

static Phased& own_tile(int size) {
  u64 key = size * MOST_THREADS + me->id / size;
  Phased* tile = find_phased(key);
  return tile ? *tile : start_phased(key, size);
}

// A barrier for the running thread's tile of `size` threads, each of which brings a value.
EXPORT void opkit_tile_share(int site, int size, u64 value) {
  Phased& tile = own_tile(size);
  tile.values[tile.phase % 2][me->id % size] = value;
  await(site, tile, arrive(site, tile, 1, true));
}

// What the thread of this rank brought to the tile's latest barrier.
EXPORT u64 opkit_tile_take(int, int size, u32 rank) {
  Phased& tile = own_tile(size);
  return tile.values[(tile.phase - 1) % 2][rank % size];
}

EXPORT void opkit_bad_tile(int site, u32 size) { fail({"tile size", party(site), {}, 0, 0, size}); }
