// RMS norm: x / sqrt(mean(x^2) + eps) * weight, over dense rows. The second pass finds the row in
// the cache.

#include "cpu/lanes.h"

void rms_norm(ok::Range rows, const float* input, const float* weight, float* out, int64 n,
              float eps) {
  for (int64 row = rows.begin; row < rows.end; ++row) {
    const float* x = input + row * n;
    const float mean = sum_chunk(x, n, [](auto v) { return v * v; }).rounded() / n;
    const float factor = 1 / ok::sqrt(mean + eps);
    float* y = out + row * n;
    if (weight) map_chunk(y, n, [=](auto v, auto w) { return v * factor * w; }, x, weight);
    else map_chunk(y, n, [=](auto v) { return v * factor; }, x);
  }
}
