// A copy whose source is dense along one axis and whose target is dense along another. Done
// directly, either the loads or the stores would be scattered. Through a tile, neither is.
//
// Settings: In and Out, as stored; Common, the dtype in between. A block is 32 by 8 threads.

#include "iterator.cuh"

constexpr int side = 32;

// The source is dense along a row, and the target along a column. `planes` has the other axes.
extern "C" __global__ void transpose(Out* target, const In* source, ok::Iterator<2> planes,
                                     Index rows, Index columns, Index row_stride,
                                     Index column_stride) {
  // With one more in each row, the elements of a column lie in different banks.
  __shared__ In tile[side][side + 1];
  const Index across = (columns + side - 1) / side, down = (rows + side - 1) / side;
  const Index block = blockIdx.x, left = block % across * side, top = block / across % down * side;
  const auto at = planes.at(block / across / down);
  const int x = threadIdx.x;

  for (int y = threadIdx.y; y < side; y += blockDim.y) {
    if (top + y < rows && left + x < columns) {
      tile[y][x] = source[at[1] + (top + y) * row_stride + left + x];
    }
  }
  __syncthreads();
  for (int y = threadIdx.y; y < side; y += blockDim.y) {
    if (top + x < rows && left + y < columns) {
      const Out value = ok::to<Out>(ok::to<Common>(tile[x][y]));
      target[at[0] + (left + y) * column_stride + top + x] = value;
    }
  }
}
