// Asynchronous copies as plain functions. runtime/copies.h does the work.
#pragma once
#pragma clang force_cuda_host_device begin

extern "C" {
void opkit_cp_async(void*, const void*, size_t, size_t, int);
void opkit_memcpy_async(void*, const void*, size_t, int, unsigned, unsigned);
void opkit_commit_copies();
void opkit_wait_copies(unsigned);
}

OPKIT_INLINE void __pipeline_memcpy_async(void* to, const void* from, size_t size,
                                          size_t zeros = 0) {
  opkit_cp_async(to, from, size, size - zeros, true);
}
OPKIT_INLINE void __pipeline_commit() { opkit_commit_copies(); }
OPKIT_INLINE void __pipeline_wait_prior(size_t pending) { opkit_wait_copies(pending); }

#pragma clang force_cuda_host_device end
