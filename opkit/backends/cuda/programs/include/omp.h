// OpenMP's clock, and no more of it. As under nvcc without -fopenmp, its pragmas are ignored.
#pragma once
#include <sys/time.h>

static inline double omp_get_wtime(void) {
  struct timeval now;
  gettimeofday(&now, 0);
  return now.tv_sec + now.tv_usec * 1e-6;
}
