// Layer and group normalisation: (x - mean) * rstd * weight + bias, a row at a time.
//
// A row is the elements that share their statistics. It takes three passes, of which only the first
// waits for memory: the mean, the squares of the distances from it, and the results. The one-pass
// E[x^2] - E[x]^2 would lose every digit when the mean is large.

#include "cpu/runs.h"
#include "cpu/lanes.h"

constexpr int run_length = 1024;
enum Operand { input, output, weights, biases, statistics };

// An operand that remembers what its buffer holds. So a short row is converted once for all three
// passes, and a weight once for all rows.
template <class T> struct Reader {
  Source<T> source;
  int64 step, offset = 0, n = 0;
  const T* values = nullptr;
  alignas(64) T buffer[run_length];

  Reader(Source<T> source, int64 step) : source(source), step(step) {}

  const T* read(int64 from, int64 count) {
    if (from != offset || count > n) values = source.read(offset = from, step, n = count, buffer);
    return values;
  }
};

template <class T>
void normalize(ok::Range rows, const void* x, const void* weight, const void* bias, void* out,
               void* means, void* rstds, int64 dtype, int64 parameter_dtype,
               const int64* across_axes, const int64* along_axes, double eps) {
  const auto &across = Axes<5>::at(across_axes);
  const auto &along = Axes<4>::at(along_axes);
  // An absent parameter has the strides 0, and a value that changes nothing.
  const T one = 1, zero = -0.0;
  const auto parameter = [&](const void* data, const T& neutral) {
    return data ? Source<T>{data, Dtype(parameter_dtype)} : Source<T>{&neutral, dtype_of<T>};
  };
  Reader<T> xs({x, Dtype(dtype)}, along.step(input));
  Reader<T> scales(parameter(weight, one), along.step(weights));
  Reader<T> shifts(parameter(bias, zero), along.step(biases));
  const Target<T> target = {out, Dtype(dtype)};
  alignas(64) T buffer[run_length];

  for (int64 row = rows.begin; row < rows.end; ++row) {
    const auto start = across.locate(row);
    const auto each_run = [&](auto use) {
      for (int64 i = 0, n; i < along.size; i += n) {
        auto [at, room] = along.locate(i);
        for (int k = 0; k < 4; ++k) at[k] += start.offset[k];
        n = least(room, run_length);
        use(xs.read(at[input], n), n, at);
      }
    };

    const auto average = [&](auto of) {
      Total<T> total = {};
      each_run([&](const T* x, int64 n, const int64*) {
        total = total + Total<T>{fold_run(x, n, T(0), of, plus)};
      });
      return total.rounded() / along.size;
    };

    const T centre = T(average(itself));
    double variance = average([=](auto value) { return (value - centre) * (value - centre); });
    // Far from 0, the rounding of the mean is not small beside the spread. One more pass finds it.
    T rest = 0;
    if (16 * variance < double(centre) * centre) {
      rest = T(average([=](auto value) { return value - centre; }));
      variance = larger(0.0, variance - double(rest) * rest);
    }
    const T mean = centre + rest, rstd = T(1 / ok::sqrt(variance + eps));

    each_run([&](const T* x, int64 n, const int64* at) {
      const auto result = [=](auto value, auto scale, auto shift) {
        return (value - centre - rest) * rstd * scale + shift;
      };
      T* results = target.place(at[output], along.step(output), buffer);
      map_run(results, n, result, x, scales.read(at[weights], n), shifts.read(at[biases], n));
      target.write(at[output], along.step(output), n, results);
    });
    Target<T>::scatter({means, Dtype(parameter_dtype)}, start.offset[statistics], 0, 1, &mean);
    Target<T>::scatter({rstds, Dtype(parameter_dtype)}, start.offset[statistics], 0, 1, &rstd);
  }
}
