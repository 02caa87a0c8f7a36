// Happens-before: is an earlier access ordered before the running thread on every schedule?
// Only synchronisation orders threads. That the simulator ran one before the other counts for
// nothing.
#pragma once
#include "state.h"

// One access, as the race detector remembers it. Time 0 is no access.
struct Seen {
  u32 time;
  u16 site;
  u16 thread : 10;
  u16 is_observed : 1;    // the latest atomic, if the thread looked at its result
  u16 follows_write : 1;  // a read that is ordered after a write of this launch
  u16 is_settled : 1;     // a read that any thread of the block could have made as safely
  u16 spare : 3;
};

HOT Seen this_access(int site) {
  __builtin_assume(u32(me->id) < MOST_THREADS);
  return {now, u16(site), u16(me->id)};
}

// A fence followed by an atomic publishes the fenced accesses to whoever reads that atomic.
struct Publication {
  u32 time, block_start;
  int thread;
  Fence fence;
  Acquired flags;  // where it was published
};
static List<Publication> publications;
// For each flag, what the threads that raised it had acquired. Flag 0 is none.
static List<Acquired> passed_on;
static bool has_any_fence;  // in this launch

static void add_flag(Acquired& known, u32 flag, u32 time) {
  known.latest = larger(known.latest, time);
  int at = 0;
  while (at < known.count && known.flags[at].flag != flag) at++;
  if (at == MOST_FLAGS) {
    for (int i = at = 0; i < MOST_FLAGS; i++)
      if (known.flags[i].time < known.flags[at].time) at = i;
    known.forgotten = larger(known.forgotten, known.flags[at].time);
  } else if (at == known.count) {
    known.count++;
  } else {
    time = larger(time, known.flags[at].time);
  }
  known.flags[at] = {flag, time};
}

static void merge(Acquired& known, const Acquired& more) {
  known.latest = larger(known.latest, more.latest);
  known.forgotten = larger(known.forgotten, more.forgotten);
  for (int i = 0; i < more.count; i++) add_flag(known, more.flags[i].flag, more.flags[i].time);
}

static u32 time_of(const Acquired& known, u32 flag) {
  for (int i = 0; i < known.count; i++)
    if (known.flags[i].flag == flag) return known.flags[i].time;
  return 0;
}

static bool has_acquired(const Publication& publication) {
  const Acquired& flags = publication.flags;
  if (flags.forgotten || me->acquired.forgotten >= publication.time) return true;
  for (int i = 0; i < flags.count; i++)
    if (time_of(me->acquired, flags.flags[i].flag) >= flags.flags[i].time) return true;
  return false;
}

static bool covers(const Publication& publication, Seen seen) {
  const Fence& fence = publication.fence;
  if (!fence.is_for_grid && seen.time < block_start) return false;
  return seen.time < fence.block ||
         (seen.thread / WARP == publication.thread / WARP && seen.time < fence.warp) ||
         (seen.thread == publication.thread && seen.time < fence.thread);
}

COLD bool was_published(Seen seen) {
  i64 first = 0;
  for (i64 end = publications.count; first < end;) {
    i64 middle = (first + end) / 2;
    if (publications[middle].time <= seen.time) first = middle + 1;
    else end = middle;
  }
  for (i64 i = first; i < publications.count; i++) {
    const Publication& publication = publications[i];
    if (publication.time > me->acquired.latest || publication.block_start > seen.time) break;
    if (covers(publication, seen) && has_acquired(publication)) return true;
  }
  return false;
}

HOT bool is_ordered(Seen seen, Access access, i64 space) {
  if (seen.time >= last_barrier) {
    if (seen.thread == me->id) return true;
    if (seen.thread / WARP == me->id / WARP) {
      Warp& warp = warps[me->id / WARP];
      LaneClocks& clocks = access == READ || access == RELAXED_READ ? warp.reads : warp.writes;
      if (seen.time < larger(clocks.all, clocks.of[me->id % WARP][seen.thread % WARP])) return true;
    }
  } else if (space == SHARED || seen.time >= block_start || seen.time <= last_grid_barrier) {
    return true;  // an earlier block's shared memory was not this block's
  }
  return me->acquired.latest > seen.time && was_published(seen);
}

static i64 block_of(Seen seen) {
  i64 first = 0;
  for (i64 end = block_starts.count; end - first > 1;) {
    i64 middle = (first + end) / 2;
    (block_starts[middle] <= seen.time ? first : end) = middle;
  }
  return first % block_count;
}

EXPORT void opkit_fence(int, int is_for_grid) {
  bool stays_wide = me->has_unpublished_fence && me->fence.is_for_grid;
  me->fence = {last_barrier, warps[me->id / WARP].writes.all, ++now, is_for_grid || stays_wide};
  has_any_fence = me->has_fenced = me->has_unpublished_fence = true;
}

// The running thread is about to write `flag` atomically.
static void publish(u32 flag) {
  merge(passed_on[flag], me->acquired);
  if (!me->has_fenced) return;
  if (me->has_unpublished_fence) {
    me->publication = publications.count;
    publications.add() = {++now, block_start, me->id, me->fence};
    me->has_unpublished_fence = false;
  }
  Acquired& flags = publications[me->publication].flags;
  if (!flags.forgotten && !time_of(flags, flag)) add_flag(flags, flag, flags.count ? ++now : now);
}

// Threads that synchronise pool what they have acquired, and can publish one another's fences.
static void pool(Thread* first, int count, u32 lanes, bool is_barrier) {
  if (!has_any_fence && passed_on.count == 1) return;  // no fence and no flag, as in most kernels
  Acquired acquired = {};
  bool any_fence = false, is_for_grid = false;
  for (int i = 0; i < count; i++) {
    if (!(lanes >> i % WARP & 1)) continue;
    if (first[i].acquired.latest) merge(acquired, first[i].acquired);
    any_fence |= first[i].has_unpublished_fence;
    is_for_grid |= first[i].has_unpublished_fence && first[i].fence.is_for_grid;
  }
  for (int i = 0; i < count && (acquired.latest || any_fence); i++) {
    if (!(lanes >> i % WARP & 1)) continue;
    first[i].acquired = acquired;
    if (!any_fence) continue;
    first[i].fence = {is_barrier ? now : last_barrier, now, now, is_for_grid};
    first[i].has_fenced = first[i].has_unpublished_fence = true;
  }
}

// Each of `lanes` learns what any of them knew, and all that they have done so far.
static void join(LaneClocks& clocks, u32 lanes, bool is_whole_warp) {
  if (is_whole_warp) {
    clocks.all = now;
    return;
  }
  u32 known[WARP] = {};
  for (int lane = 0; lane < WARP; lane++) {
    if (!(lanes >> lane & 1)) continue;
    for (int other = 0; other < WARP; other++)
      known[other] = larger(known[other], clocks.of[lane][other]);
    known[lane] = now;
  }
  for (int lane = 0; lane < WARP; lane++)
    if (lanes >> lane & 1) __builtin_memcpy(clocks.of[lane], known, sizeof known);
}
