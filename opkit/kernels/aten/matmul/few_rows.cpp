// Products of a few rows by a large matrix that is not packed. Each number of the matrix is used so
// seldom that packing it would be most of the work. So it is read once, in the order of its memory.

#include "aten/matmul/batches.h"
#include "cpu/lanes.h"

constexpr int most_rows = 4, dotted_columns = 16, added_columns = 512;  // the columns of an item

// `Count` dot products that share `x`. Each lane keeps a sum of its own, for 256 terms at a time.
template <int Count, class T>
OK_INLINE void dot_products(const T* x, const T* y, int64 y_step, int64 n, T* out, int64 out_step) {
  constexpr int N = panel_width<T>;
  Vector<T, N> totals[Count] = {};
  int64 k = 0;
  while (k + N <= n) {
    Vector<T, N> sums[Count] = {};
    OK_SCALAR_LOOP for (const int64 end = least(n, k + 256 * N); k + N <= end; k += N)
      OK_UNROLLED for (int j = 0; j < Count; ++j)
        sums[j] = multiply_add(load<N>(x + k), load<N>(y + j * y_step + k), sums[j]);
    OK_UNROLLED for (int j = 0; j < Count; ++j) totals[j] += sums[j];
  }
  OK_UNROLLED for (int j = 0; j < Count; ++j) {
    T total = reduce_lanes<T, N>(totals[j], plus);
    OK_SCALAR_LOOP for (int64 i = k; i < n; ++i) total = ok::fma(x[i], y[j * y_step + i], total);
    out[j * out_step] = total;
  }
}

// For a matrix with dense columns, such as a transposed weight: each result is a dot product.
template <class T>
OK_INLINE void dot_columns(Matrix<const T> a, Matrix<const T> b, Matrix<T> out, Lengths n) {
  for (int64 j = 0, count; j < n.columns; j += count) {
    count = j + 4 <= n.columns ? 4 : 1;
    OK_SCALAR_LOOP for (int64 i = 0; i < n.rows; ++i) {
      const T *x = &a(i, 0), *y = &b(0, j);
      if (count == 4) dot_products<4>(x, y, b.column, n.inner, &out(i, j), out.column);
      else dot_products<1>(x, y, b.column, n.inner, &out(i, j), out.column);
    }
  }
}

// Adds `Count` rows of `b`, each times a number of `x`, to a row of sums.
template <int Count, class T>
OK_INLINE void add_scaled(const T* x, Matrix<const T> b, int64 n, T* sums) {
  OK_VECTOR_LOOP for (int64 j = 0; j < n; ++j) {
    T sum = x[0] * b.data[j];
    OK_UNROLLED for (int k = 1; k < Count; ++k) sum = ok::fma(x[k], b.data[k * b.row + j], sum);
    sums[j] += sum;
  }
}

// For a matrix with dense rows: each row of the result is a weighted sum of them.
template <class T>
OK_INLINE void add_rows(Matrix<const T> a, Matrix<const T> b, Matrix<T> out, Lengths n) {
  alignas(64) T sums[most_rows][added_columns];
  for (int64 i = 0; i < n.rows; ++i) __builtin_memset(sums[i], 0, sizeof sums[i]);
  for (int64 k = 0, count; k < n.inner; k += count) {
    count = k + 8 <= n.inner ? 8 : 1;
    OK_SCALAR_LOOP for (int64 i = 0; i < n.rows; ++i) {
      if (count == 8) add_scaled<8>(&a(i, k), b.from(k, 0), n.columns, sums[i]);
      else add_scaled<1>(&a(i, k), b.from(k, 0), n.columns, sums[i]);
    }
  }
  OK_SCALAR_LOOP for (int64 i = 0; i < n.rows; ++i)
    OK_SCALAR_LOOP for (int64 j = 0; j < n.columns; ++j) out(i, j) = sums[i][j];
}

// An item is some columns of one product. `left` has dense rows.
template <class T>
void few_rows(ok::Range items, const T* left, const T* right, T* out, const int64* layout,
              bool is_dotted) {
  const auto [n, of_left, of_right, of_out] = *reinterpret_cast<const Layout*>(layout);
  const int64 width = is_dotted ? dotted_columns : added_columns;
  const int64 parts = ceiling_divide(n.columns, width);
  for (int64 item = items.begin; item < items.end; ++item) {
    const int64 product = item / parts, first = item % parts * width;
    const Matrix<const T> a = of_left.matrix(left, product, n);
    const Matrix<const T> b = of_right.matrix(right, product, n).from(0, first);
    const Matrix<T> c = of_out.matrix(out, product, n).from(0, first);
    const Lengths part{1, n.rows, n.inner, least(n.columns - first, width)};
    if (is_dotted) dot_columns(a, b, c, part);
    else add_rows(a, b, c, part);
  }
}
