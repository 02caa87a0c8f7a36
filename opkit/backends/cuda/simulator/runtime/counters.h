// What a warp's memory requests cost. Lanes run in turn here, so a request is put together again:
// the nth time that each lane runs an instruction, since the warp last synchronised.
#pragma once
#include "races.h"

constexpr int SECTOR = 32, BANKS = 32, WORD = 4;

struct Request {
  u32 lanes;
  int size;
  i64 addresses[WARP];
};
struct Instruction {
  List<Request> requests;
  i64 runs[WARP];
};

static Instruction* instructions;  // as launch->counters
static List<int> busy;             // those with requests to count

extern "C" {
VISIBLE i64 opkit_flops;  // each of a kernel's functions adds its own as it returns: flops.py
}

// Hardware moves a struct in parts as wide as its alignment, with a request for each. An
// asynchronous copy that fills its end with zeros is one request, however little it reads.
COLD void note(Place place, Access access, i64 align, bool is_one_request = false) {
  if (place.store->space == CONSTANT) return;
  if (launch->touch_count < launch->touch_room) {
    i64 offset = place.at - launch->regions[place.region].origin;
    launch->touches[launch->touch_count] = {place.site, int(block), me->id,   place.region,
                                            offset,     place.size, barriers, now};
  }
  launch->touch_count++;
  int slot = 2 * place.site + place.store->space, lane = me->id % WARP;
  launch->counters[slot].access = access;
  Instruction& instruction = instructions[slot];
  if (!instruction.requests.count) busy.add() = slot;
  int part = is_one_request ? align : 1 << __builtin_ctzll(place.size | align | 16);
  for (i64 done = 0; done < place.size; done += part) {
    i64 run = instruction.runs[lane]++;
    if (run == instruction.requests.count) instruction.requests.add() = {0, part};
    Request& request = instruction.requests[run];
    request.lanes |= 1u << lane;
    request.addresses[lane] = ((place.store - launch->stores) * MIDDLE) + place.at + done;
  }
}

// The different `unit`-byte units in which the addresses of some lanes begin.
static int distinct(const Request& request, int first, int count, int unit, i64* units) {
  int found = 0;
  for (int lane = first; lane < first + count; lane++) {
    if (!(request.lanes >> lane & 1)) continue;
    int i = 0;
    units[found] = request.addresses[lane] / unit;
    while (units[i] != units[found]) i++;
    found += i == found;
  }
  return found;
}

static void count_sectors(const Request& request, Counter& counter) {
  i64 units[WARP + 1];
  i64 sectors = distinct(request, 0, WARP, SECTOR, units);
  i64 bytes = distinct(request, 0, WARP, request.size, units) * request.size;
  counter.passes += sectors;
  counter.fewest += (bytes + SECTOR - 1) / SECTOR;
}

// Each bank gives one word a turn, to any number of lanes. A request for 8 or 16 bytes a lane is
// served by halves or quarters of the warp, and only lanes of the same part can conflict.
static void count_turns(const Request& request, Counter& counter) {
  int lanes = WARP * WORD / larger(request.size, WORD);
  for (int first = 0; first < WARP; first += lanes) {
    i64 words[WARP + 1], in_bank[BANKS] = {}, turns = 0;
    int count = distinct(request, first, lanes, WORD, words);
    for (int i = 0; i < count; i++) turns = larger(turns, ++in_bank[words[i] % BANKS]);
    counter.passes += turns;
    counter.fewest += count > 0;
  }
}

// A hash table, at most half full, in which a count of 0 marks a free place.
static Target* targets;
static i64 target_room;

static Target& place_of(const Target& key) {
  u64 hash = (key.address + (key.block << 18) + (key.counter << 32)) * 0x9e3779b97f4a7c15ull;
  for (u64 i = hash >> (64 - __builtin_ctzll(target_room));; i = (i + 1) % target_room) {
    Target& at = targets[i];
    if (!at.count) return at = key;
    if (at.counter == key.counter && at.block == key.block && at.address == key.address) return at;
  }
}

static void count_target(int slot, i64 address) {
  if (2 * launch->target_count >= target_room) {
    Target* old = targets;
    i64 old_room = target_room;
    targets = zeroed<Target>(target_room = larger(2 * old_room, 64ll));
    for (i64 i = 0; i < old_room; i++)
      if (old[i].count) place_of(old[i]);
    free(old);
  }
  launch->target_count += !place_of({slot, slot % 2 == SHARED ? block : 0, address}).count++;
}

static void count_contention(const Request& request, int slot) {
  i64 most = 0;
  for (int lane = 0; lane < WARP; lane++) {
    if (!(request.lanes >> lane & 1)) continue;
    i64 same = 0, address = request.addresses[lane];
    for (int other = lane; other < WARP; other++)
      same += request.lanes >> other & 1 && request.addresses[other] == address;
    most = larger(most, same);
    count_target(slot, address);
  }
  launch->counters[slot].contenders += most;
}

static void count_requests() {
  for (; busy.count; busy.count--) {
    int slot = busy[busy.count - 1];
    Instruction& instruction = instructions[slot];
    Counter& counter = launch->counters[slot];
    counter.requests += instruction.requests.count;
    for (i64 i = 0; i < instruction.requests.count; i++) {
      const Request& request = instruction.requests[i];
      (slot % 2 == SHARED ? count_turns : count_sectors)(request, counter);
      counter.lanes += __builtin_popcount(request.lanes);
      if (counter.access == ATOMIC) count_contention(request, slot);
    }
    instruction.requests.count = 0;
    __builtin_memset(instruction.runs, 0, sizeof instruction.runs);
  }
}

static void start_counting() {
  free(targets);
  targets = nullptr;
  opkit_flops = target_room = 0;
  if (launch->counters) instructions = zeroed<Instruction>(2 * launch->site_count);
}

static void finish_counting() {
  for (i64 i = 0; instructions && i < 2 * launch->site_count; i++)
    free(instructions[i].requests.items);
  free(instructions);
  instructions = nullptr;
  launch->flops = opkit_flops;
  launch->targets = targets;
  for (i64 i = 0, kept = 0; i < target_room; i++)
    if (targets[i].count) targets[kept++] = targets[i];
}
