// Layer normalisation in one kernel. A block reads each row for the statistics, and reads it again,
// from the cache by then, to write the result.
//
// Settings: T, as stored; Wide, the type to compute in; Parameter, the type of the weight, the
// bias and the statistics.

#include "reduce_config.cuh"
#include "welford.cuh"

// Operands: of `rows`, the input, the output and the statistics; of `along`, the input, the
// output, the weight and the bias. Those two may be null.
extern "C" __global__ void layer_norm(const T* input, const Parameter* weight,
                                      const Parameter* bias, T* out, Parameter* means,
                                      Parameter* rstds, ok::Iterator<3> rows, ok::Iterator<4> along,
                                      bool along_x, Wide eps) {
  const ok::ReduceConfig config = {along_x};
  const bool has_row = config.row() < rows.count;
  const auto row = rows.at(has_row ? config.row() : 0);

  Moments::Partial mine = Moments::start();
  const auto take = [&](const auto pack, ok::Numbers<4>) {
#pragma unroll
    for (int k = 0; k < pack.size; ++k) mine = Moments::join(mine, Moments::of(ok::widen(pack[k])));
  };
  if (has_row)
    ok::visit_share(input + row[0], along, config.thread_in_row(), config.threads_per_row(), take);
  Moments::Partial all = config.join<Moments>(mine);
  if (!has_row) return;

  // The variance of huge values overflows, though the results are near 1. That is rare, and a
  // barrier is for all rows or none, so each thread goes over the row again alone, scaled down.
  Wide scale = 1;
  if (ok::isinf(Wide(all.squares))) {
    scale = sizeof(Wide) == 4 ? 0x1p-72 : 0x1p-526, all = Moments::start();
    for (Index i = 0; i < along.count; ++i) {
      all = Moments::join(all, Moments::of(ok::widen(input[row[0] + along.at(i)[0]]) * scale));
    }
  }

  const Wide rstd = 1 / ok::sqrt(Wide(all.squares / all.count) + eps * scale * scale);
  const Wide mean = all.mean, rest = all.mean - mean;  // which counts where the spread is small
  if (config.thread_in_row() == 0) {
    means[row[2]] = ok::to<Parameter>(all.mean / scale);
    rstds[row[2]] = ok::to<Parameter>(rstd * scale);
  }
  const auto give = [&](auto pack, const ok::Numbers<4> at) {
    constexpr int n = decltype(pack)::size;
    ok::Pack<Parameter, n> weights = {}, biases = {};
    if (weight) weights = ok::load<n>(weight + at[2]);
    if (bias) biases = ok::load<n>(bias + at[3]);
#pragma unroll
    for (int k = 0; k < n; ++k) {
      Wide y = (ok::widen(pack[k]) * scale - mean - rest) * rstd;
      if (weight) y *= ok::widen(weights[k]);
      if (bias) y += ok::widen(biases[k]);
      pack.items[k] = ok::to<T>(y);
    }
    ok::store(out + row[1] + at[1], pack);
  };
  ok::visit_share(input + row[0], along, config.thread_in_row(), config.threads_per_row(), give);
}
