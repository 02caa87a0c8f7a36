// Each case is a kernel's body, run by BLOCKS blocks of THREADS threads. x holds 0, 1, 2, ... and
// the other arguments hold zeros. A comment gives the fault of a wrong case, on the faulty line.
// For a right case, it gives what y[0] must be.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define CASE(name, BLOCKS, THREADS) __device__ void name(const int* x, float* y, int* z)
#define T int(threadIdx.x)
#define FULL 0xffffffffu

// ---- Atomics beside plain accesses

CASE(read_before_another_atomic_max, 1, 64) {
  __shared__ int m;
  if (T == 0) m = 0;
  __syncthreads();
  atomicMax(&m, x[T]);
  if (T == 0) atomicMax(z, m);  // read_before_another_atomic_max: race
}
CASE(read_before_its_own_atomic_min, 1, 64) { if (-T < *z) atomicMin(z, -T); }  // read_before_its_own_atomic_min: race
CASE(read_is_the_new_value, 1, 64) {
  atomicAdd(z, 1);
  if (T == 0) atomicCAS(z + 1, 0, *z);  // read_is_the_new_value: race
}
CASE(first_thread_guesses_another_address, 1, 64) {
  atomicAdd(z, 1);
  if (T == 0) atomicCAS(z + 1, *z, 1);  // first_thread_guesses_another_address: race
}
CASE(last_thread_guesses_another_address, 1, 64) {
  atomicAdd(z, 1);
  if (T == 63) atomicCAS(z + 1, *z, 1);  // last_thread_guesses_another_address: race
}
CASE(read_beside_a_guess, 1, 64) {
  if (T == 0) *y = *z;  // read_beside_a_guess: race
  int old = *z;
  atomicCAS(z, old, T);
}
CASE(last_thread_resets, 1, 64) { atomicAdd(y, 1.f); if (T == 63) *y = 0; }  // last_thread_resets: race
CASE(drops_what_the_flag_says, 2, 1) {
  if (blockIdx.x == 0) *y = 1, __threadfence();
  atomicAdd(z, 1);
  if (blockIdx.x == 1) y[1] = *y;  // drops_what_the_flag_says: race
}
CASE(waits_for_the_wrong_flag, 3, 1) {
  if (blockIdx.x < 2) y[blockIdx.x] = 1, __threadfence(), atomicExch(z + blockIdx.x, 1);
  else if (atomicAdd(z + 1, 0)) y[2] = y[0];  // waits_for_the_wrong_flag: race
}
CASE(flags_in_a_chain, 3, 1) {  // flags_in_a_chain = 7
  int b = blockIdx.x;
  if (b == 0) y[1] = 7;
  else while (!atomicAdd(z + b - 1, 0)) {}
  __threadfence();
  atomicExch(z + b, 1);
  if (b == 2) *y = y[1];
}
CASE(one_fence_for_two_flags, 2, 1) {  // one_fence_for_two_flags = 7
  if (blockIdx.x == 0) y[1] = 7, __threadfence(), atomicExch(z, 1), atomicExch(z + 1, 1);
  else if (atomicAdd(z + 1, 0)) *y = y[1];
}
__device__ float peek(const float* at) { return *at; }
__device__ void raise_to(float* at, float seen, float value) {
  while (seen < value) {
    int before = atomicCAS((int*)at, __float_as_int(seen), __float_as_int(value));
    if (before == __float_as_int(seen)) break;
    seen = __int_as_float(before);
  }
}
CASE(guess_through_helpers, 2, 64) { raise_to(y, peek(y), x[T]); }  // guess_through_helpers = 63
CASE(guesses_for_two_addresses, 2, 64) {  // guesses_for_two_addresses = 63
  float seen[2];
  for (int i = 0; i < 2; i++) seen[i] = y[i];
  __syncthreads();
  for (int i = 0; i < 2; i++) raise_to(y + i, seen[i], x[T]);
}
CASE(block_atomics_across_blocks, 4, 8) { atomicAdd_block(z, 1); }  // block_atomics_across_blocks: race
CASE(block_atomic_first, 2, 1) { blockIdx.x ? atomicOr(z, 1) : atomicCAS_block(z, 0, 1); }  // block_atomic_first: race
CASE(block_atomic_last, 2, 1) { blockIdx.x ? atomicAdd_block(y, 1.f) : atomicAdd_system(y, 1.f); }  // block_atomic_last: race
CASE(atomics_in_scope, 4, 8) {  // atomics_in_scope = 48
  atomicAdd_block(z + blockIdx.x, 1), atomicAdd(z + blockIdx.x, 1);
  T % 2 ? atomicAdd_system(y, 1.f) : atomicAdd(y, 2.f);
}

// ---- Barriers

template <int depth> __device__ void wait() {
  if constexpr (depth) wait<depth - 1>();
  else __syncthreads();  // helper_in_both_arms, lambda_in_both_arms, deep_in_both_arms, helper_in_other_turns: divergence
}
__device__ __forceinline__ void inlined_wait() { __syncthreads(); }  // inlined_in_both_arms: divergence
CASE(helper_in_both_arms, 1, 64) { if (T < 32) wait<0>(); else wait<0>(); }
CASE(deep_in_both_arms, 1, 64) { if (T % 2) wait<20>(); else wait<20>(); }
CASE(inlined_in_both_arms, 1, 64) { if (T < 32) inlined_wait(); else inlined_wait(); }
CASE(lambda_in_both_arms, 1, 64) {
  auto step = [&](int n) { z[T] = n, wait<1>(); };
  T < 32 ? step(1) : step(2);
}
CASE(helper_in_other_turns, 1, 64) { for (int i = 0; i < 2; i++) if (i == T / 32) wait<0>(); }
CASE(other_turns, 1, 64) { for (int i = 0; i < 2; i++) if (i == T / 32) __syncthreads(); }  // other_turns: divergence
__device__ int next_of(int i) { return i + 1; }
CASE(passes_by_and_calls_a_helper, 1, 64) {
  if (T < 32) __syncthreads();  // passes_by_and_calls_a_helper: divergence
  [](int i) { if (i) return; __nanosleep(1); }(T);
}
CASE(helpers_reached_alike, 2, 64) {  // helpers_reached_alike = 128
  void (*pointer)() = wait<2>;
  for (int i = 0; i < 3; i++) {
    for (int j = T; j < 70; j = next_of(j)) if (x[0]) wait<1>();
    blockIdx.x ? wait<3>() : pointer();
    inlined_wait();
  }
  atomicAdd(y, 1.f);
}

// ---- Shuffles from absent lanes

template <class V> __device__ V sum_from(int d, V v) {
  for (; d; d /= 2) v += __shfl_down_sync(FULL, v, d);  // int_sum, unsigned_sum, long_sum, double_sum, half_sum, bfloat_sum, pair_sum, cast_sum, compared_sum, sum_as_an_index, printed_sum, sum_through_shared, returned_lanes: divergence
  return v;
}
CASE(int_sum, 1, 16) { int v = sum_from(16, x[T]); if (T == 0) *z = v; }
CASE(unsigned_sum, 1, 16) { unsigned v = sum_from(16, 1u); if (T == 0) atomicAdd((unsigned*)z, v); }
CASE(long_sum, 1, 16) { long long v = sum_from(16, 1ll); if (T == 0) *z = v >> 40; }
CASE(double_sum, 1, 16) { double v = sum_from(16, 1.0); if (T == 0) *y = fmax(sqrt(v), 0.0); }
CASE(half_sum, 1, 16) { half v = sum_from(16, half(1)); if (T == 0) *(half*)y = v; }
CASE(bfloat_sum, 1, 16) { nv_bfloat16 v = sum_from(16, nv_bfloat16(1)); if (T == 0) *y = v; }
CASE(pair_sum, 1, 16) { half2 v = sum_from(16, __float2half2_rn(1)); if (T == 0) *(half2*)y = v; }
CASE(cast_sum, 1, 16) { char v = sum_from(16, 1.f); if (T == 0) *y = v; }
CASE(compared_sum, 1, 16) { if (sum_from(16, 0) == 5 && T == 0) *z = 1; }
CASE(sum_as_an_index, 1, 16) { y[T] = x[sum_from(16, 0) % 2]; }
CASE(printed_sum, 1, 16) { printf("%d", sum_from(16, 0)); }
CASE(returned_lanes, 1, 32) { if (T >= 20) return; int v = sum_from(16, 1); if (T == 0) *z = v; }
CASE(sum_through_shared, 1, 16) {
  __shared__ int s[16];
  s[T] = sum_from(8, x[T]);
  __syncthreads();
  if (T == 0) *z = s[1];
}
CASE(outside_the_mask, 1, 32) { if (T < 8) z[T] = __shfl_xor_sync(0xff, T, 8); }  // outside_the_mask: divergence
struct Best { float value; int index; };
__device__ const Best& better(const Best& a, const Best& b) { return b.value > a.value ? b : a; }
__device__ void improve(Best& a, Best b) { if (b.value > a.value) a = b; }
__device__ int argmax_from(int d, int style, float value) {
  Best best = {value, T};
  for (; d; d /= 2) {
    Best other = {__shfl_down_sync(FULL, best.value, d), __shfl_down_sync(FULL, best.index, d)};  // argmax_by_if, argmax_by_choice, argmax_by_helper: divergence
    if (style == 0 && other.value > best.value) best.value = other.value, best.index = other.index;
    if (style == 1) best = better(best, other);
    if (style == 2) improve(best, other);
  }
  return best.index;
}
CASE(argmax_by_if, 1, 16) { int i = argmax_from(16, 0, x[T]); if (T == 0) *z = i; }
CASE(argmax_by_choice, 1, 16) { int i = argmax_from(16, 1, x[T]); if (T == 0) *z = i; }
CASE(argmax_by_helper, 1, 16) { int i = argmax_from(16, 2, x[T]); if (T == 0) *z = i; }
CASE(argmax_drops_absent_lanes, 1, 16) {  // argmax_drops_absent_lanes = 45
  int i = argmax_from(8, 0, x[T]) + argmax_from(8, 1, x[T]) + argmax_from(8, 2, x[T]);
  if (T == 0) *y = i;
}
CASE(sums_drop_absent_lanes, 1, 32) {  // sums_drop_absent_lanes = 136
  __shared__ int s[16];
  if (T >= 16) return;
  s[T] = sum_from(8, x[T]) + int(sum_from(8, half(1)));
  __syncthreads();
  if (T == 0) *y = s[0];
}
CASE(absent_lanes_masked_out, 1, 20) {  // absent_lanes_masked_out = 60
  int a = 1, b = 1, c = 1;
  for (int d = 16; d; d /= 2) {
    int other = __shfl_down_sync(FULL, a, d);
    if (other > 0 && T + d < 20) a += other;
    b += __shfl_down_sync(FULL, b, d) * (T + d < 20);
    other = __shfl_down_sync(FULL, c, d);
    c += T + d < 20 ? other : 0;
  }
  y[T] = a + b + c;
}

// ---- Local variables

CASE(unwritten_sum, 1, 4) {
  float s;
  for (int i = 0; i < 4; i++) s += x[i];  // unwritten_sum: uninitialised
  y[T] = s;
}
CASE(written_on_one_path, 1, 4) { int v; if (T != 2) v = 1; z[T] = v; }  // written_on_one_path: uninitialised
CASE(written_in_an_earlier_turn, 1, 1) { for (int i = 0; i < 2; i++) { int v; if (!i) v = 1; z[i] = v; } }  // written_in_an_earlier_turn: uninitialised
CASE(unwritten_element, 1, 4) { int a[4]; for (int i = 0; i < 3; i++) a[i] = i; z[T] = a[T]; }  // unwritten_element: uninitialised
CASE(unwritten_member, 1, 1) { Best a; a.value = 1; Best b = a; *z = b.index; }  // unwritten_member: uninitialised
struct Forgetful { int count; __device__ Forgetful() {} };
CASE(constructor_forgets, 1, 1) { Forgetful f; *z = f.count; }  // constructor_forgets: uninitialised
__device__ void add_to(float& sum, float v) { sum += v; }  // unwritten_by_reference: uninitialised
CASE(unwritten_by_reference, 1, 1) { float s; add_to(s, 1); *y = s; }
__device__ int index_of(Best best) { return best.index; }  // unwritten_by_value: uninitialised
CASE(unwritten_by_value, 1, 1) { Best a; a.value = 1; *z = index_of(a); }
CASE(unwritten_maximum, 1, 1) { float m; for (int i = 0; i < 4; i++) if (x[i] > m) m = x[i]; *y = m; }  // unwritten_maximum: uninitialised
CASE(unwritten_flag, 1, 1) { bool found; if (x[0]) found = true; if (found) *y = 1; }  // unwritten_flag: uninitialised
CASE(unwritten_counter, 1, 1) { for (int i; i < 4; i++) y[0] = 1; }  // unwritten_counter: uninitialised
CASE(unwritten_pointer, 1, 1) { float* p; *p = 1; }  // unwritten_pointer: uninitialised
CASE(unwritten_divisor, 1, 1) { int n; *z = 7 / n; }  // unwritten_divisor: uninitialised
CASE(unwritten_half, 1, 1) { half h; *(half*)y = h; }  // unwritten_half: uninitialised
CASE(unwritten_vote, 1, 32) { int v; __any_sync(FULL, v); }  // unwritten_vote: uninitialised
CASE(overruns_a_struct, 1, 4) { Best a = {}; ((int*)&a)[T] = 1; }  // overruns_a_struct: out-of-bounds
__device__ int sign_of(int v) { if (v > 0) return 1; else if (v < 0) return -1; }  // no_return: uninitialised
CASE(no_return, 1, 1) { *z = sign_of(x[0]); }
CASE(returns_on_the_path_taken, 1, 1) { *y = sign_of(x[5]); }  // returns_on_the_path_taken = 1
CASE(broadcast_from_one_lane, 1, 32) {  // broadcast_from_one_lane = 5
  int v;
  if (T == 31) v = x[5];
  y[T] = __shfl_sync(FULL, v, 31);
}
CASE(idle_threads_compute_too, 1, 8) { float v; if (T < 4) v = x[T]; v = expf(v); if (T < 4) y[T] = v; }  // idle_threads_compute_too = 1
struct Mixed { char tag; int unused; double value; unsigned low : 3, high : 5; };
__device__ Mixed mixed(double value) { Mixed m; m.tag = 1, m.value = value, m.low = 2; return m; }
CASE(partly_written_structs, 1, 1) {  // partly_written_structs = 12
  __shared__ Mixed s[2];
  Mixed a = mixed(4), b;
  s[0] = a, s[1].tag = 5;
  *(Mixed*)z = s[0];
  memcpy(&b, z, sizeof b);
  a = s[1];
  *y = a.tag + b.tag + b.value + b.low;
}
struct __align__(16) Roomy { float a, b; };
CASE(padding_passes_through_a_tensor, 1, 1) {  // padding_passes_through_a_tensor = 3
  Roomy r, *at = (Roomy*)z;
  r.a = 1, r.b = 2;
  at[0] = r, at[1] = at[0], r = at[1];
  *y = r.a + r.b;
}
CASE(hole_in_a_tensor, 1, 1) { float2 v; v.x = 1; *(float2*)y = v; y[2] = y[1]; }  // hole_in_a_tensor: uninitialised
CASE(hole_comes_back, 1, 1) { float2 v, *at = (float2*)y; v.x = 1, *at = v, v = *at; y[2] = v.y; }  // hole_comes_back: uninitialised
CASE(written_by_others, 1, 1) {  // written_by_others = 4
  float sine, cosine, a[2], b[2], c;
  sincosf(0, &sine, &cosine);
  memset(a, 0, sizeof a), memcpy(b, a, sizeof a);
  [&] { c = 3; }();
  *y = sine + cosine + b[1] + c;
}
