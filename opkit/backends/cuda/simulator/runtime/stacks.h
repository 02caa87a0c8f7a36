// The fibers' stacks. A finished thread's goes to the next one, so a kernel that never waits uses a
// single stack. In a cooperative launch, the nth threads of all blocks take turns on the nth stack.
#pragma once
#include "state.h"

static List<char*> spare_stacks;
static i64 stack_bytes;

static void size_stacks() {
  if (launch->stack_bytes > stack_bytes) {
    while (spare_stacks.count) free(spare_stacks[--spare_stacks.count]);
    stack_bytes = launch->stack_bytes;
  }
  launch->stack_bytes = stack_bytes;
  while (launch->is_cooperative && spare_stacks.count < thread_count)
    spare_stacks.add() = zeroed<char>(stack_bytes);
}

static char* take_stack(const Thread& thread) {
  if (launch->is_cooperative) return spare_stacks[thread.id];
  return spare_stacks.count ? spare_stacks[--spare_stacks.count] : zeroed<char>(stack_bytes);
}

static void give_stack_back(const Thread& thread) {
  if (!launch->is_cooperative) spare_stacks.add() = thread.stack;
}

// Staggered, or the tops of all stacks would compete for the same few cache lines.
static char* stack_top(const Thread& thread) {
  return thread.stack + stack_bytes - thread.id % 64 * 64;
}
