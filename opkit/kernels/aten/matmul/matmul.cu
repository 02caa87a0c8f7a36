// Every matrix product: out = alpha * left @ right + beta * addend, with any strides.
//
// Settings: T, as stored, and those of tiles.cuh.

#include "tiles.cuh"

using Strides = ok::Numbers<3>;  // of the batch, the rows and the columns

// `out` is contiguous. `addend` may be null.
extern "C" __global__ void matmul(T* out, const T* left, const T* right, const T* addend,
                                  Strides l, Strides r, Strides a, Index rows, Index depth,
                                  Index columns, Wide alpha, Wide beta) {
  const ok::Tile tile = ok::find_tile(rows, depth, columns);
  const Index n = tile.batch;
  const auto read_left = [=](Index row, Index k) {
    return ok::to<Wide>(left[n * l[0] + row * l[1] + k * l[2]]);
  };
  const auto read_right = [=](Index column, Index k) {
    return ok::to<Wide>(right[n * r[0] + k * r[1] + column * r[2]]);
  };
  const auto write = [=](Index row, Index column, Wide sum) {
    sum *= alpha;
    if (addend) sum += beta * ok::to<Wide>(addend[n * a[0] + row * a[1] + column * a[2]]);
    out[(n * rows + row) * columns + column] = ok::to<T>(sum);
  };
  ok::multiply(tile, read_left, l[2] == 1, read_right, r[1] == 1, write);
}
