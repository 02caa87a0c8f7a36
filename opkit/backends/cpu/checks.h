// The hooks that instrument.py puts into a kernel's checked build. Each runs before the instruction
// that it checks, so a wrong kernel is stopped before it has done any harm.

extern "C" long clock();

namespace ok::check {

// A tensor, a tuple of ints or a variable. `shadow`, if it has one, keeps a byte for each of its
// bytes: the first range of items that read it in the high four bits, and the last that wrote it.
// An argument's `id` is negative.
struct Region { int64 start, size, id; uint8* shadow; };

enum Fault { none, out_of_bounds, wild, misaligned, race, timeout, stack, division };

// Shared with checked.py, which fills the first half and reads the second.
struct State {
  const Region* arguments;
  int64 argument_count;
  Range items;
  int64 range, clock_ticks, finds_races, has_heap;

  int64 site;  // the last one passed in the user's own source
  int64 fault, region, address, is_write, region_start, region_size;
};

constexpr int most_variables = 1 << 16, padding = 32;  // in bytes, after each local variable
constexpr int64 most_stack = 4 << 20, turns_per_look = 1 << 14, turns_to_find_the_loop = 1 << 20;

static State state;
static Region variables[most_variables];  // the globals, then the locals of the calls under way
static int64 variable_count, stack_top, depth, turns, deadline;
static struct { int64 turns, depth, site; } outermost;

[[noreturn]] static void fail(Fault fault, const Region* region = nullptr) {
  state.fault = fault;
  if (region) {
    state.region = region->id, state.region_start = region->start, state.region_size = region->size;
  }
  __builtin_trap();  // which the pool turns into a KernelFault
}

OK_INLINE int64 frame() { return reinterpret_cast<int64>(__builtin_frame_address(0)); }

OK_INLINE bool holds(const Region& region, int64 address, int64 size) {
  return size <= region.size && uint64(address - region.start) <= uint64(region.size - size);
}

template <class Test> OK_INLINE const Region* find(Test test) {
  for (int64 k = 0; k < state.argument_count; ++k) {
    if (test(state.arguments[k])) return state.arguments + k;
  }
  for (int64 k = variable_count; k-- > 0;) {
    if (test(variables[k])) return variables + k;
  }
  return nullptr;
}

// For an access that is not in the region of its `base` pointer, or whose base is in none.
static const Region* find_stray(int64 base, int64 address, int64 size) {
  if (auto* own = find([&](auto& r) { return holds(r, base, 1); })) fail(out_of_bounds, own);
  if (auto* other = find([&](auto& r) { return holds(r, address, size); })) return other;
  const auto* near =
      find([&](auto& r) { return address >= r.start && address - r.start < r.size + padding; });
  if (near && !state.has_heap) fail(out_of_bounds, near);
  if (state.has_heap || (frame() < address && address + size <= stack_top)) return nullptr;
  near =
      find([&](auto& r) { return r.start - 4096 <= address && address < r.start + r.size + 4096; });
  near ? fail(out_of_bounds, near) : fail(wild);
}

// Ranges run one after another here, but at once in the pool. Two that only write the same byte
// are let pass, since they often write the same value.
static void note_access(const Region& region, int64 address, int64 size, bool is_write) {
  for (uint8 *byte = region.shadow + (address - region.start), *end = byte + size; byte < end;
       ++byte) {
    const int reader = *byte >> 4, writer = *byte & 15, other = is_write ? reader : writer;
    if (other && other != state.range) fail(race, &region);
    *byte = is_write ? reader << 4 | state.range : (reader ? reader : state.range) << 4 | writer;
  }
}

// Time may run out in an innocent inner loop. So watch a little longer, for the outermost loop that
// still turns: the one in the shallowest call, and there the one that closes last.
static void look_at_the_clock() {
  if (!outermost.turns && clock() < deadline) return void(turns = 0);
  const bool is_outer =
      depth < outermost.depth || (depth == outermost.depth && state.site > outermost.site);
  if (!outermost.turns || is_outer) outermost.depth = depth, outermost.site = state.site;
  if (++outermost.turns == turns_to_find_the_loop) state.site = outermost.site, fail(timeout);
}

#define OK_HOOK extern "C" __attribute__((used, noinline))

OK_HOOK void opkit_at(int64 site) {
  if (site) state.site = site;
}

OK_HOOK void opkit_access(int64 site, const void* base_pointer, const void* pointer, int64 size,
                          int64 align, int64 is_write) {
  const int64 base = reinterpret_cast<int64>(base_pointer),
              address = reinterpret_cast<int64>(pointer);
  if (site) state.site = site;
  if (size == 0) return;
  state.address = address, state.is_write = is_write;
  const Region* region =
      find([&](auto& r) { return holds(r, address, size) && holds(r, base, 0); });
  if (!region) region = find_stray(base, address, size);
  if (region && address & (align - 1)) fail(misaligned, region);
  if (region && region->shadow && state.finds_races) note_access(*region, address, size, is_write);
}

OK_HOOK void opkit_variable(int64 id, const void* start, int64 size, uint8* shadow) {
  if (variable_count && variables[variable_count - 1].start == reinterpret_cast<int64>(start))
    return;
  if (variable_count == most_variables) fail(stack);
  variables[variable_count++] = {reinterpret_cast<int64>(start), size, id, shadow};
  for (int64 k = 0; shadow && state.range == 1 && k < size; ++k) shadow[k] = 0;
}

OK_HOOK int64 opkit_variable_count() { return variable_count; }

// The scope of an array of variable length closes.
OK_HOOK void opkit_shrink_stack(const void* pointer) {
  const int64 end = reinterpret_cast<int64>(pointer);
  while (variable_count && variables[variable_count - 1].start < end) --variable_count;
}

OK_HOOK void opkit_loop(int64 site) {
  if (site) state.site = site;
  if (++turns >= turns_per_look) look_at_the_clock();
}

OK_HOOK void opkit_enter() {
  if (++depth, stack_top - frame() > most_stack) fail(stack);
  opkit_loop(0);  // recursion can be as endless as a loop
}

OK_HOOK void opkit_leave(int64 count) { --depth, variable_count = count; }

OK_HOOK void opkit_divide(int64 site, bool is_by_zero) {
  if (site) state.site = site;
  if (is_by_zero) fail(division);
}

extern "C" void opkit_declare_globals();  // instrument.py writes it

OK_EXPORT State* opkit_state() { return &state; }

OK_EXPORT void opkit_checked_task(const int64* fields, const int64* words, Range) {
  variable_count = depth = turns = outermost.turns = 0;
  stack_top = frame(), deadline = clock() + state.clock_ticks;
  opkit_declare_globals();
  opkit_task(fields, words, state.items);
}

}  // namespace ok::check
