"""What cudaGetDeviceProperties says of each card, and how many blocks fit on a multiprocessor."""

import functools

from opkit.backends.cuda.cards import Card
from opkit.backends.cuda.kernel import MOST_BLOCKS, MOST_SHARED_BYTES, MOST_THREADS

# Multiprocessors; the threads and blocks of each; GiB of memory; MiB of L2 cache;
# the clocks of the cores and of the memory in MHz; and the width of the bus.
_CARDS = {
    75: (40, 1024, 16, 16, 4, 1590, 5001, 256),
    80: (108, 2048, 32, 40, 40, 1410, 1215, 5120),
    86: (82, 1536, 16, 24, 6, 1695, 9751, 384),
    89: (58, 1536, 24, 24, 48, 2040, 6251, 192),
    90: (132, 2048, 32, 80, 50, 1980, 2619, 5120),
    100: (148, 2048, 32, 180, 126, 1965, 3996, 7680),
    120: (170, 1536, 24, 32, 96, 2407, 14001, 512),
}
_YES = (
    *("deviceOverlap", "concurrentKernels", "canMapHostMemory", "unifiedAddressing"),
    *("managedMemory", "concurrentManagedAccess", "cooperativeLaunch", "asyncEngineCount"),
)


@functools.cache
def properties(card: Card) -> dict[str, int]:
    """By the names of cudaDeviceProp's members. The others are 0."""
    count, threads, blocks, memory, cache, clock, memory_clock, bus = _CARDS[card.architecture]
    reserved = 1024 if card.architecture >= 80 else 0
    return {
        "major": card.architecture // 10,
        "minor": card.architecture % 10,
        "multiProcessorCount": count,
        "warpSize": 32,
        "maxThreadsPerBlock": MOST_THREADS[0],
        **{f"maxThreadsDim[{axis}]": most for axis, most in enumerate(MOST_THREADS)},
        **{f"maxGridSize[{axis}]": most for axis, most in enumerate(MOST_BLOCKS)},
        "maxThreadsPerMultiProcessor": threads,
        "maxBlocksPerMultiProcessor": blocks,
        "regsPerBlock": 65536,
        "regsPerMultiprocessor": 65536,
        "sharedMemPerBlock": MOST_SHARED_BYTES,
        "sharedMemPerBlockOptin": card.most_shared_bytes,
        "sharedMemPerMultiprocessor": card.most_shared_bytes + reserved,
        "reservedSharedMemPerBlock": reserved,
        "totalGlobalMem": memory << 30,
        "totalConstMem": 65536,
        "l2CacheSize": cache << 20,
        "memPitch": 2**31 - 1,
        "textureAlignment": 512,
        "clockRate": clock * 1000,
        "memoryClockRate": memory_clock * 1000,
        "memoryBusWidth": bus,
        **dict.fromkeys(_YES, 1),
    }


def resident_blocks(card: Card, threads: int, shared_bytes: int) -> int:
    """By threads and shared memory. Registers may allow fewer, but only ptxas can count those."""
    limits = properties(card)
    unit = 128 if card.architecture >= 80 else 256  # in which shared memory is handed out
    shared = -(-(shared_bytes + limits["reservedSharedMemPerBlock"]) // unit) * unit
    return min(
        limits["maxBlocksPerMultiProcessor"],
        limits["maxThreadsPerMultiProcessor"] // 32 // -(-threads // 32),
        limits["sharedMemPerMultiprocessor"] // max(shared, 1),
    )
