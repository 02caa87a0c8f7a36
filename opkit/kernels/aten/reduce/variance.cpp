// The variance, and the mean with it, as an operation for reduce.h. All of it is in float64.
//
// The one-pass E[x^2] - E[x]^2 loses every digit when the mean is large. Two passes do not, but
// would read memory twice. So each run gets two passes while it is in the cache, and Chan's rule
// joins the runs.

#include "aten/reduce/reduce.h"

struct Variance : Basic<double> {
  struct Partial { double count, sum, squares; };  // the squares of the distances from their mean
  static constexpr bool has_second = true;
  static constexpr int run_bytes = 1 << 14;  // to stay in the cache for the second pass
  double correction;
  Variance(int64, double correction) : correction(correction) {}

  Partial start() const { return {0, 0, 0}; }

  Partial join(Partial a, Partial b) const {
    const double count = a.count + b.count, gap = b.sum / b.count - a.sum / a.count;
    const double between = a.count * b.count == 0 ? 0 : gap * gap * (a.count * b.count / count);
    return {count, a.sum + b.sum, a.squares + b.squares + between};
  }

  static auto squares_about(double mean) {
    return [mean](auto x) { return (x - mean) * (x - mean); };
  }

  void add_run(Partial& all, const double* x, int64 n, int64, int64) const {
    const double sum = sum_run(x, n, itself).rounded();
    all = join(all, {double(n), sum, sum_run(x, n, squares_about(sum / n)).rounded()});
  }

  template <int lines>
  void add_lines(Partial* all, const double* x, int64 gap, int64 n, int64, int64) const {
    OK_VECTOR_LOOP for (int64 j = 0; j < n; ++j) {
      const double sum = reduce_column<lines>(x + j, gap, itself, plus);
      const double squares = reduce_column<lines>(x + j, gap, squares_about(sum / lines), plus);
      all[j] = join(all[j], {lines, sum, squares});
    }
  }

  double first(Partial all, int64 size) const {
    return all.squares / larger(size - correction, 0.0);
  }
  double second(Partial all, int64 size) const { return all.sum / size; }
};
