// Hooks that stop a kernel which would hang or crash.
#pragma once
#include "state.h"

constexpr int STEPS_PER_LOOK = 1 << 14, STEPS_TO_FIND_THE_LOOP = 1 << 20;

static int steps_left, overtime_steps;
static double deadline;  // 0 until the block has run long enough to be worth timing
static Party outermost;

static void start_watch() {
  steps_left = STEPS_PER_LOOK;
  overtime_steps = 0;
  deadline = 0;
  outermost = {};
}

// Time may run out in an innocent inner loop. So watch a little longer, for the outermost loop that
// still turns: its site has the highest number.
COLD void look_at_the_clock(int site, int steps) {
  if (!overtime_steps) {
    double time = processor_seconds();
    if (!deadline) deadline = time + launch->timeout;
    steps_left = STEPS_PER_LOOK;
    if (time < deadline) return;
  }
  steps_left = 1;
  if (site > outermost.site) outermost = party(site);
  if ((overtime_steps += steps) >= STEPS_TO_FIND_THE_LOOP) fail_now({"timeout", outermost});
}

EXPORT void opkit_loop(int site) {
  if (--steps_left <= 0) look_at_the_clock(site, 1);
}

// An innermost loop reports only once in so many turns.
EXPORT void opkit_turns(int site, int turns) {
  if ((steps_left -= turns) <= 0) look_at_the_clock(site, turns);
}

EXPORT void opkit_enter(int site) {
  constexpr i64 FOR_HOOKS = 32 * 1024;
  if ((char*)__builtin_frame_address(0) < me->stack + FOR_HOOKS) fail({"stack", party(site)});
  opkit_loop(site);
}

EXPORT void opkit_divide_by_zero(int site) { report({"division", party(site)}); }
EXPORT void opkit_no_return(int site) { fail({"no return", party(site)}); }
EXPORT void opkit_trap(int site) { fail({"trap", party(site)}); }
EXPORT void opkit_assert(int site) { fail({"assert", party(site)}); }
