// The loop of every pointwise kernel. The generated part supplies the function and the inputs.
//
// Settings: width, the elements in a pack, which is 1 unless every operand is dense or repeated
// along the innermost axis, and aligned; packs_each, the packs that a thread takes.

#include "iterator.cuh"

namespace ok {

template <class T> struct Same {
  T value;
  OK_METHOD T operator[](int) const { return value; }
};

// The three kinds of input. `k` is the operand's number in the iterator, where the output is 0.
template <class T, int k> struct Stepping {
  const T* data;
  template <int n, class At> OK_METHOD Pack<T, n> read(const At& at) const {
    return load<n>(data + at[k]);
  }
};
template <class T, int k> struct Repeated {
  const T* data;
  template <int n, class At> OK_METHOD Same<T> read(const At& at) const { return {data[at[k]]}; }
};
template <class T> struct Number {
  T value;
  template <int n, class At> OK_METHOD Same<T> read(const At&) const { return {value}; }
};

template <class Out, int n, class Function, class... Packs>
OK_INLINE Pack<Out, n> apply(Function function, Packs... packs) {
  Pack<Out, n> results;
#pragma unroll
  for (int k = 0; k < n; ++k) results.items[k] = function(packs[k]...);
  return results;
}

template <int operands, class Function, class Out, class... Inputs>
OK_INLINE void map(const Iterator<operands>& iterator, Function function, Out* out,
                   Inputs... inputs) {
  const Index share = blockDim.x * packs_each * width, first = blockIdx.x * share;
  if (first + share > iterator.count) {  // the last block takes what is left, one element at a time
    for (Index i = first + threadIdx.x; i < iterator.count; i += blockDim.x) {
      const auto at = iterator.at(i);
      out[at[0]] = function(inputs.template read<1>(at)[0]...);
    }
    return;
  }
  // Neighbouring threads take neighbouring packs, so a warp's request is one run of memory. All
  // loads come before any store: `out` may be an input, so the compiler would not move them there.
  Pack<Out, width> results[packs_each];
  Index places[packs_each];
#pragma unroll
  for (int j = 0; j < packs_each; ++j) {
    const auto at = iterator.at(first + (j * blockDim.x + threadIdx.x) * width);
    places[j] = at[0];
    results[j] = apply<Out, width>(function, inputs.template read<width>(at)...);
  }
#pragma unroll
  for (int j = 0; j < packs_each; ++j) store(out + places[j], results[j]);
}

}  // namespace ok
