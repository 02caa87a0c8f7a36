// Barriers, shuffles and votes.

// The host's pass over a program parses kernels too, and must find all that they may use.
#define OPKIT_HAS_SM(architecture) (!__CUDA_ARCH__ || __CUDA_ARCH__ >= 10 * architecture)

#define __syncthreads opkit_syncthreads  // Clang has a builtin of this name
OPKIT_INLINE void __syncthreads() { opkit_barrier(0); }
OPKIT_INLINE int __syncthreads_count(int predicate) { return opkit_barrier(predicate) & 0xffff; }
OPKIT_INLINE int __syncthreads_or(int predicate) { return __syncthreads_count(predicate) != 0; }
OPKIT_INLINE int __syncthreads_and(int predicate) { return __syncthreads_count(!predicate) == 0; }

namespace opkit_detail {
enum Operation { SYNC, SHUFFLE, BALLOT, MATCH, ACTIVE };  // as in collectives.h

OPKIT_INLINE int lane() {
  return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32;
}

// A warp is cut into segments of `width` lanes. A lane whose source is out of reach keeps its
// value.
OPKIT_INLINE int at(int source, int width) { return (lane() & -width) | (source & (width - 1)); }
OPKIT_INLINE int up(unsigned delta, int width) {
  return (lane() & (width - 1)) < delta % 32 ? lane() : lane() - delta % 32;
}
OPKIT_INLINE int down(unsigned delta, int width) {
  return (lane() & (width - 1)) + delta % 32 >= width ? lane() : lane() + delta % 32;
}
OPKIT_INLINE int across(int bits, int width) {
  return (lane() ^ (bits & 31)) > (lane() | (width - 1)) ? lane() : lane() ^ (bits & 31);
}
}  // namespace opkit_detail

#define OPKIT_SHUFFLE(name, T, source)                                                         \
  OPKIT_INLINE T name(unsigned mask, T value, int which, int width = 32) {                     \
    return opkit_detail::from_bits<T>(opkit_shuffle(mask, opkit_detail::bits_of(value),        \
                                                    opkit_detail::source(which, width) & 31)); \
  }
#define OPKIT_SHUFFLES(T)                  \
  OPKIT_SHUFFLE(__shfl_sync, T, at)        \
  OPKIT_SHUFFLE(__shfl_up_sync, T, up)     \
  OPKIT_SHUFFLE(__shfl_down_sync, T, down) \
  OPKIT_SHUFFLE(__shfl_xor_sync, T, across)
OPKIT_SHUFFLES(int)
OPKIT_SHUFFLES(unsigned)
OPKIT_SHUFFLES(long)
OPKIT_SHUFFLES(unsigned long)
OPKIT_SHUFFLES(long long)
OPKIT_SHUFFLES(unsigned long long)
OPKIT_SHUFFLES(float)
OPKIT_SHUFFLES(double)

OPKIT_INLINE void __syncwarp(unsigned mask = ~0u) { opkit_warp(opkit_detail::SYNC, mask, 0, 0); }
OPKIT_INLINE unsigned __activemask() { return opkit_warp(opkit_detail::ACTIVE, ~0u, 0, 0); }
OPKIT_INLINE unsigned __ballot_sync(unsigned mask, int predicate) {
  return opkit_warp(opkit_detail::BALLOT, mask, predicate != 0, 0);
}
OPKIT_INLINE int __any_sync(unsigned mask, int predicate) {
  return __ballot_sync(mask, predicate) != 0;
}
OPKIT_INLINE int __all_sync(unsigned mask, int predicate) {
  return __ballot_sync(mask, !predicate) == 0;
}
OPKIT_INLINE int __uni_sync(unsigned mask, int predicate) {
  return __all_sync(mask, predicate) | !__any_sync(mask, predicate);
}

template <class T> OPKIT_INLINE unsigned __match_any_sync(unsigned mask, T value) {
  return opkit_warp(opkit_detail::MATCH, mask, opkit_detail::bits_of(value), 0);
}
template <class T> OPKIT_INLINE unsigned __match_all_sync(unsigned mask, T value, int* all_same) {
  unsigned present = __ballot_sync(mask, 1);
  *all_same = __match_any_sync(mask, value) == present;
  return *all_same ? mask : 0;
}

#if OPKIT_HAS_SM(80)
#define OPKIT_REDUCE(name, T, combined)                    \
  OPKIT_INLINE T name(unsigned mask, T value) {            \
    unsigned rest = __ballot_sync(mask, 1);                \
    T a = __shfl_sync(mask, value, __builtin_ctz(rest));   \
    while (rest &= rest - 1) {                             \
      T b = __shfl_sync(mask, value, __builtin_ctz(rest)); \
      a = combined;                                        \
    }                                                      \
    return a;                                              \
  }
OPKIT_REDUCE(__reduce_add_sync, int, a + b)
OPKIT_REDUCE(__reduce_add_sync, unsigned, a + b)
OPKIT_REDUCE(__reduce_min_sync, int, min(a, b))
OPKIT_REDUCE(__reduce_min_sync, unsigned, min(a, b))
OPKIT_REDUCE(__reduce_max_sync, int, max(a, b))
OPKIT_REDUCE(__reduce_max_sync, unsigned, max(a, b))
OPKIT_REDUCE(__reduce_and_sync, unsigned, a& b)
OPKIT_REDUCE(__reduce_or_sync, unsigned, a | b)
OPKIT_REDUCE(__reduce_xor_sync, unsigned, a ^ b)
#endif
