// The variance, and the mean with it, as an operation for reduce.h. All of it is in float64.
//
// The one-pass E[x^2] - E[x]^2 loses every digit when the mean is large. Two passes do not, but
// would read memory twice. So each run gets two passes while it is in the cache, and Chan's rule
// joins the runs.

#include "aten/reduce/reduce.h"

struct Variance : Basic<double> {
  struct Partial { double count, mean, variance; };  // not sums, which would overflow sooner
  static constexpr bool has_second = true, can_overflow = true;
  static constexpr int run_bytes = 1 << 14;  // to stay in the cache for the second pass
  double correction;
  Variance(int64, double correction) : correction(correction) {}

  Partial start() const { return {0, 0, 0}; }

  Partial join(Partial a, Partial b) const {
    const double count = a.count + b.count, gap = b.mean - a.mean;
    const double of_b = b.count / larger(count, 1.0), of_a = 1 - of_b;
    // The first form keeps equal means exactly equal, but only the second takes an infinite gap.
    const double mean = gap - gap == 0 ? a.mean + gap * of_b : a.mean * of_a + b.mean * of_b;
    return {count, mean, a.variance * of_a + b.variance * of_b + gap * of_a * (gap * of_b)};
  }

  static auto squares_about(double mean) {
    return [mean](auto x) { return (x - mean) * (x - mean); };
  }

  void add_run(Partial& all, const double* x, int64 n, int64, int64) const {
    const double mean = sum_run(x, n, itself).rounded() / n, each = 1.0 / n;
    all = join(all, {double(n), mean, sum_run(x, n, squares_about(mean)).rounded() * each});
  }

  template <int lines>
  void add_lines(Partial* all, const double* x, int64 gap, int64 n, int64, int64) const {
    OK_VECTOR_LOOP for (int64 j = 0; j < n; ++j) {
      const double mean = reduce_column<lines>(x + j, gap, itself, plus) / lines;
      const double squares = reduce_column<lines>(x + j, gap, squares_about(mean), plus);
      all[j] = join(all[j], {lines, mean, squares / lines});
    }
  }

  bool is_finite(Partial all) const { return all.variance < ok::infinity<double>; }

  template <class Each> Partial carefully(Each each) const {
    Partial all = start();
    each([&](double x) { all = join(all, {1, x, x - x}); });  // NaN if it is infinite
    return all;
  }

  double first(Partial all, int64 size) const {
    return all.variance * (size / larger(size - correction, 0.0));
  }
  double second(Partial all, int64) const { return all.mean; }
};
