// Atomics, for the types that CUDA has them for, and fences.

#define OPKIT_ATOMIC_AS(name, T, load, result)                           \
  OPKIT_INLINE T name(T* at, T value) {                                  \
    T old = opkit_detail::from_bits<T>(load);                            \
    opkit_atomic_store(at, sizeof(T), opkit_detail::bits_of<T>(result)); \
    return old;                                                          \
  }
#define OPKIT_SCOPES(name, T, load, result)      \
  OPKIT_ATOMIC_AS(name, T, load, result)         \
  OPKIT_ATOMIC_AS(name##_block, T, load, result) \
  OPKIT_ATOMIC_AS(name##_system, T, load, result)
#define OPKIT_ATOMIC(name, T, result) \
  OPKIT_SCOPES(name, T, opkit_atomic_load(at, sizeof(T), 1), result)
#define OPKIT_EXCHANGE(T) OPKIT_SCOPES(atomicExch, T, opkit_atomic_load(at, sizeof(T), 0), value)
#define OPKIT_EXTREMES(T)                                                                    \
  OPKIT_SCOPES(atomicMin, T, opkit_atomic_compare(at, sizeof(T)), value < old ? value : old) \
  OPKIT_SCOPES(atomicMax, T, opkit_atomic_compare(at, sizeof(T)), value > old ? value : old)
#define OPKIT_SWAP(name, T)                                           \
  OPKIT_INLINE T name(T* at, T expected, T value) {                   \
    T old = opkit_atomic_compare(at, sizeof(T));                      \
    opkit_atomic_store(at, sizeof(T), old == expected ? value : old); \
    return old;                                                       \
  }
#define OPKIT_BITWISE(T)                 \
  OPKIT_ATOMIC(atomicAnd, T, old& value) \
  OPKIT_ATOMIC(atomicOr, T, old | value) \
  OPKIT_ATOMIC(atomicXor, T, old ^ value)
#define OPKIT_INTEGER(T)                  \
  OPKIT_ATOMIC(atomicAdd, T, old + value) \
  OPKIT_EXCHANGE(T)                       \
  OPKIT_EXTREMES(T)                       \
  OPKIT_BITWISE(T)                        \
  OPKIT_SWAP(atomicCAS, T)                \
  OPKIT_SWAP(atomicCAS_block, T)          \
  OPKIT_SWAP(atomicCAS_system, T)

OPKIT_INTEGER(int)
OPKIT_INTEGER(unsigned)
OPKIT_INTEGER(unsigned long long)
OPKIT_EXTREMES(long long)
OPKIT_BITWISE(long long)
OPKIT_SWAP(atomicCAS, unsigned short)
OPKIT_ATOMIC(atomicSub, int, old - value)
OPKIT_ATOMIC(atomicSub, unsigned, old - value)
OPKIT_ATOMIC(atomicInc, unsigned, old >= value ? 0 : old + 1)
OPKIT_ATOMIC(atomicDec, unsigned, old == 0 || old > value ? value : old - 1)
OPKIT_ATOMIC(atomicAdd, float, old + value)
OPKIT_ATOMIC(atomicAdd, double, old + value)
OPKIT_EXCHANGE(float)

OPKIT_INLINE void __threadfence_block() { opkit_fence(0); }
OPKIT_INLINE void __threadfence() { opkit_fence(1); }
OPKIT_INLINE void __threadfence_system() { opkit_fence(1); }
