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

// Hardware moves a struct in parts as wide as its alignment, with a request for each.
COLD void note(Place place, Access access, i64 align) {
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
  int part = 1 << __builtin_ctzll(place.size | align | 16);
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

static void count_requests() {
  for (; busy.count; busy.count--) {
    int slot = busy[busy.count - 1];
    Instruction& instruction = instructions[slot];
    Counter& counter = launch->counters[slot];
    counter.requests += instruction.requests.count;
    for (i64 i = 0; i < instruction.requests.count; i++)
      (slot % 2 == SHARED ? count_turns : count_sectors)(instruction.requests[i], counter);
    instruction.requests.count = 0;
    __builtin_memset(instruction.runs, 0, sizeof instruction.runs);
  }
}
