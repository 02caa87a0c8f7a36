// How a launch that keeps going gets past a divergence, which the scheduler finds, and what it
// reports in the end. For the faults that a thread finds itself, see `report` in state.h.
#pragma once
#include "collectives.h"
#include "stacks.h"

// Lists the fault that release_lanes or release_barrier has just found, and removes its cause.
// False if there is none, or the launch is to end.
static bool recover() {
  const Fault fault = launch->fault;
  if (!launch->keep_going || !fault.reason) return false;
  Thread &waiting = threads[fault.party.thread], &other = threads[fault.other.thread];
  add_fault(fault);
  launch->fault = {};
  if (waiting.state != AT_WARP && waiting.state != AT_BARRIER) return true;
  if (other.state == ENDED && waiting.state == AT_WARP) {
    other.state = RETURNED;  // excused, as a GPU excuses a thread that has exited
  } else if (other.state == ENDED) {
    for (int id = 0; id < thread_count; id++)
      if (threads[id].state == ENDED) threads[id].state = RETURNED;
  } else if (waiting.state == AT_BARRIER && other.state == AT_BARRIER) {
    // Different barriers count as one. Those that are not like `other` are the next to be reported.
    const Thread was = other;
    for (Thread* thread = threads; thread < threads + thread_count; thread++) {
      if (thread->site != was.site || thread->path != was.path) continue;
      thread->site = waiting.site, thread->path = waiting.path, thread->turns = waiting.turns;
    }
  } else {
    waiting.state = RETURNED;  // it would wait for ever
    give_stack_back(waiting);
  }
  return true;
}

// As release_barrier.
static bool pass_barrier() {
  if (release_barrier()) return true;
  if (!launch->keep_going || !launch->fault.reason) return false;
  static u64 paths[MOST_THREADS];
  for (int id = 0; id < thread_count; id++) paths[id] = threads[id].path;
  bool is_released = false;
  while (!is_released && recover()) is_released = release_barrier();
  for (int id = 0; id < thread_count; id++) threads[id].path = paths[id];
  return is_released;
}

// A read that comes too early finds nothing written, and then the race is the better diagnosis.
static bool is_half_of_a_race(const Fault& fault) {
  if (__builtin_strcmp(fault.reason, "uninitialised")) return false;
  for (i64 i = 0; i < faults.count; i++) {
    const Fault& race = faults[i];
    if (race.other.site == fault.party.site && race.region == fault.region &&
        !__builtin_strcmp(race.reason, "race"))
      return true;
  }
  return false;
}

static void hand_over_faults() {
  static List<Fault> kept;
  kept.count = 0;
  for (i64 i = 0; i < faults.count; i++)
    if (!is_half_of_a_race(faults[i])) kept.add() = faults[i];
  launch->faults = kept.items;
  launch->fault_count = kept.count;
  faults.count = 0;
}
