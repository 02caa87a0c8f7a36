// Attention, softmax(query key^T * scale + mask) value, without the matrix of scores.
//
// A softmax needs its row's largest score before it can start. An online softmax takes the keys a
// block at a time instead, and uses the largest so far. When a later block has a larger one, it
// multiplies what it has summed by exp(old - new), as if it had known. So only one block of scores
// ever exists, and that stays in the first-level cache. FlashAttention does the same on a GPU.
//
// There are two methods. `many_queries` is bound by arithmetic, and `one_query` by memory.

#include "cpu/lanes.h"
#include "cpu/tile.h"
#include "cpu/transpose.h"

constexpr int most_width = 512;   // of a head
constexpr int item_queries = 64;  // of one head, in an item of work
constexpr int few_queries = 4;    // so few are taken one by one
constexpr int strip = tile_columns<float>, N = register_lanes<float>;
constexpr float hidden = -ok::infinity<float>;

// What one head reads and writes. The keys come in two parts: those of a cache, and the new ones.
struct Head {
  struct Part { Matrix<const float> key, value; int64 count; } parts[2];
  Matrix<const float> query, bias;  // `bias`, `visible` and `cleared` may have no data
  Matrix<const bool> visible, cleared;
  Matrix<float> out;
  int64 width, value_width;
  float scale;
  bool is_causal, zeroes_nan;

  int64 keys() const { return parts[0].count + parts[1].count; }

  // Calls body(first, n, key, value) for each block of up to `most` keys, from `begin` to `end`.
  template <class Body> OK_METHOD void blocks(int64 begin, int64 end, int64 most, Body body) const {
    for (int64 first = begin, n; first < end; first += n) {
      const Part& part = parts[first >= parts[0].count];
      const int64 at = first - (&part - parts) * parts[0].count;
      n = least(least(most, end - first), part.count - at);
      body(first, n, part.key.from(at, 0), part.value.from(at, 0));
    }
  }
};

// exp(x) for x <= 0. What would be subnormal is 0, since some processors are very slow on those.
OK_INLINE float weight_of(float x) {
  const auto [n, r] = ok::reduce(x < -87 ? -87 : x);
  const float weight = ok::exp_series<0>(r) * ok::power_of_two<float>(n);
  return x < -87 ? 0 : weight;
}

// What to subtract from the scores. While every key so far is hidden, `top` would make them NaN.
OK_INLINE float shift_for(float top) { return top == hidden ? 0 : top; }

// out = left right, or out += left right. `columns` is a whole number of registers, up to `strip`.
OK_APART void multiply(Matrix<const float> left, int64 rows, int64 depth, const float* right,
                       int64 pitch, int64 columns, float* out, bool adds) {
  with_count<tile_vectors>(columns / N, [&](auto vectors) OK_METHOD {
    int64 i = 0;
    const auto tile = [&](auto height) OK_METHOD {
      Tile<float, height, vectors> sums;
      sums.accumulate(depth, left.from(i, 0), Panels<float>{right, pitch, panel_width<float>});
      if (adds) sums.add(out + i * strip, strip);
      sums.write(out + i * strip, strip);
      i += height;
    };
    while (i + tile_rows <= rows) tile(Count<tile_rows>());
    while (i < rows) with_count<2>(rows - i, tile);
  });
}

// to(j, i) = from(i, j).
OK_APART void transpose(Matrix<const float> from, int64 rows, int64 columns, Matrix<float> to) {
  if (from.column == 1 && to.column == 1 && rows >= 8 && columns >= 4) {
    in_blocks_of<8>(0, rows, [&](int64 i) OK_METHOD {
      in_blocks_of<4>(0, columns, [&](int64 j) OK_METHOD {
        transpose_block(&from(i, j), from.row, &to(j, i), to.row);
      });
    });
    return;
  }
  for (int64 i = 0; i < rows; ++i)
    OK_SCALAR_LOOP for (int64 j = 0; j < columns; ++j) to(j, i) = from(i, j);
}

// The sum of the values from key `first` on, with weights of 0. It is NaN where one is not finite.
OK_APART void with_no_weight(const Head& head, int64 first, float* sums) {
  const int64 width = head.value_width;
  OK_VECTOR_LOOP for (int64 c = 0; c < width; ++c) sums[c] = 0;
  head.blocks(first, head.keys(), head.keys(), [&](int64, int64 n, auto, auto value) {
    for (int64 j = 0; j < n; ++j) {
      const float* row = &value(j, 0);
      if (value.column == 1) OK_VECTOR_LOOP for (int64 c = 0; c < width; ++c) sums[c] += 0 * row[c];
      else OK_SCALAR_LOOP for (int64 c = 0; c < width; ++c) sums[c] += 0 * value(j, c);
    }
  });
}

// A query that sees no key has a total weight of 0, and so a result of NaN, unless a guard says no.
OK_APART void apply_guards(const Head& head, int64 query, float total) {
  const bool is_cleared = head.cleared.data && head.cleared(query, 0);
  if (!is_cleared && (total > 0 || !head.zeroes_nan)) return;
  float sums[most_width];
  with_no_weight(head, is_cleared ? head.keys() : 0, sums);
  OK_SCALAR_LOOP for (int64 c = 0; c < head.value_width; ++c) head.out(query, c) = sums[c];
}

// Each lane has a query of its own, so every array here is transposed, with a column for each.
// The softmax then needs no sum across lanes. Keys and values are the left operands of the two
// products. A tile reads those one number at a time, so no strides make it copy them.
OK_APART void many_queries(const Head& head, int64 begin, int64 count) {
  constexpr int block = 48;  // keys
  alignas(64) float queries[most_width][strip], sums[most_width][strip];
  alignas(64) float scores[block][strip], bias[block][strip];
  alignas(64) float tops[strip], totals[strip], shifts[strip], factors[strip];
  const int64 columns = ceiling_divide(count, 2 * N) * 2 * N;
  // Two registers at a time go down the rows, so a running maximum or sum stays in them.
  const auto each_lane = [=](int64 rows, auto body) OK_METHOD {
    OK_SCALAR_LOOP for (int64 start = 0; start < columns; start += 2 * N) {
      OK_SCALAR_LOOP for (int64 j = 0; j < rows; ++j) {
        OK_VECTOR_LOOP_BY(2 * N) for (int64 i = start; i < start + 2 * N; ++i) body(j, i);
      }
    }
  };
  const float scale = head.scale;
  transpose(head.query.from(begin, 0), count, head.width, {queries[0], strip, 1});
  each_lane(head.width, [&](int64 c, int i) { queries[c][i] = i < count ? queries[c][i] : 0; });
  each_lane(1, [&](int64, int64 i) { tops[i] = hidden, totals[i] = 0; });

  // Keys that all these queries must not see are skipped, but a NaN in their values still counts.
  const int64 end = head.is_causal ? least(begin + count, head.keys()) : head.keys();
  float skipped[most_width];
  with_no_weight(head, end, skipped);
  each_lane(head.value_width, [&](int64 c, int64 i) { sums[c][i] = skipped[c]; });

  head.blocks(0, end, block, [&](int64 first, int64 n, auto key, auto value) OK_METHOD {
    multiply(key, n, head.width, queries[0], strip, columns, scores[0], false);
    // Scaling the queries would be less work, but would round each term of these sums.
    each_lane(n, [&](int64 j, int64 i) { scores[j][i] *= scale; });
    if (head.bias.data && head.bias.row == 0) {
      const auto shared = head.bias.from(0, first);
      each_lane(n, [&](int64 j, int64 i) { scores[j][i] += shared(0, j); });
    } else if (head.bias.data) {
      transpose(head.bias.from(begin, first), count, n, {bias[0], strip, 1});
      each_lane(n, [&](int64 j, int i) { scores[j][i] += i < count ? bias[j][i] : 0; });
    }
    for (int64 i = 0; head.visible.data && i < count; ++i) {
      const auto visible = head.visible.from(begin + i, first);
      OK_SCALAR_LOOP for (int64 j = 0; j < n; ++j) {
        scores[j][i] = visible(0, j) ? scores[j][i] : hidden;
      }
    }
    if (head.is_causal && first + n - 1 > begin) {
      const int ahead = first - begin;
      each_lane(n, [&](int j, int i) { scores[j][i] = ahead + j > i ? hidden : scores[j][i]; });
    }

    each_lane(1, [&](int64, int64 i) { factors[i] = tops[i]; });
    each_lane(n, [&](int64 j, int64 i) { tops[i] = larger(scores[j][i], tops[i]); });
    each_lane(1, [&](int64, int64 i) OK_METHOD {
      shifts[i] = shift_for(tops[i]);
      factors[i] = weight_of(factors[i] - shifts[i]);
    });
    alignas(64) float added[strip] = {};
    each_lane(n, [&](int64 j, int64 i) OK_METHOD {
      added[i] += scores[j][i] = weight_of(scores[j][i] - shifts[i]);
    });
    each_lane(1, [&](int64, int64 i) { totals[i] = totals[i] * factors[i] + added[i]; });
    if (first) each_lane(head.value_width, [&](int64 c, int64 i) { sums[c][i] *= factors[i]; });
    const Matrix<const float> transposed = {value.data, value.column, value.row};
    multiply(transposed, head.value_width, n, scores[0], strip, columns, sums[0], true);
  });

  each_lane(1, [&](int64, int64 i) { factors[i] = 1 / totals[i]; });
  each_lane(head.value_width, [&](int64 c, int64 i) { sums[c][i] *= factors[i]; });
  transpose({sums[0], strip, 1}, head.value_width, count, head.out.from(begin, 0));
  if (!head.cleared.data && !head.zeroes_nan) return;
  for (int64 i = 0; i < count; ++i) apply_guards(head, begin + i, totals[i]);
}

// One query would leave all lanes but one idle. So here the lanes follow a key or a value, which
// must be dense and a whole number of cache lines long. Each is read once, in order.
OK_APART void one_query(const Head& head, int64 at) {
  constexpr int block = 128, L = panel_width<float>;
  alignas(64) float query[most_width], sums[most_width], scores[block];
  const int64 width = head.width, value_width = head.value_width;
  OK_SCALAR_LOOP for (int64 c = 0; c < width; ++c) query[c] = head.query(at, c);
  OK_VECTOR_LOOP for (int64 c = 0; c < value_width; ++c) sums[c] = 0;
  float top = hidden, total = 0;

  head.blocks(0, head.keys(), block, [&](int64 first, int64 n, auto key, auto value) OK_METHOD {
    OK_SCALAR_LOOP for (int64 j = 0; j < n; ++j) {
      Vector<float, L> terms = {};
      OK_SCALAR_LOOP for (int64 c = 0; c < width; c += L) {
        terms = multiply_add(load<L>(query + c), load<L>(&key(j, 0) + c), terms);
        __builtin_prefetch(&value(j, 0) + least(c, value_width - L));
      }
      float score = reduce_lanes<float, L>(terms, plus) * head.scale;
      if (head.bias.data) score += head.bias(at, first + j);
      if (head.visible.data && !head.visible(at, first + j)) score = hidden;
      scores[j] = head.is_causal && first + j > at ? hidden : score;
    }
    const int64 padded = ceiling_divide(n, L) * L;
    OK_SCALAR_LOOP for (int64 j = n; j < padded; ++j) scores[j] = hidden;

    const float before = top;
    top = larger(reduce_chunk(scores, padded, hidden, itself, larger), top);
    const float shift = shift_for(top), factor = weight_of(before - shift);
    OK_VECTOR_LOOP_BY(N) for (int j = 0; j < padded; ++j) scores[j] = weight_of(scores[j] - shift);
    total = total * factor + reduce_chunk(scores, padded, 0.0f, itself, plus);
    OK_VECTOR_LOOP for (int64 c = 0; c < value_width; ++c) sums[c] *= factor;
    for (int64 c = 0; c < value_width; c += strip) {
      const int64 columns = least(strip, value_width - c);
      multiply({scores, 0, 1}, 1, n, value.data + c, value.row, columns, sums + c, true);
    }
  });

  const float factor = 1 / total;
  OK_SCALAR_LOOP for (int64 c = 0; c < value_width; ++c) head.out(at, c) = sums[c] * factor;
  apply_guards(head, at, total);
}

// An operand of four axes: batch, head, row and column. `group` heads of the query share one.
struct Layout {
  int64 group, batch, head, row, column;
  template <class T> Matrix<T> of(T* data, int64 b, int64 h) const {
    return {data ? data + b * batch + h / group * head : nullptr, row, column};
  }
};

// `layouts` has one for each pointer, in order.
void attention(ok::Range items, const float* query, const float* past_key, const float* past_value,
               const float* key, const float* value, const float* bias, const bool* visible,
               const bool* cleared, float* out, const int64* layouts, int64 heads, int64 queries,
               int64 past, int64 keys, int64 width, int64 value_width, float scale, bool is_causal,
               bool zeroes_nan) {
  const Layout* in = reinterpret_cast<const Layout*>(layouts);
  bool are_lines = width % panel_width<float> == 0 && value_width % panel_width<float> == 0;
  for (int k = past ? 1 : 3; k < 5; ++k) are_lines &= in[k].column == 1;
  const int64 per_head = ceiling_divide(queries, item_queries);

  for (int64 item = items.begin; item < items.end; ++item) {
    const int64 b = item / per_head / heads, h = item / per_head % heads;
    const Head head = {{{in[1].of(past_key, b, h), in[2].of(past_value, b, h), past},
                        {in[3].of(key, b, h), in[4].of(value, b, h), keys}},
                       in[0].of(query, b, h), in[5].of(bias, b, h), in[6].of(visible, b, h),
                       in[7].of(cleared, b, h), in[8].of(out, b, h),
                       width, value_width, scale, is_causal, zeroes_nan};
    const int64 begin = item % per_head * item_queries, end = least(begin + item_queries, queries);
    if (are_lines && end - begin <= few_queries) {
      for (int64 i = begin; i < end; ++i) one_query(head, i);
    } else {
      for (int64 i = begin; i < end; i += strip) many_queries(head, i, least(strip, end - i));
    }
  }
}
