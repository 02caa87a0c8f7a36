// Layer and group normalisation: (x - mean) * rstd * weight + bias.
//
// A row is the elements that share their statistics. It takes three passes, of which only the first
// waits for memory: the mean, the squares of the distances from it, and the results. The one-pass
// E[x^2] - E[x]^2 would lose every digit when the mean is large.
//
// Each pass needs the last one's result, which takes a division or a square root. So short rows go
// through a pass several at a time, and the processor works on one while another's is on its way.
//
// The sums of huge values overflow, though the results are near 1. Such a row is done again: floats
// in doubles, and doubles scaled down by a power of 2, which is exact.

#include "cpu/lanes.h"

constexpr int most_rows = 64;
enum Operand { input, output, weights, biases, statistics };

constexpr double shrink = 0x1p-526;  // after which the squares of the largest doubles have a sum

template <class T> OK_APART const T* scaled(T* out, int64 n, const T* x, T factor) {
  map_run(out, n, [=](auto value) { return value * factor; }, x);
  return out;
}

// A weight or a bias. It remembers what its buffer holds, since rows often share it.
template <class T> struct Parameter {
  Source<T> source;
  int64 step, offset = 0, n = 0;
  const T* values = nullptr;
  alignas(64) T buffer[run_length];

  // An absent one has the strides 0, and a value that changes nothing.
  Parameter(const void* data, Dtype dtype, int64 step, const T& neutral)
      : source(data ? Source<T>{data, dtype} : Source<T>{&neutral, dtype_of<T>}), step(step) {}

  const T* read(int64 from, int64 count) {
    if (from != offset || count > n) values = source.read(offset = from, step, n = count, buffer);
    return values;
  }
};

// An item is a tile of `width` rows at most.
template <class T>
void normalize(ok::Range tiles, const void* data, const void* weight, const void* bias, void* out,
               void* means_out, void* rstds_out, int64 dtype, int64 parameter_dtype,
               const int64* across_axes, const int64* along_axes, int64 width, double eps) {
  const auto& across = Axes<5>::at(across_axes);
  const auto& along = Axes<4>::at(along_axes);
  const Source<T> source = {data, Dtype(dtype)};
  const Target<T> target = {out, Dtype(dtype)};
  const T one = 1, zero = -0.0;
  Parameter<T> scales(weight, Dtype(parameter_dtype), along.step(weights), one);
  Parameter<T> shifts(bias, Dtype(parameter_dtype), along.step(biases), zero);
  alignas(64) T buffer[run_length];
  T means[most_rows], rests[most_rows], rstds[most_rows];
  double averages[most_rows], variances[most_rows], shrinks[most_rows];

  for (int64 tile = tiles.begin; tile < tiles.end; ++tile) {
    const auto start = across.tile(tile, width);
    const int64 rows = start.room;
    bool any_is_shrunk = false;

    // Calls use(j, x, n, where) for each run of each row j. where(operand) is the run's offset.
    const auto each_run = [&](auto use) {
      for (int64 i = 0, n; i < along.size; i += n) {
        const auto place = along.locate(i);
        n = least(place.room, run_length);
        for (int64 j = 0; j < rows; ++j) {
          const auto where = [&](int k) {
            return start.offset[k] + place.offset[k] + j * across.step(k);
          };
          const T* x = source.read(where(input), along.step(input), n, buffer);
          use(j, any_is_shrunk ? scaled(buffer, n, x, T(shrinks[j])) : x, n, where);
        }
      }
    };
    // Of each row j, the average of of(x, j).
    const auto average = [&](double* results, auto of) {
      Total<T> totals[most_rows];
      OK_VECTOR_LOOP for (int64 j = 0; j < rows; ++j) totals[j] = {};
      each_run([&](int64 j, const T* x, int64 n, auto) {
        totals[j] = totals[j] + sum_run(x, n, [&](auto value) { return of(value, j); });
      });
      OK_VECTOR_LOOP for (int64 j = 0; j < rows; ++j) results[j] = totals[j].rounded() / along.size;
    };
    const auto is_far_from_zero = [&](int64 j) {
      return 16 * variances[j] < double(means[j]) * means[j];
    };

    while (true) {
      average(averages, [](auto x, int64) { return x; });
      OK_VECTOR_LOOP for (int64 j = 0; j < rows; ++j) means[j] = T(averages[j]);
      average(variances, [&](auto x, int64 j) { return (x - means[j]) * (x - means[j]); });
      if (any_is_shrunk || sizeof(T) < sizeof(double)) break;
      OK_VECTOR_LOOP for (int64 j = 0; j < rows; ++j) {
        shrinks[j] = variances[j] < ok::infinity<double> ? 1 : shrink;
        any_is_shrunk |= shrinks[j] != 1;
      }
      if (!any_is_shrunk) break;
    }

    // Where float cannot hold the squares, the tile starts again in double.
    if constexpr (sizeof(T) < sizeof(double)) {
      bool all_fit = true;
      OK_SCALAR_LOOP for (int64 j = 0; j < rows; ++j) {
        all_fit &= variances[j] + eps > 1e-30 && variances[j] < 1e38;
      }
      if (!all_fit) {
        normalize<double>({tile, tile + 1}, data, weight, bias, out, means_out, rstds_out, dtype,
                          parameter_dtype, across_axes, along_axes, width, eps);
        continue;
      }
    }

    // Far from 0, the mean's rounding error is not small beside the spread. One more pass finds it.
    bool any_is_far = false;
    OK_SCALAR_LOOP for (int64 j = 0; j < rows; ++j) any_is_far |= is_far_from_zero(j);
    if (any_is_far) average(averages, [&](auto x, int64 j) { return x - means[j]; });
    OK_VECTOR_LOOP for (int64 j = 0; j < rows; ++j) {
      const double rest = is_far_from_zero(j) ? averages[j] : 0;
      rests[j] = T(rest);
      const double scale = sizeof(T) < sizeof(double) ? 1 : shrinks[j];
      const double variance = larger(0.0, variances[j] - rest * rest);
      rstds[j] = T(1 / ok::sqrt(variance + eps * scale * scale));
    }

    each_run([&](int64 j, const T* x, int64 n, auto where) {
      const T mean = means[j], rest = rests[j], rstd = rstds[j];
      const auto result = [=](auto x, auto scale, auto shift) {
        return (x - mean - rest) * rstd * scale + shift;
      };
      T* results = target.place(where(output), along.step(output), buffer);
      if (scales.step || shifts.step) {
        const T *scale = scales.read(where(weights), n), *shift = shifts.read(where(biases), n);
        map_run(results, n, result, x, scale, shift);
      } else {  // the same for the whole run, as within a channel of an image
        const T scale = *scales.read(where(weights), 1), shift = *shifts.read(where(biases), 1);
        map_run(results, n, [=](auto x) { return result(x, scale, shift); }, x);
      }
      target.write(where(output), along.step(output), n, results);
    });

    OK_VECTOR_LOOP for (int64 j = 0; j < rows; ++j) means[j] += rests[j];
    OK_SCALAR_LOOP for (int64 j = 0; any_is_shrunk && j < rows; ++j) {
      means[j] /= shrinks[j], rstds[j] *= shrinks[j];
    }
    const int64 to = start.offset[statistics], step = across.step(statistics);
    Target<T>::scatter({means_out, Dtype(parameter_dtype)}, to, step, rows, means);
    Target<T>::scatter({rstds_out, Dtype(parameter_dtype)}, to, step, rows, rstds);
  }
}
