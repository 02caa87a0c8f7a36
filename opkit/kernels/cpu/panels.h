// The inner kernel of a matrix product. It multiplies any left matrix by a panel: a few columns of
// the right matrix, packed so that their rows are adjacent in memory.

#include "cpu/tile.h"

// Rows x Vectors sums stay in registers, so that 6 + 2 loads feed 12 multiply-adds.
template <int Rows, int Vectors, int N, class T>
OK_INLINE void multiply_tile(Matrix<const T> left, const T* panel, int64 inner, const T* bias,
                             T* out, int64 out_row, int64 columns) {
  Vector<T, N> sums[Rows][Vectors];
  for (int i = 0; i < Rows; ++i)
    for (auto& sum : sums[i]) sum = repeated<N>(bias ? bias[i] : 0);
  const T* a = left.data;
#pragma GCC unroll 2
  for (int64 k = 0; k < inner; ++k, a += left.column, panel += Vectors * N)
    for (int i = 0; i < Rows; ++i)
      for (int j = 0; j < Vectors; ++j)
        sums[i][j] = multiply_add(repeated<N>(a[i * left.row]), load<N>(panel + j * N), sums[i][j]);
  T spare[Rows][Vectors * N];  // for the last panel, which may be narrower
  const bool is_whole = columns == Vectors * N;
  for (int i = 0; i < Rows; ++i)
    for (int j = 0; j < Vectors; ++j)
      store((is_whole ? out + i * out_row : spare[i]) + j * N, sums[i][j]);
  if (is_whole) return;
  OK_SCALAR_LOOP for (int i = 0; i < Rows; ++i)
    OK_SCALAR_LOOP for (int j = 0; j < columns; ++j) out[i * out_row + j] = spare[i][j];
}

// `bias` has a number for each row, or is null.
template <int Vectors, int N, class T>
static __attribute__((noinline)) void multiply_panel(Matrix<const T> left, int64 rows,
                                                     const T* panel, int64 inner, const T* bias,
                                                     T* out, int64 out_row, int64 columns) {
  const auto tile = [&](auto height, int64 i) OK_METHOD {
    multiply_tile<height, Vectors, N, T>({left.data + i * left.row, left.row, left.column}, panel,
                                         inner, bias ? bias + i : nullptr, out + i * out_row,
                                         out_row, columns);
  };
  int64 i = 0;
  // Eight remaining rows are done as two tiles of four. NEON has no room for a tile of six.
  for (; !is_neon && i + 6 <= rows && i + 8 != rows; i += 6) tile(Count<6>(), i);
  if (rows >= 4) in_blocks_of<4>(i, rows, [&](int64 first) OK_METHOD { tile(Count<4>(), first); });
  else
    for (; i < rows; ++i) tile(Count<1>(), i);
}
