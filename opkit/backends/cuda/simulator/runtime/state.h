// The running block: its threads, each on a fiber of its own, and the way a fault ends the launch.
#pragma once
#include "interface.h"

constexpr int WARP = 32, MOST_THREADS = 1024, MOST_CALLS = 16, MOST_FLAGS = 8;

template <class T> T larger(T a, T b) { return a > b ? a : b; }
template <class T> T smaller(T a, T b) { return a < b ? a : b; }

[[noreturn]] static void out_of_memory();
static Fault use_of(u8 origin, int site);

template <class T> T* zeroed(i64 count) {
  T* items = (T*)calloc(larger(count, 1ll), sizeof(T));
  if (!items) out_of_memory();
  return items;
}

template <class T> struct List {
  T* items;
  i64 count, room;
  T& operator[](i64 i) { return items[i]; }
  T& add() {
    if (count == room && !(items = (T*)realloc(items, (room = 2 * room + 16) * sizeof(T))))
      out_of_memory();
    return items[count++];
  }
};

enum State : u8 { NEW, READY, AT_BARRIER, AT_WARP, RETURNED, ENDED };

// Accesses before these times have been fenced: the block's, the warp's and the thread's own.
struct Fence {
  u32 block, warp, thread;
  bool is_for_grid;
};

// A flag is an address at which an atomic has followed a fence. This says which flags a thread has
// read, itself or by way of others, and when. Of those that do not fit, it keeps only the time.
struct Acquired {
  u32 latest, forgotten;
  int count;
  struct { u32 flag, time; } flags[MOST_FLAGS];
};

// What every switch and every barrier needs comes first, and fits in two cache lines.
struct alignas(64) Thread {
  Context context;
  char* stack;
  u32 index[3];
  int id, site, operation, source, polls;
  State state;
  bool is_paused;     // in the middle of polling
  bool is_returning;  // its last step was a `return` statement
  bool has_fenced, has_unpublished_fence;
  u8 doubt;    // the origin of the first branch on an undefined value that it is in
  int doubts;  // how many of those it is in
  u32 mask;
  u64 value;   // what it brings to a barrier or a warp operation, then what it takes away
  u64 shadow;  // of `value`, in a shuffle
  // How it came to a barrier: a hash of the calls and of the loops' turns, and the calls' sites.
  u64 path, turns;
  int call_count, calls[MOST_CALLS];
  i64 publication;  // that of its latest fence
  Fence fence;
  Acquired acquired;
};

// For each lane, the time before which each other lane's accesses are ordered before its own.
struct LaneClocks {
  u32 all, of[WARP][WARP];
};

struct Warp {
  LaneClocks writes, reads;
};

static Launch* launch;
static Context scheduler;
static Thread threads[MOST_THREADS];
static Warp warps[MOST_THREADS / WARP];
static Thread* me;  // null while the scheduler runs
static int thread_count;
static i64 block, block_count;
// Time advances only when threads synchronise. Blocks run in turn, so a time also names a block.
static u32 now, block_start, last_barrier;
static u32 last_grid_barrier;  // 0 if there has been none
static u32 barriers;  // how many the block has passed
static List<u32> block_starts;  // of each block's turn, in each round of a cooperative launch
// A read of unwritten memory may be half of a race, which is the better diagnosis. So it waits.
static Fault suspected;
static Fault doomed;  // what stopped a thread that went on after such a read

static Party party(int site, Access access = READ) { return {site, block, me->id, access}; }
static Party party_of(Thread& thread) { return {thread.site, block, thread.id, READ}; }

static void yield(State state) {
  Thread* thread = me;
  thread->state = state;
  switch_context(&thread->context, &scheduler);
}

static List<Fault> faults;  // of a launch that keeps going

COLD void add_fault(const Fault& fault) {
  for (i64 i = 0; i < faults.count; i++) {
    const Fault& known = faults[i];
    if (known.party.site == fault.party.site && known.other.site == fault.other.site &&
        !__builtin_strcmp(known.reason, fault.reason))
      return;
  }
  faults.add() = fault;
}

// Ends the launch; the thread is never resumed.
[[noreturn]] COLD void fail_now(const Fault& fault) {
  launch->fault = fault;
  yield(ENDED);
  __builtin_trap();
}

// Ends the thread. After a suspect read this may be a mere consequence, so the other threads still
// get their turn, as they do if the launch keeps going.
[[noreturn]] COLD void fail(Fault fault) {
  if (me->doubts) fault = use_of(me->doubt, fault.party.site);
  if (launch->keep_going) add_fault(fault);
  else if (suspected.reason) doomed = fault;
  else fail_now(fault);
  yield(RETURNED);
  __builtin_trap();
}

// For a fault that a thread can survive. It returns only if the launch keeps going.
COLD void report(const Fault& fault) {
  if (!launch->keep_going) fail(fault);
  add_fault(me->doubts ? use_of(me->doubt, fault.party.site) : fault);
}

[[noreturn]] static void out_of_memory() {
  if (!me) __builtin_trap();
  fail_now({"memory", party(me->site)});
}

// A thread that keeps reading a flag may be waiting for another, which must then get to run.
static void poll() {
  if (++me->polls % 256) return;
  me->is_paused = true;
  yield(READY);
  me->is_paused = false;
}
