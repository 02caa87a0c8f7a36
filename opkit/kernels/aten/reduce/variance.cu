// The variance, and the mean with it, as an operation for reduce.cuh.

#include "welford.cuh"

struct Variance : Moments {
  OK_INLINE double first(Partial all, long long count, double correction) {
    return count == 0 ? ok::nan<double> : all.squares / ::fmax(count - correction, 0.0);
  }
  OK_INLINE Wide second(Partial all) { return all.count == 0 ? ok::nan<Wide> : Wide(all.mean); }
};

#include "reduce.cuh"
