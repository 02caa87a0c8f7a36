"""What cudaGetDeviceProperties says of each card."""

import functools

from opkit.backends.cuda.cards import MULTIPROCESSORS, Card
from opkit.backends.cuda.kernel import MOST_BLOCKS, MOST_SHARED_BYTES, MOST_THREADS

# GiB of memory, MiB of L2 cache, the cores' and the memory's clocks in MHz, and the bus's width.
_CARDS = {
    75: (16, 4, 1590, 5001, 256),
    80: (40, 40, 1410, 1215, 5120),
    86: (24, 6, 1695, 9751, 384),
    89: (24, 48, 2040, 6251, 192),
    90: (80, 50, 1980, 2619, 5120),
    100: (180, 126, 1965, 3996, 7680),
    120: (32, 96, 2407, 14001, 512),
}
_YES = (
    *("deviceOverlap", "concurrentKernels", "canMapHostMemory", "unifiedAddressing"),
    *("managedMemory", "concurrentManagedAccess", "cooperativeLaunch", "asyncEngineCount"),
    "memoryPoolsSupported",
)


@functools.cache
def properties(card: Card) -> dict[str, int]:
    """By the names of cudaDeviceProp's members. The others are 0."""
    count, threads, blocks, shared, reserved = MULTIPROCESSORS[card.architecture]
    memory, cache, clock, memory_clock, bus = _CARDS[card.architecture]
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
        "sharedMemPerMultiprocessor": shared,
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
