// `old = *p` before a loop of `atomicCAS(p, old, ...)` races in the letter, but a stale guess only
// costs a turn. dataflow.py finds the loads that feed an atomicCAS, and here the addresses
// are compared.
#pragma once
#include "races.h"

struct Guess {
  Place place;
  u32 swaps;   // a bit for each atomicCAS that it may feed
  Seen seen;   // the load itself
  Seen rival;  // an atomic that it races with, if it proves to be no guess
  bool is_confirmed;
};

constexpr int MOST_GUESSES = 16;
static struct {
  u64 count;
  Guess latest[MOST_GUESSES];
} guesses[MOST_THREADS];

static Seen unordered_atomic(const Place& place) {
  Seen rival = {};
  each_piece(place, READ, [&](const Piece& piece) {
    if (Pair* atomics = piece.past(ATOMIC)) {
      if (!piece.follows(atomics->first, ATOMIC)) rival = atomics->first;
      if (!piece.follows(atomics->second, ATOMIC)) rival = atomics->second;
    }
  });
  return rival;
}

COLD void note_guess(const Place& place, u32 swaps) {
  auto& mine = guesses[me->id];
  Seen seen = {now, u16(place.site), u16(me->id)};
  mine.latest[mine.count++ % MOST_GUESSES] = {place, swaps, seen, unordered_atomic(place)};
}

// The load is a plain one after all.
static void refute(Guess& guess) {
  const Place& place = guess.place;
  if (guess.rival.time) report_race(party(place.site), guess.rival, ATOMIC, place.region, place.at);
  if (guess.seen.time >= last_barrier) {
    each_piece(place, READ, [&](const Piece& piece) { piece.remember(guess.seen, READ); });
  }
  guess.swaps = 0;
}

// An atomicCAS at `place` is about to use one of the thread's guesses.
static void check_guesses(const Place& place, u32 swap) {
  auto& mine = guesses[me->id];
  Guess* latest = nullptr;
  bool is_confirmed = false;
  for (u64 i = mine.count - smaller<u64>(mine.count, MOST_GUESSES); i < mine.count; i++) {
    Guess& guess = mine.latest[i % MOST_GUESSES];
    if (!(guess.swaps & swap)) continue;
    const Place& read = guess.place;
    bool overlaps = read.at < place.at + place.size && place.at < read.at + read.size;
    if (read.store == place.store && overlaps) is_confirmed = guess.is_confirmed = true;
    else if (!guess.is_confirmed) latest = &guess;
  }
  bool has_forgotten = mine.count > MOST_GUESSES;  // perhaps the right one
  if (latest && !is_confirmed && !has_forgotten) refute(*latest);
}
