// How a matrix product is cut up. Three sizes of block each suit one level of memory:
//
//   a tile of sums stays in registers (cpu/tile.h);
//   a slab of the right matrix, `depth` rows of a strip of columns, stays in the near caches while
//   every tile of a band of rows uses it;
//   that band of the left matrix stays in the cache from one strip to the next.
//
// An item is one strip of one band. No sum is shared between items, so threads change no bit.

#include "cpu/epilogue.h"

constexpr int band_rows = 96, strip_panels = 4, slab_depth = 384;
template <class T> constexpr int strip_width = strip_panels * panel_width<T>;

template <class T> OK_INLINE int64 count_blocks(int64 rows, int64 columns) {
  return ceiling_divide(rows, band_rows) * ceiling_divide(columns, strip_width<T>);
}

// An item's part of its product. The bands are about equal, and all but the last are whole tiles.
template <class T> OK_INLINE Block block_at(int64 item, int64 rows, int64 columns) {
  constexpr int width = strip_width<T>;
  const int64 strips = ceiling_divide(columns, width), bands = ceiling_divide(rows, band_rows);
  const int64 tiles = ceiling_divide(rows, tile_rows), band = item / strips % bands;
  const int64 row = tiles * band / bands * tile_rows, column = item % strips * width;
  const int64 end = least(tiles * (band + 1) / bands * tile_rows, rows);
  return {row, column, end - row, least(columns - column, width)};
}

// One tile, of up to `rows` by `columns`. It fetches its share of the `next` slab. With few rows
// there is no work to hide that behind, and the processor streams the panels faster by itself.
template <class T>
OK_APART void multiply_tile(DenseRows<const T> left, Panels<T> right, int64 rows, int64 depth,
                            int64 columns, T* sums, bool adds, const T* next, Ahead ahead) {
  with_count<tile_rows>(rows, [&](auto height) OK_METHOD {
    with_count<tile_vectors>(ceiling_divide(columns, register_lanes<T>), [&](auto width) OK_METHOD {
      Tile<T, height, width> tile;
      const auto fetching = [&](int64 k, int j) OK_METHOD {
        if (j == 0 && height == tile_rows) ahead.fetch(next, k);
        return right(k, j);
      };
      tile.accumulate(depth, Matrix<const T>{left.data, left.pitch, 1}, fetching);
      if (adds) tile.add(sums, strip_width<T>);
      tile.write(sums, strip_width<T>);
    });
  });
}

// A single row leaves registers for a wider tile. Memory delivers panels faster side by side.
template <class T>
OK_APART void multiply_row(const T* left, Panels<T> right, int64 depth, T* sums, bool adds) {
  constexpr int vectors = register_bytes == 64 ? 4 : 8;
  OK_SCALAR_LOOP for (int j = 0; j < strip_width<T>; j += vectors * register_lanes<T>) {
    Tile<T, 1, vectors> tile;
    tile.accumulate(depth, Matrix<const T>{left, 0, 1}, right.from(0, j));
    if (adds) tile.add(sums + j, 0);
    tile.write(sums + j, 0);
  }
}

template <class T> struct Slab { Panels<T> now, next; };  // `next` is fetched into the cache

// One strip of one band. Its sums wait in `all_sums` for the next slab, and after the last one each
// row of tiles goes through the epilogue. `slab_at(k, depth, spare)` gives the right matrix from
// row k on, and may put it together in `spare`.
template <class T, class SlabAt>
OK_INLINE void multiply_block(Matrix<const T> left, SlabAt slab_at, int64 inner, Block block,
                              const Epilogue<T>& epilogue) {
  constexpr int width = strip_width<T>;
  alignas(64) T all_sums[(band_rows + tile_rows) * width], spare[slab_depth * width];
  for (int64 k = 0; k == 0 || k < inner; k += slab_depth) {
    const int64 depth = least(inner - k, slab_depth);
    const bool is_last = k + depth == inner;
    const auto [slab, next] = slab_at(k, depth, spare);
    Turns<T> turns(block.rows, block.columns);
    for (int64 i = 0; i < block.rows; i += tile_rows) {
      const int64 rows = least(block.rows - i, tile_rows);
      const Block tiles{block.row + i, block.column, rows, block.columns};
      T* sums = all_sums + (inner > slab_depth ? i * width : 0);
      if (tile_columns<T> < width && rows == 1 && block.columns == width) {
        multiply_row(&left(tiles.row, k), slab, depth, sums, k > 0);
      } else {
        for (int64 j = 0; j < block.columns; j += tile_columns<T>)
          multiply_tile<T>({&left(tiles.row, k), left.row}, slab.from(0, j), rows, depth,
                           block.columns - j, sums + j, k > 0, next.data,
                           turns.take(depth, next.panel));
      }
      if (is_last) finish(epilogue, {sums, width}, tiles);
    }
  }
}
