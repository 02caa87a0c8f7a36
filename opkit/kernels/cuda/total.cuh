// A sum that survives an overflow on the way, as in the mean of many values near the largest float.
// It is kept twice, once scaled down. A thread waits for memory anyway, and doubles are slow on
// most GPUs.

struct Total {
  static constexpr Wide shrink = ok::is_integer<Wide> ? 0 : 0x1p-64;  // integers wrap instead
  Wide sum, shrunk;

  OK_INLINE Total of(Wide x) { return {x, Wide(x * shrink)}; }
  OK_METHOD Total operator+(Total other) const {
    return {Wide(sum + other.sum), Wide(shrunk + other.shrunk)};
  }
  OK_METHOD Wide over(Wide divisor) const {
    if (ok::is_integer<Wide>) return ok::trunc_divide(sum, divisor);
    return sum - sum == 0 ? sum / divisor : shrunk / divisor * Wide(1ull << 32) * Wide(1ull << 32);
  }
};
