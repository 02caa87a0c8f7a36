// Which threads of a block work on which row of a reduction, a softmax or a norm.
//
// Settings: width, the elements in a pack. reduce.py chooses the block, which is 32 to 256 threads,
// with powers of two for sides.

#include "iterator.cuh"

namespace ok {

// A shuffle moves 32 bits, so a larger value goes word by word.
template <class T> OK_INLINE T shuffle_xor(T value, int distance) {
  union { T whole; int words[sizeof(T) / 4]; } both = {value};
#pragma unroll
  for (int k = 0; k < int(sizeof(T) / 4); ++k) {
    both.words[k] = __shfl_xor_sync(0xffffffff, both.words[k], distance);
  }
  return both.whole;
}

struct ReduceConfig {
  // Threads that are neighbours in x should read neighbours in memory. So a row's threads lie along
  // x if the row is dense, and along y if it is the rows that lie side by side.
  bool along_x;

  OK_METHOD int threads_per_row() const { return along_x ? blockDim.x : blockDim.y; }
  OK_METHOD int thread_in_row() const { return along_x ? threadIdx.x : threadIdx.y; }
  OK_METHOD Index row() const {
    const Index block = blockIdx.x;
    return along_x ? block * blockDim.y + threadIdx.y : block * blockDim.x + threadIdx.x;
  }

  // Each thread of a row gets the join of all their values. The whole block must call it.
  template <class Op, class Partial> OK_METHOD Partial join(Partial mine) const {
    __shared__ Partial slots[256];
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    int distance = along_x ? 1 : blockDim.x;
    const int end = distance * threads_per_row();
    // Within a warp, partners swap registers. Both join in one order, so both round alike.
    for (; distance < end && distance < 32; distance *= 2) {
      const Partial theirs = shuffle_xor(mine, distance);
      const bool is_upper = thread & distance;
      mine = Op::join(is_upper ? theirs : mine, is_upper ? mine : theirs);
    }
    if (distance == end) return mine;
    // Between warps there is only shared memory.
    slots[thread] = mine;
    __syncthreads();
    const int first = thread & ~(end - distance);
    mine = slots[first];
    for (int other = distance; other < end; other += distance) {
      mine = Op::join(mine, slots[first + other]);
    }
    __syncthreads();  // or a second join could overwrite a slot that is still being read
    return mine;
  }
};

// Call visit(pack, offsets) on one thread's share of a row: every `threads`-th pack.
template <class T, int operands, class Visit>
OK_INLINE void visit_share(const T* row, const Iterator<operands>& along, Index thread,
                           Index threads, Visit visit) {
  // A load takes hundreds of cycles. Only with several in flight is the memory kept busy.
  constexpr int batch = width > 1 ? 4 : 8;
  const Index packs = along.count / width;
  Index i = thread;
  for (; i + (batch - 1) * threads < packs; i += batch * threads) {
    Pack<T, width> loaded[batch];
    Numbers<operands> at[batch];
#pragma unroll
    for (int j = 0; j < batch; ++j) {
      at[j] = along.at((i + j * threads) * width);
      loaded[j] = load<width>(row + at[j][0]);
    }
#pragma unroll
    for (int j = 0; j < batch; ++j) visit(loaded[j], at[j]);
  }
  for (; i < packs; i += threads) {
    const auto at = along.at(i * width);
    visit(load<width>(row + at[0]), at);
  }
  for (i = packs * width + thread; i < along.count; i += threads) {
    const auto at = along.at(i);
    visit(load<1>(row + at[0]), at);
  }
}

}  // namespace ok
