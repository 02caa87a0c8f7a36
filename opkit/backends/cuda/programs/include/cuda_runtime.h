// CUDA's runtime API. A call goes to the method of the same name in runtime_api.py, which does the
// work. Whatever is only another spelling of such a call is written here in terms of it.
#pragma once
#define __CUDA_RUNTIME_H__
#define __CUDA_RUNTIME_API_H__
#include "driver_types.h"

extern "C" int opkit_call(const char* name, const unsigned long long* arguments, int count);

namespace opkit_detail {
template <class... Ts> cudaError_t call(const char* name, Ts... arguments) {
  unsigned long long words[] = {(unsigned long long)arguments..., 0};
  return cudaError_t(opkit_call(name, words, sizeof...(Ts)));
}
}  // namespace opkit_detail
#define OPKIT_CALL(...) return opkit_detail::call(__func__, ##__VA_ARGS__)
#define OPKIT_API inline cudaError_t

// Errors

OPKIT_API cudaGetLastError() { OPKIT_CALL(); }
OPKIT_API cudaPeekAtLastError() { OPKIT_CALL(); }
#define OPKIT_NAME_OF(name, number, text) error == number ? #name:
#define OPKIT_TEXT_OF(name, number, text) error == number ? text:
inline const char* cudaGetErrorName(cudaError_t error) {
  return OPKIT_ERRORS(OPKIT_NAME_OF) "unrecognized error code";
}
inline const char* cudaGetErrorString(cudaError_t error) {
  return OPKIT_ERRORS(OPKIT_TEXT_OF) "unrecognized error code";
}

// The device

OPKIT_API cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
OPKIT_API cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
OPKIT_API cudaSetDevice(int device) { OPKIT_CALL(device); }
OPKIT_API cudaChooseDevice(int* device, const cudaDeviceProp*) { return cudaGetDevice(device); }
OPKIT_API cudaDeviceSynchronize() { OPKIT_CALL(); }
OPKIT_API cudaThreadSynchronize() { return cudaDeviceSynchronize(); }
OPKIT_API cudaDeviceReset() { OPKIT_CALL(); }
OPKIT_API cudaThreadExit() { return cudaDeviceReset(); }
OPKIT_API cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
OPKIT_API cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
OPKIT_API cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }
OPKIT_API cudaDeviceEnablePeerAccess(int, unsigned) { return cudaErrorInvalidDevice; }
OPKIT_API cudaDeviceDisablePeerAccess(int) { return cudaErrorInvalidDevice; }
OPKIT_API cudaDeviceSetLimit(cudaLimit limit, size_t value) { OPKIT_CALL(limit, value); }
OPKIT_API cudaDeviceGetLimit(size_t* value, cudaLimit limit) { OPKIT_CALL(value, limit); }

namespace opkit_detail {
template <class T> cudaError_t property(T* value, const char* name, int device) {
  return call("cudaDeviceGetAttribute", value, sizeof(T), name, __builtin_strlen(name), device);
}
}  // namespace opkit_detail
#define OPKIT_FILL(attribute, number, member) \
  opkit_detail::property(&properties->member, #member, device);
OPKIT_API cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  if (cudaError_t error = opkit_detail::property(&properties->name, "name", device)) return error;
  OPKIT_ATTRIBUTES(OPKIT_FILL)
  return opkit_detail::property(&properties->totalGlobalMem, "totalGlobalMem", device);
}
#define OPKIT_MEMBER_OF(name, number, member) attribute == number ? #member:
OPKIT_API cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return opkit_detail::property(value, OPKIT_ATTRIBUTES(OPKIT_MEMBER_OF) "", device);
}

// Allocation. As in CUDA, the pointer may be of any type.

OPKIT_API cudaMalloc(void** pointer, size_t size) { OPKIT_CALL(pointer, size); }
OPKIT_API cudaMallocManaged(void** pointer, size_t size, unsigned = cudaMemAttachGlobal) {
  OPKIT_CALL(pointer, size);
}
OPKIT_API cudaMallocHost(void** pointer, size_t size, unsigned = 0) { OPKIT_CALL(pointer, size); }
OPKIT_API cudaHostAlloc(void** pointer, size_t size, unsigned) {
  return cudaMallocHost(pointer, size);
}
OPKIT_API cudaMallocPitch(void** pointer, size_t* pitch, size_t width, size_t height) {
  *pitch = (width + 511) / 512 * 512;
  return cudaMalloc(pointer, *pitch * height);
}
OPKIT_API cudaMalloc3D(cudaPitchedPtr* made, cudaExtent extent) {
  made->xsize = extent.width, made->ysize = extent.height;
  return cudaMallocPitch(&made->ptr, &made->pitch, extent.width, extent.height * extent.depth);
}
OPKIT_API cudaMallocAsync(void** pointer, size_t size, cudaStream_t) {
  return cudaMalloc(pointer, size);
}
OPKIT_API cudaHostGetDevicePointer(void** pointer, void* host, unsigned) {
  OPKIT_CALL(pointer, host);
}
template <class T> cudaError_t cudaMalloc(T** pointer, size_t size) {
  return cudaMalloc((void**)pointer, size);
}
template <class T> cudaError_t cudaMallocManaged(T** pointer, size_t size, unsigned flags = 1) {
  return cudaMallocManaged((void**)pointer, size, flags);
}
template <class T> cudaError_t cudaMallocHost(T** pointer, size_t size, unsigned flags = 0) {
  return cudaMallocHost((void**)pointer, size, flags);
}
template <class T> cudaError_t cudaHostAlloc(T** pointer, size_t size, unsigned flags) {
  return cudaHostAlloc((void**)pointer, size, flags);
}
template <class T>
cudaError_t cudaMallocPitch(T** pointer, size_t* pitch, size_t width, size_t height) {
  return cudaMallocPitch((void**)pointer, pitch, width, height);
}
template <class T> cudaError_t cudaMallocAsync(T** pointer, size_t size, cudaStream_t stream) {
  return cudaMallocAsync((void**)pointer, size, stream);
}
template <class T> cudaError_t cudaHostGetDevicePointer(T** pointer, void* host, unsigned flags) {
  return cudaHostGetDevicePointer((void**)pointer, host, flags);
}

OPKIT_API cudaFree(void* pointer) { OPKIT_CALL(pointer); }
OPKIT_API cudaFreeAsync(void* pointer, cudaStream_t) { return cudaFree(pointer); }
OPKIT_API cudaFreeHost(void* pointer) { OPKIT_CALL(pointer); }
OPKIT_API cudaHostRegister(void* pointer, size_t size, unsigned) { OPKIT_CALL(pointer, size); }
OPKIT_API cudaHostUnregister(void* pointer) { OPKIT_CALL(pointer); }
OPKIT_API cudaMemGetInfo(size_t* free, size_t* total) { OPKIT_CALL(free, total); }
OPKIT_API cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  OPKIT_CALL(attributes, pointer);
}

// Copies

OPKIT_API cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  OPKIT_CALL(to, from, size, kind);
}
OPKIT_API cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                          cudaStream_t stream = 0) {
  OPKIT_CALL(to, from, size, kind, stream);
}
OPKIT_API cudaMemcpy2D(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                       size_t height, cudaMemcpyKind kind) {
  OPKIT_CALL(to, to_pitch, from, from_pitch, width, height, kind);
}
OPKIT_API cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                            size_t width, size_t height, cudaMemcpyKind kind,
                            cudaStream_t stream = 0) {
  OPKIT_CALL(to, to_pitch, from, from_pitch, width, height, kind, stream);
}
OPKIT_API cudaMemcpy3D(const cudaMemcpy3DParms* copy) {
  cudaError_t error = cudaSuccess;
  for (size_t z = 0; z < copy->extent.depth && !error; z++) {
    auto slice = [z](const cudaPitchedPtr& memory, cudaPos at) {
      return (char*)memory.ptr + ((at.z + z) * memory.ysize + at.y) * memory.pitch + at.x;
    };
    error = cudaMemcpy2D(slice(copy->dstPtr, copy->dstPos), copy->dstPtr.pitch,
                         slice(copy->srcPtr, copy->srcPos), copy->srcPtr.pitch, copy->extent.width,
                         copy->extent.height, copy->kind);
  }
  return error;
}
OPKIT_API cudaMemcpyPeer(void* to, int to_device, const void* from, int from_device, size_t size) {
  if (to_device || from_device) return cudaErrorInvalidDevice;
  return cudaMemcpy(to, from, size, cudaMemcpyDeviceToDevice);
}
OPKIT_API cudaMemset(void* to, int byte, size_t size) { OPKIT_CALL(to, byte, size); }
OPKIT_API cudaMemsetAsync(void* to, int byte, size_t size, cudaStream_t stream = 0) {
  OPKIT_CALL(to, byte, size, stream);
}
OPKIT_API cudaMemset2D(void* to, size_t pitch, int byte, size_t width, size_t height) {
  OPKIT_CALL(to, pitch, byte, width, height);
}
OPKIT_API cudaMemset2DAsync(void* to, size_t pitch, int byte, size_t width, size_t height,
                            cudaStream_t stream = 0) {
  OPKIT_CALL(to, pitch, byte, width, height, stream);
}
OPKIT_API cudaMemset3D(cudaPitchedPtr to, int byte, cudaExtent extent) {
  cudaError_t error = cudaSuccess;
  for (size_t z = 0; z < extent.depth && !error; z++) {
    char* slice = (char*)to.ptr + z * to.ysize * to.pitch;
    error = cudaMemset2D(slice, to.pitch, byte, extent.width, extent.height);
  }
  return error;
}

// A symbol is a __device__ or __constant__ variable. The host knows it by a stand-in's address.

OPKIT_API cudaMemcpyToSymbol(const void* symbol, const void* from, size_t size, size_t offset = 0,
                             cudaMemcpyKind kind = cudaMemcpyHostToDevice) {
  OPKIT_CALL(symbol, from, size, offset, kind);
}
OPKIT_API cudaMemcpyFromSymbol(void* to, const void* symbol, size_t size, size_t offset = 0,
                               cudaMemcpyKind kind = cudaMemcpyDeviceToHost) {
  OPKIT_CALL(to, symbol, size, offset, kind);
}
OPKIT_API cudaGetSymbolAddress(void** pointer, const void* symbol) { OPKIT_CALL(pointer, symbol); }
OPKIT_API cudaGetSymbolSize(size_t* size, const void* symbol) { OPKIT_CALL(size, symbol); }
template <class T>
cudaError_t cudaMemcpyToSymbol(const T& symbol, const void* from, size_t size, size_t offset = 0,
                               cudaMemcpyKind kind = cudaMemcpyHostToDevice) {
  return cudaMemcpyToSymbol((const void*)&symbol, from, size, offset, kind);
}
template <class T>
cudaError_t cudaMemcpyFromSymbol(void* to, const T& symbol, size_t size, size_t offset = 0,
                                 cudaMemcpyKind kind = cudaMemcpyDeviceToHost) {
  return cudaMemcpyFromSymbol(to, (const void*)&symbol, size, offset, kind);
}
template <class T>
cudaError_t cudaMemcpyToSymbolAsync(const T& symbol, const void* from, size_t size,
                                    size_t offset = 0, cudaMemcpyKind kind = cudaMemcpyHostToDevice,
                                    cudaStream_t stream = 0) {
  OPKIT_CALL(&symbol, from, size, offset, kind, stream);
}
template <class T>
cudaError_t cudaMemcpyFromSymbolAsync(void* to, const T& symbol, size_t size, size_t offset = 0,
                                      cudaMemcpyKind kind = cudaMemcpyDeviceToHost,
                                      cudaStream_t stream = 0) {
  OPKIT_CALL(to, &symbol, size, offset, kind, stream);
}
template <class T> cudaError_t cudaGetSymbolAddress(void** pointer, const T& symbol) {
  return cudaGetSymbolAddress(pointer, (const void*)&symbol);
}
template <class T> cudaError_t cudaGetSymbolSize(size_t* size, const T& symbol) {
  return cudaGetSymbolSize(size, (const void*)&symbol);
}

// Streams and events. All work is done by the time its call returns, so a query is also a wait.

OPKIT_API cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return opkit_detail::call("cudaStreamCreate", stream, flags);
}
OPKIT_API cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }
OPKIT_API cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}
OPKIT_API cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least) *least = 0;
  if (greatest) *greatest = 0;
  return cudaSuccess;
}
OPKIT_API cudaStreamDestroy(cudaStream_t stream) { OPKIT_CALL(stream); }
OPKIT_API cudaStreamSynchronize(cudaStream_t stream) { OPKIT_CALL(stream); }
OPKIT_API cudaStreamQuery(cudaStream_t stream) { return cudaStreamSynchronize(stream); }
OPKIT_API cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned = 0) {
  OPKIT_CALL(stream, event);
}
OPKIT_API cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  cudaError_t error = cudaStreamSynchronize(stream);
  if (!error) function(data);
  return error;
}
OPKIT_API cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t function, void* data,
                                unsigned) {
  cudaError_t error = cudaStreamSynchronize(stream);
  if (!error) function(stream, error, data);
  return error;
}
OPKIT_API cudaEventCreate(cudaEvent_t* event, unsigned flags = 0) { OPKIT_CALL(event, flags); }
OPKIT_API cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return cudaEventCreate(event, flags);
}
OPKIT_API cudaEventDestroy(cudaEvent_t event) { OPKIT_CALL(event); }
OPKIT_API cudaEventRecord(cudaEvent_t event, cudaStream_t stream = 0) { OPKIT_CALL(event, stream); }
OPKIT_API cudaEventSynchronize(cudaEvent_t event) { OPKIT_CALL(event); }
OPKIT_API cudaEventQuery(cudaEvent_t event) { return cudaEventSynchronize(event); }
OPKIT_API cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  OPKIT_CALL(milliseconds, start, end);
}

// Kernels. The host knows one by the address of a stub that Clang writes for it.

extern "C" cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                                        size_t shared_bytes = 0, cudaStream_t stream = 0);
template <class... Ts>
cudaError_t cudaLaunchKernel(void (*kernel)(Ts...), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes = 0, cudaStream_t stream = 0) {
  return cudaLaunchKernel((const void*)kernel, grid, block, arguments, shared_bytes, stream);
}
template <class Kernel>
cudaError_t cudaLaunchCooperativeKernel(Kernel kernel, dim3 grid, dim3 block, void** arguments,
                                        size_t shared_bytes = 0, cudaStream_t stream = 0) {
  OPKIT_CALL(kernel, &grid, &block, arguments, shared_bytes, stream);
}
template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel kernel, cudaFuncAttribute attribute, int value) {
  OPKIT_CALL(kernel, attribute, value);
}
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel kernel) {
  OPKIT_CALL(attributes, kernel);
}
template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel kernel, int threads,
                                                          size_t shared_bytes) {
  OPKIT_CALL(blocks, kernel, threads, shared_bytes);
}
template <class Kernel>
cudaError_t cudaOccupancyMaxPotentialBlockSize(int* blocks, int* threads, Kernel kernel,
                                               size_t shared_bytes = 0, int most_threads = 0) {
  OPKIT_CALL(blocks, threads, kernel, shared_bytes, most_threads);
}

// Hints, which change how fast a GPU is and nothing else.

OPKIT_API cudaSetDeviceFlags(unsigned) { return cudaSuccess; }
OPKIT_API cudaDeviceSetCacheConfig(cudaFuncCache) { return cudaSuccess; }
OPKIT_API cudaDeviceGetCacheConfig(cudaFuncCache* choice) {
  return *choice = cudaFuncCachePreferNone, cudaSuccess;
}
OPKIT_API cudaDeviceSetSharedMemConfig(cudaSharedMemConfig) { return cudaSuccess; }
OPKIT_API cudaDeviceGetSharedMemConfig(cudaSharedMemConfig* banks) {
  return *banks = cudaSharedMemBankSizeFourByte, cudaSuccess;
}
template <class Kernel> cudaError_t cudaFuncSetCacheConfig(Kernel, cudaFuncCache) {
  return cudaSuccess;
}
OPKIT_API cudaMemPrefetchAsync(const void*, size_t, int, cudaStream_t stream = 0) {
  OPKIT_CALL(stream);
}
OPKIT_API cudaMemAdvise(const void*, size_t, cudaMemoryAdvise, int) { return cudaSuccess; }
OPKIT_API cudaMemPrefetchAsync(const void*, size_t, cudaMemLocation, unsigned,
                               cudaStream_t stream = 0) {
  OPKIT_CALL(stream);
}
OPKIT_API cudaMemAdvise(const void*, size_t, cudaMemoryAdvise, cudaMemLocation) {
  return cudaSuccess;
}
OPKIT_API cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int) { return *pool = 0, cudaSuccess; }
OPKIT_API cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return cudaSuccess; }
OPKIT_API cudaStreamAttachMemAsync(cudaStream_t, void*, size_t = 0, unsigned = 0) {
  return cudaSuccess;
}
OPKIT_API cudaProfilerStart() { return cudaSuccess; }
OPKIT_API cudaProfilerStop() { return cudaSuccess; }
