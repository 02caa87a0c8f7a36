// Running a generated loop over strided operands. The generated part is `row`: the innermost axis.

namespace ok {

constexpr int max_rank = 64;  // NumPy's limit

// A number's word is its value, and not an address. A transposed input is read through a buffer.
enum class Kind : int64 { tensor, number, transposed };
constexpr int most_transposed = 2, tile_length = 128, tile_rows = 32;

// Filled by loops.py. An item of the job is a tile: a piece of the two innermost axes.
struct Loop {
  void (*row)(const int64* address, const int64* step, int64 n);
  int64 operands, rank;  // the rank is 2 or more
  int64 streams;         // whether the last operand is written past the cache

  // What follows in memory. For each operand: its kind, its slot and its offset in bytes.
  struct Operand { Kind kind; int64 slot, offset; };
  const Operand& operand(int64 k) const { return reinterpret_cast<const Operand*>(this + 1)[k]; }
  // For each axis, innermost first: its length, a tile's, and each operand's step in bytes.
  struct Axis { int64 length, tile; const int64* step; };
  Axis axis(int64 k) const {
    const int64* numbers = reinterpret_cast<const int64*>(&operand(operands)) + k * (2 + operands);
    return {numbers[0], numbers[1], numbers + 2};
  }
};

// to = from + times * step, for each operand. There are too few for vectors to pay.
OK_INLINE void advance(const Loop& loop, int64* to, const int64* from, int64 times,
                       const int64* step) {
#if defined(__clang__)
#pragma clang loop vectorize(disable) unroll(disable)
#endif
  for (int64 k = 0; k < loop.operands; ++k) to[k] = from[k] + times * step[k];
}

// An ordinary store first reads its cache line from memory, only to overwrite it. A streaming store
// does not, but needs whole lines: so results gather in a small block, and go out from there.
static void streamed_row(const Loop& loop, const int64* start, const int64* step, int64 n) {
#if defined(__x86_64__) && defined(__clang__)
  using Line = char __attribute__((vector_size(64), aligned(64)));
  constexpr int lines = 8;
  Line block[lines];
  int64 address[loop.operands];
  const int64 last = loop.operands - 1, log_size = __builtin_ctzll(step[last]);
  for (int64 done = 0, count; done < n; done += count) {
    advance(loop, address, start, done, step);
    const int64 target = address[last], to_boundary = -target & 63;
    const int64 wanted = (to_boundary ? to_boundary : sizeof block) >> log_size;
    count = minimum(wanted, n - done);
    const bool is_whole = !to_boundary && count == wanted;
    if (is_whole) address[last] = reinterpret_cast<int64>(block);
    loop.row(address, step, count);
    for (int k = 0; is_whole && k < lines; ++k) {
      __builtin_nontemporal_store(block[k], reinterpret_cast<Line*>(target) + k);
    }
  }
  __builtin_ia32_sfence();  // or another thread could read the memory before they arrive
#else
  loop.row(start, step, n);
#endif
}

// A tile of a transposed input, whose columns are `step` bytes apart, becomes dense rows.
static void transpose(int32 (*to)[tile_length], int64 from, int64 step, int64 n, int64 rows) {
  using Four = int32 __attribute__((vector_size(16), aligned(1)));
  const auto at = [=](int64 i, int64 j) { return reinterpret_cast<int32*>(from + i * step) + j; };
  const auto low = [](Four a, Four b) { return Four{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Four a, Four b) { return Four{a[2], b[2], a[3], b[3]}; };
  if (n < 4 || rows < 4) {
    for (int64 k = 0; k < n * rows; ++k) to[k % rows][k / rows] = *at(k / rows, k % rows);
    return;
  }
  for (int64 left = 0; left < n; left += 4) {
    for (int64 top = 0; top < rows; top += 4) {
      const int64 i = minimum(left, n - 4), j = minimum(top, rows - 4);  // the last ones overlap
      Four x[4];
      for (int k = 0; k < 4; ++k) __builtin_memcpy(x + k, at(i + k, j), sizeof(Four));
      const Four a = low(x[0], x[2]), b = low(x[1], x[3]);
      const Four c = high(x[0], x[2]), d = high(x[1], x[3]);
      const Four swapped[4] = {low(a, b), high(a, b), low(c, d), high(c, d)};
      for (int k = 0; k < 4; ++k) __builtin_memcpy(to[j + k] + i, swapped + k, sizeof(Four));
    }
  }
}

static void run_tile(const Loop& loop, const int64* corner, int64 n, int64 rows) {
  alignas(64) int32 buffers[most_transposed][tile_rows][tile_length];
  const Loop::Axis inner = loop.axis(0), outer = loop.axis(1);
  int64 address[loop.operands], down[loop.operands];
  for (int64 k = 0, used = 0; k < loop.operands; ++k) {
    address[k] = corner[k], down[k] = outer.step[k];
    if (loop.operand(k).kind != Kind::transposed) continue;
    transpose(buffers[used], corner[k], inner.step[k], n, rows);
    address[k] = reinterpret_cast<int64>(buffers[used++]), down[k] = sizeof buffers[0][0];
  }
  for (int64 j = 0; j < rows; ++j, advance(loop, address, address, 1, down)) {
    loop.streams ? streamed_row(loop, address, inner.step, n) : loop.row(address, inner.step, n);
  }
}

OK_EXPORT void run_tiles(const int64* fields, const int64* words, Range tiles) {
  const Loop& loop = *reinterpret_cast<const Loop*>(fields);
  const Loop::Axis inner = loop.axis(0), outer = loop.axis(1);
  int64 index[max_rank], corner[loop.operands];
  const auto move = [&](int64 axis, int64 steps) {
    index[axis] += steps;
    advance(loop, corner, corner, steps, loop.axis(axis).step);
  };
  for (int64 k = 0; k < loop.operands; ++k) {
    const auto [kind, slot, offset] = loop.operand(k);
    corner[k] = kind == Kind::number ? reinterpret_cast<int64>(words + slot) : words[slot] + offset;
  }
  for (int64 axis = 0, rest = tiles.begin; axis < loop.rank; ++axis) {
    const int64 tile = loop.axis(axis).tile, count = (loop.axis(axis).length + tile - 1) / tile;
    index[axis] = 0;
    move(axis, rest % count * tile);
    rest /= count;
  }
  for (int64 tile = tiles.begin; tile < tiles.end; ++tile) {
    const int64 n = minimum(inner.tile, inner.length - index[0]);
    run_tile(loop, corner, n, minimum(outer.tile, outer.length - index[1]));
    move(0, inner.tile);  // and carry into the outer axes
    for (int64 axis = 0; axis + 1 < loop.rank && index[axis] >= loop.axis(axis).length; ++axis) {
      move(axis, -index[axis]);
      move(axis + 1, loop.axis(axis + 1).tile);
    }
  }
}

}  // namespace ok
