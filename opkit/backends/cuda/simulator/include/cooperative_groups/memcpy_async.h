// Asynchronous copies that the threads of a group share out.
#pragma once
#include "../barriers.h"
#include "../cooperative_groups.h"
#pragma clang force_cuda_host_device begin

namespace cooperative_groups {
template <class Group, class Size>
OPKIT_INLINE void memcpy_async(const Group& group, void* to, const void* from, Size bytes) {
  opkit_detail::start_copy(group, to, from, bytes);
  opkit_commit_copies();
}

// These two sizes count elements, and the smaller is copied.
template <class Group, class Item>
OPKIT_INLINE void memcpy_async(const Group& group, Item* to, size_t room, const Item* from,
                               size_t count) {
  memcpy_async(group, to, from, (room < count ? room : count) * sizeof(Item));
}

template <unsigned Pending, class Group> OPKIT_INLINE void wait_prior(const Group& group) {
  opkit_wait_copies(Pending);
  group.sync();
}

template <class Group> OPKIT_INLINE void wait(const Group& group) { wait_prior<0>(group); }
}  // namespace cooperative_groups

#pragma clang force_cuda_host_device end
