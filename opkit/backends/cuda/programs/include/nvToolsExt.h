// NVTX's marks and ranges. They do nothing here, as on a GPU when no profiler is attached.
#pragma once

typedef unsigned long long nvtxRangeId_t;
#define NVTX_NO_PUSH_POP_TRACKING (-2)

static inline void nvtxMarkA(const char* message) {}
static inline int nvtxRangePushA(const char* message) { return NVTX_NO_PUSH_POP_TRACKING; }
static inline int nvtxRangePop(void) { return NVTX_NO_PUSH_POP_TRACKING; }
static inline nvtxRangeId_t nvtxRangeStartA(const char* message) { return 0; }
static inline void nvtxRangeEnd(nvtxRangeId_t range) {}
#define nvtxMark nvtxMarkA
#define nvtxRangePush nvtxRangePushA
#define nvtxRangeStart nvtxRangeStartA
