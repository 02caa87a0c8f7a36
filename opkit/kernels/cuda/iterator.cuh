// From a thread's number to its elements. A kernel gets bare pointers, and this has the strides.
//
// Settings: Index is int, or int64 where an offset or a count needs it; most_axes.

namespace ok {

template <int n> struct Numbers {
  Index items[n];
  OK_METHOD Index operator[](int k) const { return items[k]; }
};

// A GPU has no instruction for integer division. By a number that is known before the launch, a
// multiplication and a shift do the same (Granlund and Montgomery's method).
struct Divisor {
  Index value, multiplier, shift;
  OK_METHOD Index divide(Index n) const {
    if constexpr (sizeof(Index) == 8) return n / value;
    else return (unsigned(uint64(n) * unsigned(multiplier) >> 32) + unsigned(n)) >> shift;
  }
};

// A shape, and each operand's strides over it. Filled by launch.py.
template <int operands> struct Iterator {
  Index count, rank;
  struct Axis { Divisor length; Index strides[operands]; } axes[most_axes];  // innermost first

  // Each operand's offset of element i. Unrolled, so that `axes` stays in constant memory.
  OK_METHOD Numbers<operands> at(Index i) const {
    Numbers<operands> offsets = {};
#pragma unroll
    for (int axis = 0; axis < most_axes; ++axis) {
      if (axis == rank) break;
      const Index rest = axis + 1 == most_axes ? 0 : axes[axis].length.divide(i);
      const Index place = i - rest * axes[axis].length.value;
#pragma unroll
      for (int k = 0; k < operands; ++k) offsets.items[k] += place * axes[axis].strides[k];
      i = rest;
    }
    return offsets;
  }
};

OK_INLINE Index thread_number() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }

// Neighbours in memory. Its alignment lets one instruction move all of it, up to 16 bytes.
template <class T, int n> struct alignas(n * sizeof(T)) Pack {
  static constexpr int size = n;
  T items[n];
  OK_METHOD T operator[](int k) const { return items[k]; }
};

template <int n, class T> OK_INLINE Pack<T, n> load(const T* place) {
  return *reinterpret_cast<const Pack<T, n>*>(place);
}
template <int n, class T> OK_INLINE void store(T* place, const Pack<T, n>& pack) {
  *reinterpret_cast<Pack<T, n>*>(place) = pack;
}

}  // namespace ok
