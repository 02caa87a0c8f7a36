// <cuda/barrier>: a block's cuda::barrier, and the copies that one waits for.
#pragma once
#include "cuda_pipeline_primitives.h"
#pragma clang force_cuda_host_device begin

extern "C" {
void opkit_phased_init(void*, int);
void opkit_phased_bind(const void*);
unsigned opkit_phased_arrive(const void*, int, int, int);
void opkit_phased_wait(const void*, unsigned);
}

namespace cuda {
enum thread_scope {
  thread_scope_system,
  thread_scope_device,
  thread_scope_block,
  thread_scope_thread = 10
};

// A size, with the promise that it and both addresses of the copy are multiples of `Align`.
template <size_t Align> struct aligned_size_t {
  static constexpr size_t align = Align;
  size_t value;
  OPKIT_INLINE explicit constexpr aligned_size_t(size_t size) : value(size) {}
  OPKIT_INLINE constexpr operator size_t() const { return value; }
};

template <thread_scope Scope> class barrier;

template <> class barrier<thread_scope_block> {
 public:
  typedef unsigned long long arrival_token;
  barrier() = default;
  barrier(const barrier&) = delete;
  OPKIT_INLINE barrier(ptrdiff_t expected) { opkit_phased_init(this, expected); }
  friend OPKIT_INLINE void init(barrier* fresh, ptrdiff_t expected) {
    opkit_phased_init(fresh, expected);
  }
  OPKIT_INLINE arrival_token arrive(ptrdiff_t count = 1) {
    return opkit_phased_arrive(this, count, false, false);
  }
  OPKIT_INLINE void wait(arrival_token&& phase) const { opkit_phased_wait(this, phase); }
  OPKIT_INLINE void wait_parity(bool parity) const { opkit_phased_wait(this, parity); }
  OPKIT_INLINE void arrive_and_wait() {
    opkit_phased_wait(this, opkit_phased_arrive(this, 1, true, false));
  }
  OPKIT_INLINE void arrive_and_drop() { opkit_phased_arrive(this, 1, false, true); }

 private:
  unsigned long long state_;
};
}  // namespace cuda

namespace opkit_detail {
struct OneThread {
  static OPKIT_INLINE unsigned thread_rank() { return 0; }
  static OPKIT_INLINE unsigned size() { return 1; }
};

template <class Size> struct Promised {
  enum { align = 1 };
};
template <size_t Align> struct Promised<cuda::aligned_size_t<Align>> {
  enum { align = Align };
};

template <class Group, class Size>
OPKIT_INLINE void start_copy(const Group& group, void* to, const void* from, Size size) {
  opkit_memcpy_async(to, from, size, Promised<Size>::align, group.thread_rank(), group.size());
}
}  // namespace opkit_detail

namespace cuda {
template <class Group, class Size>
OPKIT_INLINE void memcpy_async(const Group& group, void* to, const void* from, Size size,
                               barrier<thread_scope_block>& done) {
  opkit_detail::start_copy(group, to, from, size);
  opkit_phased_bind(&done);
}

template <class Size>
OPKIT_INLINE void memcpy_async(void* to, const void* from, Size size,
                               barrier<thread_scope_block>& done) {
  memcpy_async(opkit_detail::OneThread(), to, from, size, done);
}
}  // namespace cuda

#pragma clang force_cuda_host_device end
