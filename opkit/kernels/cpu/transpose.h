// Transposing in registers. It builds on packs.h.

// Eight lines of four, `from` apart, become four lines of eight, `to` apart. Shuffles are cheapest
// inside a half of a register, so each half does a 4 x 4 transpose of its own, in two interleavings.
template <class T> OK_INLINE void transpose_block(const T* x, ok::int64 from, T* out, ok::int64 to) {
  using P = Pack<T, 8>;
  P column[4];
  for (int i = 0; i < 4; ++i) {
    const auto a = load_pack<4>(x + i * from), b = load_pack<4>(x + (i + 4) * from);
    column[i] = P{a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]};
  }
  const auto low = [](P a, P b) { return P{a[0], b[0], a[1], b[1], a[4], b[4], a[5], b[5]}; };
  const auto high = [](P a, P b) { return P{a[2], b[2], a[3], b[3], a[6], b[6], a[7], b[7]}; };
  const P a = low(column[0], column[2]), b = low(column[1], column[3]);
  const P c = high(column[0], column[2]), d = high(column[1], column[3]);
  store_pack(out, low(a, b));
  store_pack(out + to, high(a, b));
  store_pack(out + 2 * to, low(c, d));
  store_pack(out + 3 * to, high(c, d));
}
