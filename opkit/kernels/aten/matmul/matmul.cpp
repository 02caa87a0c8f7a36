// The matrix product. Three sizes of block each suit one level of memory:
//
//   a tile of sums stays in registers (cpu/tile.h);
//   a slab of the right matrix, `depth` rows of a strip of columns, stays in the near caches while
//   every tile of a band of rows uses it;
//   that band of the left matrix stays in the cache from one strip to the next.
//
// An item is one strip of one band. No sum is shared between items, so threads change no bit.

#include "aten/matmul/batches.h"
#include "cpu/epilogue.h"
#include "cpu/transpose.h"

constexpr int band_rows = 96, strip_panels = 4, slab_depth = 384;
template <class T> constexpr int strip_width = strip_panels * panel_width<T>;

// Copies a part of the right matrix into panels, with zeros beyond its last column.
template <class T>
OK_APART void pack(Matrix<const T> from, int64 depth, int64 columns, T* to, int64 panel_stride) {
  constexpr int width = panel_width<T>;
  const auto place = [=](int64 k, int64 j) { return to + j / width * panel_stride + k * width; };
  int64 done = 0;
  if (from.column == 1) {
    done = columns / width * width;
    OK_SCALAR_LOOP for (int64 k = 0; k < depth; ++k)
      OK_SCALAR_LOOP for (int64 j = 0; j < done; j += width) {
        __builtin_prefetch(&from(k + 16, j));  // the processor does not foresee such long steps
        store(place(k, j), load<width>(&from(k, j)));
      }
  }
  if (done < columns && columns % width) {
    OK_SCALAR_LOOP for (int64 k = 0; k < depth; ++k) store(place(k, columns), Vector<T, width>{});
  }
  OK_SCALAR_LOOP for (; from.row == 1 && depth >= 4 && done + 8 <= columns; done += 8)
    in_blocks_of<4>(0, depth, [&](int64 k) OK_METHOD {
      transpose_block(&from(k, done), from.column, place(k, done) + done % width, width);
    });
  OK_SCALAR_LOOP for (int64 j = done; j < columns; ++j)
    OK_SCALAR_LOOP for (int64 k = 0; k < depth; ++k) place(k, j)[j % width] = from(k, j);
}

// One tile, of up to `rows` by `columns`. It has a line from `ahead` fetched at each step, so the
// next slab comes from memory while this one is multiplied. With few rows there is no work to hide
// that behind, and the processor streams the panels faster by itself.
template <class T>
OK_APART void multiply_tile(DenseRows<const T> left, Panels<T> right, int64 rows, int64 depth,
                            int64 columns, T* sums, bool adds, const T* ahead) {
  with_count<tile_rows>(rows, [&](auto height) OK_METHOD {
    with_count<tile_vectors>(ceiling_divide(columns, register_lanes<T>), [&](auto width) OK_METHOD {
      Tile<T, height, width> tile;
      const auto fetching = [&](int64 k, int j) OK_METHOD {
        if (j == 0 && height == tile_rows) __builtin_prefetch(ahead + k * panel_width<T>, 0, 2);
        return right(k, j);
      };
      tile.accumulate(depth, Matrix<const T>{left.data, left.pitch, 1}, fetching);
      if (adds) tile.add(sums, strip_width<T>);
      tile.write(sums, strip_width<T>);
    });
  });
}

// One strip of one band. Its sums wait in `all_sums` for the next slab, and after the last one each
// row of tiles goes through the epilogue. If `right` is packed, its "column" is a whole panel.
template <class T>
OK_INLINE void multiply_block(Matrix<const T> left, Matrix<const T> right, bool is_packed,
                              int64 inner, Block block, const Epilogue<T>& epilogue) {
  constexpr int width = strip_width<T>;
  alignas(64) T all_sums[(band_rows + tile_rows) * width], spare[slab_depth * width];
  for (int64 k = 0; k == 0 || k < inner; k += slab_depth) {
    const int64 depth = least(inner - k, slab_depth);
    const bool is_last = k + depth == inner;
    Panels<T> slab{spare, panel_width<T>, depth * panel_width<T>}, next = slab;
    if (is_packed) {
      const Panels<T> whole{right.data, right.row, right.column};
      slab = whole.from(k, block.column);
      next = is_last ? whole.from(0, block.column + width) : slab.from(depth, 0);
    } else {
      pack(right.from(k, block.column), depth, block.columns, spare, slab.panel);
    }
    for (int64 i = 0, turn = 0; i < block.rows; i += tile_rows) {
      const Block tiles{block.row + i, block.column, least(block.rows - i, tile_rows), block.columns};
      T* sums = all_sums + (inner > slab_depth ? i * width : 0);
      for (int64 j = 0; j < block.columns; j += tile_columns<T>, ++turn)
        multiply_tile<T>({&left(tiles.row, k), left.row}, slab.from(0, j), tiles.rows, depth,
                         block.columns - j, sums + j, k > 0,
                         next.data + turn % strip_panels * next.panel);
      if (is_last) finish(epilogue, {sums, width}, tiles);
    }
  }
}

// All but `right` have dense rows. The products of a batch share the bias, residual and gate.
template <class T>
void multiply(ok::Range items, const T* left, const T* right, T* out, const int64* layout,
              bool is_packed, const T* bias, const T* residual, int64 residual_pitch, const T* gate,
              int64 gate_pitch, int activation, T alpha, T beta) {
  constexpr int width = strip_width<T>;
  const auto [n, of_left, of_right, of_out] = *reinterpret_cast<const Layout*>(layout);
  const int64 strips = ceiling_divide(n.columns, width), bands = ceiling_divide(n.rows, band_rows);
  const int64 tiles = ceiling_divide(n.rows, tile_rows);
  Epilogue<T> epilogue{{out, of_out.row}, bias, {residual, residual_pitch},
                       Activation(activation), alpha, beta, {gate, gate_pitch}};
  for (int64 item = items.begin; item < items.end; ++item) {
    const int64 product = item / strips / bands, band = item / strips % bands;
    // The bands are about equal, and all but the last are made of whole tiles.
    const int64 row = tiles * band / bands * tile_rows, column = item % strips * width;
    const int64 end = least(tiles * (band + 1) / bands * tile_rows, n.rows);
    epilogue.out.data = of_out.matrix(out, product, n).data;
    multiply_block(of_left.matrix(left, product, n), of_right.matrix(right, product, n), is_packed,
                   n.inner, {row, column, end - row, least(n.columns - column, width)}, epilogue);
  }
}

// Packs whole matrices into dense panels. An item is one slab.
template <class T>
void pack_panels(ok::Range items, const T* right, T* out, const int64* lengths,
                 const int64* strides) {
  constexpr int width = panel_width<T>;
  const Lengths n = *reinterpret_cast<const Lengths*>(lengths);
  const Strides of_right = *reinterpret_cast<const Strides*>(strides);
  const int64 panels = ceiling_divide(n.columns, width), slabs = ceiling_divide(n.inner, slab_depth);
  const int64 strips = ceiling_divide(panels, strip_panels);
  for (int64 item = items.begin; item < items.end; ++item) {
    const int64 product = item / strips / slabs, k = item / strips % slabs * slab_depth;
    const int64 panel = item % strips * strip_panels, column = panel * width;
    pack(of_right.matrix(right, product, n).from(k, column), least(n.inner - k, slab_depth),
         least(n.columns - column, strip_width<T>),
         out + ((product * panels + panel) * n.inner + k) * width, n.inner * width);
  }
}
