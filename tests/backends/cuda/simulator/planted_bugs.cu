// Each kernel has one bug. The comment on the faulty line gives the kind of fault that it must raise.
// All are launched with two blocks of 64 threads and 256 bytes of dynamic shared memory. x holds 128
// ones, y holds 128 zeros, and `fresh` is unwritten. x and y are views in the middle of one storage.
#include <cuda_fp16.h>
#define KERNEL(name) __global__ void name(const float* x, float* y, int* counts, float* fresh)
#define T threadIdx.x
#define I (blockIdx.x * blockDim.x + threadIdx.x)
#define FULL 0xffffffff

__constant__ float table[4] = {1, 2, 3, 4};
__device__ float sum_of(const float* values, int n) {
  float sum = 0;
  for (int i = 0; i < n; i++) sum += values[i];  // local_array_in_a_callee: out-of-bounds
  return sum;
}
__device__ int forever(int n) { return forever(n + 1) * 3 % 7 + n; }  // endless_recursion: crash

KERNEL(one_past_the_end) { y[I] = x[I + 1]; }  // one_past_the_end: out-of-bounds
KERNEL(before_the_start) { y[int(I) - 1] = 1; }  // before_the_start: out-of-bounds
KERNEL(far_away) { y[I * 1000000007ull] = 1; }  // far_away: out-of-bounds
KERNEL(vector_tail) { ((float4*)y)[I] = make_float4(1, 2, 3, 4); }  // vector_tail: out-of-bounds
KERNEL(null_pointer) { float* p = nullptr; p[T] = 1; }  // null_pointer: out-of-bounds
KERNEL(atomic_overrun) { atomicAdd(&counts[I], 1); }  // atomic_overrun: out-of-bounds
KERNEL(constant_overrun) { y[I] = table[T % 5]; }  // constant_overrun: out-of-bounds
KERNEL(shared_into_its_neighbour) {
  __shared__ float a[32], b[64];
  b[T] = 0;
  __syncthreads();
  a[T] = 1;  // shared_into_its_neighbour: out-of-bounds
}
KERNEL(too_little_dynamic_shared) {
  extern __shared__ double wide[];
  wide[T] = 1;  // too_little_dynamic_shared: out-of-bounds
}
KERNEL(local_array) { float a[4] = {}; a[T % 5] = 1; y[I] = a[0]; }  // local_array: out-of-bounds
KERNEL(local_array_in_a_callee) { float a[4] = {}; y[I] = sum_of(a, 5); }

KERNEL(odd_float4) { y[I] = ((const float4*)(x + 1))[0].x; }  // odd_float4: misaligned
KERNEL(odd_half2) { y[I] = __low2float(__ldg((const half2*)((const half*)x + 1))); }  // odd_half2: misaligned

KERNEL(accumulates_into_empty) { fresh[I] += x[I]; }  // accumulates_into_empty: uninitialised
KERNEL(atomic_on_empty) { atomicAdd(fresh, x[I]); }  // atomic_on_empty: uninitialised
KERNEL(half_filled_tile) {
  __shared__ float s[64];
  if (T < 32) s[T] = x[I];
  __syncthreads();
  y[I] = s[63 - T];  // half_filled_tile: uninitialised
}
KERNEL(left_by_the_last_block) {
  __shared__ float s[64];
  if (blockIdx.x == 0) s[T] = 1;
  __syncthreads();
  y[I] = s[T];  // left_by_the_last_block: uninitialised
}

KERNEL(reads_ahead) {
  __shared__ float s[64];
  s[T] = x[I];
  y[I] = s[(T + 1) % 64];  // reads_ahead: race
}
KERNEL(reads_behind_and_is_right_by_luck) {
  __shared__ float s[64];
  s[T] = x[I];
  y[I] = s[T / 2];  // reads_behind_and_is_right_by_luck: race
}
KERNEL(no_barrier_before_the_next_tile) {
  __shared__ float s[64];
  for (int tile = 0; tile < 2; tile++) {
    s[T] = x[tile * 64 + T];
    __syncthreads();
    y[I] += s[63 - T];  // no_barrier_before_the_next_tile: race
  }
}
KERNEL(warp_synchronous) {
  __shared__ float s[64];
  volatile float* v = s;
  s[T] = x[I];
  __syncthreads();
  for (int d = 16; d && T < 32; d /= 2) v[T] += v[T + d];  // warp_synchronous: race
}
KERNEL(syncwarp_between_warps) {
  __shared__ float s[64];
  s[T] = x[I];
  __syncwarp();
  y[I] = s[T % 32];  // syncwarp_between_warps: race
}
KERNEL(syncwarp_of_the_other_half) {
  __shared__ float s[64];
  s[T] = x[I];
  __syncwarp(T % 32 < 16 ? 0xffff : 0xffff0000);
  y[I] = s[T ^ 16];  // syncwarp_of_the_other_half: race
}
KERNEL(sum_without_atomics) { y[0] += x[I]; }  // sum_without_atomics: race
KERNEL(blocks_add_to_one_total) { if (T == 0) y[0] += 1; }  // blocks_add_to_one_total: race
KERNEL(forgot_the_block) { y[T] = I; }  // forgot_the_block: race
KERNEL(barrier_between_blocks) {
  fresh[I] = x[I];
  __syncthreads();
  y[I] = fresh[127 - I];  // barrier_between_blocks: race
}
KERNEL(zeroes_beside_atomics) { if (I == 0) *counts = 0; atomicAdd(counts, 1); }  // zeroes_beside_atomics: race
KERNEL(reads_beside_atomics) { atomicMax(counts, I); if (I == 127) y[0] = *counts; }  // reads_beside_atomics: race
KERNEL(last_block_without_a_fence) {
  if (T) return;
  fresh[blockIdx.x] = 1;
  if (atomicAdd(counts, 1) == 1) y[0] = fresh[0] + fresh[1];  // last_block_without_a_fence: race
}
KERNEL(writes_after_its_fence) {
  if (T) return;
  __threadfence();
  fresh[blockIdx.x] = 1;
  if (atomicAdd(counts, 1) == 1) y[0] = fresh[0] + fresh[1];  // writes_after_its_fence: race
}
KERNEL(byte_of_a_word) { if (T == 0) y[blockIdx.x] = 1; if (T == 9) ((char*)y)[1] = 7; }  // byte_of_a_word: race

KERNEL(barrier_in_a_branch) { if (T < 32) __syncthreads(); y[I] = 1; }  // barrier_in_a_branch: divergence
KERNEL(two_barriers) {
  if (T % 2 == 0) __syncthreads();  // two_barriers: divergence
  else __syncthreads();
}
KERNEL(barrier_in_an_uneven_loop) {
  for (int i = T; i < 100; i += 64) __syncthreads();  // barrier_in_an_uneven_loop: divergence
}
KERNEL(shuffle_in_a_branch) { if (T < 16) y[I] = __shfl_sync(FULL, x[I], 0); }  // shuffle_in_a_branch: divergence
KERNEL(shuffle_against_barrier) {
  if (T < 16) __syncwarp();  // shuffle_against_barrier: divergence
  __syncthreads();
}
KERNEL(outside_its_mask) { y[I] = __ballot_sync(0xffff, 1); }  // outside_its_mask: divergence
KERNEL(sums_returned_lanes) {
  if (I >= 100) return;
  float v = x[I];
  for (int d = 16; d; d /= 2) v += __shfl_down_sync(FULL, v, d);  // sums_returned_lanes: divergence
  if (T % 32 == 0) atomicAdd(y, v);
}

KERNEL(empty_loop) { while (true) {} }  // empty_loop: timeout
KERNEL(stride_of_zero) {
  for (int i = T; i < 128; i += blockIdx.x) {  // stride_of_zero: timeout
    for (int j = 0; j < 50; j++) y[i] += 1;
  }
}
KERNEL(waits_for_a_later_block) {
  if (T == 0) atomicAdd(counts, 1);
  while (atomicAdd(counts, 0) < 2) {}  // waits_for_a_later_block: timeout
}

KERNEL(divides_by_zero) { y[I] = 7 / counts[0]; }  // divides_by_zero: crash
KERNEL(fails_an_assertion) { assert(I < 100); }  // fails_an_assertion: crash
KERNEL(writes_a_constant) { float* p = (float*)table; p[0] = 1; }  // writes_a_constant: crash
KERNEL(endless_recursion) { y[I] = forever(0); }
