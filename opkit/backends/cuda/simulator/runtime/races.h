// The race detector. For each piece of memory it keeps two accesses of each kind, and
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
  Pair* history[ACCESS_KINDS];  // null until there is such an access
  u32* flags;                   // the number of the flag at each byte, if any is one
};

// An access that has passed the checks on its address.
struct Place {
  Store* store;
  i64 at, size;
  int site, region;
};

// Where an access to a bad address goes, if the launch keeps going. It has no history.
alignas(16) static char nowhere_data[PAGE];
static Store nowhere = {nowhere_data, nullptr, PAGE, CONSTANT, true};

// Memory that one site can reach with nothing more to look up; see windows.h.
struct alignas(64) Window {
  u64 first;       // its address, as the kernel has it
  u64 tile_count;  // `whole_count`, if the store is watched. tiles.py reads the first four fields
  Pair* reads;     // null if the store is not watched
  char* data;
  Pair* writes;
  u8* written;
  u32 count, whole_count;  // of elements. The second is 0 unless each is one piece of history
  int pieces;              // in each element
  int space;
};
extern "C" {
VISIBLE Window opkit_windows[1 << 16];  // by site
}
static List<int> open_sites;

// Whenever something changes that open_window has looked at.
static void close_windows() {
  while (open_sites.count) opkit_windows[open_sites[--open_sites.count]] = {};
}

// Const can be cast away, so a store may prove to need watching.
HOT void watch(Store& store) {
  if (!store.is_watched) close_windows();
  store.is_watched = true;
}

COLD void add_history(Page& page, Access kind) {
  close_windows();
  page.history[kind] = zeroed<Pair>(PAGE >> page.shift);
}

COLD void narrow(Page& page, int shift) {
  close_windows();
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
  for (i64 i = 0; store.pages && i <= store.size / PAGE; i++) {
    for (Pair* history : store.pages[i].history) free(history);
    free(store.pages[i].flags);
  }
  free(store.pages);
  store.pages = nullptr;
}

COLD void report_race(Party mine, Seen seen, Access kind, int region, i64 at) {
  if (me->doubts) return report({"race", mine});
  Party other = {seen.site, block_of(seen), seen.thread, kind};
  Fault fault = {"race", mine, other, region, at - launch->regions[region].origin, 1};
  if (launch->keep_going) add_fault(fault);
  else fail_now(fault);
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

  INLINE void race(Seen seen, Access kind) const {
    report_race(party(place.site, access), seen, kind, place.region, at);
  }

  INLINE void require_after(Access kind) const {
    if (Pair* pair = past(kind)) {
      if (!follows(pair->first, kind)) race(pair->first, kind);
      if (!follows(pair->second, kind)) race(pair->second, kind);
    }
  }

  // Atomics of one block are atomic among themselves, whatever their scope.
  INLINE void require_after_other_blocks(Access kind) const {
    if (Pair* pair = past(kind)) {
      Seen both[] = {pair->first, pair->second};
      for (Seen seen : both)
        if (seen.time < block_start && !follows(seen, kind)) race(seen, kind);
    }
  }

  INLINE Pair& history(Access kind) const {
    if (!page.history[kind]) add_history(page, kind);
    return *past(kind);
  }

  Seen seen() const { return this_access(place.site); }

  INLINE void remember(Seen seen, Access kind) const {
    Pair& pair = history(kind);
    if (kind == ATOMIC) pair.first.is_observed = pair.second.is_observed = false;  // no longer last
    (follows(pair.first, kind) ? pair.first : pair.second) = seen;
  }
};

HOT Page& page_of(Store& store, i64 at) {
  if (!store.pages) store.pages = zeroed<Page>(store.size / PAGE + 1);
  return store.pages[u64(at) / PAGE];
}

template <class Check> HOT void each_piece(const Place& place, Access access, Check check) {
  if (place.store == &nowhere) return;
  int shift = __builtin_ctzll(place.at | place.size | 16);
  for (i64 at = place.at; at < place.at + place.size;) {
    Page& page = page_of(*place.store, at);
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
  return false;
}

static bool is_mine(Seen seen) { return seen.thread == me->id && seen.time == now; }

// The running thread has read what an atomic wrote here at `time`.
static void acquire(const Place& place, u32 time) {
  u32* flags = page_of(*place.store, place.at).flags;
  if (u32 flag = flags ? flags[place.at % PAGE] : 0) {
    merge(me->acquired, passed_on[flag]);
    add_flag(me->acquired, flag, time);
  }
}

static void release(const Place& place) {
  if (!me->has_fenced && !me->acquired.latest) return;
  u32*& flags = page_of(*place.store, place.at).flags;
  if (!flags) flags = zeroed<u32>(PAGE);
  u32& flag = flags[place.at % PAGE];
  if (!flag) flag = passed_on.count, passed_on.add() = {};
  publish(flag);
}

static Seen newest(const Pair& pair) {
  return pair.second.time >= pair.first.time ? pair.second : pair.first;
}

HOT void check_read(const Place& place, bool is_relaxed, bool acquires) {
  each_piece(place, READ, [&](const Piece& piece) {
    Seen seen = piece.seen();
    seen.follows_write = require_after_a_write(piece);
    if (Pair* atomics = piece.past(ATOMIC)) {
      if (is_relaxed) piece.require_after_other_blocks(BLOCK_ATOMIC);
      else piece.require_after(ATOMIC);
      if (acquires) acquire(place, newest(*atomics).time);
    }
    piece.remember(seen, is_relaxed ? RELAXED_READ : READ);
  });
}

// What the running thread learns if it looks at the result of its latest atomic.
static struct {
  Place place;
  u32 time;
} latest_atomic;

static void check_atomic(const Place& place, bool is_for_block) {
  watch(*place.store);
  release(place);
  latest_atomic = {place};
  each_piece(place, is_for_block ? BLOCK_ATOMIC : ATOMIC, [&](const Piece& piece) {
    require_after_a_write(piece);
    piece.require_after(READ);
    piece.require_after_other_blocks(BLOCK_ATOMIC);
    if (is_for_block) {
      piece.require_after_other_blocks(ATOMIC);
      piece.require_after_other_blocks(RELAXED_READ);
      piece.remember(piece.seen(), BLOCK_ATOMIC);
    }
    latest_atomic.time = larger(latest_atomic.time, newest(piece.history(ATOMIC)).time);
    piece.remember(piece.seen(), ATOMIC);
  });
}

EXPORT void opkit_observe(int) {
  acquire(latest_atomic.place, latest_atomic.time);
  each_piece(latest_atomic.place, ATOMIC, [&](const Piece& piece) {
    Pair& atomics = piece.history(ATOMIC);
    (is_mine(atomics.first) ? atomics.first : atomics.second).is_observed = true;
  });
}

// Threads that all store the same value do no harm, nor does reading it back after one's own store.
HOT bool is_echo(const Piece& piece, Pair& writes, const char* value) {
  Seen rival = piece.follows(writes.first, WRITE) ? writes.second : writes.first;
  if (piece.follows(rival, WRITE)) return false;
  const char* stored = piece.place.store->data + piece.at;
  if (__builtin_memcmp(stored, value, 1 << piece.page.shift)) {
    piece.race(rival, WRITE);
    return false;
  }
  Access kinds[] = {READ, RELAXED_READ};
  for (Access kind : kinds) {
    if (Pair* reads = piece.past(kind)) {
      Seen both[] = {reads->first, reads->second};
      for (Seen seen : both)
        if (!seen.follows_write && !piece.follows(seen, kind)) piece.race(seen, kind);
    }
  }
  writes = {rival, piece.seen()};
  return true;
}

// Atomics on one address form a chain. A thread that has looked at its result can tell that it came
// last, as the last block of a reduction does, and whoever follows that one follows them all.
COLD void require_after_atomics(const Piece& piece, const Pair& atomics) {
  Seen both[] = {atomics.first, atomics.second};
  for (Seen seen : both)
    if (seen.is_observed && piece.follows(seen, ATOMIC)) return;
  piece.require_after(ATOMIC);
}

HOT void check_write(const Place& place, const char* value) {
  watch(*place.store);
  each_piece(place, WRITE, [&](const Piece& piece) {
    Pair* atomics = piece.past(ATOMIC);
    if (atomics && atomics->first.time) require_after_atomics(piece, *atomics);
    Pair& writes = piece.history(WRITE);
    if (is_echo(piece, writes, value + (piece.at - place.at))) return;
    piece.require_after(READ);
    piece.require_after(RELAXED_READ);
    writes = {piece.seen(), {}};
    Access superseded[] = {READ, ATOMIC, RELAXED_READ, BLOCK_ATOMIC};
    for (Access kind : superseded)
      if (Pair* pair = piece.past(kind)) *pair = {};
  });
}
