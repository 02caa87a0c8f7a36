// Mean and variance in one pass, by Welford's method with Chan's rule for joining two sets. The
// plainer E[x^2] - E[x]^2 loses every digit when the mean is large.

struct Moments {
  // Averages, since sums would overflow sooner. A large mean's step may be too small for a float.
  struct Partial { double mean; Wide variance, count; };
  OK_INLINE Partial start() { return {0, 0, 0}; }
  OK_INLINE Partial of(Wide x, Index = 0, double = 0) { return {x, x - x, 1}; }  // NaN if infinite

  // The first form keeps equal values exactly equal, but only the second takes an infinite gap.
  template <class T> OK_INLINE T blend(T a, T b, Wide of_b) {
    return ok::abs(b - a) < ok::infinity<T> ? a + (b - a) * of_b : a * (1 - of_b) + b * of_b;
  }

  OK_INLINE Partial join(Partial a, Partial b) {
    if (a.count == 0) return b;
    if (b.count == 0) return a;
    const Wide count = a.count + b.count, of_b = b.count / count, gap = b.mean - a.mean;
    const Wide between = gap * (1 - of_b) * (gap * of_b);
    return {blend(a.mean, b.mean, of_b), blend(a.variance, b.variance, of_b) + between, count};
  }
};
