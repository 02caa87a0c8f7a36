// Softmax and its logarithm, along any axis.
//
// Each row takes three passes: find the largest element, add up exp(x - largest), and divide. With
// the largest at 0, exp cannot overflow. A NaN needs no care: it reaches every result by the sum.
// Only the first pass waits for memory, and exp is most of the work.
//
// The logarithm is log1p of the sum less 1. The largest weight is exactly 1, and is left out of the
// sum, or it would round the others away and a log probability near 0 would have no digits.

#include "cpu/lanes.h"

constexpr int short_row = 384;  // the longest row that `short_rows` takes
constexpr int most_kept = 8192;  // the longest row whose weights stay in the buffer
constexpr int exp_block = 32;

constexpr auto without_ones = [](auto weight) { return weight == 1 ? decltype(weight){} : weight; };
// It counts NaN as a one too, so that every row has at least one.
constexpr auto count_ones = [](auto weight) {
  const decltype(weight) zero = {};
  return weight < 1 ? zero : zero + 1;
};

template <class T> struct Softmax {
  Source<T> source;
  Target<T> target;
  const Axes<2>& across;  // the operands of both are the input and the result
  const Axes<2>& along;
  bool logarithm;
  alignas(64) T shifted[chunk_length], weights[most_kept];
  alignas(64) T tops[chunk_length], factors[chunk_length];

  Softmax(Source<T> source, Target<T> target, const Axes<2>& across, const Axes<2>& along,
          bool logarithm)
      : source(source), target(target), across(across), along(along), logarithm(logarithm) {}

  static T largest(const T* x, int64 n) {
    return reduce_chunk(x, n, -ok::infinity<T>, itself, larger);
  }

  static void subtract(T* out, int64 n, const T* x, T amount) {
    map_chunk(out, n, [=](auto value) { return value - amount; }, x);
  }
  static void multiply(T* out, int64 n, const T* x, T factor) {
    map_chunk(out, n, [=](auto value) { return value * factor; }, x);
  }

  // out = exp(x - top). Memory would be idle meanwhile, so it prefetches the n elements that are
  // read and written next. They go to the L2 cache, since they would evict this row from L1.
  __attribute__((noinline)) void exponentiate(T* out, int64 n, const T* x, T top, int64 next_read,
                                              int64 next_written) {
    const int size = source.dtype == dtype_of<T> ? sizeof(T) : 2;
    const char* input = static_cast<const char*>(source.data) + next_read * size;
    const char* result = static_cast<const char*>(target.data) + next_written * size;
    const auto block = [=](T* to, const T* from, int64 at) OK_METHOD {
      for (int line = 0; line < exp_block * sizeof(T); line += 64) {
        __builtin_prefetch(input + at * size + line, 0, 2);
        __builtin_prefetch(result + at * size + line, 0, 2);
      }
      OK_INDEPENDENT for (int i = 0; i < exp_block; ++i) to[i] = ok::exp_of_negative(from[i] - top);
    };
    int64 at = 0;
    OK_SCALAR_LOOP for (; at + exp_block <= n; at += exp_block) block(out + at, x + at, at);
    if (at == n) return;
    T rest[exp_block] = {};  // padded, so that no element is left to a scalar exp
    map_chunk(rest, n - at, itself, x + at);
    block(rest, rest, at);
    map_chunk(out + at, n - at, itself, rest);
  }

  // The sum of a chunk of weights. While `must_drop_one` is set, the row's weight of 1 has yet to
  // be left out of the sum. This function leaves it out if it can, and then clears the flag.
  OK_INLINE Total<T> sum_weights(const T* chunk, int64 n, bool& must_drop_one) {
    const Total<T> all = sum_chunk(chunk, n, itself);
    if (!must_drop_one || !(all.value >= 1)) return all;
    // From a sum of 2 or more, subtracting the 1 loses at most one bit.
    if (all.value >= 2) return must_drop_one = false, all + Total<T>{-1};
    const Total<T> others = sum_chunk(chunk, n, without_ones);
    must_drop_one = others.value == all.value;
    return others;
  }

  // Turns each sum of weights into the number that the last pass subtracts or multiplies by.
  __attribute__((noinline)) void finish_factors(int64 n) {
    if (logarithm) {
      OK_VECTOR_LOOP for (int64 j = 0; j < n; ++j) factors[j] = ok::log1p(factors[j]);
    } else {
      OK_VECTOR_LOOP for (int64 j = 0; j < n; ++j) factors[j] = 1 / factors[j];
    }
  }

  // Several rows at once, end to end in the buffers. Then exp is one long loop however short they
  // are, and no row's passes wait for one another.
  void short_rows(const int64* at, int64 rows) {
    const int64 n = along.size;
    for (int64 j = 0; j < rows; ++j) {
      const T* x = source.read(at[0] + j * across.step(0), along.step(0), n, weights + j * n);
      subtract(shifted + j * n, n, x, largest(x, n));
    }
    const int64 next_read = at[0] + rows * across.step(0);
    exponentiate(weights, rows * n, shifted, 0, next_read, at[1] + rows * across.step(1));
    if (logarithm && sum_chunk(weights, rows * n, count_ones).value == rows) {  // one in each row
      for (int64 j = 0; j < rows; ++j) {
        factors[j] = T(sum_chunk(weights + j * n, n, without_ones).rounded());
      }
    } else {
      for (int64 j = 0; j < rows; ++j) {
        bool must_drop_one = logarithm;
        factors[j] = T(sum_weights(weights + j * n, n, must_drop_one).rounded());
      }
    }
    finish_factors(rows);
    for (int64 j = 0; j < rows; ++j) {
      const int64 to = at[1] + j * across.step(1);
      T* out = target.place(to, along.step(1), weights + j * n);
      if (logarithm) subtract(out, n, shifted + j * n, factors[j]);
      else multiply(out, n, weights + j * n, factors[j]);
      target.write(to, along.step(1), n, out);
    }
  }

  // One row, a chunk at a time. Between passes its weights are kept in the buffer if they fit, or
  // else in the result if that is dense and of type T. Otherwise they are computed again.
  void long_row(int64 from, int64 to) {
    T* kept = along.size <= most_kept ? weights : target.place(to, along.step(1), nullptr);
    if (logarithm) kept = nullptr;
    const auto length = [&](int64 i) { return least(along.size - i, chunk_length); };
    const auto read = [&](int64 i) {
      return source.read(from + i * along.step(0), along.step(0), length(i), shifted);
    };
    T top = -ok::infinity<T>;
    for (int64 i = 0; i < along.size; i += chunk_length) {
      top = larger(top, largest(read(i), length(i)));
    }

    Total<T> total = {};
    bool must_drop_one = logarithm;
    for (int64 i = 0; i < along.size; i += chunk_length) {
      T* chunk = kept ? kept + i : weights;
      const int64 next_written = to + i + (kept && kept != weights ? chunk_length : 0);
      exponentiate(chunk, length(i), read(i), top, from + across.step(0) + i, next_written);
      total = total + sum_weights(chunk, length(i), must_drop_one);
    }
    factors[0] = T(total.rounded());
    finish_factors(1);

    for (int64 i = 0; i < along.size; i += chunk_length) {
      const int64 n = length(i), place = to + i * along.step(1);
      T* out = target.place(place, along.step(1), shifted);
      if (logarithm) {
        map_chunk(out, n, [=, log = factors[0]](auto x) { return x - top - log; }, read(i));
      } else {
        if (!kept) exponentiate(weights, n, read(i), top, from + i + n, place);
        multiply(out, n, kept ? kept + i : weights, factors[0]);
      }
      target.write(place, along.step(1), n, out);
    }
  }

  // Rows that lie side by side in memory, as along axis 0. A line is one element of each.
  void columns(const int64* at, int64 n) {
    const bool keeps = !logarithm && target.is_dense(across.step(1));
    const auto read = [&](int64 i) {
      return source.read(at[0] + i * along.step(0), across.step(0), n, shifted);
    };
    const auto next_line = [&](int64 i) { return at[0] + (i + 1) * along.step(0); };
    Total<T> totals[chunk_length];
    OK_VECTOR_LOOP for (int64 j = 0; j < n; ++j) tops[j] = -ok::infinity<T>, totals[j] = {};
    for (int64 i = 0; i < along.size; ++i) {
      const T* x = read(i);
      OK_VECTOR_LOOP for (int64 j = 0; j < n; ++j) tops[j] = ok::maximum(tops[j], x[j]);
    }

    T* to_drop = factors;  // 1, until the row's first weight of 1 has been left out
    OK_VECTOR_LOOP for (int64 j = 0; j < n; ++j) to_drop[j] = 1;
    for (int64 i = 0; i < along.size; ++i) {
      map_chunk(shifted, n, minus, read(i), tops);
      exponentiate(weights, n, shifted, 0, next_line(i), at[1] + i * along.step(1));
      if (logarithm) {
        OK_VECTOR_LOOP for (int64 j = 0; j < n; ++j) {
          const T pending = to_drop[j], dropped = weights[j] == 1 ? pending : 0;
          weights[j] -= dropped, to_drop[j] = pending - dropped;
        }
      }
      OK_VECTOR_LOOP for (int64 j = 0; j < n; ++j) totals[j] = totals[j] + Total<T>{weights[j]};
      if (keeps) map_chunk(target.place(at[1] + i * along.step(1), 1, weights), n, itself, weights);
    }
    OK_VECTOR_LOOP for (int64 j = 0; j < n; ++j) factors[j] = T(totals[j].rounded());
    finish_factors(n);

    for (int64 i = 0; i < along.size; ++i) {
      const int64 to = at[1] + i * along.step(1);
      T* out = target.place(to, across.step(1), weights);
      if (!keeps) map_chunk(shifted, n, minus, read(i), tops);
      if (!keeps && !logarithm) exponentiate(weights, n, shifted, 0, next_line(i), to);
      if (logarithm) map_chunk(out, n, minus, shifted, factors);
      else map_chunk(out, n, times, keeps ? out : weights, factors);
      target.write(to, across.step(1), n, out);
    }
  }
};

// An item is a tile of `most_rows` rows at most. `at` has its offsets in the input and the result.
template <class T>
void softmax(ok::Range tiles, const void* x, void* out, int64 dtype, const int64* across_axes,
             const int64* along_axis, int64 most_rows, bool by_columns, bool logarithm) {
  const auto &across = Axes<2>::at(across_axes), &along = Axes<2>::at(along_axis);
  Softmax<T> work({x, Dtype(dtype)}, {out, Dtype(dtype)}, across, along, logarithm);
  for (int64 tile = tiles.begin; tile < tiles.end; ++tile) {
    const auto [at, rows] = across.tile(tile, most_rows);
    if (by_columns) {
      work.columns(at, rows);
    } else if (along.size <= short_row) {
      work.short_rows(at, rows);
    } else {
      OK_SCALAR_LOOP for (int64 j = 0; j < rows; ++j) {
        work.long_row(at[0] + j * across.step(0), at[1] + j * across.step(1));
      }
    }
  }
}
