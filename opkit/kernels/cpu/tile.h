// The register tile: the inner loop of every matrix product, convolution and attention.
//
// A tile keeps a few rows by a few vectors of sums in registers. One step along the inner axis
// loads a vector for each of its columns and a number for each of its rows, and multiplies every
// pair. So 6 + 4 loads feed 24 multiply-adds, and the arithmetic never waits for the cache.
//
// A sum takes its terms in order, in one lane. So the tile's size changes no bit of a result.

#include "cpu/vectors.h"

// The sums take about three quarters of the processor's vector registers.
#if defined(__AVX512F__)
constexpr int register_bytes = 64, tile_rows = 6, tile_vectors = 4;  // of 32 registers
#elif defined(__AVX__)
constexpr int register_bytes = 32, tile_rows = 6, tile_vectors = 2;  // of 16
#elif defined(__aarch64__)
constexpr int register_bytes = 16, tile_rows = 5, tile_vectors = 4;  // of 32
#else
constexpr int register_bytes = 16, tile_rows = 2, tile_vectors = 4;  // of 16
#endif

template <class T> constexpr int register_lanes = register_bytes / sizeof(T);
template <class T> constexpr int tile_columns = tile_vectors * register_lanes<T>;
template <class T> using Register = Vector<T, register_lanes<T>>;

// A packed matrix is cut into panels, which are one cache line wide on every processor. It has
// the axes (panel, row, column in the panel), and zeros fill the last panel.
constexpr int panel_bytes = 64;
template <class T> constexpr int panel_width = panel_bytes / sizeof(T);

// A left operand: element (i, k) of a matrix with any strides.
template <class T> struct Matrix {
  T* data;
  int64 row, column;
  OK_METHOD T& operator()(int64 i, int64 k) const { return data[i * row + k * column]; }
  OK_METHOD Matrix from(int64 i, int64 k) const { return {&(*this)(i, k), row, column}; }
};

// A right operand: vector j of row k. Packed panels have the strides {panel_width, rows *
// panel_width}, and a matrix with dense rows can be read in place as {its stride, panel_width}.
template <class T> struct Panels {
  const T* data;
  int64 row, panel;
  OK_METHOD Register<T> operator()(int64 k, int j) const {
    const int column = j * register_lanes<T>;
    return load<register_lanes<T>>(data + k * row + column / panel_width<T> * panel +
                                   column % panel_width<T>);
  }
  // `column` must be the first of a panel.
  OK_METHOD Panels from(int64 k, int64 column) const {
    return {data + k * row + column / panel_width<T> * panel, row, panel};
  }
};

#define OK_UNROLLED _Pragma("GCC unroll 32")  // only constant indices let an array be registers

struct MultiplyAdd {
  template <class V> OK_METHOD V operator()(V a, V b, V c) const { return multiply_add(a, b, c); }
};

template <class T, int Rows = tile_rows, int Vectors = tile_vectors> struct Tile {
  static constexpr int N = register_lanes<T>;
  Register<T> sums[Rows][Vectors] = {};

  // Adds `left(i, k) * right(k, j)` for each k below `depth`. The operands may be any functions
  // that give a number and a vector, such as one that reads an image or widens 8-bit weights.
  // An integer product gives its own `step`.
  template <class Left, class Right, class Step = MultiplyAdd>
  OK_METHOD void accumulate(int64 depth, Left left, Right right, Step step = {}) {
    OK_SCALAR_LOOP for (int64 k = 0; k < depth; ++k) {
      Register<T> b[Vectors];
      OK_UNROLLED for (int j = 0; j < Vectors; ++j) b[j] = right(k, j);
      OK_UNROLLED for (int i = 0; i < Rows; ++i) {
        const Register<T> a = left(i, k) - Register<T>{};  // the number, in every lane
        OK_UNROLLED for (int j = 0; j < Vectors; ++j) sums[i][j] = step(a, b[j], sums[i][j]);
      }
    }
  }

  // Calls `body(i, column, sum)` with each vector of sums, which it may change.
  template <class Body> OK_METHOD void for_each(Body body) {
    OK_UNROLLED for (int i = 0; i < Rows; ++i)
      OK_UNROLLED for (int j = 0; j < Vectors; ++j) body(i, j * N, sums[i][j]);
  }
  // These two take whole vectors, in rows that are `pitch` apart.
  OK_METHOD void add(const T* x, int64 pitch) {
    for_each([&](int i, int j, Register<T>& sum) OK_METHOD { sum += load<N>(x + i * pitch + j); });
  }
  OK_METHOD void write(T* out, int64 pitch) {
    for_each([&](int i, int j, Register<T>& sum) OK_METHOD { store(out + i * pitch + j, sum); });
  }
};

// Calls `body(Count<n>())`, or `body(Count<Most>())` if n is larger. It picks a tile for an edge.
template <int Most, class Body> OK_INLINE void with_count(int64 n, Body body) {
  if constexpr (Most == 1) body(Count<1>());
  else if (n >= Most) body(Count<Most>());
  else with_count<Most - 1>(n, body);
}

OK_INLINE int64 ceiling_divide(int64 n, int64 by) { return (n + by - 1) / by; }

// What one tile fetches of the weights that come next, so that they arrive from memory while the
// present ones are multiplied. It moves on by `step` elements for each term of its sums.
struct Ahead {
  int64 offset, step;
  template <class T> OK_METHOD void fetch(const T* next, int64 k) const {
    __builtin_prefetch(next + offset + k * step, 0, 2);
  }
};

// The tiles that use some panels take turns at the next ones. Each takes as little as will do,
// since a tile that asks for more than memory can deliver meanwhile has to wait.
template <class T> struct Turns {
  int64 panels, pieces = 1, panel = 0, piece = 0;
  OK_METHOD Turns(int64 rows, int64 columns) : panels(ceiling_divide(columns, panel_width<T>)) {
    const int64 tiles = rows / tile_rows * ceiling_divide(columns, tile_columns<T>);
    while (pieces < panel_width<T> && 2 * pieces * panels <= tiles) pieces *= 2;
  }
  // The panels have `depth` rows, and lie `apart`.
  OK_METHOD Ahead take(int64 depth, int64 apart) {
    const int64 step = panel_width<T> >> __builtin_ctzll(pieces);
    const Ahead ahead{panel * apart + piece * depth * step, step};
    if (++panel == panels) panel = 0, piece = (piece + 1) & (pieces - 1);
    return ahead;
  }
};
