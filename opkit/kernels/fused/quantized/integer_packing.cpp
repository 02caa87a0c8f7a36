// Both operands of an integer product are copied into words of four bytes, with zeros at the end.
//
// One instruction serves every mix of uint8 and int8, because flipping the top bit turns one into
// the other and moves the number by 128. The zero point moves with it, so their difference stays.

#include "fused/quantized/integer.h"

template <class To> OK_INLINE To as(ok::uint8 byte, bool is_signed) {
  return To(is_signed == (To(-1) < 0) ? byte : byte ^ 0x80);
}

// An item is a row. `zero_points` may be null, and has the dtype of `x`.
void pack_rows(ok::Range items, const void* x, int64 pitch, bool is_signed, const void* zero_points,
               int64 zero_point_step, int* out, int64 inner) {
  const int64 words = ceiling_divide(inner, 4);
  for (int64 i = items.begin; i < items.end; ++i) {
    const ok::uint8* from = static_cast<const ok::uint8*>(x) + i * pitch;
    int *row = out + i * (header_words + words), sum = 0;
    row[header_words + words - 1] = 0;
    LeftByte* to = reinterpret_cast<LeftByte*>(row + header_words);
    OK_VECTOR_LOOP for (int64 k = 0; k < inner; ++k)
      sum += to[k] = as<LeftByte>(from[k], is_signed);
    const ok::uint8* zero = static_cast<const ok::uint8*>(zero_points);
    row[0] = as<LeftByte>(zero ? zero[i * zero_point_step] : 0, is_signed);
    row[1] = sum;
  }
}

// An item is a panel of one matrix. `strides` are the three of `x`, and then those of the zero
// points. A column's sum is taken less its zero point.
void pack_columns(ok::Range items, const void* x, const void* zero_points, const int64* strides,
                  bool is_signed, int* out, int64 inner, int64 columns) {
  constexpr int width = panel_width<int>;
  const int64 lines = header_words + ceiling_divide(inner, 4);
  const int64 panels = ceiling_divide(columns, width);
  const ok::uint8* zero = static_cast<const ok::uint8*>(zero_points);
  for (int64 item = items.begin; item < items.end; ++item) {
    const int64 matrix = item / panels, first = item % panels * width;
    const int64 count = least(columns - first, width);
    const Matrix<const ok::uint8> b{static_cast<const ok::uint8*>(x) + matrix * strides[0],
                                    strides[1], strides[2]};
    int* panel = out + item * lines * width;
    OK_SCALAR_LOOP for (int64 i = 0; i < lines; ++i) store(panel + i * width, Vector<int, width>{});
    OK_SCALAR_LOOP for (int64 j = 0; j < count; ++j) {
      const int64 place = matrix * strides[3] + (first + j) * strides[5];
      panel[j] = as<ok::int8>(zero ? zero[place] : 0, is_signed);
    }
    for (int64 k = 0; k < inner; ++k) {
      int* words = panel + (header_words + k / 4) * width;
      OK_VECTOR_LOOP for (int64 j = 0; j < count; ++j) {
        const int byte = as<ok::int8>(b(k, first + j), is_signed);
        words[j] |= unsigned(byte & 255) << k % 4 * 8;
        panel[width + j] += byte - panel[j];
      }
    }
  }
}
