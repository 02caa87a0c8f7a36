// Sums, means, products and `any`, as operations for reduce.cuh.

struct Sum {
  using Partial = Wide;
  OK_INLINE Wide start() { return 0; }
  OK_INLINE Wide of(Wide x, Index, double) { return x; }
  OK_INLINE Wide join(Wide a, Wide b) { return a + b; }
  OK_INLINE Common first(Wide sum, long long, double) { return ok::to<Common>(sum); }
};

struct Mean : Sum {
  // Divided while still wide: the sum of a few float16s may be too large for one.
  OK_INLINE Wide first(Wide sum, long long count, double) { return sum / Wide(count); }
};

struct Product : Sum {
  OK_INLINE Wide start() { return 1; }
  OK_INLINE Wide join(Wide a, Wide b) { return a * b; }
};

struct Any {
  using Partial = int;
  OK_INLINE int start() { return false; }
  OK_INLINE int of(Wide x, Index, double) { return x != 0; }
  OK_INLINE int join(int a, int b) { return a | b; }
  OK_INLINE bool first(int found, long long, double) { return found; }
};

#include "reduce.cuh"
