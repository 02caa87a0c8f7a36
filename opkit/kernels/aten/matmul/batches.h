// The operands of a batch of products, as cpu.py describes them. A batch has two axes.

#include "cpu/tile.h"

struct Lengths { int64 batch, rows, inner, columns; };  // `batch` is the inner batch axis

struct Strides {
  int64 outer, batch, row, column;
  template <class T> OK_METHOD Matrix<T> matrix(T* data, int64 product, Lengths n) const {
    return {data + product / n.batch * outer + product % n.batch * batch, row, column};
  }
};

struct Layout { Lengths n; Strides left, right, out; };
