// Mean and variance in one pass, by Welford's method with Chan's rule for joining two sets. The
// plainer E[x^2] - E[x]^2 loses every digit when the mean is large.

struct Moments {
  // `squares` sums the squares of the distances from the mean. In floats that could overflow, and a
  // large mean would be too coarse for its steps. Only the division, which is slow, stays a float.
  struct Partial { double mean, squares; Wide count; };
  OK_INLINE Partial start() { return {0, 0, 0}; }
  OK_INLINE Partial of(Wide x, Index = 0, double = 0) { return {x, x - x, 1}; }  // NaN if infinite

  OK_INLINE Partial join(Partial a, Partial b) {
    if (a.count == 0) return b;
    if (b.count == 0) return a;
    const Wide count = a.count + b.count, of_b = b.count / count;
    const double gap = b.mean - a.mean, shift = gap * of_b;
    // An infinite gap would turn a mean that is rightly infinite into NaN.
    const double mean = gap - gap == 0 ? a.mean + shift : a.mean * (1 - of_b) + b.mean * of_b;
    return {mean, a.squares + b.squares + gap * shift * a.count, count};
  }
};
