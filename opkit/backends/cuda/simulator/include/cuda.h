// What NVRTC knows without any #include. Clang supplies the language; this is the library.
#define __CUDACC__ 1
#define __CUDACC_VER_MAJOR__ 12
#define __CUDACC_VER_MINOR__ 0
#define __CUDACC_VER_BUILD__ 0
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __host__ __attribute__((host))
#define __shared__ __attribute__((shared))
// Each has a section of its own, since a const variable cannot share one with a plain variable.
#define OPKIT_QUOTED(word) #word
#define OPKIT_TEXT(macro) OPKIT_QUOTED(macro)
#define __constant__ __attribute__((constant, section("opkit.constant" OPKIT_TEXT(__COUNTER__))))
#define __managed__ __attribute__((device, section("opkit.managed")))
#define __grid_constant__
#define __forceinline__ __inline__ __attribute__((always_inline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))
#define __builtin_align__(bytes) __align__(bytes)
#define __maxnreg__(count)
#define NULL 0
#define INFINITY __builtin_bit_cast(float, 0x7f800000)
#define NAN __builtin_bit_cast(float, 0x7fffffff)

#ifdef OPKIT_WHOLE_PROGRAM
// The host has an `exp` and a `memcpy` of its own, which only a __device__ function may overload.
#pragma clang attribute push(__attribute__((device)), apply_to = function)
#else
#define __CUDACC_RTC__ 1
// A function with no __device__ is taken as one that has it.
#pragma clang force_cuda_host_device begin
typedef long clock_t;
#endif

// Inlined and without lines of its own, so that a fault inside it is at the line of its caller.
#define OPKIT_INLINE inline __attribute__((always_inline, nodebug))

typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;

// The runtime's hooks. instrument.py adds a first argument to each call: its site.
extern "C" {
unsigned opkit_barrier(int);
unsigned long long opkit_warp(int, unsigned, unsigned long long, int);
unsigned long long opkit_shuffle(unsigned, unsigned long long, int);
unsigned long long opkit_atomic_load(const volatile void*, int, int, int);
unsigned long long opkit_atomic_swap(const volatile void*, int, int, unsigned long long);
int opkit_is_global(const volatile void*);
void opkit_atomic_store(const volatile void*, int, unsigned long long);
void opkit_fence(int);
void opkit_copy(void*, const void*, size_t);
void opkit_fill(void*, int, size_t);
void opkit_trap();
void opkit_assert();
float opkit_widen(unsigned, int);
unsigned opkit_narrow(double, int, int);
int printf(const char*, ...);

// Declared only so that a call is refused by name; see diagnostics.py.
void* malloc(size_t);
void free(void*);
long clock();
long long clock64();
}

namespace opkit_detail {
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

#pragma clang force_cuda_host_device begin
#include "vectors.h"
#pragma clang force_cuda_host_device end

extern const __device__ uint3 threadIdx, blockIdx;
extern const __device__ dim3 blockDim, gridDim;
extern const __device__ int warpSize;  // no constant, on a GPU either

#define assert(condition) ((condition) ? (void)0 : opkit_assert())
OPKIT_INLINE void __trap() { opkit_trap(); }
OPKIT_INLINE void __nanosleep(unsigned) {}
OPKIT_INLINE void* memcpy(void* to, const void* from, size_t size) {
  return opkit_copy(to, from, size), to;
}
OPKIT_INLINE void* memset(void* to, int byte, size_t size) {
  return opkit_fill(to, byte, size), to;
}

// The types that CUDA has __ldg and its kin for.
#define OPKIT_CACHED(T) T opkit_cached(const T*);
#define OPKIT_CACHED_WIDE(T, name) OPKIT_CACHED(T) OPKIT_CACHED(name##2)
#define OPKIT_CACHED_NARROW(T, name) OPKIT_CACHED_WIDE(T, name) OPKIT_CACHED(name##4)
OPKIT_CACHED(char)
OPKIT_CACHED(long)
OPKIT_CACHED(unsigned long)
OPKIT_CACHED_NARROW(signed char, char)
OPKIT_CACHED_NARROW(unsigned char, uchar)
OPKIT_CACHED_NARROW(short, short)
OPKIT_CACHED_NARROW(unsigned short, ushort)
OPKIT_CACHED_NARROW(int, int)
OPKIT_CACHED_NARROW(unsigned, uint)
OPKIT_CACHED_NARROW(float, float)
OPKIT_CACHED_WIDE(long long, longlong)
OPKIT_CACHED_WIDE(unsigned long long, ulonglong)
OPKIT_CACHED_WIDE(double, double)

// There are no caches here, so a hint about them changes nothing.
#define OPKIT_LOAD(name)                                                                 \
  template <class T> OPKIT_INLINE auto name(const T* at) -> decltype(opkit_cached(at)) { \
    return *at;                                                                          \
  }
#define OPKIT_STORE(name)                                                              \
  template <class T> OPKIT_INLINE void name(T* at, decltype(opkit_cached(at)) value) { \
    *at = value;                                                                       \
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
#include "library.h"
#include "maths.h"
#include "warps.h"

#ifdef OPKIT_WHOLE_PROGRAM
#pragma clang attribute pop
#else
// A variable outside any function is taken as __device__ too. compiler.py ends this.
#pragma clang attribute push(__attribute__((device)), apply_to = variable(is_global))
#endif
