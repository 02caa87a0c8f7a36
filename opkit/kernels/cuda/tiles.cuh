// The tiled matrix product. It reads and writes through functions, so convolution uses it too.
//
// A block of 16 by 16 threads computes one tile of the result. It brings a strip of each operand
// into shared memory, where every element serves a whole row or column of the tile. Each thread
// keeps several sums in registers, so that what it reads from there is used several times again.
//
// Settings: Wide, the type of the sums; rows_each and columns_each, how many a thread has.

#include "iterator.cuh"

namespace ok {

constexpr int side = 16, tile_rows = side * rows_each, tile_columns = side * columns_each;

// A batch of products, each (rows, depth) by (depth, columns), and this block's tile of them.
struct Tile {
  Index rows, depth, columns, batch, top, left;
};

OK_INLINE Tile find_tile(Index rows, Index depth, Index columns) {
  const Index down = (rows + tile_rows - 1) / tile_rows;
  const Index across = (columns + tile_columns - 1) / tile_columns, block = blockIdx.x;
  const Index top = block / across % down * tile_rows, left = block % across * tile_columns;
  return {rows, depth, columns, block / across / down, top, left};
}

// strip[k][i] = read(first + i, start + k). Neighbouring threads read neighbouring addresses.
template <int length, class Read>
OK_INLINE void fill_strip(Wide (*strip)[length + 1], Index first, Index end, Index start,
                          Index depth, bool dense_in_depth, Read read) {
#pragma unroll
  for (int round = 0; round < length / side; ++round) {
    const int n = (round * side + threadIdx.y) * side + threadIdx.x;
    const int k = dense_in_depth ? n % side : n / length;
    const int i = dense_in_depth ? n / side : n % length;
    strip[k][i] = first + i < end && start + k < depth ? read(first + i, start + k) : Wide(0);
  }
}

// write(row, column, the sum over k of left(row, k) * right(column, k))
template <class Left, class Right, class Write>
OK_INLINE void multiply(const Tile tile, Left left, bool left_dense_in_depth, Right right,
                        bool right_dense_in_depth, Write write) {
  // One element of padding in each row avoids bank conflicts when a warp fills a column.
  __shared__ Wide lefts[side][tile_rows + 1];
  __shared__ Wide rights[side][tile_columns + 1];
  const int x = threadIdx.x, y = threadIdx.y;
  Wide sums[rows_each][columns_each] = {};

  for (Index start = 0; start < tile.depth; start += side) {
    fill_strip<tile_rows>(lefts, tile.top, tile.rows, start, tile.depth, left_dense_in_depth, left);
    fill_strip<tile_columns>(rights, tile.left, tile.columns, start, tile.depth,
                             right_dense_in_depth, right);
    __syncthreads();  // the strips are whole
#pragma unroll
    for (int k = 0; k < side; ++k) {
      Wide mine[columns_each];
#pragma unroll
      for (int j = 0; j < columns_each; ++j) mine[j] = rights[k][j * side + x];
#pragma unroll
      for (int i = 0; i < rows_each; ++i) {
        const Wide factor = lefts[k][i * side + y];
#pragma unroll
        for (int j = 0; j < columns_each; ++j) sums[i][j] = ok::fma(factor, mine[j], sums[i][j]);
      }
    }
    __syncthreads();  // nobody reads them any more
  }

#pragma unroll
  for (int i = 0; i < rows_each; ++i) {
#pragma unroll
    for (int j = 0; j < columns_each; ++j) {
      const Index row = tile.top + i * side + y, column = tile.left + j * side + x;
      if (row < tile.rows && column < tile.columns) write(row, column, sums[i][j]);
    }
  }
}

}  // namespace ok
