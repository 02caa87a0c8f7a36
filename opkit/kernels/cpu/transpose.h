// Transposing in registers. It builds on vectors.h.

// Eight lines of four, `from` apart, become four lines of eight, `to` apart. Shuffles are cheapest
// inside a half of a register, so each half does a 4 x 4 transpose of its own, in two
// interleavings.
template <class T> OK_INLINE void transpose_block(const T* x, int64 from, T* out, int64 to) {
  using V = Vector<T, 8>;
  V column[4];
  for (int i = 0; i < 4; ++i) {
    const auto a = load<4>(x + i * from), b = load<4>(x + (i + 4) * from);
    column[i] = V{a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]};
  }
  const auto low = [](V a, V b) { return V{a[0], b[0], a[1], b[1], a[4], b[4], a[5], b[5]}; };
  const auto high = [](V a, V b) { return V{a[2], b[2], a[3], b[3], a[6], b[6], a[7], b[7]}; };
  const V a = low(column[0], column[2]), b = low(column[1], column[3]);
  const V c = high(column[0], column[2]), d = high(column[1], column[3]);
  store(out, low(a, b));
  store(out + to, high(a, b));
  store(out + 2 * to, low(c, d));
  store(out + 3 * to, high(c, d));
}
