// Cooperative groups. Each operation is a barrier, a shuffle or a vote, and is checked as one.
#pragma once
#pragma clang force_cuda_host_device begin

extern "C" {
void opkit_tile_share(int, unsigned long long);
unsigned long long opkit_tile_take(int, unsigned);
void opkit_bad_tile(unsigned);
int opkit_is_cooperative();
void opkit_grid_barrier();
void opkit_refused_grid_sync();  // see diagnostics.py
}

namespace opkit_detail {
OPKIT_INLINE unsigned block_rank() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}
OPKIT_INLINE unsigned block_size() { return blockDim.x * blockDim.y * blockDim.z; }
OPKIT_INLINE unsigned rank_among(unsigned lanes) { return __popc(lanes & ((1u << lane()) - 1)); }

// `lanes` without the first `count` of them.
OPKIT_INLINE unsigned lanes_after(unsigned lanes, unsigned count) {
  for (; count && lanes; count--) lanes &= lanes - 1;
  return lanes;
}

// The bits of `votes` that belong to `lanes`, by rank.
OPKIT_INLINE unsigned by_rank(unsigned votes, unsigned lanes) {
  unsigned packed = 0;
  for (unsigned bit = 1; lanes; lanes &= lanes - 1, bit <<= 1)
    if (votes & lanes & -lanes) packed |= bit;
  return packed;
}

// A shuffle of any type, eight bytes at a time.
template <size_t Done = 0, class Item>
OPKIT_INLINE Item shuffled(unsigned lanes, Item item, int source) {
  static_assert(__is_trivially_copyable(Item), "a shuffle needs a trivially copyable type");
  static_assert(sizeof(Item) <= 32, "a group's shuffle moves 32 bytes at most");
  constexpr size_t size = sizeof(Item) - Done < 8 ? sizeof(Item) - Done : 8;
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, (char*)&item + Done, size);
  bits = opkit_shuffle(lanes, bits, source & 31);
  __builtin_memcpy((char*)&item + Done, &bits, size);
  if constexpr (Done + size < sizeof(Item)) return shuffled<Done + size>(lanes, item, source);
  else return item;
}

// What the thread of this rank last shared with its tile of several warps.
template <class Item> OPKIT_INLINE Item taken(int size, unsigned rank, Item item) {
  unsigned long long bits = opkit_tile_take(size, rank);
  __builtin_memcpy(&item, &bits, sizeof(Item));
  return item;
}
}  // namespace opkit_detail

namespace cooperative_groups {
// The block, or some lanes of a warp: which of them is known only when the kernel runs.
class thread_group {
 public:
  OPKIT_INLINE explicit thread_group(unsigned lanes) : lanes_(lanes) {}
  OPKIT_INLINE unsigned long long num_threads() const {
    return lanes_ ? __popc(lanes_) : opkit_detail::block_size();
  }
  OPKIT_INLINE unsigned long long size() const { return num_threads(); }
  OPKIT_INLINE unsigned long long thread_rank() const {
    return lanes_ ? opkit_detail::rank_among(lanes_) : opkit_detail::block_rank();
  }
  OPKIT_INLINE void sync() const { lanes_ ? __syncwarp(lanes_) : __syncthreads(); }

  unsigned lanes_;  // 0 for the block
};

class thread_block : public thread_group {
 public:
  struct arrival_token {};
  OPKIT_INLINE thread_block() : thread_group(0) {}
  static OPKIT_INLINE void sync() { __syncthreads(); }
  static OPKIT_INLINE arrival_token barrier_arrive() { return {}; }
  static OPKIT_INLINE void barrier_wait(arrival_token&&) { __syncthreads(); }
  static OPKIT_INLINE unsigned thread_rank() { return opkit_detail::block_rank(); }
  static OPKIT_INLINE unsigned num_threads() { return opkit_detail::block_size(); }
  static OPKIT_INLINE unsigned size() { return num_threads(); }
  static OPKIT_INLINE dim3 group_index() { return {blockIdx.x, blockIdx.y, blockIdx.z}; }
  static OPKIT_INLINE dim3 thread_index() { return {threadIdx.x, threadIdx.y, threadIdx.z}; }
  static OPKIT_INLINE dim3 dim_threads() { return {blockDim.x, blockDim.y, blockDim.z}; }
  static OPKIT_INLINE dim3 group_dim() { return dim_threads(); }
};

// Where a card before sm_80 keeps the barriers of large tiles. The runtime keeps them here.
template <unsigned MostThreads = 1024> struct block_tile_memory {};

OPKIT_INLINE thread_block this_thread_block() { return {}; }
template <unsigned MostThreads>
OPKIT_INLINE thread_block this_thread_block(block_tile_memory<MostThreads>&) {
  return {};
}

class grid_group {
 public:
  typedef unsigned arrival_token;
  static OPKIT_INLINE bool is_valid() { return opkit_is_cooperative(); }
  static OPKIT_INLINE void sync() { opkit_grid_barrier(), opkit_barrier(0); }
  static OPKIT_INLINE arrival_token barrier_arrive() { return opkit_refused_grid_sync(), 0; }
  static OPKIT_INLINE void barrier_wait(arrival_token&&) { opkit_refused_grid_sync(); }
  OPKIT_INLINE operator thread_group() const { return opkit_refused_grid_sync(), thread_group(0); }
  static OPKIT_INLINE unsigned long long block_rank() {
    return blockIdx.x + gridDim.x * (blockIdx.y + 1ull * gridDim.y * blockIdx.z);
  }
  static OPKIT_INLINE unsigned long long thread_rank() {
    return block_rank() * thread_block::size() + thread_block::thread_rank();
  }
  static OPKIT_INLINE unsigned long long num_blocks() {
    return 1ull * gridDim.x * gridDim.y * gridDim.z;
  }
  static OPKIT_INLINE unsigned long long num_threads() {
    return num_blocks() * thread_block::size();
  }
  static OPKIT_INLINE unsigned long long size() { return num_threads(); }
  static OPKIT_INLINE dim3 block_index() { return thread_block::group_index(); }
  static OPKIT_INLINE dim3 dim_blocks() { return {gridDim.x, gridDim.y, gridDim.z}; }
  static OPKIT_INLINE dim3 group_dim() { return dim_blocks(); }
  static OPKIT_INLINE dim3 dim_threads() {
    return {gridDim.x * blockDim.x, gridDim.y * blockDim.y, gridDim.z * blockDim.z};
  }
  static OPKIT_INLINE dim3 thread_index() {
    return {blockIdx.x * blockDim.x + threadIdx.x, blockIdx.y * blockDim.y + threadIdx.y,
            blockIdx.z * blockDim.z + threadIdx.z};
  }
};

OPKIT_INLINE grid_group this_grid() { return {}; }

// Any lanes of one warp, ranked in the order of the lanes.
class coalesced_group : public thread_group {
 public:
  OPKIT_INLINE explicit coalesced_group(unsigned lanes, unsigned rank = 0, unsigned count = 1)
      : thread_group(lanes), meta_rank_(rank), meta_size_(count) {}
  OPKIT_INLINE unsigned num_threads() const { return __popc(lanes_); }
  OPKIT_INLINE unsigned size() const { return num_threads(); }
  OPKIT_INLINE unsigned thread_rank() const { return opkit_detail::rank_among(lanes_); }
  OPKIT_INLINE unsigned meta_group_rank() const { return meta_rank_; }
  OPKIT_INLINE unsigned meta_group_size() const { return meta_size_; }
  OPKIT_INLINE void sync() const { __syncwarp(lanes_); }
  // A rank that the group does not have stands for a lane outside it, whose value is undefined.
  template <class Item> OPKIT_INLINE Item shfl(Item item, int rank) const {
    unsigned rest = opkit_detail::lanes_after(lanes_, rank & 31);
    return opkit_detail::shuffled(lanes_, item, __ffs(rest ? rest : ~lanes_) - 1);
  }
  template <class Item> OPKIT_INLINE Item shfl_up(Item item, unsigned delta) const {
    return shfl(item, thread_rank() - (delta <= thread_rank() ? delta : 0));
  }
  template <class Item> OPKIT_INLINE Item shfl_down(Item item, unsigned delta) const {
    return shfl(item, thread_rank() + (delta < size() - thread_rank() ? delta : 0));
  }
  OPKIT_INLINE int any(int predicate) const { return __any_sync(lanes_, predicate); }
  OPKIT_INLINE int all(int predicate) const { return __ballot_sync(lanes_, predicate) == lanes_; }
  OPKIT_INLINE unsigned ballot(int predicate) const {
    return opkit_detail::by_rank(__ballot_sync(lanes_, predicate), lanes_);
  }
  template <class Item> OPKIT_INLINE unsigned match_any(Item item) const {
    return opkit_detail::by_rank(__match_any_sync(lanes_, item), lanes_);
  }
  template <class Item> OPKIT_INLINE unsigned match_all(Item item, int& all_same) const {
    return opkit_detail::by_rank(__match_all_sync(lanes_, item, &all_same), lanes_);
  }

 private:
  unsigned meta_rank_, meta_size_;
};

OPKIT_INLINE coalesced_group coalesced_threads() { return coalesced_group(__activemask()); }
}  // namespace cooperative_groups

namespace opkit_detail {
// The operations of a tile that lies within one warp.
template <unsigned Size, bool = (Size <= 32)> struct Tile : cooperative_groups::thread_group {
  OPKIT_INLINE Tile() : thread_group(get_mask()) {}
  static OPKIT_INLINE unsigned get_mask() { return ~0u >> (32 - Size) << (lane() & -Size); }
  static OPKIT_INLINE void sync() { __syncwarp(get_mask()); }
  template <class Item> static OPKIT_INLINE Item shfl(Item item, int rank) {
    return shuffled(get_mask(), item, at(rank, Size));
  }
  template <class Item> static OPKIT_INLINE Item shfl_up(Item item, unsigned delta) {
    return shuffled(get_mask(), item, up(delta, Size));
  }
  template <class Item> static OPKIT_INLINE Item shfl_down(Item item, unsigned delta) {
    return shuffled(get_mask(), item, down(delta, Size));
  }
  template <class Item> static OPKIT_INLINE Item shfl_xor(Item item, unsigned bits) {
    return shuffled(get_mask(), item, across(bits, Size));
  }
  static OPKIT_INLINE int any(int predicate) { return __any_sync(get_mask(), predicate); }
  static OPKIT_INLINE int all(int predicate) {
    return __ballot_sync(get_mask(), predicate) == get_mask();
  }
  static OPKIT_INLINE unsigned ballot(int predicate) {
    return __ballot_sync(get_mask(), predicate) >> (lane() & -Size);
  }
  template <class Item> static OPKIT_INLINE unsigned match_any(Item item) {
    return __match_any_sync(get_mask(), item) >> (lane() & -Size);
  }
  template <class Item> static OPKIT_INLINE unsigned match_all(Item item, int& all_same) {
    return __match_all_sync(get_mask(), item, &all_same) >> (lane() & -Size);
  }
};

// Those of a tile of several warps.
template <unsigned Size> struct Tile<Size, false> {
  static OPKIT_INLINE void sync() { opkit_tile_share(Size, 0); }
  template <class Item> static OPKIT_INLINE Item shfl(Item item, unsigned rank) {
    opkit_tile_share(Size, bits_of(item));
    return taken(Size, rank, item);
  }
  static OPKIT_INLINE int any(int predicate) {
    opkit_tile_share(Size, __any_sync(~0u, predicate));
    int found = 0;
    for (unsigned rank = 0; rank < Size; rank += 32) found |= opkit_tile_take(Size, rank);
    return found;
  }
  static OPKIT_INLINE int all(int predicate) { return !any(!predicate); }
};
}  // namespace opkit_detail

namespace cooperative_groups {
template <unsigned Size, class Parent = void> class thread_block_tile;

template <unsigned Size> class thread_block_tile<Size, void> : public opkit_detail::Tile<Size> {
  static_assert(Size && Size <= 1024 && !(Size & (Size - 1)), "a tile's size is a power of two");

 public:
  OPKIT_INLINE thread_block_tile(unsigned rank, unsigned count)
      : meta_rank_(rank), meta_size_(count) {}
  static OPKIT_INLINE constexpr unsigned num_threads() { return Size; }
  static OPKIT_INLINE constexpr unsigned size() { return Size; }
  static OPKIT_INLINE unsigned thread_rank() { return opkit_detail::block_rank() % Size; }
  OPKIT_INLINE unsigned meta_group_rank() const { return meta_rank_; }
  OPKIT_INLINE unsigned meta_group_size() const { return meta_size_; }

 private:
  unsigned meta_rank_, meta_size_;
};

template <unsigned Size, class Parent> class thread_block_tile : public thread_block_tile<Size> {
 public:
  OPKIT_INLINE thread_block_tile(unsigned rank, unsigned count)
      : thread_block_tile<Size>(rank, count) {}
};

template <unsigned Size, class Parent>
OPKIT_INLINE thread_block_tile<Size, Parent> tiled_partition(const Parent&) {
  if constexpr (!__is_same(Parent, thread_block))
    static_assert(Size <= Parent::size(), "a tile cannot be larger than its parent");
  return {Parent::thread_rank() / Size, (Parent::size() + Size - 1) / Size};
}

OPKIT_INLINE thread_block_tile<1> this_thread() { return {0, 1}; }

OPKIT_INLINE coalesced_group tiled_partition(const coalesced_group& parent, unsigned size) {
  if (size > 32 || __popc(size) != 1) opkit_bad_tile(size);
  unsigned rank = parent.thread_rank() / size;
  unsigned rest = opkit_detail::lanes_after(parent.lanes_, rank * size);
  unsigned lanes = rest & ~opkit_detail::lanes_after(rest, size);
  return coalesced_group(lanes, rank, (parent.size() + size - 1) / size);
}

OPKIT_INLINE thread_group tiled_partition(const thread_group& parent, unsigned size) {
  unsigned in_warp = min(32u, thread_block::size() - thread_block::thread_rank() / 32 * 32);
  unsigned lanes = parent.lanes_ ? parent.lanes_ : ~0u >> (32 - in_warp);
  return thread_group(tiled_partition(coalesced_group(lanes), size).lanes_);
}

template <class Group, class Label>
OPKIT_INLINE coalesced_group labeled_partition(const Group& parent, Label label) {
  unsigned lanes = __match_any_sync(parent.lanes_, label), first = lanes & -lanes;
  unsigned leaders = __ballot_sync(parent.lanes_, first == 1u << opkit_detail::lane());
  return coalesced_group(lanes, __popc(leaders & (first - 1)), __popc(leaders));
}

template <class Group>
OPKIT_INLINE coalesced_group binary_partition(const Group& parent, bool predicate) {
  unsigned yes = __ballot_sync(parent.lanes_, predicate);
  if (yes == 0 || yes == parent.lanes_) return coalesced_group(parent.lanes_);
  return coalesced_group(predicate ? yes : parent.lanes_ & ~yes, predicate, 2);
}

template <class Group> OPKIT_INLINE void sync(const Group& group) { group.sync(); }
template <class Group> OPKIT_INLINE auto thread_rank(const Group& group) {
  return group.thread_rank();
}
template <class Group> OPKIT_INLINE auto group_size(const Group& group) { return group.size(); }

template <class Group, class Function, class... Arguments>
OPKIT_INLINE void invoke_one(const Group& group, Function&& function, Arguments&&... arguments) {
  if (group.thread_rank() == 0) function(static_cast<Arguments&&>(arguments)...);
}

template <class Group, class Function, class... Arguments>
OPKIT_INLINE auto invoke_one_broadcast(const Group& group, Function&& function,
                                       Arguments&&... arguments) {
  __remove_cvref(decltype(function(static_cast<Arguments&&>(arguments)...))) result{};
  if (group.thread_rank() == 0) result = function(static_cast<Arguments&&>(arguments)...);
  return group.shfl(result, 0);
}
}  // namespace cooperative_groups

#pragma clang force_cuda_host_device end
