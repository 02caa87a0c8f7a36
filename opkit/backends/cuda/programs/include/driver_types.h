// The runtime API's types and constants, with CUDA's numbers.
#pragma once
#define __DRIVER_TYPES_H__
#include <limits.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#ifndef __CUDACC__  // a .cpp file, where CUDA's qualifiers mean nothing
#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define OPKIT_INLINE inline
#endif
#include "../../simulator/include/vectors.h"

// Linux has these in <sys/types.h>, so programs that were written there count on them.
typedef unsigned int uint;
typedef unsigned short ushort;

#define CUDART_VERSION 12000
#define CUDA_VERSION 12000
#define CUDART_CB
#define CUDARTAPI

// The name, the number, and what cudaGetErrorString gives.
#define OPKIT_ERRORS(X)                                                                           \
  X(cudaSuccess, 0, "no error")                                                                   \
  X(cudaErrorInvalidValue, 1, "invalid argument")                                                 \
  X(cudaErrorMemoryAllocation, 2, "out of memory")                                                \
  X(cudaErrorInitializationError, 3, "initialization error")                                      \
  X(cudaErrorCudartUnloading, 4, "driver shutting down")                                          \
  X(cudaErrorInvalidConfiguration, 9, "invalid configuration argument")                           \
  X(cudaErrorInvalidPitchValue, 12, "invalid pitch argument")                                     \
  X(cudaErrorInvalidSymbol, 13, "invalid device symbol")                                          \
  X(cudaErrorInvalidHostPointer, 16, "invalid host pointer")                                      \
  X(cudaErrorInvalidDevicePointer, 17, "invalid device pointer")                                  \
  X(cudaErrorInvalidMemcpyDirection, 21, "invalid copy direction for memcpy")                     \
  X(cudaErrorInsufficientDriver, 35,                                                              \
    "CUDA driver version is insufficient for CUDA runtime version")                               \
  X(cudaErrorDevicesUnavailable, 46, "CUDA-capable device(s) is/are busy or unavailable")         \
  X(cudaErrorMissingConfiguration, 52, "__global__ function call is not configured")              \
  X(cudaErrorInvalidDeviceFunction, 98, "invalid device function")                                \
  X(cudaErrorNoDevice, 100, "no CUDA-capable device is detected")                                 \
  X(cudaErrorInvalidDevice, 101, "invalid device ordinal")                                        \
  X(cudaErrorNoKernelImageForDevice, 209,                                                         \
    "no kernel image is available for execution on the device")                                   \
  X(cudaErrorECCUncorrectable, 214, "uncorrectable ECC error encountered")                        \
  X(cudaErrorInvalidResourceHandle, 400, "invalid resource handle")                               \
  X(cudaErrorNotReady, 600, "device not ready")                                                   \
  X(cudaErrorIllegalAddress, 700, "an illegal memory access was encountered")                     \
  X(cudaErrorLaunchOutOfResources, 701, "too many resources requested for launch")                \
  X(cudaErrorLaunchTimeout, 702, "the launch timed out and was terminated")                       \
  X(cudaErrorPeerAccessAlreadyEnabled, 704, "peer access is already enabled")                     \
  X(cudaErrorAssert, 710, "device-side assert triggered")                                         \
  X(cudaErrorHostMemoryAlreadyRegistered, 712,                                                    \
    "part or all of the requested memory range is already mapped")                                \
  X(cudaErrorHostMemoryNotRegistered, 713,                                                        \
    "pointer does not correspond to a registered memory region")                                  \
  X(cudaErrorIllegalInstruction, 715, "an illegal instruction was encountered")                   \
  X(cudaErrorMisalignedAddress, 716, "misaligned address")                                        \
  X(cudaErrorLaunchFailure, 719, "unspecified launch failure")                                    \
  X(cudaErrorCooperativeLaunchTooLarge, 720, "too many blocks in cooperative launch")             \
  X(cudaErrorNotSupported, 801, "operation not supported")                                        \
  X(cudaErrorUnknown, 999, "unknown error")
#define OPKIT_ENUMERATOR(name, number, ...) name = number,
typedef enum cudaError { OPKIT_ERRORS(OPKIT_ENUMERATOR) } cudaError_t;

// The attribute, its number, and the member of cudaDeviceProp that holds the same.
#define OPKIT_ATTRIBUTES(X)                                                            \
  X(cudaDevAttrMaxThreadsPerBlock, 1, maxThreadsPerBlock)                              \
  X(cudaDevAttrMaxBlockDimX, 2, maxThreadsDim[0])                                      \
  X(cudaDevAttrMaxBlockDimY, 3, maxThreadsDim[1])                                      \
  X(cudaDevAttrMaxBlockDimZ, 4, maxThreadsDim[2])                                      \
  X(cudaDevAttrMaxGridDimX, 5, maxGridSize[0])                                         \
  X(cudaDevAttrMaxGridDimY, 6, maxGridSize[1])                                         \
  X(cudaDevAttrMaxGridDimZ, 7, maxGridSize[2])                                         \
  X(cudaDevAttrMaxSharedMemoryPerBlock, 8, sharedMemPerBlock)                          \
  X(cudaDevAttrTotalConstantMemory, 9, totalConstMem)                                  \
  X(cudaDevAttrWarpSize, 10, warpSize)                                                 \
  X(cudaDevAttrMaxPitch, 11, memPitch)                                                 \
  X(cudaDevAttrMaxRegistersPerBlock, 12, regsPerBlock)                                 \
  X(cudaDevAttrClockRate, 13, clockRate)                                               \
  X(cudaDevAttrTextureAlignment, 14, textureAlignment)                                 \
  X(cudaDevAttrGpuOverlap, 15, deviceOverlap)                                          \
  X(cudaDevAttrMultiProcessorCount, 16, multiProcessorCount)                           \
  X(cudaDevAttrKernelExecTimeout, 17, kernelExecTimeoutEnabled)                        \
  X(cudaDevAttrIntegrated, 18, integrated)                                             \
  X(cudaDevAttrCanMapHostMemory, 19, canMapHostMemory)                                 \
  X(cudaDevAttrComputeMode, 20, computeMode)                                           \
  X(cudaDevAttrConcurrentKernels, 31, concurrentKernels)                               \
  X(cudaDevAttrEccEnabled, 32, ECCEnabled)                                             \
  X(cudaDevAttrPciBusId, 33, pciBusID)                                                 \
  X(cudaDevAttrPciDeviceId, 34, pciDeviceID)                                           \
  X(cudaDevAttrTccDriver, 35, tccDriver)                                               \
  X(cudaDevAttrMemoryClockRate, 36, memoryClockRate)                                   \
  X(cudaDevAttrGlobalMemoryBusWidth, 37, memoryBusWidth)                               \
  X(cudaDevAttrL2CacheSize, 38, l2CacheSize)                                           \
  X(cudaDevAttrMaxThreadsPerMultiProcessor, 39, maxThreadsPerMultiProcessor)           \
  X(cudaDevAttrAsyncEngineCount, 40, asyncEngineCount)                                 \
  X(cudaDevAttrUnifiedAddressing, 41, unifiedAddressing)                               \
  X(cudaDevAttrPciDomainId, 50, pciDomainID)                                           \
  X(cudaDevAttrComputeCapabilityMajor, 75, major)                                      \
  X(cudaDevAttrComputeCapabilityMinor, 76, minor)                                      \
  X(cudaDevAttrStreamPrioritiesSupported, 78, streamPrioritiesSupported)               \
  X(cudaDevAttrMaxSharedMemoryPerMultiprocessor, 81, sharedMemPerMultiprocessor)       \
  X(cudaDevAttrMaxRegistersPerMultiprocessor, 82, regsPerMultiprocessor)               \
  X(cudaDevAttrManagedMemory, 83, managedMemory)                                       \
  X(cudaDevAttrIsMultiGpuBoard, 84, isMultiGpuBoard)                                   \
  X(cudaDevAttrPageableMemoryAccess, 88, pageableMemoryAccess)                         \
  X(cudaDevAttrConcurrentManagedAccess, 89, concurrentManagedAccess)                   \
  X(cudaDevAttrComputePreemptionSupported, 90, computePreemptionSupported)             \
  X(cudaDevAttrCooperativeLaunch, 95, cooperativeLaunch)                               \
  X(cudaDevAttrMaxSharedMemoryPerBlockOptin, 97, sharedMemPerBlockOptin)               \
  X(cudaDevAttrMaxBlocksPerMultiprocessor, 106, maxBlocksPerMultiProcessor)            \
  X(cudaDevAttrReservedSharedMemoryPerBlock, 111, reservedSharedMemPerBlock)           \
  X(cudaDevAttrMemoryPoolsSupported, 115, memoryPoolsSupported)
enum cudaDeviceAttr { OPKIT_ATTRIBUTES(OPKIT_ENUMERATOR) };

struct cudaDeviceProp {
  char name[256];
  size_t totalGlobalMem, totalConstMem, sharedMemPerBlock, sharedMemPerBlockOptin,
      sharedMemPerMultiprocessor, reservedSharedMemPerBlock, memPitch, textureAlignment;
  int major, minor, multiProcessorCount, warpSize, maxThreadsPerBlock, maxThreadsDim[3],
      maxGridSize[3], maxThreadsPerMultiProcessor, maxBlocksPerMultiProcessor, regsPerBlock,
      regsPerMultiprocessor, clockRate, memoryClockRate, memoryBusWidth, l2CacheSize, deviceOverlap,
      asyncEngineCount, concurrentKernels, kernelExecTimeoutEnabled, integrated, canMapHostMemory,
      computeMode, ECCEnabled, pciBusID, pciDeviceID, pciDomainID, tccDriver, unifiedAddressing,
      streamPrioritiesSupported, managedMemory, isMultiGpuBoard, pageableMemoryAccess,
      concurrentManagedAccess, computePreemptionSupported, cooperativeLaunch, memoryPoolsSupported;
  // Programs print these too. They are 0, since the simulator has no textures and no caches.
  size_t texturePitchAlignment, surfaceAlignment;
  int maxTexture1D, maxTexture2D[2], maxTexture3D[3], maxTexture1DLayered[2],
      maxTexture2DLayered[3], globalL1CacheSupported, localL1CacheSupported,
      persistingL2CacheMaxSize, accessPolicyMaxWindowSize;
};

enum cudaMemcpyKind {
  cudaMemcpyHostToHost,
  cudaMemcpyHostToDevice,
  cudaMemcpyDeviceToHost,
  cudaMemcpyDeviceToDevice,
  cudaMemcpyDefault,
};
enum cudaMemoryType {
  cudaMemoryTypeUnregistered,
  cudaMemoryTypeHost,
  cudaMemoryTypeDevice,
  cudaMemoryTypeManaged,
};
struct cudaPointerAttributes {
  cudaMemoryType type;
  int device;
  void *devicePointer, *hostPointer;
};
enum cudaMemoryAdvise {
  cudaMemAdviseSetReadMostly = 1,
  cudaMemAdviseUnsetReadMostly,
  cudaMemAdviseSetPreferredLocation,
  cudaMemAdviseUnsetPreferredLocation,
  cudaMemAdviseSetAccessedBy,
  cudaMemAdviseUnsetAccessedBy,
};
enum cudaMemLocationType {
  cudaMemLocationTypeInvalid,
  cudaMemLocationTypeDevice,
  cudaMemLocationTypeHost,
};
struct cudaMemLocation {
  cudaMemLocationType type;
  int id;
};
enum cudaMemPoolAttr { cudaMemPoolAttrReleaseThreshold = 4 };
struct cudaExtent {
  size_t width, height, depth;
};
struct cudaPos {
  size_t x, y, z;
};
struct cudaPitchedPtr {
  void* ptr;
  size_t pitch, xsize, ysize;
};
struct cudaMemcpy3DParms {
  void* srcArray;  // arrays are for textures, so these two stay null
  cudaPos srcPos;
  cudaPitchedPtr srcPtr;
  void* dstArray;
  cudaPos dstPos;
  cudaPitchedPtr dstPtr;
  cudaExtent extent;
  cudaMemcpyKind kind;
};
inline cudaExtent make_cudaExtent(size_t w, size_t h, size_t d) { return {w, h, d}; }
inline cudaPos make_cudaPos(size_t x, size_t y, size_t z) { return {x, y, z}; }
inline cudaPitchedPtr make_cudaPitchedPtr(void* data, size_t pitch, size_t width, size_t height) {
  return {data, pitch, width, height};
}
enum cudaComputeMode {
  cudaComputeModeDefault,
  cudaComputeModeExclusive,
  cudaComputeModeProhibited,
  cudaComputeModeExclusiveProcess,
};
enum cudaLimit { cudaLimitStackSize, cudaLimitPrintfFifoSize, cudaLimitMallocHeapSize };
enum cudaFuncCache {
  cudaFuncCachePreferNone,
  cudaFuncCachePreferShared,
  cudaFuncCachePreferL1,
  cudaFuncCachePreferEqual,
};
enum cudaSharedMemConfig {
  cudaSharedMemBankSizeDefault,
  cudaSharedMemBankSizeFourByte,
  cudaSharedMemBankSizeEightByte,
};
enum cudaFuncAttribute {
  cudaFuncAttributeMaxDynamicSharedMemorySize = 8,
  cudaFuncAttributePreferredSharedMemoryCarveout,
};
enum cudaSharedCarveout {
  cudaSharedmemCarveoutDefault = -1,
  cudaSharedmemCarveoutMaxL1 = 0,
  cudaSharedmemCarveoutMaxShared = 100,
};
struct cudaFuncAttributes {
  size_t sharedSizeBytes, constSizeBytes, localSizeBytes;
  int maxThreadsPerBlock, numRegs, ptxVersion, binaryVersion, maxDynamicSharedSizeBytes;
};

typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
typedef struct CUmemPoolHandle_st* cudaMemPool_t;
typedef void (*cudaHostFn_t)(void* data);
typedef void (*cudaStreamCallback_t)(cudaStream_t stream, cudaError_t status, void* data);

#define cudaStreamLegacy ((cudaStream_t)1)
#define cudaStreamPerThread ((cudaStream_t)2)
#define cudaStreamDefault 0
#define cudaStreamNonBlocking 1
#define cudaEventDefault 0
#define cudaEventBlockingSync 1
#define cudaEventDisableTiming 2
#define cudaHostAllocDefault 0
#define cudaHostAllocPortable 1
#define cudaHostAllocMapped 2
#define cudaHostAllocWriteCombined 4
#define cudaHostRegisterDefault 0
#define cudaHostRegisterPortable 1
#define cudaHostRegisterMapped 2
#define cudaMemAttachGlobal 1
#define cudaMemAttachHost 2
#define cudaMemAttachSingle 4
#define cudaDeviceScheduleAuto 0
#define cudaDeviceScheduleSpin 1
#define cudaDeviceScheduleYield 2
#define cudaDeviceScheduleBlockingSync 4
#define cudaDeviceBlockingSync 4
#define cudaDeviceMapHost 8
#define cudaCpuDeviceId (-1)
