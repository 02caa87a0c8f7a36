// Softmax and its logarithm in one kernel. A block reads each row for the largest value and the sum
// together, and reads it again, from the cache by then, to write the result.
//
// Settings: T, as stored; Wide, the type to compute in; logarithm.

#include "reduce_config.cuh"

struct Weights {
  // `top` is the largest x, and `others` the sum of exp(x - top) over the rest. Top's own weight is
  // 1, which would round the others away: a log probability near 0 would have no digits.
  struct Partial { Wide top, others; };

  // Until a finite x turns up, top is -inf, and -inf - -inf would be NaN.
  OK_INLINE Wide weight(Wide x, Wide top) {
    return ok::exp(x - (top == -ok::infinity<Wide> ? Wide(0) : top));
  }
  OK_INLINE Partial join(Partial a, Partial b) {
    const Partial high = a.top < b.top ? b : a, low = a.top < b.top ? a : b;
    return {high.top, high.others + (low.others + 1) * weight(low.top, high.top)};
  }
};

// The operands of both iterators are the input and the output.
extern "C" __global__ void softmax(const T* input, T* out, ok::Iterator<2> rows,
                                   ok::Iterator<2> along, bool along_x) {
  const ok::ReduceConfig config = {along_x};
  const bool has_row = config.row() < rows.count;
  const auto row = rows.at(has_row ? config.row() : 0);

  Weights::Partial mine = {-ok::infinity<Wide>, 0};
  const auto take = [&](const auto pack, ok::Numbers<2>) {
#pragma unroll
    for (int k = 0; k < pack.size; ++k) mine = Weights::join(mine, {ok::widen(pack[k]), 0});
  };
  if (has_row)
    ok::visit_share(input + row[0], along, config.thread_in_row(), config.threads_per_row(), take);
  const Weights::Partial all = config.join<Weights>(mine);

  const Wide others = all.others + (all.top - all.top);  // NaN if top is infinite, as its weight is
  const Wide scale = logarithm ? ok::log1p(others) : 1 / (1 + others);
  const auto give = [&](auto pack, const ok::Numbers<2> at) {
#pragma unroll
    for (int k = 0; k < pack.size; ++k) {
      const Wide shifted = ok::widen(pack[k]) - all.top;
      pack.items[k] = ok::to<T>(logarithm ? shifted - scale : ok::exp(shifted) * scale);
    }
    ok::store(out + row[1] + at[1], pack);
  };
  if (has_row)
    ok::visit_share(input + row[0], along, config.thread_in_row(), config.threads_per_row(), give);
}
