// What NVRTC knows without any #include. Clang supplies the language; this is the library.
#define __CUDACC__ 1
#define __CUDACC_RTC__ 1
#define __CUDACC_VER_MAJOR__ 12
#define __CUDACC_VER_MINOR__ 0
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __host__ __attribute__((host))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
#define __managed__ __attribute__((device))
#define __grid_constant__
#define __forceinline__ __inline__ __attribute__((always_inline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))
#define NULL nullptr
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")

// A function with no __device__ is taken as one that has it.
#pragma clang force_cuda_host_device begin

// Inlined and without lines of its own, so that a fault inside it is at the line of its caller.
#define OPKIT_INLINE inline __attribute__((always_inline, nodebug))

typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;

// The runtime's hooks. instrument.py adds a first argument to each call: its site.
extern "C" {
unsigned opkit_barrier(int);
unsigned long long opkit_warp(int, unsigned, unsigned long long, int);
unsigned long long opkit_atomic_load(const volatile void*, int, int);
unsigned long long opkit_atomic_compare(const volatile void*, int);
void opkit_atomic_store(const volatile void*, int, unsigned long long);
void opkit_fence(int);
void opkit_copy(void*, const void*, size_t);
void opkit_fill(void*, int, size_t);
void opkit_trap();
void opkit_assert();
float opkit_widen(unsigned, int);
unsigned opkit_narrow(double, int, int);
int printf(const char*, ...);

// Declared only so that a call is refused by name; see refusals.py.
void* malloc(size_t);
void free(void*);
long clock();
long long clock64();
}

namespace opkit_detail {
template <class T> struct Same {
  typedef T type;
};
template <class T> OPKIT_INLINE unsigned long long bits_of(T value) {
  static_assert(sizeof(T) <= 8, "a shuffle or an atomic moves 8 bytes at most");
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  return bits;
}
template <class T> OPKIT_INLINE T from_bits(unsigned long long bits) {
  T value;
  __builtin_memcpy(&value, &bits, sizeof(T));
  return value;
}
}  // namespace opkit_detail

#include "vectors.h"

extern const __device__ uint3 threadIdx, blockIdx;
extern const __device__ dim3 blockDim, gridDim;
constexpr int warpSize = 32;

#define assert(condition) ((condition) ? (void)0 : opkit_assert())
OPKIT_INLINE void __trap() { opkit_trap(); }
OPKIT_INLINE void __nanosleep(unsigned) {}
OPKIT_INLINE void* memcpy(void* to, const void* from, size_t size) {
  return opkit_copy(to, from, size), to;
}
OPKIT_INLINE void* memset(void* to, int byte, size_t size) {
  return opkit_fill(to, byte, size), to;
}

// There are no caches here, so a hint about them changes nothing.
#define OPKIT_LOAD(name) \
  template <class T> OPKIT_INLINE T name(const T* at) { return *at; }
#define OPKIT_STORE(name)                                                                        \
  template <class T> OPKIT_INLINE void name(T* at, typename opkit_detail::Same<T>::type value) { \
    *at = value;                                                                                 \
  }
OPKIT_LOAD(__ldg)
OPKIT_LOAD(__ldca)
OPKIT_LOAD(__ldcg)
OPKIT_LOAD(__ldcs)
OPKIT_LOAD(__ldlu)
OPKIT_LOAD(__ldcv)
OPKIT_STORE(__stwb)
OPKIT_STORE(__stcg)
OPKIT_STORE(__stcs)
OPKIT_STORE(__stwt)

#include "atomics.h"
#include "integers.h"
#include "maths.h"
#include "warps.h"
