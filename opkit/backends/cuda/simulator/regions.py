"""What a launch may touch: a region for each variable and each tensor argument."""

import dataclasses
import math
import struct
from collections.abc import Collection, Mapping
from typing import NamedTuple

from opkit.backends.cuda import sources
from opkit.backends.cuda.devices import Launch, Pointer
from opkit.backends.cuda.simulator.builder import Array
from opkit.backends.cuda.simulator.heap import Buffer
from opkit.backends.cuda.simulator.translate import Facts, Static, address

SPACES = ("global", "shared", "constant")  # Space in runtime/interface.h
_MOST_AXES = 8
_REGION = struct.Struct(f"{6 + 2 * _MOST_AXES}q")


@dataclasses.dataclass(eq=False)
class Allocation:
    """Memory of a whole program's. It is the same region in every launch."""

    name: str
    maker: str  # such as "cudaMalloc", or "__device__" for a variable
    made: str  # where, as "file:line"
    size: int
    host: int = 0  # its address there, if it is pinned or managed
    array: Array | None = None  # if it is a variable
    number: int = 0  # of its region
    buffer: Buffer | None = None
    freed: str = ""  # where

    @property
    def is_variable(self) -> bool:
        return self.array is not None

    def __str__(self) -> str:
        if self.is_variable:
            return f"{self.name}, a {self.maker} variable of {self.size:,} bytes"
        made = f"the {self.size:,} bytes from {self.maker} at {sources.shown(self.made)}"
        freed = f", freed at {sources.shown(self.freed)}" * bool(self.freed)
        return f"{self.name}, {made}{freed}"


class ProgramLaunch(Launch):
    """A whole program's, whose kernel may reach any allocation. Its arguments are all bytes."""

    allocations: Mapping[int, Allocation]
    views: Mapping[int, tuple[Array, int]]  # what a parameter makes of one, and from which offset
    only_read: Collection[int]
    host_pointers: dict[str, int]  # by parameter, the addresses that no kernel can reach


class Region(NamedTuple):
    """Offsets are in bytes. Element 0 is at `first`."""

    array: Array
    space: str
    store: int
    origin: int
    first: int
    low: int
    high: int
    gaps: tuple[tuple[int, int], ...] = ()  # strides and lengths, if it skips part of its span
    allocation: Allocation | None = None

    @property
    def length(self) -> int:
        """The elements from its lowest address to its highest."""
        return (self.high - self.low) // self.array.itemsize

    def packed(self) -> bytes:
        """Region in runtime/interface.h."""
        spare = [0] * (_MOST_AXES - len(self.gaps))
        strides, lengths = ([axis[i] for axis in self.gaps] + spare for i in (0, 1))
        head = self.store, self.origin, self.low, self.high, self.array.itemsize, len(self.gaps)
        return _REGION.pack(*head, *lengths, *strides)


_NONE = Region(Array("", [], 1), "global", 0, 0, 0, 0, 0)


class Layout:
    """The regions of one launch, the buffers behind them, and the arguments as bytes."""

    def __init__(self, facts: Facts, launch: Launch) -> None:
        self.regions = [_NONE]
        for static in facts.statics:
            self.regions.append(_of_static(static, len(self.regions), launch.shared_bytes))
        self._first_store = len(self.regions)
        self.buffers: dict[Buffer, bool] = {}  # and whether the kernel may write to it
        self.arguments = [
            self._add(each).to_bytes(8, "little")
            if isinstance(each, Pointer)
            else bytes(8)
            if each is None
            else each.tobytes()
            for each in launch.arguments
        ]
        if isinstance(launch, ProgramLaunch):
            self.regions += [_NONE] * (max(launch.allocations, default=0) + 1 - len(self.regions))
            for number, allocation in launch.allocations.items():
                self.regions[number] = self._of_allocation(allocation, launch)

    def _of_allocation(self, allocation: Allocation, launch: ProgramLaunch) -> Region:
        array, first = allocation.array or Array(allocation.name, [], 1), 0
        array, first = launch.views.get(allocation.number, (array, first))
        space = "constant" if allocation.maker == "__constant__" else "global"
        store = size = 0
        if allocation.buffer:
            store, size = self._first_store + len(self.buffers), allocation.size
            is_const = space == "constant" or allocation.number in launch.only_read
            self.buffers[allocation.buffer] = not is_const
        return Region(array, space, store, 0, first, 0, size, allocation=allocation)

    def _add(self, pointer: Pointer) -> int:
        buffer, descriptor, first = pointer.buffer, pointer.descriptor, pointer.offset
        buffer.check_owner()
        self.buffers[buffer] = self.buffers.get(buffer, False) or not pointer.is_const
        store = self._first_store + list(self.buffers).index(buffer)
        size, shape = descriptor.dtype.itemsize, [int(length) for length in descriptor.lens]
        low = high = first
        if math.prod(shape):
            low += int(descriptor.lowest_offset) * size
            high = low + int(descriptor.nbytes)
        strides = [int(stride) for stride in descriptor.strides]
        gaps = () if descriptor.is_contiguous or low == high else _gaps(shape, strides)
        array = Array(pointer.name, shape if descriptor.is_contiguous else [], size)
        low, high = max(low, 0), min(high, buffer.nbytes)
        self.regions.append(Region(array, "global", store, 0, first, low, high, gaps))
        return address(len(self.regions) - 1, first)


def _of_static(static: Static, number: int, dynamic_bytes: int) -> Region:
    array, size = static.array, static.size
    if static.space == "shared" and not size:
        size = dynamic_bytes
        row = array.itemsize * math.prod(array.shape[1:])
        array = array._replace(shape=[size // row, *array.shape[1:]])
    store, origin = (0, static.origin) if static.space == "shared" else (number, 0)
    return Region(array, static.space, store, origin, 0, 0, size)


def _gaps(shape: list[int], strides: list[int]) -> tuple[tuple[int, int], ...]:
    """Empty if the view is dense, or if its axes interleave: then only its span is checked."""
    axes = sorted((abs(s), n) for s, n in zip(strides, shape, strict=True) if n > 1 and s)
    span = 1
    for stride, length in axes:
        if stride < span:
            return ()
        span += stride * (length - 1)
    is_dense = span == math.prod(length for _, length in axes)
    return () if is_dense or len(axes) > _MOST_AXES else tuple(reversed(axes))
