// The race detector. For each piece of memory it keeps two reads, two writes and two atomics, and
// asks whether those that conflict with a new access are ordered before it.
#pragma once
#include "ordering.h"

// The first is the oldest access that nothing has superseded, and the second the newest that is not
// ordered after it. Whoever comes next is a stranger to at least one of them, if to any.
struct Pair {
  Seen first, second;
};

// The history of PAGE bytes, in pieces as wide as the narrowest access so far.
constexpr i64 PAGE = 4096;
struct Page {
  bool is_used;
  int shift;
  Pair* history[3];
};  // by Access; null until there is one

// An access that has passed the checks on its address.
struct Place {
  Store* store;
  i64 at, size;
  int site, region;
};

COLD void narrow(Page& page, int shift) {
  for (Pair*& history : page.history) {
    if (!history) continue;
    Pair* finer = zeroed<Pair>(PAGE >> shift);
    for (i64 i = 0; i < PAGE >> shift; i++) finer[i] = history[i >> (page.shift - shift)];
    free(history);
    history = finer;
  }
  page.shift = shift;
  page.is_used = true;
}

static void forget_history(Store& store) {
  for (i64 i = 0; store.pages && i <= store.size / PAGE; i++)
    for (Pair* history : store.pages[i].history) free(history);
  free(store.pages);
  store.pages = nullptr;
}

[[noreturn]] COLD void report_race(Party mine, Seen seen, Access kind, int region, i64 at) {
  Party other = {seen.site, block_of(seen), seen.thread, kind};
  fail_now({"race", mine, other, region, at - launch->regions[region].origin, 1});
}

// One piece of memory, and the access to it that is being checked.
struct Piece {
  const Place& place;
  Page& page;
  i64 at;
  Access access;

  Pair* past(Access kind) const {
    return page.history[kind] ? page.history[kind] + (u64(at) % PAGE >> page.shift) : nullptr;
  }
  INLINE bool follows(Seen seen, Access kind) const {
    return is_ordered(seen, kind, place.store->space);
  }

  [[noreturn]] INLINE void race(Seen seen, Access kind) const {
    report_race(party(place.site, access), seen, kind, place.region, at);
  }

  INLINE void require_after(Access kind) const {
    if (Pair* pair = past(kind)) {
      if (!follows(pair->first, kind)) race(pair->first, kind);
      if (!follows(pair->second, kind)) race(pair->second, kind);
    }
  }

  INLINE Pair& own_history() const {
    if (!page.history[access]) page.history[access] = zeroed<Pair>(PAGE >> page.shift);
    return *past(access);
  }

  Seen seen() const { return {now, u16(place.site), u16(me->id), 0, 0}; }

  INLINE void remember(Seen seen) const {
    Pair& pair = own_history();
    (follows(pair.first, access) ? pair.first : pair.second) = seen;
  }
};

template <class Check> HOT void each_piece(const Place& place, Access access, Check check) {
  Store& store = *place.store;
  if (!store.pages) store.pages = zeroed<Page>(store.size / PAGE + 1);
  int shift = __builtin_ctzll(place.at | place.size | 16);
  for (i64 at = place.at; at < place.at + place.size;) {
    Page& page = store.pages[u64(at) / PAGE];
    if (!page.is_used || shift < page.shift) narrow(page, shift);
    check(Piece{place, page, at, access});
    at += 1 << page.shift;
  }
}

// Two writes are kept only if they stored the same value, and then to follow either is enough.
HOT bool require_after_a_write(const Piece& piece) {
  Pair* writes = piece.past(WRITE);
  if (!writes || !writes->first.time) return false;
  if (piece.follows(writes->first, WRITE)) return true;
  if (writes->second.time && piece.follows(writes->second, WRITE)) return true;
  piece.race(writes->first, WRITE);
}

static Seen newest(const Pair& pair) {
  return pair.second.time >= pair.first.time ? pair.second : pair.first;
}

HOT void check_read(const Place& place, bool is_relaxed, bool acquires) {
  each_piece(place, READ, [&](const Piece& piece) {
    Seen seen = piece.seen();
    seen.follows_write = require_after_a_write(piece);
    seen.is_relaxed = is_relaxed;
    if (Pair* atomics = piece.past(ATOMIC)) {
      if (!is_relaxed) piece.require_after(ATOMIC);
      if (acquires) me->acquired = larger(me->acquired, newest(*atomics).time);
    }
    piece.remember(seen);
  });
}

static void check_atomic(const Place& place) {
  each_piece(place, ATOMIC, [&](const Piece& piece) {
    require_after_a_write(piece);
    if (Pair* reads = piece.past(READ)) {
      Seen both[] = {reads->first, reads->second};
      for (Seen seen : both)
        if (!seen.is_relaxed && !piece.follows(seen, READ)) piece.race(seen, READ);
    }
    if (Pair* atomics = piece.past(ATOMIC))
      me->acquired = larger(me->acquired, newest(*atomics).time);
    piece.remember(piece.seen());
  });
}

// Threads that all store the same value do no harm, nor does reading it back after one's own store.
HOT bool is_echo(const Piece& piece, Pair& writes, const char* value) {
  Seen rival = piece.follows(writes.first, WRITE) ? writes.second : writes.first;
  if (piece.follows(rival, WRITE)) return false;
  const char* stored = piece.place.store->data + piece.at;
  if (__builtin_memcmp(stored, value, 1 << piece.page.shift)) piece.race(rival, WRITE);
  if (Pair* reads = piece.past(READ)) {
    Seen both[] = {reads->first, reads->second};
    for (Seen seen : both)
      if (!seen.follows_write && !piece.follows(seen, READ)) piece.race(seen, READ);
  }
  writes = {rival, piece.seen()};
  return true;
}

HOT void check_write(const Place& place, const char* value) {
  each_piece(place, WRITE, [&](const Piece& piece) {
    // Atomics on one address form a chain, so whoever follows the last one follows them all.
    Pair* atomics = piece.past(ATOMIC);
    if (atomics && !piece.follows(newest(*atomics), ATOMIC)) piece.race(newest(*atomics), ATOMIC);
    Pair& writes = piece.own_history();
    if (is_echo(piece, writes, value + (piece.at - place.at))) return;
    piece.require_after(READ);
    writes = {piece.seen(), {}};
    if (Pair* reads = piece.past(READ)) *reads = {};
    if (atomics) *atomics = {};
  });
}
