// Copying between any two sets of strides. T is an integer of the elements' size.
//
// The work is cut into tiles of two axes. Columns run along the target's innermost axis. Rows run
// along its next one, or along the source's innermost if that is another: the tile is then
// transposed, and is small enough that each cache line is used up before it is evicted.

#include "cpu/vectors.h"
#include "cpu/iterator.h"
#include "cpu/transpose.h"

struct Side { int64 length, from, to; };  // of a tile, with the source's and target's strides

// Dense rows in the target, written N elements at a time.
template <int N, int Step, class T>
OK_INLINE void copy_rows(const T* x, T* out, Side rows, Side columns) {
  const int64 step = Step == any_step ? columns.from : Step, last = columns.length - N;
  for (int64 row = 0; row < rows.length; ++row, x += rows.from, out += rows.to) {
    for (int64 i = 0; i < last; i += N) store(out + i, load_every<N, Step>(x + i * step, step));
    store(out + last, load_every<N, Step>(x + last * step, step));
  }
}

// Copies the rows with the widest vector that is no longer than a row.
template <int N, int Step, class T>
OK_INLINE void copy_widest(const T* x, T* out, Side rows, Side columns) {
  if constexpr (N > 1) {
    if (columns.length < N) return copy_widest<N / 2, Step>(x, out, rows, columns);
  }
  copy_rows<N, Step>(x, out, rows, columns);
}

template <class T> OK_INLINE void transpose(const T* x, T* out, Side rows, Side columns) {
  in_blocks_of<4>(0, rows.length, [&](int64 row) OK_METHOD {
    in_blocks_of<8>(0, columns.length, [&](int64 i) OK_METHOD {
      transpose_block(x + row + i * columns.from, columns.from, out + row * rows.to + i, rows.to);
    });
  });
}

// N planes become pixels of N channels, as for RGB or NCHWc4. With N known, the compiler shuffles.
template <int N, class T>
OK_INLINE void interleave(const T* __restrict x, T* __restrict out, int64 pixels, int64 plane) {
  for (int64 i = 0; i < pixels; ++i)
    for (int channel = 0; channel < N; ++channel) out[i * N + channel] = x[channel * plane + i];
}

template <class T> OK_INLINE void copy_singly(const T* x, T* out, Side outer, Side inner) {
  for (int64 row = 0; row < outer.length; ++row, x += outer.from, out += outer.to) {
#pragma GCC unroll 4
    for (int64 i = 0; i < inner.length; ++i) out[i * inner.to] = x[i * inner.from];
  }
}

template <class T> OK_INLINE void copy_tile(const T* x, T* out, Side rows, Side columns) {
  constexpr int widest = 32 / sizeof(T);
  if (columns.to == 1) {
    if (columns.from == 1) return copy_widest<widest, 1>(x, out, rows, columns);
    if (columns.from == 0 && columns.length >= 4)
      return copy_widest<widest, 0>(x, out, rows, columns);
    if (columns.from == -1 && columns.length >= 8) return copy_rows<8, -1>(x, out, rows, columns);
    if (columns.from == 2 && columns.length >= 8) return copy_rows<8, 2>(x, out, rows, columns);
    if (rows.from == 1 && rows.length >= 4) {
      if (columns.length >= 8) return transpose(x, out, rows, columns);
      if (columns.length == 3 && rows.to == 3)
        return interleave<3>(x, out, rows.length, columns.from);
      if (columns.length == 4 && rows.to == 4)
        return interleave<4>(x, out, rows.length, columns.from);
    }
    if (columns.length >= 8) return copy_rows<8, any_step>(x, out, rows, columns);
  }
  const bool is_tall = rows.length > columns.length;  // the longer side makes the better inner loop
  copy_singly(x, out, is_tall ? columns : rows, is_tall ? rows : columns);
}

// `axes` iterates over the tiles: across, down, and then along the other axes. `tile` has the two
// sides of a whole tile, and `plane` the lengths of those two axes, which clip the last tiles.
template <class T>
void copy(ok::Range tiles, const void* source, void* target, const int64* axes, int64 rank,
          const int64* tile, const int64* plane) {
  const T* x = static_cast<const T*>(source);
  T* out = static_cast<T*>(target);
  Iterator at(axes, rank, tiles.begin);
  for (int64 left = tiles.end - tiles.begin; left > 0; --left, at.advance()) {
    const Side columns{least(tile[0], plane[0] - at.index[0] * tile[0]), tile[1], tile[2]};
    const Side rows{least(tile[3], plane[1] - at.index[1] * tile[3]), tile[4], tile[5]};
    copy_tile(x + at.from, out + at.to, rows, columns);
  }
}
