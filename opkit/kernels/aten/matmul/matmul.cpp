// Many small matrix products, such as attention's. BLAS would share out each of them between its
// threads, which costs more than it saves. Here the threads take different ones.

#include "cpu/panels.h"
#include "cpu/transpose.h"

struct Matrices { int64 outer, batch, row, column; };  // the strides of an operand

// Copy some columns of the right matrix into a panel with dense rows, and zeros beyond its edge.
template <int Width, class T>
OK_INLINE void fill_panel(T* panel, const T* b, Matrices in, int64 inner, int64 columns) {
  if (columns == Width && in.column == 1) {
    for (int64 k = 0; k < inner; ++k)
      __builtin_memcpy(panel + k * Width, b + k * in.row, Width * sizeof(T));
  } else if (Width >= 8 && columns == Width && in.row == 1 && inner >= 4) {
    for (int j = 0; j < Width; j += 8)
      in_blocks_of<4>(0, inner, [&](int64 k) OK_METHOD {
        transpose_block(b + j * in.column + k, in.column, panel + k * Width + j, Width);
      });
  } else {
    for (int64 k = 0; k < inner; ++k)
      for (int j = 0; j < Width; ++j)
        panel[k * Width + j] = j < columns ? b[k * in.row + j * in.column] : 0;
  }
}

constexpr int most_inner = 512;  // so that a panel fits the first-level cache

template <int Vectors, int N, class T>
OK_INLINE void by_panel(const T* a, const T* b, T* out, const Matrices* strides, int64 rows,
                        int64 inner, int64 columns) {
  alignas(64) T panel[most_inner * Vectors * N];
  fill_panel<Vectors * N>(panel, b, strides[1], inner, columns);
  const Matrix<const T> left{a, strides[0].row, strides[0].column};
  multiply_panel<Vectors, N, T>(left, rows, panel, inner, nullptr, out, strides[2].row, columns);
}

// An item is one panel of one product. There are two batch axes, and `batch` is the inner one's
// length.
template <class T>
void small_products(ok::Range items, const T* a, const T* b, T* out, const int64* all_strides,
                    int64 batch, int64 rows, int64 inner, int64 columns) {
  constexpr int N = 32 / sizeof(T);
  const Matrices* strides = reinterpret_cast<const Matrices*>(all_strides);
  const int64 panels = (columns + 2 * N - 1) / (2 * N);
  for (int64 item = items.begin; item < items.end; ++item) {
    const int64 product = item / panels, first = item % panels * 2 * N;
    const auto start = [&](Matrices m) {
      return product / batch * m.outer + product % batch * m.batch;
    };
    const T *left = a + start(strides[0]),
            *right = b + start(strides[1]) + first * strides[1].column;
    T* to = out + start(strides[2]) + first;
    const int64 width = least<int64>(columns - first, 2 * N);
    if (width > N) by_panel<2, N>(left, right, to, strides, rows, inner, width);
    else by_panel<1, N>(left, right, to, strides, rows, inner, width);
  }
}
