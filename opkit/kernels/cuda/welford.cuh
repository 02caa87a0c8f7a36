// Mean and variance in one pass, by Welford's method with Chan's rule for joining two sets. The
// plainer E[x^2] - E[x]^2 loses every digit when the mean is large.

struct Moments {
  struct Partial { Wide count, mean, squares; };  // the squares of the distances from that mean
  OK_INLINE Partial start() { return {0, 0, 0}; }
  OK_INLINE Partial of(Wide x, Index = 0, double = 0) { return {1, x, x - x}; }  // NaN if infinite

  OK_INLINE Partial join(Partial a, Partial b) {
    if (a.count == 0) return b;
    if (b.count == 0) return a;
    const Wide count = a.count + b.count, gap = b.mean - a.mean, shift = gap * (b.count / count);
    // An infinite gap would turn a mean that is rightly infinite into NaN.
    const Wide mean = ok::isinf(a.mean) ? a.mean + b.mean : a.mean + shift;
    return {count, mean, a.squares + b.squares + gap * shift * a.count};
  }
};
