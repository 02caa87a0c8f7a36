// The walk over strided operands. The generated part supplies `row`: the innermost axis.

#define OK_ROW static __attribute__((noinline))  // a copy for each caller would slow the compiler
#define OK_INLINED __attribute__((always_inline))  // for a lambda

namespace ok {

// The three ways to step along a row. Which one is known when compiling, so that the compiler can
// load whole vectors from a Dense operand, and read a Repeated one once.
template <class T> struct Dense {
  T* data;
  Dense(int64 address, int64) : data(reinterpret_cast<T*>(address)) {}
  T& operator[](int64 i) const { return data[i]; }
};
template <class T> struct Repeated {
  T value;
  Repeated(int64 address, int64) { __builtin_memcpy(&value, (const void*)address, sizeof(T)); }
  T operator[](int64) const { return value; }
};
template <class T> struct Strided {
  int64 address, step;
  Strided(int64 address, int64 step) : address(address), step(step) {}
  T& operator[](int64 i) const { return *reinterpret_cast<T*>(address + i * step); }
};

// A row whose functions have two paths. A trial stores nothing, since the output may be an input,
// so the compiler keeps only as much of it as finds out whether the arguments are ordinary.
template <class Element> OK_INLINE void in_blocks(int64 n, Element element) {
  for (int64 begin = 0, end; begin < n; begin = end) {
    end = minimum(begin + 512, n);  // few enough to stay in the first-level cache
    int misfits = 0;
    OK_INDEPENDENT for (int64 i = begin; i < end; ++i) element(Quick{misfits}, true, i);
    if (misfits) {
      for (int64 i = begin; i < end; ++i) element(Careful(), false, i);
    } else {
      OK_INDEPENDENT for (int64 i = begin; i < end; ++i) element(Quick{misfits}, false, i);
    }
  }
}

constexpr int max_rank = 64;  // NumPy's limit

// Filled by loops.py. An item of the job is a tile: a piece of the two innermost axes.
template <int operands> struct Walk {
  int64 rank;                 // 2 or more
  int64 streams;              // whether the last operand is written past the cache
  int64 is_number[operands];  // its word is then the value, not an address
  struct Axis { int64 length, tile, step[operands]; } axes[max_rank];  // innermost first; in bytes
};

using Row = void (*)(const int64* address, const int64* step, int64 n);

#if defined(__x86_64__) && defined(__clang__)
// An ordinary store first reads its cache line from memory, only to overwrite it. A streaming store
// does not, but needs whole lines: so results gather in a small block, and go out from there.
template <int operands>
OK_INLINE void streamed(Row row, const int64* start, const int64* step, int64 n) {
  using Line = char __attribute__((vector_size(64)));
  constexpr int last = operands - 1, lines = 8;
  Line block[lines];
  int64 address[operands];
  for (int64 done = 0, count; done < n; done += count) {
    for (int k = 0; k < operands; ++k) address[k] = start[k] + done * step[k];
    const int64 target = address[last], to_boundary = -target & 63;
    const int64 wanted = (to_boundary ? to_boundary : sizeof block) >> __builtin_ctzll(step[last]);
    count = minimum(wanted, n - done);
    const bool is_whole = !to_boundary && count == wanted;
    if (is_whole) address[last] = reinterpret_cast<int64>(block);
    row(address, step, count);
    for (int k = 0; is_whole && k < lines; ++k) {
      __builtin_nontemporal_store(block[k], reinterpret_cast<Line*>(target) + k);
    }
  }
  __builtin_ia32_sfence();  // or another thread could read the memory before they arrive
}
#else
template <int> OK_INLINE void streamed(Row row, const int64* start, const int64* step, int64 n) {
  row(start, step, n);
}
#endif

template <int operands>
OK_INLINE void walk(const int64* plan, const int64* words, Range tiles, Row row) {
  const auto& job = *reinterpret_cast<const Walk<operands>*>(plan);
  const auto &inner = job.axes[0], &outer = job.axes[1];
  int64 index[max_rank], corner[operands], address[operands];
  const auto move = [&](int axis, int64 steps) {
    index[axis] += steps;
    for (int k = 0; k < operands; ++k) corner[k] += steps * job.axes[axis].step[k];
  };
  for (int k = 0; k < operands; ++k) corner[k] = job.is_number[k] ? int64(words + k) : words[k];
  for (int64 axis = 0, rest = tiles.begin; axis < job.rank; ++axis) {
    const int64 tile = job.axes[axis].tile, count = (job.axes[axis].length + tile - 1) / tile;
    index[axis] = 0;
    move(axis, rest % count * tile);
    rest /= count;
  }
  for (int64 tile = tiles.begin; tile < tiles.end; ++tile) {
    const int64 n = minimum(inner.tile, inner.length - index[0]);
    for (int64 j = 0, rows = minimum(outer.tile, outer.length - index[1]); j < rows; ++j) {
      for (int k = 0; k < operands; ++k) address[k] = corner[k] + j * outer.step[k];
      job.streams ? streamed<operands>(row, address, inner.step, n) : row(address, inner.step, n);
    }
    move(0, inner.tile);  // and carry, as an odometer does
    for (int axis = 0; axis + 1 < job.rank && index[axis] >= job.axes[axis].length; ++axis) {
      move(axis, -index[axis]);
      move(axis + 1, job.axes[axis + 1].tile);
    }
  }
}

}  // namespace ok
