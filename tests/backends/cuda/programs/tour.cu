// A right program that uses most of the runtime API. test_programs.py knows what it prints.
#include <cooperative_groups.h>
#include <cuComplex.h>
#include <cublas_v2.h>  // only for half
#include <cuda_runtime.h>
#include <nvtx3/nvToolsExt.h>
#include <nvtx3/nvToolsExtCudaRt.h>
#include <omp.h>
#include <sm_61_intrinsics.h>

#include <iostream>
#include <stdexcept>
#include <vector>

#include "tour.h"

struct Node {
  int value;
  Node* next;
};
struct Span {
  float* data;
  uint size;
};

__constant__ float weights[3] = {1.5f, 2, 3};
__constant__ const float turn[2] = {3, 4};
__device__ int total = 100;
__device__ int* total_at = &total;
__managed__ int launches = 7;

template <class T, int FACTOR> __global__ void scale(Span span, const T* x) {
  uint i = cooperative_groups::this_grid().thread_rank();
  assert(span.data);
  if (i < span.size) span.data[i] = std::max(float(x[i]), 0.f) * FACTOR * weights[1] * exp2f(0);
}

__global__ void walk(const Node* node, const char* label) {
  for (; node; node = node->next) atomicAdd(total_at, node->value);
  cuComplex z = make_cuComplex(turn[0], turn[1]), w = cuCdivf(cuCmulf(z, z), cuConjf(z));
  printf("%s %d, %.2f %.2f\n", label, total, cuCrealf(w), cuCimagf(w));
  launches++;
}

__global__ void __launch_bounds__(64) roomy(float* out) {
  extern __shared__ float room[];
  room[15000] = total;
  *out = room[15000];
}

__global__ void pass_back(float* x) {
  x[blockIdx.x + 1] = blockIdx.x + 1;
  cooperative_groups::this_grid().sync();
  if (blockIdx.x == 0) x[0] = x[2];
}

dim3 blocks_of[2][2];

int main(int argc, char** argv) {
  std::vector<half> x(N);
  for (int i = 0; i < N; i++) x[i] = float(i);
  half* d_x;
  Span span{nullptr, N};
  cudaStream_t stream;
  cudaEvent_t start, end;
  cudaStreamCreate(&stream), cudaEventCreate(&start), cudaEventCreate(&end);
  cudaMalloc(&d_x, N * sizeof(half));
  cudaMalloc((void**)&span.data, N * sizeof(float));
  cudaMemcpyAsync(d_x, x.data(), N * sizeof(half), cudaMemcpyHostToDevice, stream);
  float weight = 5, milliseconds = -1;
  cudaMemcpyToSymbol(weights, &weight, sizeof weight, sizeof(float));
  cudaEventRecord(start, stream);
  blocks_of[1][1] = dim3(32);
  scale<half, 2><<<(N + 31) / 32, blocks_of[1][1], 0, stream>>>(span, d_x);
  cudaEventRecord(end, stream), cudaEventSynchronize(end);
  cudaEventElapsedTime(&milliseconds, start, end);
  std::cout << "sum " << sum_on_device(span.data, N) << ", timed " << (milliseconds * omp_get_wtime() > 0) << "\n";

  Node* list = nullptr;
  for (int value : {1, 2, 3}) {
    Node* node;
    cudaMallocManaged(&node, sizeof(Node));
    *node = {value, list}, list = node;
  }
  char* label;
  cudaMallocManaged(&label, 6), strcpy(label, "total");
  nvtxRangePush("walk"), walk << <1, 1 >> > (list, label), nvtxRangePop();
  std::cout << "launched" << std::endl;
  cudaDeviceSynchronize(), cudaFree(label);
  int copy;
  cudaMemcpyFromSymbol(&copy, total, sizeof copy);
  std::cout << "symbols " << copy << " " << launches << "\n";

  float* pinned;
  cudaMallocHost(&pinned, sizeof(float));
  auto say = [] { std::cout << cudaGetErrorName(cudaGetLastError()) << "\n"; };
  roomy<<<1, 2048>>>(pinned), say();
  roomy<<<0, 1>>>(pinned), say();
  roomy<<<1, 128>>>(pinned), say();
  roomy<<<1, 1, 64 << 10>>>(pinned), say();
  cudaFuncSetAttribute(roomy, cudaFuncAttributeMaxDynamicSharedMemorySize, 64 << 10);
  roomy<<<1, 1, 64 << 10>>>(pinned), say();
  cudaDeviceProp card;
  int blocks;
  cudaGetDeviceProperties(&card, 0);
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, roomy, 64, 64 << 10);
  cudaStreamSynchronize(0);
  std::cout << *pinned << " on " << card.major << card.minor << ", " << blocks << " blocks\n";

  void* arguments[] = {&span.data};
  for (int grid : {100000, 2}) cudaLaunchCooperativeKernel(pass_back, grid, 1, arguments), say();
  std::cout << "from the next block " << sum_on_device(span.data, 1) << "\n";

  int cube[2][2][2] = {1, 2, 3, 4, 5, 6, 7, 8};
  cudaMemcpy3DParms box = {};
  cudaMalloc3D(&box.dstPtr, box.extent = make_cudaExtent(8, 2, 2));
  box.srcPtr = make_cudaPitchedPtr(cube, 8, 8, 2), box.kind = cudaMemcpyHostToDevice;
  cudaMemset3D(box.dstPtr, 0, box.extent), cudaMemcpy3D(&box);
  cudaMemcpy2D(cube, 4, box.dstPtr.ptr, box.dstPtr.pitch, 4, 4, cudaMemcpyDeviceToHost);
  std::cout << "column " << cube[0][0][1] << cube[0][1][0] << cube[0][1][1] << "\n";

  cudaFree(box.dstPtr.ptr), cudaFree(d_x), cudaFree(span.data), cudaFreeHost(pinned);
  for (Node* next; list; list = next) next = list->next, cudaFree(list);
  try {
    std::string word;
    std::cin >> word;
    throw std::runtime_error(word + " " + argv[1]);
  } catch (const std::exception& error) {
    std::cout << error.what() << "\n";
  }
  return 3;
}
