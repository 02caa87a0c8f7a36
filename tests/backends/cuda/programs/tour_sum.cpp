#include <cuda_runtime_api.h>

#include "tour.h"

float sum_on_device(const float* x, int count) {
  float sum = 0, *copy = new float[count];
  cudaMemcpy(copy, x, count * sizeof(float), cudaMemcpyDeviceToHost);
  for (int i = 0; i < count; i++) sum += copy[i];
  delete[] copy;
  return sum;
}
