// A kernel cannot raise an exception, so a reduction first searches the input for invalid values.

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
