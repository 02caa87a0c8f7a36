// A kernel cannot raise. So what an operator must refuse is searched for first, by a reduction.

struct Search {
  using Partial = int;
  OK_INLINE int start() { return false; }
  OK_INLINE int join(int a, int b) { return a | b; }
  OK_INLINE bool first(int found, long long, double) { return found; }
};

struct AnyZero : Search {
  OK_INLINE int of(Wide x, Index, double) { return x == 0; }
};

struct AnyOutside : Search {
  OK_INLINE int of(Wide index, Index, double length) { return index < 0 || index >= Wide(length); }
};

#include "reduce.cuh"
