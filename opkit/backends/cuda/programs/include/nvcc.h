// What nvcc gives a .cu file without any #include. Each file is compiled twice, for the device and
// for the host, and both passes read all of this.
#define OPKIT_WHOLE_PROGRAM
#define __NVCC__ 1

// The host's pass reads the kernels too, so it must see the functions that this card has.
#pragma push_macro("__CUDA_ARCH__")
#undef __CUDA_ARCH__
#define __CUDA_ARCH__ OPKIT_ARCH
#include "../../simulator/include/cuda.h"
#pragma pop_macro("__CUDA_ARCH__")
#undef NULL
#undef INFINITY
#undef NAN
#undef assert
#ifndef __CUDA_ARCH__  // the sections mark the device's variables, and macOS would refuse them
#undef __constant__
#undef __managed__
#define __constant__ __attribute__((constant))
#define __managed__ __attribute__((device))
#endif

#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include <cmath>
#include <cstdlib>
#include <new>
#include <utility>

#include "cuda_runtime.h"

// What `assert` calls in the C libraries of Linux, macOS and Windows.
__device__ OPKIT_INLINE void __assert_fail(const char*, const char*, unsigned, const char*) {
  opkit_assert();
}
__device__ OPKIT_INLINE void __assert_rtn(const char*, const char*, int, const char*) {
  opkit_assert();
}
__device__ OPKIT_INLINE void _assert(const char*, const char*, unsigned) { opkit_assert(); }
__device__ OPKIT_INLINE void _wassert(const wchar_t*, const wchar_t*, unsigned) { opkit_assert(); }

// The device's functions that CUDA gives to the host as well.
#define OPKIT_HOST_MIN_MAX(T)                        \
  OPKIT_MIN_MAX(min, max, T, T, T)                   \
  OPKIT_MIN_MAX(min, max, unsigned T, unsigned T, T) \
  OPKIT_MIN_MAX(min, max, unsigned T, T, unsigned T) \
  OPKIT_MIN_MAX(min, max, unsigned T, unsigned T, unsigned T)
OPKIT_HOST_MIN_MAX(int)
OPKIT_HOST_MIN_MAX(long)
OPKIT_HOST_MIN_MAX(long long)
OPKIT_REAL_MIN_MAX(float, float, float)
OPKIT_REAL_MIN_MAX(double, double, double)
OPKIT_REAL_MIN_MAX(double, float, double)
OPKIT_REAL_MIN_MAX(double, double, float)
OPKIT_MIN_MAX(umin, umax, OPKIT_U32, OPKIT_U32, OPKIT_U32)
OPKIT_MIN_MAX(llmin, llmax, OPKIT_I64, OPKIT_I64, OPKIT_I64)
OPKIT_MIN_MAX(ullmin, ullmax, OPKIT_U64, OPKIT_U64, OPKIT_U64)
inline double normcdf(double x) { return erfc(-x * 0.7071067811865476) / 2; }
inline float normcdff(float x) { return normcdf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return rsqrt(x); }

// And what half and bfloat16 need there.
extern "C" float opkit_host_widen(unsigned, int);
extern "C" unsigned opkit_host_narrow(double, int, int);
inline float opkit_widen(unsigned bits, int fraction) { return opkit_host_widen(bits, fraction); }
inline unsigned opkit_narrow(double value, int fraction, int rounding) {
  return opkit_host_narrow(value, fraction, rounding);
}
namespace opkit_detail {
template <class T> double widened(T x) { return x; }
template <class T> T saturated(float x) {
  constexpr T most = T(-1) < 0 ? T(~0ull >> (65 - 8 * sizeof(T))) : T(-1), least = ~most;
  return x != x ? 0 : x >= float(most) ? most : x <= float(least) ? least : T(x);
}
}  // namespace opkit_detail
// Beside the host's overloads for long double, these would be ambiguous.
#define OPKIT_OF_NARROW(name)                                                                  \
  template <class T, class = decltype(&T::operator float)> __host__ __device__ float name(T x) { \
    return name(float(x));                                                                     \
  }
OPKIT_OF_NARROW(rint)
OPKIT_OF_NARROW(floor)
OPKIT_OF_NARROW(ceil)

// Clang turns `kernel<<<grid, block>>>(x)` into a call of this and then of cudaLaunchKernel.
extern "C" unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes = 0,
                                                cudaStream_t stream = 0);
