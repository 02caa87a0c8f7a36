// The largest and smallest elements, and where they are, as operations for reduce.cuh.
//
// Settings: largest.

struct Value {
  using Partial = Wide;
  OK_INLINE Wide start() { return largest ? ok::lowest<Wide>() : ok::highest<Wide>(); }
  OK_INLINE Wide of(Wide x, Index, double) { return x; }
  OK_INLINE Wide join(Wide a, Wide b) { return largest ? ok::maximum(a, b) : ok::minimum(a, b); }
  OK_INLINE Wide first(Wide best, long long, double) { return best; }
};

struct ValueAndIndex {
  struct Partial { Wide value; Index position; };
  // At the last position of all, it loses even to an element that has the same value.
  OK_INLINE Partial start() { return {Value::start(), Index(~0ULL >> (65 - 8 * sizeof(Index)))}; }
  OK_INLINE Partial of(Wide x, Index position, double) { return {x, position}; }

  // Threads meet in no particular order, so "the first of equals" has to be spelled out.
  OK_INLINE Partial join(Partial a, Partial b) {
    const bool a_is_nan = a.value != a.value, b_is_nan = b.value != b.value;
    const bool is_tie = a.value == b.value || (a_is_nan && b_is_nan);
    const bool is_better = b_is_nan || (largest ? b.value > a.value : b.value < a.value);
    return (is_tie ? b.position < a.position : is_better) ? b : a;
  }
  OK_INLINE Wide first(Partial best, long long, double) { return best.value; }
  OK_INLINE Index second(Partial best) { return best.position; }
};

struct IndexAlone : ValueAndIndex {
  OK_INLINE Index first(Partial best, long long, double) { return best.position; }
};

#include "reduce.cuh"
