// Sums, means, products and `any`, as operations for reduce.cuh.

#include "total.cuh"

struct Sum {
  using Partial = Total;
  OK_INLINE Total start() { return {}; }
  OK_INLINE Total of(Wide x, Index, double) { return Total::of(x); }
  OK_INLINE Total join(Total a, Total b) { return a + b; }
  OK_INLINE Common first(Total total, long long, double) { return ok::to<Common>(total.over(1)); }
};

struct Mean : Sum {
  // Divided while still wide: the sum of a few float16s may be too large for one.
  OK_INLINE Wide first(Total total, long long count, double) { return total.over(Wide(count)); }
};

struct Product {
  using Partial = Wide;
  OK_INLINE Wide start() { return 1; }
  OK_INLINE Wide of(Wide x, Index, double) { return x; }
  OK_INLINE Wide join(Wide a, Wide b) { return a * b; }
  OK_INLINE Common first(Wide product, long long, double) { return ok::to<Common>(product); }
};

struct Any {
  using Partial = int;
  OK_INLINE int start() { return false; }
  OK_INLINE int of(Wide x, Index, double) { return x != 0; }
  OK_INLINE int join(int a, int b) { return a | b; }
  OK_INLINE bool first(int found, long long, double) { return found; }
};

#include "reduce.cuh"
