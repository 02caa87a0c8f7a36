// Running sums along one axis, in float64 or int64.

#include "cpu/runs.h"

constexpr int most_at_once = 1024;

// Each sum would wait for the one before it. Within a group of four, only the last has to.
template <class T> OK_INLINE T scan(const T* x, T* out, int64 n, T sum) {
  int64 i = 0;
  OK_SCALAR_LOOP for (; i + 4 <= n; i += 4) {
    const T one = x[i], two = one + x[i + 1], three = two + x[i + 2], four = three + x[i + 3];
    out[i] = sum + one, out[i + 1] = sum + two, out[i + 2] = sum + three;
    out[i + 3] = sum += four;
  }
  OK_SCALAR_LOOP for (; i < n; ++i) out[i] = sum += x[i];
  return sum;
}

// The operands of both walks are the input and the result. An item is a tile of rows.
template <class T>
void cumsum(ok::Range tiles, const void* input, void* output, int64 dtype, int64 out_dtype,
            const int64* across_axes, const int64* along_axis, int64 most_rows, bool by_columns) {
  const Source<T> source = {input, Dtype(dtype)};
  const Target<T> target = {output, Dtype(out_dtype)};
  const auto &across = Axes<2>::at(across_axes), &along = Axes<2>::at(along_axis);
  alignas(64) T buffer[most_at_once], sums[most_at_once];

  for (int64 tile = tiles.begin; tile < tiles.end; ++tile) {
    const auto [at, width] = across.tile(tile, most_rows);
    if (by_columns) {
      OK_VECTOR_LOOP for (int64 j = 0; j < width; ++j) sums[j] = 0;
      for (int64 i = 0; i < along.size; ++i) {
        const int64 to = at[1] + i * along.step(1);
        const T* x = source.read(at[0] + i * along.step(0), across.step(0), width, buffer);
        OK_VECTOR_LOOP for (int64 j = 0; j < width; ++j) sums[j] += x[j];
        target.scatter(target, to, across.step(1), width, sums);
      }
      continue;
    }
    for (int64 j = 0; j < width; ++j) {
      T sum = 0;
      for (int64 i = 0; i < along.size; i += most_at_once) {
        const int64 n = least(along.size - i, most_at_once);
        const int64 from = at[0] + j * across.step(0) + i * along.step(0);
        const int64 to = at[1] + j * across.step(1) + i * along.step(1);
        T* out = target.place(to, along.step(1), sums);
        sum = scan(source.read(from, along.step(0), n, buffer), out, n, sum);
        target.write(to, along.step(1), n, out);
      }
    }
  }
}
