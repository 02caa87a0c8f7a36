// arange. The other factories are pointwise kernels with a number for their only input.
//
// Settings: T, as stored; Wide, int64 or double.

#include "iterator.cuh"

extern "C" __global__ void arange(T* out, Index count, Wide start, Wide step) {
  const Index i = ok::thread_number();
  if (i < count) out[i] = ok::to<T>(start + step * Wide(i));
}
