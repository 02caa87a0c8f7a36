// Running sums along one axis, in float64 or int64.

#include "cpu/chunks.h"

constexpr int most_rows = 1024;

template <class T, class In> OK_INLINE T as(In x) {
  T value;
  convert(x, value);
  return value;
}

// In a plain loop, each addition waits for the one before. Summing groups of four first leaves only
// one such dependency for each group.
template <class T, class In, class Out>
OK_INLINE T scan(const In* x, int64 step, Out* out, int64 out_step, int64 n, T sum) {
  OK_SCALAR_LOOP for (; n >= 4; n -= 4, x += 4 * step, out += 4 * out_step) {
    const T one = as<T>(x[0]), two = one + as<T>(x[step]);
    const T three = two + as<T>(x[2 * step]), four = three + as<T>(x[3 * step]);
    convert(sum + one, out[0]);
    convert(sum + two, out[out_step]);
    convert(sum + three, out[2 * out_step]);
    convert(sum += four, out[3 * out_step]);
  }
  OK_SCALAR_LOOP for (; n > 0; --n, x += step, out += out_step) convert(sum += as<T>(*x), *out);
  return sum;
}

// A tile of rows. Their first elements are x[j * gap], and likewise for `out`.
template <class T, class In, class Out>
OK_INLINE void scan_tile(const In* x, Out* out, int64 rows, const Axes<2>& across,
                         const Axes<2>& along) {
  const int64 gap = across.step(0), out_gap = across.step(1);
  const int64 step = along.step(0), out_step = along.step(1), length = along.size;
  T sums[most_rows];
  OK_VECTOR_LOOP for (int64 j = 0; j < rows; ++j) sums[j] = 0;
  if (gap == 1 && out_gap == 1 && rows >= 8) {  // side by side, so a vector takes several rows
    for (int64 i = 0; i < length; ++i, x += step, out += out_step) {
      OK_VECTOR_LOOP for (int64 j = 0; j < rows; ++j) convert(sums[j] += as<T>(x[j]), out[j]);
    }
    return;
  }
  // A chunk of each row in turn, in case they share cache lines.
  const int64 most = step == 1 && out_step == 1 ? length : 32;
  for (int64 i = 0; i < length; i += most, x += most * step, out += most * out_step) {
    const int64 n = least(length - i, most);
    OK_SCALAR_LOOP for (int64 j = 0; j < rows; ++j) {
      sums[j] = scan(x + j * gap, step, out + j * out_gap, out_step, n, sums[j]);
    }
  }
}

// The result has the input's dtype if `keeps_dtype`, and otherwise T. An item is a tile.
template <class T, bool keeps_dtype>
void cumsum(ok::Range tiles, const void* x, void* out, int64 dtype, const int64* across_axes,
            const int64* along_axis, int64 width) {
  const auto &across = Axes<2>::at(across_axes), &along = Axes<2>::at(along_axis);
  for (int64 tile = tiles.begin; tile < tiles.end; ++tile) {
    const auto start = across.tile(tile, width);
    with_type<T, !is_float<T>>(Dtype(dtype), [&](auto type) {
      using In = decltype(type);
      const In* first = static_cast<const In*>(x) + start.offset[0];
      const auto into = [&](auto* results) {
        scan_tile<T>(first, results + start.offset[1], start.room, across, along);
      };
      if constexpr (keeps_dtype) into(static_cast<In*>(out));
      else into(static_cast<T*>(out));
    });
  }
}
