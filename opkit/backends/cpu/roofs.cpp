// The two loops that measure a machine: one hardly computes, and the other hardly touches memory.

// Both arrays are read, and one is written back. So every byte that moves is one that is counted:
// a store to a third array would first fetch what it overwrites.
void move(ok::Range items, const float* x, float* y) {
  for (ok::int64 i = items.begin; i < items.end; ++i) y[i] += x[i];
}

#if defined(__AVX512F__)
constexpr int lanes = 16, chains = 12;
#elif defined(__AVX__)
constexpr int lanes = 8, chains = 12;
#elif defined(__aarch64__)
constexpr int lanes = 4, chains = 24;
#else
constexpr int lanes = 4, chains = 12;
#endif
using Vector = float __attribute__((vector_size(4 * lanes)));

// Here c += a * b should be one instruction, on the widest vectors there are.
#if defined(__clang__)
#pragma clang fp contract(fast)
#define WIDEST __attribute__((min_vector_width(32 * lanes)))
#else
#define WIDEST __attribute__((optimize("fp-contract=fast")))
#endif

// Each item is `count` multiply-adds, a multiple of 192. One takes several cycles, so there are as
// many independent chains as fit in registers. `totals` only keeps the compiler from skipping them.
WIDEST void compute(ok::Range items, float* totals, ok::int64 count, float rate) {
  for (ok::int64 item = items.begin; item < items.end; ++item) {
    Vector x[chains], total = {};
    for (int k = 0; k < chains; ++k) {
      for (int lane = 0; lane < lanes; ++lane) x[k][lane] = k * lanes + lane + 1;
    }
    for (ok::int64 done = 0; done < count; done += chains * lanes) {
#pragma GCC unroll 24
      for (int k = 0; k < chains; ++k) x[k] += x[k] * rate;
    }
    for (int k = 0; k < chains; ++k) total += x[k];
    totals[item] = 0;
    for (int lane = 0; lane < lanes; ++lane) totals[item] += total[lane];
  }
}
