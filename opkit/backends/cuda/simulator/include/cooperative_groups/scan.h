// Scans over a tile or a coalesced group, and the operators that scans and reductions take.
#pragma once
#include "../cooperative_groups.h"
#pragma clang force_cuda_host_device begin

namespace cooperative_groups {
#define OPKIT_GROUP_OPERATOR(name, result)                                \
  template <class Item> struct name {                                     \
    OPKIT_INLINE Item operator()(Item a, Item b) const { return result; } \
  };
OPKIT_GROUP_OPERATOR(plus, a + b)
OPKIT_GROUP_OPERATOR(less, b < a ? b : a)
OPKIT_GROUP_OPERATOR(greater, a < b ? b : a)
OPKIT_GROUP_OPERATOR(bit_and, a& b)
OPKIT_GROUP_OPERATOR(bit_or, a | b)
OPKIT_GROUP_OPERATOR(bit_xor, a ^ b)

template <class Group, class Item, class Operator = plus<Item>>
OPKIT_INLINE Item inclusive_scan(const Group& group, Item item, Operator combine = {}) {
  if constexpr (__is_base_of(thread_group, Group)) {
    for (unsigned delta = 1; delta < group.size(); delta *= 2) {
      Item before = group.shfl_up(item, delta);
      if (delta <= group.thread_rank()) item = combine(item, before);
    }
  } else {  // each warp of the tile scans its own part, and then takes in the earlier warps' totals
    item = inclusive_scan(thread_block_tile<32>(0, 1), item, combine);
    opkit_tile_share(Group::size(), opkit_detail::bits_of(item));
    for (int last = group.thread_rank() / 32 * 32 - 1; last > 0; last -= 32)
      item = combine(item, opkit_detail::taken(Group::size(), last, item));
  }
  return item;
}

// The first thread gets Item{}, whatever the operator.
template <class Group, class Item, class Operator = plus<Item>>
OPKIT_INLINE Item exclusive_scan(const Group& group, Item item, Operator combine = {}) {
  item = inclusive_scan(group, item, combine);
  if constexpr (__is_base_of(thread_group, Group)) item = group.shfl_up(item, 1);
  else item = group.shfl(item, group.thread_rank() - 1);
  return group.thread_rank() ? item : Item{};
}
}  // namespace cooperative_groups

#pragma clang force_cuda_host_device end
