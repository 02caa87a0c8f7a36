// The product of two matrices of floats, in the blocks of cpu/bands.h, and the packing for it.

#include "aten/matmul/batches.h"
#include "cpu/bands.h"
#include "cpu/transpose.h"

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

// All but `right` have dense rows. If that is packed, its "column" is a whole panel. The products
// of a batch share the bias, residual and gate.
template <class T>
void multiply(ok::Range items, const T* left, const T* right, T* out, const int64* layout,
              bool is_packed, const T* bias, const T* residual, int64 residual_pitch, const T* gate,
              int64 gate_pitch, int activation, T alpha, T beta) {
  const auto [n, of_left, of_right, of_out] = *reinterpret_cast<const Layout*>(layout);
  Epilogue<T> epilogue{{out, of_out.row}, bias, {residual, residual_pitch},
                       Activation(activation), alpha, beta, {gate, gate_pitch}};
  for (int64 item = items.begin; item < items.end; ++item) {
    const int64 product = item / count_blocks<T>(n.rows, n.columns), inner = n.inner;
    const Block block = block_at<T>(item, n.rows, n.columns);
    const Matrix<const T> b = of_right.matrix(right, product, n);
    const auto slab_at = [&](int64 k, int64 depth, T* spare) OK_METHOD {
      if (is_packed) {
        const Panels<T> strip = Panels<T>{b.data, b.row, b.column}.from(0, block.column);
        const bool is_last = k + depth == inner;
        const Panels<T> next = is_last ? strip.from(0, strip_width<T>) : strip.from(k + depth, 0);
        return Slab<T>{strip.from(k, 0), next};
      }
      const Panels<T> copy{spare, panel_width<T>, depth * panel_width<T>};
      pack(b.from(k, block.column), depth, block.columns, spare, copy.panel);
      return Slab<T>{copy, copy};
    };
    epilogue.out.data = of_out.matrix(out, product, n).data;
    multiply_block(of_left.matrix(left, product, n), slab_at, inner, block, epilogue);
  }
}

// Packs whole matrices into dense panels. An item is one slab.
template <class T>
void pack_panels(ok::Range items, const T* right, T* out, const int64* lengths,
                 const int64* strides) {
  constexpr int width = panel_width<T>;
  const Lengths n = *reinterpret_cast<const Lengths*>(lengths);
  const Strides of_right = *reinterpret_cast<const Strides*>(strides);
  const int64 panels = ceiling_divide(n.columns, width), strips = ceiling_divide(panels, strip_panels);
  const int64 slabs = ceiling_divide(n.inner, slab_depth);
  for (int64 item = items.begin; item < items.end; ++item) {
    const int64 product = item / strips / slabs, k = item / strips % slabs * slab_depth;
    const int64 panel = item % strips * strip_panels, column = panel * width;
    pack(of_right.matrix(right, product, n).from(k, column), least(n.inner - k, slab_depth),
         least(n.columns - column, strip_width<T>),
         out + ((product * panels + panel) * n.inner + k) * width, n.inner * width);
  }
}
