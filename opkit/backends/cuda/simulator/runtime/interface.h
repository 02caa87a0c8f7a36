// What Python hands to a launch and gets back. Python mirrors these field by field.
#pragma once
#include "platform.h"

enum Space : i64 { GLOBAL, SHARED, CONSTANT, LOCAL };
// The last two are for the race detector: a read that expects atomics beside it, and an atomic that
// is one only within its block.
enum Access : i64 { READ, WRITE, ATOMIC, RELAXED_READ, BLOCK_ATOMIC, ACCESS_KINDS };
constexpr int MOST_AXES = 8;

// A kernel never sees a real address. The top 16 bits of its pointers name a region (an argument or
// a variable) and the rest is an offset, so an overrun cannot land in a neighbour unnoticed.
constexpr int REGION_SHIFT = 48;
constexpr i64 MIDDLE = 1ll << 47;  // offset 0, so that a negative offset stays in its region

// A hole is a byte of a partly written struct that was copied here. Often it is only padding.
enum Written : u8 { NOTHING, VALUE, HOLE };

// Memory that regions look into: a tensor's storage, a variable, or all of a block's shared memory.
struct Store {
  char* data;
  u8* written;  // a Written for each byte; null if all hold values
  i64 size, space;
  i64 is_watched;  // for races. Memory behind const pointers alone cannot have any
  struct Page* pages;
};

struct Region {
  i64 store;
  i64 origin;     // where in the store its offset 0 is
  i64 low, high;  // the offsets that it may use
  i64 itemsize;
  i64 axes;  // of a view with gaps, the widest stride first; else 0
  i64 lengths[MOST_AXES], strides[MOST_AXES];
};

struct Party {
  i64 site, block, thread, access;
};  // a site is one instruction of the kernel

struct Fault {
  const char* reason;  // a key in reports.py, or null
  Party party, other;
  i64 region, offset, size, detail;
};

// Of one site, in one space. A pass is a 32-byte sector fetched, or a turn of the shared banks.
struct Counter {
  i64 access, requests, passes, fewest;
  i64 lanes;       // summed over the requests, as the next is
  i64 contenders;  // of an atomic: the most lanes that name one address
};
// How many atomics a counter's site made on one address. Each block's shared memory is its own.
struct Target {
  i64 counter, block, address, count;
};
struct Touch {
  int site, block, thread, region;
  i64 offset, size;
  u32 barriers, time;  // how many the block has passed, and `now` in state.h
};

struct Launch {
  void (*kernel)(char** arguments);
  char** arguments;
  u32* position;  // the kernel's threadIdx, blockIdx, blockDim and gridDim
  const u8** shadow;  // where the kernel finds the shadow of what it has just read
  i64 grid[3], block[3];
  Store* stores;
  Region* regions;
  i64 store_count, region_count, site_count, stack_bytes;
  double timeout;
  Counter* counters;  // [site][GLOBAL or SHARED], or null
  Touch* touches;
  i64 touch_room, touch_count;
  i64 most_blocks;  // unless 0, the launch ends after so many, or once `touches` is full
  i64 blocks_run;
  char* printed;
  i64 printed_size;
  Fault fault;  // what ended the launch early
  // With `keep_going`, only a timeout or a lack of memory does. The other faults are listed here,
  // one for each reason and pair of sites, until the next launch.
  i64 keep_going;
  Fault* faults;
  i64 fault_count;
  volatile i64* blocks_done;  // kept up to date for another thread or process to watch, or null
  i64 is_cooperative;         // whether its blocks may wait for one another; see grids.h
  i64 flops, tensor_core_flops;  // the first counts those outside the tensor cores
  Target* targets;               // with `counters`; valid until the next launch
  i64 target_count;
};
