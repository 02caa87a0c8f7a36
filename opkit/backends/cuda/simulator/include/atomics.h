// Atomics, for the types that CUDA has them for, and fences.

// Gives its argument back. Where the caller uses that, instrument.py tells the runtime so: a thread
// that drops the result of an atomic has learnt nothing about other threads.
int opkit_observed(int) asm("opkit_observed.int");
unsigned opkit_observed(unsigned) asm("opkit_observed.unsigned");
unsigned short opkit_observed(unsigned short) asm("opkit_observed.short");
long long opkit_observed(long long) asm("opkit_observed.long");
unsigned long long opkit_observed(unsigned long long) asm("opkit_observed.unsigned_long");
float opkit_observed(float) asm("opkit_observed.float");
double opkit_observed(double) asm("opkit_observed.double");

namespace opkit_detail {
// In global memory, PTX's atom.add.f32 flushes subnormal inputs and results to zero.
OPKIT_INLINE float flushed(float x) {
  return __builtin_issubnormal(x) ? __builtin_copysignf(0, x) : x;
}
OPKIT_INLINE float atomic_sum(float* at, float a, float b) {
  return opkit_is_global(at) ? flushed(flushed(a) + flushed(b)) : a + b;
}
}  // namespace opkit_detail

#define OPKIT_ATOMIC_AS(name, T, is_for_block, is_examined, result)          \
  OPKIT_INLINE T name(T* at, T value) {                                      \
    auto bits = opkit_atomic_load(at, sizeof(T), is_for_block, is_examined); \
    T old = opkit_detail::from_bits<T>(bits);                                \
    opkit_atomic_store(at, sizeof(T), opkit_detail::bits_of<T>(result));     \
    return opkit_observed(old);                                              \
  }
#define OPKIT_SCOPES(name, T, is_examined, result)         \
  OPKIT_ATOMIC_AS(name, T, 0, is_examined, result)         \
  OPKIT_ATOMIC_AS(name##_block, T, 1, is_examined, result) \
  OPKIT_ATOMIC_AS(name##_system, T, 0, is_examined, result)
#define OPKIT_ATOMIC(name, T, result) OPKIT_SCOPES(name, T, 1, result)
#define OPKIT_EXCHANGE(T) OPKIT_SCOPES(atomicExch, T, 0, value)
#define OPKIT_EXTREMES(T)                               \
  OPKIT_ATOMIC(atomicMin, T, value < old ? value : old) \
  OPKIT_ATOMIC(atomicMax, T, value > old ? value : old)
#define OPKIT_SWAP(name, T, is_for_block)                             \
  OPKIT_INLINE T name(T* at, T expected, T value) {                   \
    T old = opkit_atomic_swap(at, sizeof(T), is_for_block, expected); \
    opkit_atomic_store(at, sizeof(T), old == expected ? value : old); \
    return opkit_observed(old);                                       \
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
  OPKIT_SWAP(atomicCAS, T, 0)             \
  OPKIT_SWAP(atomicCAS_block, T, 1)       \
  OPKIT_SWAP(atomicCAS_system, T, 0)

OPKIT_INTEGER(int)
OPKIT_INTEGER(unsigned)
OPKIT_INTEGER(unsigned long long)
OPKIT_EXTREMES(long long)
OPKIT_BITWISE(long long)
OPKIT_SWAP(atomicCAS, unsigned short, 0)
OPKIT_ATOMIC(atomicSub, int, old - value)
OPKIT_ATOMIC(atomicSub, unsigned, old - value)
OPKIT_ATOMIC(atomicInc, unsigned, old >= value ? 0 : old + 1)
OPKIT_ATOMIC(atomicDec, unsigned, old == 0 || old > value ? value : old - 1)
OPKIT_ATOMIC(atomicAdd, float, opkit_detail::atomic_sum(at, old, value))
OPKIT_ATOMIC(atomicAdd, double, old + value)
OPKIT_EXCHANGE(float)

#if __CUDA_ARCH__ >= 900  // declared only so that a call is refused by name; see diagnostics.py
float2 atomicAdd(float2*, float2), atomicAdd_block(float2*, float2);
float4 atomicAdd(float4*, float4), atomicAdd_block(float4*, float4);
float2 atomicAdd_system(float2*, float2);
float4 atomicAdd_system(float4*, float4);
#endif

OPKIT_INLINE void __threadfence_block() { opkit_fence(0); }
OPKIT_INLINE void __threadfence() { opkit_fence(1); }
OPKIT_INLINE void __threadfence_system() { opkit_fence(1); }
