// The two kernels of every reduction. A file defines its operations, and then includes this one.
//
// Settings: In, Out and Second, as stored; Source, the input's dtype; Common, the one that elements
// are converted to; Wide, the type to reduce in; has_second; and Op, which has
//   Partial                      what is known about some of a row's elements
//   start()                      that of none
//   of(x, position, option)      that of one
//   join(a, b)                   that of two sets together
//   first(all, count, option)    the result; and second(all), if has_second

#include "reduce_config.cuh"

using Partial = Op::Partial;
constexpr int most_partial_words = 3;  // scratch memory has room for so many long longs each
static_assert(sizeof(Partial) <= most_partial_words * sizeof(long long));

template <class Op> OK_INLINE void finish(Partial all, Out* out, Second* second, long long count,
                                          double option) {
  *out = ok::to<Out>(Op::first(all, count, option));
  if constexpr (has_second) *second = ok::to<Second>(Op::second(all));
}

// Operands: of `rows`, the input and the outputs; of `along`, the input and the place in the row.
// Blocks cannot wait for one another. So where several share a row, along the grid's y, each
// leaves its part in `scratch`, and a second launch joins them. Unlike atomicAdd, that gives the
// same bits on every run.
extern "C" __global__ void reduce(const In* input, Out* out, Second* second, long long* scratch,
                                  ok::Iterator<2> rows, ok::Iterator<2> along, bool along_x,
                                  double option) {
  const ok::ReduceConfig config = {along_x};
  const bool has_row = config.row() < rows.count;  // even without, it must reach the barriers
  const auto row = rows.at(has_row ? config.row() : 0);
  const Index step = along.axes[0].strides[1];
  Partial mine = Op::start();
  const auto take = [&](const auto pack, const ok::Numbers<2> at) {
#pragma unroll
    for (int k = 0; k < pack.size; ++k) {
      const Wide x = ok::to<Wide>(ok::to<Common>(ok::to<Source>(pack[k])));
      mine = Op::join(mine, Op::of(x, at[1] + k * step, option));
    }
  };
  if (has_row) {
    const Index thread = blockIdx.y * config.threads_per_row() + config.thread_in_row();
    ok::visit_share(input + row[0], along, thread, gridDim.y * config.threads_per_row(), take);
  }
  mine = config.join<Op>(mine);
  if (!has_row || config.thread_in_row() != 0) return;
  if (gridDim.y == 1) finish<Op>(mine, out + row[1], second + row[1], along.count, option);
  else reinterpret_cast<Partial*>(scratch)[config.row() * gridDim.y + blockIdx.y] = mine;
}

// One block for each row.
extern "C" __global__ void reduce_parts(const long long* scratch, Out* out, Second* second,
                                      ok::Iterator<2> rows, Index parts, long long count,
                                      double option) {
  const ok::ReduceConfig config = {true};
  const Partial* row = reinterpret_cast<const Partial*>(scratch) + config.row() * parts;
  Partial mine = Op::start();
  for (Index i = config.thread_in_row(); i < parts; i += config.threads_per_row())
    mine = Op::join(mine, row[i]);
  mine = config.join<Op>(mine);
  const Index place = rows.at(config.row())[1];
  if (config.thread_in_row() == 0) finish<Op>(mine, out + place, second + place, count, option);
}
