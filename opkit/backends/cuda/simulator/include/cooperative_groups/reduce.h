// Reductions over a tile or a coalesced group. Every thread gets the result.
#pragma once
#include "scan.h"
#pragma clang force_cuda_host_device begin

namespace cooperative_groups {
template <unsigned Size, class Parent, class Item, class Operator>
OPKIT_INLINE Item reduce(const thread_block_tile<Size, Parent>&, Item item, Operator combine) {
  typedef opkit_detail::Tile<(Size < 32 ? Size : 32)> InWarp;
  for (unsigned bit = min(Size, 32u) / 2; bit; bit /= 2)
    item = combine(item, InWarp::shfl_xor(item, bit));
  if constexpr (Size > 32) {
    opkit_tile_share(Size, opkit_detail::bits_of(item));
    item = opkit_detail::taken(Size, 0, item);
    for (unsigned rank = 32; rank < Size; rank += 32)
      item = combine(item, opkit_detail::taken(Size, rank, item));
  }
  return item;
}

template <class Item, class Operator>
OPKIT_INLINE Item reduce(const coalesced_group& group, Item item, Operator combine) {
  return group.shfl(inclusive_scan(group, item, combine), group.size() - 1);
}
}  // namespace cooperative_groups

#pragma clang force_cuda_host_device end
