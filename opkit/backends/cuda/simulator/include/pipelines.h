// <cuda/pipeline>: queues of asynchronous copies, for one thread or for a block.
#pragma once
#include "barriers.h"
#pragma clang force_cuda_host_device begin

namespace cooperative_groups {
class thread_block;
}

namespace opkit_detail {
struct Stage {
  cuda::barrier<cuda::thread_scope_block> produced, consumed;
};
}  // namespace opkit_detail

namespace cuda {
enum class pipeline_role { producer, consumer };

template <thread_scope Scope> class pipeline;
template <thread_scope Scope, unsigned char Stages> class pipeline_shared_state;

// A thread's own stages are its committed groups of copies.
template <> class pipeline<thread_scope_thread> {
 public:
  OPKIT_INLINE void producer_acquire() {}
  OPKIT_INLINE void producer_commit() { opkit_commit_copies(), pending_++; }
  OPKIT_INLINE void consumer_wait() {
    if (pending_) opkit_wait_copies(--pending_);
  }
  OPKIT_INLINE void consumer_release() {}
  OPKIT_INLINE bool quit() { return true; }

  unsigned pending_;
};

OPKIT_INLINE pipeline<thread_scope_thread> make_pipeline() { return {0}; }

template <unsigned char Prior>
OPKIT_INLINE void pipeline_consumer_wait_prior(pipeline<thread_scope_thread>& queue) {
  opkit_wait_copies(queue.pending_ = Prior);
}

OPKIT_INLINE void pipeline_producer_commit(pipeline<thread_scope_thread>&,
                                           barrier<thread_scope_block>& done) {
  opkit_phased_bind(&done);
}

template <unsigned char Stages> class pipeline_shared_state<thread_scope_block, Stages> {
 public:
  opkit_detail::Stage stages_[Stages];
};

// A block's stages form a ring. Each turn of the ring is one phase of a stage's two barriers.
template <> class pipeline<thread_scope_block> {
 public:
  OPKIT_INLINE void producer_acquire() {
    stages_[head_ % count_].consumed.wait_parity(head_ / count_ % 2 == 0);
  }
  OPKIT_INLINE void producer_commit() {
    auto& produced = stages_[head_++ % count_].produced;
    opkit_phased_bind(&produced);
    produced.arrive();
  }
  OPKIT_INLINE void consumer_wait() {
    stages_[tail_ % count_].produced.wait_parity(tail_ / count_ % 2);
  }
  OPKIT_INLINE void consumer_release() { stages_[tail_++ % count_].consumed.arrive(); }

  opkit_detail::Stage* stages_;
  unsigned count_, head_, tail_;
};
}  // namespace cuda

namespace opkit_detail {
template <class Group>
OPKIT_INLINE cuda::pipeline<cuda::thread_scope_block> start_pipeline(const Group& group,
                                                                     Stage* stages, unsigned count,
                                                                     int producers, int consumers) {
  for (unsigned i = 0; group.thread_rank() == 0 && i < count; i++) {
    init(&stages[i].produced, producers);
    init(&stages[i].consumed, consumers);
  }
  group.sync();
  return {stages, count, 0, 0};
}
}  // namespace opkit_detail

namespace cuda {
template <class Group, unsigned char Stages>
OPKIT_INLINE auto make_pipeline(const Group& group,
                                pipeline_shared_state<thread_scope_block, Stages>* state) {
  return opkit_detail::start_pipeline(group, state->stages_, Stages, group.size(), group.size());
}

template <class Group, unsigned char Stages>
OPKIT_INLINE auto make_pipeline(const Group& group,
                                pipeline_shared_state<thread_scope_block, Stages>* state,
                                size_t producers) {
  return opkit_detail::start_pipeline(group, state->stages_, Stages, producers,
                                      group.size() - producers);
}

template <class Group, unsigned char Stages>
OPKIT_INLINE auto make_pipeline(const Group& group,
                                pipeline_shared_state<thread_scope_block, Stages>* state,
                                pipeline_role role) {
  static_assert(__is_same(Group, cooperative_groups::thread_block), "roles need the whole block");
  return make_pipeline(group, state, __syncthreads_count(role == pipeline_role::producer));
}

template <class Group, class Size, thread_scope Scope>
OPKIT_INLINE void memcpy_async(const Group& group, void* to, const void* from, Size size,
                               pipeline<Scope>&) {
  opkit_detail::start_copy(group, to, from, size);
}

template <class Size, thread_scope Scope>
OPKIT_INLINE void memcpy_async(void* to, const void* from, Size size, pipeline<Scope>&) {
  opkit_detail::start_copy(opkit_detail::OneThread(), to, from, size);
}
}  // namespace cuda

#pragma clang force_cuda_host_device end
