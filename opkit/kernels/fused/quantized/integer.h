// The step of an integer product: each 32-bit lane adds the four products of its bytes in `a` and
// its bytes in `b`. It is exact on every processor. x86's `pmaddubsw` would be faster where there
// is no VNNI, but it saturates: 255 * 127 + 255 * 127 does not fit its 16 bits.
//
// The right bytes are signed. The left ones are of type LeftByte, as the instruction wants them.

#include "cpu/tile.h"

using Ints = Register<int>;

#if defined(__ARM_FEATURE_DOTPROD)
using LeftByte = ok::int8;
#else
using LeftByte = ok::uint8;
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)

OK_INLINE Ints add_four_products(Ints a, Ints b, Ints sums) {
#if defined(__AVX512VNNI__)
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__)
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#else
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
#endif
  return sums;
}

template <int Rows, int Vectors, class Right>
OK_INLINE void accumulate_bytes(Tile<int, Rows, Vectors>& tile, int64 words, Matrix<const int> left,
                                Right right) {
  tile.accumulate(words, left, right, add_four_products);
}

#else

// With no such instruction, bytes are widened to 16 bits, which one product of them fits.
using Shorts = Register<short>;

// Each `asm` has both instructions, or the compiler would keep many products waiting in registers.
OK_INLINE Ints add_two_products(Ints a, Ints b, Ints sums) {
  Ints t;
#if defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__))
  __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=v"(t) : "v"(a), "v"(b));
#elif defined(__aarch64__)
  __asm__("mul %1.8h, %2.8h, %3.8h\n\tsadalp %0.4s, %1.8h" : "+w"(sums), "=w"(t) : "w"(a), "w"(b));
#else
  t = Ints(Shorts(a) * Shorts(b));
  sums += (t << 16 >> 16) + (t >> 16);
#endif
  return sums;
}

// The even bytes of some words go first, and then the odd ones. The left ones are widened ahead,
// a vector at a time, so that the tile has only to load them.
template <int Rows, int Vectors, class Right>
OK_INLINE void accumulate_bytes(Tile<int, Rows, Vectors>& tile, int64 words, Matrix<const int> left,
                                Right right) {
  constexpr int most = 128;
  alignas(64) int even[Rows][most], odd[Rows][most];
  OK_SCALAR_LOOP for (int64 first = 0; first < words; first += most) {
    const int64 count = least<int64>(words - first, most);
    OK_SCALAR_LOOP for (int i = 0; i < Rows; ++i)
      OK_VECTOR_LOOP for (int64 k = 0; k < count; ++k) {
        const int word = left(i, first + k);
        even[i][k] = word & 0x00ff00ff, odd[i][k] = word >> 8 & 0x00ff00ff;
      }
    const auto pairs = [&](int64 k, int j) OK_METHOD { return Shorts(right(first + k, j)); };
    const auto low = [&](int64 k, int j) OK_METHOD { return Ints(pairs(k, j) << 8 >> 8); };
    const auto high = [&](int64 k, int j) OK_METHOD { return Ints(pairs(k, j) >> 8); };
    tile.accumulate(count, Matrix<const int>{even[0], most, 1}, low, add_two_products);
    tile.accumulate(count, Matrix<const int>{odd[0], most, 1}, high, add_two_products);
  }
}

#endif

// A packed row or column starts with its zero point and a sum. Then come its bytes, in words.
constexpr int header_words = 2;
