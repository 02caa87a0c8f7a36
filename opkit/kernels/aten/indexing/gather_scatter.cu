// gather, index_select and embedding: a thread for each element of the result.
//
// Settings: T and Position, the types of the elements and of the indices.

#include "iterator.cuh"

// Operands: the output, the index, and the source with a stride of 0 on the axis that is indexed.
// `stride` is its true stride there. Every index has been checked by now.
extern "C" __global__ void gather(T* out, const Position* index, const T* source,
                                  ok::Iterator<3> iterator, Index stride) {
  const Index i = ok::thread_number();
  if (i >= iterator.count) return;
  const auto at = iterator.at(i);
  out[at[0]] = source[at[2] + Index(index[at[1]]) * stride];
}
