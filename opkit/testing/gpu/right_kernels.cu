// Right kernels, in the styles that people write. user_kernels.py launches them on two devices, and
// the simulator's tests have what each must compute.
#include <cuda_runtime.h>
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#include <math.h>
#include <stdint.h>
#include <float.h>
#define FULL_MASK 0xffffffffu
#define N 128
#define LEAVE_UNLESS(condition) do { if (!(condition)) return; } while (0)
typedef float real;

template <typename T> __device__ __forceinline__ T warp_sum(T v) {
#pragma unroll
  for (int offset = warpSize / 2; offset > 0; offset >>= 1) v += __shfl_down_sync(FULL_MASK, v, offset);
  return v;
}

template <typename T> __device__ T block_sum(T v) {
  static __shared__ T partial[32];
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  v = warp_sum(v);
  if (lane == 0) partial[warp] = v;
  __syncthreads();
  v = threadIdx.x < blockDim.x / 32 ? partial[lane] : T(0);
  return warp == 0 ? warp_sum(v) : v;
}

/* __global__ void in_a_comment(int) {} */
extern "C" __global__ void __launch_bounds__(256, 2) sum_by_shuffles(const real* __restrict__ x, real* total, size_t n) {
  real sum = 0;
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) sum += __ldg(x + i);
  sum = block_sum(sum);
  if (threadIdx.x == 0) atomicAdd(total, sum);
}

__global__ void sum_by_tree(const float* x, float* total, unsigned n) {
  extern __shared__ __align__(16) unsigned char bytes[];
  float* s = reinterpret_cast<float*>(bytes);
  unsigned t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  s[t] = i < n ? x[i] : 0;
  __syncthreads();
  for (unsigned half = blockDim.x / 2; half > 16; half >>= 1) {
    if (t < half) s[t] += s[t + half];
    __syncthreads();
  }
  if (t < 32) {
    float v = s[t];
    for (int d = 16; d; d /= 2) { v += s[t + d]; __syncwarp(); s[t] = v; __syncwarp(); }
  }
  if (t == 0) atomicAdd(total, s[0]);
}

__device__ unsigned blocks_done = 0;
__device__ float partials[64];
__global__ void sum_in_the_last_block(const float* x, float* total, long long n) {
  __shared__ bool is_last;
  long long i = blockIdx.x * blockDim.x + threadIdx.x;
  float sum = block_sum(i < n ? x[i] : 0.f);
  if (threadIdx.x == 0) {
    ((volatile float*)partials)[blockIdx.x] = sum;
    __threadfence();
    is_last = atomicInc(&blocks_done, gridDim.x) == gridDim.x - 1;
  }
  __syncthreads();
  if (is_last) {
    sum = block_sum(threadIdx.x < gridDim.x ? partials[threadIdx.x] : 0.f);
    if (threadIdx.x == 0) *total = sum, blocks_done = 0;
  }
}

__device__ float everything[1024];
__global__ void sum_after_everyone_fences(const float* x, float* total, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  everything[i] = i < n ? x[i] : 0;
  __threadfence();
  __syncthreads();
  if (!__syncthreads_or(threadIdx.x == 0 && atomicInc(&blocks_done, gridDim.x - 1) == gridDim.x - 1)) return;
  for (int j = threadIdx.x; j < n; j += blockDim.x) atomicAdd(total, everything[j]);
}

__device__ int lock;
__global__ void sum_under_a_lock(const float* x, float* total, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  LEAVE_UNLESS(i < n);
  while (atomicCAS(&lock, 0, 1) != 0) {}
  __threadfence();
  *total += x[i];
  __threadfence();
  atomicExch(&lock, 0);
  __syncthreads();
}

__global__ void sum_by_compare_and_swap(const float* x, float* total, int64_t n) {
  int64_t i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  int* address = (int*)total;
  int old = *address, assumed;
  do {
    assumed = old;
    old = atomicCAS(address, assumed, __float_as_int(x[i] + __int_as_float(assumed)));
  } while (assumed != old);
}

__global__ void sum_after_early_return(const float* x, float* total, int n) {
  __shared__ float s[N];
  __shared__ int count;
  int i = blockIdx.x * N + threadIdx.x;
  if (i >= n) {
    return;
  }
  s[threadIdx.x] = x[i];
  count = min(N, n - (int)blockIdx.x * N);  // every thread stores the same value
  int mine = count;
  int present = __syncthreads_count(1);
  assert(present == mine);
  for (int j = 0; j < count && threadIdx.x == 0; j++) atomicAdd(total, s[j]);
}

struct Padded { char tag; double value; };
struct Add { __device__ float operator()(float a, float b) const { return a + b; } };
template <class F> __device__ float fold(const float (&a)[4], F f, int i = 0) { return i == 3 ? a[3] : f(a[i], fold(a, f, i + 1)); }
__device__ float4 operator*(const float4& v, float k) { return make_float4(v.x * k, v.y * k, v.z * k, v.w * k); }
__device__ float total_of(float4 v) { float a[4] = {v.x, v.y, v.z, v.w}; return fold(a, Add()); }
__constant__ float weights[2][2] = {{0.5f, 2.f}, {1.f, 1.f}};
__global__ void sum_with_structs(const float4* x, float* total, int n) {
  __shared__ Padded slots[N];
  dim3 where = threadIdx;
  int i = blockIdx.x * N + where.x;
  auto weigh = [&](float v) { static const float one[] = {1, 1}; return v * weights[0][0] * one[i & 1]; };
  slots[where.x].tag = 1;
  slots[where.x].value = 4 * i < n ? weigh(total_of(x[i] * weights[0][1])) : 0;
  __syncthreads();
  Padded other = slots[N - 1 - where.x];
  switch (other.tag) { case 1: atomicAdd(total, (float)other.value); break; default: __trap(); }
}

__global__ void sum_from_a_producer(const float* x, float* total, int n) {
  __shared__ float value;
  __shared__ volatile int ready;
  if (threadIdx.x == 0) ready = 0;
  __syncthreads();
  if (threadIdx.x == N - 1) {
    value = 0;
    for (int i = blockIdx.x; i < n; i += gridDim.x) value += x[i];
    __threadfence_block();
    ready = 1;
  } else if (threadIdx.x == 0) {
    while (!ready) {}
    atomicAdd(total, value);
  }
}

namespace blas {
template <typename T, int TILE> __global__ void matmul(const T* a, const T* b, T* c, int m, int k, int n) {
  __shared__ T left[TILE][TILE], right[TILE][TILE + 1];
  const int tx = threadIdx.x, ty = threadIdx.y, row = blockIdx.y * TILE + ty, col = blockIdx.x * TILE + tx;
  float sum = 0;
  for (int t = 0; t < k; t += TILE) {
    left[ty][tx] = row < m && t + tx < k ? a[row * k + t + tx] : T(0);
    right[ty][tx] = col < n && t + ty < k ? b[(t + ty) * n + col] : T(0);
    __syncthreads();
    for (int i = 0; i < TILE; ++i) sum = fmaf(float(left[ty][i]), float(right[i][tx]), sum);
    __syncthreads();
  }
  if (row < m && col < n) c[row * n + col] = T(sum);
}
}  // namespace blas

__global__ void softmax_in_place(float* rows, int width) {
  float* row = rows + blockIdx.x * width;
  float top = -INFINITY, sum = 0;
  for (int i = threadIdx.x; i < width; i += 32) top = fmaxf(top, row[i]);
  for (int d = 16; d; d /= 2) top = max(top, __shfl_xor_sync(FULL_MASK, top, d));
  for (int i = threadIdx.x; i < width; i += 32) sum += __expf(row[i] - top);
  sum = __shfl_sync(FULL_MASK, warp_sum(sum), 0);
  for (int i = width - 1 - threadIdx.x; i >= 0; i -= 32) row[i] = std::exp(row[i] - top) / sum;
}

__global__ void indices(int* out) {
  int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  out[block * blockDim.x * blockDim.y * blockDim.z + thread] = 1000 * block + __shfl_xor_sync(FULL_MASK, thread, 1);
}

#if __CUDA_ARCH__ < 800
__device__ int __reduce_add_sync(unsigned mask, int value) {
  int sum = 0;
  for (unsigned rest = mask; rest; rest &= rest - 1) sum += __shfl_sync(mask, value, __ffs(rest) - 1);
  return sum;
}
#endif

__global__ void lanes(int out[][32]) {
  int lane = threadIdx.x;
  out[0][lane] = __shfl_up_sync(FULL_MASK, lane, 3, 8);
  out[1][lane] = __shfl_down_sync(FULL_MASK, lane, 3, 16);
  out[2][lane] = __shfl_sync(FULL_MASK, lane, -1, 4);
  unsigned thirds = __ballot_sync(FULL_MASK, lane % 3 == 0);
  out[3][lane] = lane % 3 == 0 ? __reduce_add_sync(thirds, lane) : __popc(thirds);
  out[4][lane] = __match_any_sync(FULL_MASK, lane / 4);
  out[5][lane] = 2 * __any_sync(FULL_MASK, lane == 9) + __all_sync(FULL_MASK, lane != 9);
  out[6][lane] = (1u << (lane + 1)) - 1;
  out[7][lane] = lane < 5 ? __shfl_sync(0x1f, lane, 4) : __float2int_rn(lane * 1e8f);
}

__global__ void every_atomic(int* a) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  atomicAdd(a, i), atomicSub(a + 1, 2), atomicMin(a + 2, -i), atomicMax(a + 3, i);
  atomicAnd(a + 4, ~(1 << i % 4)), atomicOr(a + 5, 1 << i % 9), atomicXor(a + 6, i + 1), atomicExch(a + 7, 5);
  atomicInc((unsigned*)a + 8, 9), atomicDec((unsigned*)a + 9, 200), atomicAdd((unsigned long long*)(a + 10), 1ull << 32);
}

__global__ void half_axpy(half a, const half2* x, half2* y, bool negate, __half* total) {
  half2 v = __hfma2(__half2half2(negate ? -a : a), x[threadIdx.x], y[threadIdx.x]);
  y[threadIdx.x] = v;
  atomicAdd(total, __hgt(__low2half(v), __float2half(0.f)) ? half(1) : half(0));
}

template <class Narrow> __global__ void round_trip(const float* x, Narrow* narrow, float* wide) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  wide[i] = narrow[i] = x[i];
}

__global__ void maths(const float* x, float* out) {
  float v = x[threadIdx.x], s, c;
  sincosf(v, &s, &c);
  int power;
  float results[] = {expf(v), log1pf(v), tanhf(v), rsqrtf(v), erff(v), powf(v, 2.5f), s, c, (float)pow(v, 2),
                     cospif(v), erff(erfinvf(v)), frexpf(v, &power), normcdff(normcdfinvf(v)), __saturatef(2 * v)};
  for (int i = 0; i < 14; i++) out[i * blockDim.x + threadIdx.x] = results[i];
}

__global__ void greets(int n) {
  const char* words[] = {"even", "odd"};
  printf("%d: %-4s %5.2f %lld %c 100%%\n", threadIdx.x, words[threadIdx.x % 2], n / 4.f, 1ll << 40, 'a' + threadIdx.x);
}
