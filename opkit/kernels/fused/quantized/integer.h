// The step of an integer product: each 32-bit lane adds the four products of its bytes in `a` and
// its bytes in `b`. It is exact on every processor. x86's `pmaddubsw` would be faster where there
// is no VNNI, but it saturates: 255 * 127 + 255 * 127 does not fit its 16 bits.
//
// The right bytes are signed. The left ones are of type LeftByte, as the instruction wants them.

#include "cpu/tile.h"

using Ints = Register<int>;

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
constexpr int integer_tile_rows = tile_rows;
#else
// Widened bytes take twice the registers.
constexpr int integer_tile_rows = tile_rows * 2 / 3;
#endif

#if defined(__ARM_FEATURE_DOTPROD)
using LeftByte = ok::int8;
#else
using LeftByte = ok::uint8;
#endif

OK_INLINE Ints add_four_products(Ints a, Ints b, Ints sums) {
#if defined(__AVX512VNNI__)
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__)
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#elif defined(__ARM_FEATURE_DOTPROD)
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
#else
  // The even bytes and the odd ones, widened to 16 bits. One product of bytes fits those.
  using Shorts = Register<short>;
  using Unsigned = Register<unsigned short>;
  const auto add_two_products = [&](Shorts x, Shorts y) OK_METHOD {
#if defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__))
    Ints pairs;
    __asm__("vpmaddwd %2, %1, %0" : "=v"(pairs) : "v"(x), "v"(y));
    sums += pairs;
#elif defined(__aarch64__)
    __asm__("sadalp %0.4s, %1.8h" : "+w"(sums) : "w"(x * y));
#else
    sums += (Ints(x * y) << 16 >> 16) + (Ints(x * y) >> 16);
#endif
  };
  add_two_products(Shorts(a) & 255, Shorts(b) << 8 >> 8);
  add_two_products(Shorts(Unsigned(a) >> 8), Shorts(b) >> 8);
#endif
  return sums;
}

// A packed row or column starts with its zero point and a sum. Then come its bytes, in words.
constexpr int header_words = 2;
