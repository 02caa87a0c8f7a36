// What follows a product: `out = activation(sums + bias + residual) * gate`. It is applied to one
// tile at a time, while the sums are in the first-level cache, so it adds no pass over memory.

#include "cpu/tile.h"

// `clamp` keeps a number between alpha and beta, and alpha is the slope of `leaky_relu`.
// fused/epilogue.py has the same functions in NumPy.
enum class Activation { none, clamp, leaky_relu, hardswish, gelu, gelu_tanh, silu, sigmoid, tanh };

// A matrix with dense rows, which are `pitch` apart.
template <class T> struct DenseRows {
  T* data;
  int64 pitch;
  OK_METHOD T* at(int64 i, int64 j) const { return data + i * pitch + j; }
};

// The bias has a number for each column. It, the residual and the gate may be null.
template <class T> struct Epilogue {
  DenseRows<T> out;
  const T* bias;
  DenseRows<const T> residual;
  Activation activation;
  T alpha, beta;
  DenseRows<const T> gate;
};

// A part of the result: its first row and column, and its size.
struct Block { int64 row, column, rows, columns; };

// The steps that cost an instruction each. Narrower vectors take the columns that are left over.
template <int N, class T>
OK_INLINE void write_columns(Epilogue<T> e, DenseRows<T> sums, Block block, int64 j = 0) {
  using V = Vector<T, N>;
  const bool clamps = e.activation == Activation::clamp;
  const V low = (clamps ? e.alpha : -ok::infinity<T>) - V{};
  const V high = (clamps ? e.beta : ok::infinity<T>) - V{};
  OK_SCALAR_LOOP for (; j + N <= block.columns; j += N) {
    const int64 column = block.column + j;
    const V bias = e.bias ? load<N>(e.bias + column) : -V{};  // adding -0 changes no number
    OK_SCALAR_LOOP for (int64 i = 0, row = block.row; i < block.rows; ++i, ++row) {
      V x = load<N>(sums.at(i, j)) + bias;
      if (e.residual.data) x += load<N>(e.residual.at(row, column));
      x = x < low ? low : x;  // written so that NaN passes through
      x = x > high ? high : x;
      if (e.gate.data) x *= load<N>(e.gate.at(row, column));
      store(e.out.at(row, column), x);
    }
  }
  if constexpr (N > 1) {
    if (j < block.columns) write_columns<(N > 4 ? 4 : 1)>(e, sums, block, j);
  }
}

template <class T> OK_APART void write_block(const Epilogue<T>& e, DenseRows<T> sums, Block block) {
  write_columns<register_lanes<T>>(e, sums, block);
}

template <class T, class F> OK_INLINE void map_block(DenseRows<T> sums, Block block, F f) {
  constexpr int N = register_lanes<T>;
  OK_SCALAR_LOOP for (int64 i = 0; i < block.rows; ++i)
    OK_SCALAR_LOOP for (T *x = sums.at(i, 0), *end = x + block.columns; x < end; x += N) {
      OK_VECTOR_LOOP_BY(N) for (int lane = 0; lane < N; ++lane) x[lane] = f(x[lane]);
    }
}

template <class T> OK_APART void activate(const Epilogue<T>& e, DenseRows<T> sums, Block block) {
  const T slope = e.alpha;
  const auto map = [&](auto f) OK_METHOD { map_block(sums, block, f); };
  switch (e.activation) {
    case Activation::leaky_relu: return map([=](T x) OK_METHOD { return x > 0 ? x : x * slope; });
    case Activation::hardswish:
      return map([](T x) OK_METHOD { return x * (ok::within(x + 3, T(0), T(6)) / 6); });
    case Activation::gelu: return map([](T x) OK_METHOD { return ok::gelu(x); });
    case Activation::gelu_tanh:  // x sigmoid(2 sqrt(2 / pi) (x + 0.044715 x^3))
      return map([](T x) OK_METHOD {
        return x * ok::sigmoid(x * ok::fma(x * x, T(0.07135481627260025), T(1.5957691216057308)));
      });
    case Activation::silu: return map([](T x) OK_METHOD { return x * ok::sigmoid(x); });
    case Activation::sigmoid: return map([](T x) OK_METHOD { return ok::sigmoid(x); });
    case Activation::tanh: return map([](T x) OK_METHOD { return ok::tanh(x); });
    default: return;
  }
}

// Writes a block of the result from its sums, which it may overwrite. The rows of `sums` must
// have room for whole vectors. Nothing else is read or written outside the block.
template <class T> OK_INLINE void finish(const Epilogue<T>& e, DenseRows<T> sums, Block block) {
  if (e.activation <= Activation::clamp) return write_block(e, sums, block);
  const T* bias = e.bias ? e.bias + block.column : nullptr;
  const T* residual = e.residual.data ? e.residual.at(block.row, block.column) : nullptr;
  const Block in_place{0, 0, block.rows, block.columns};
  write_block<T>({sums, bias, {residual, e.residual.pitch}}, sums, in_place);
  activate(e, sums, block);
  write_block<T>({e.out, nullptr, {}, Activation::none, 0, 0, e.gate}, sums, block);
}
