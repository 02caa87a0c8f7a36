"""The simulator's memory: one file that the worker maps too, so that a launch copies nothing."""

import mmap
import os
import weakref
from collections import defaultdict

import numpy as np

from opkit.backends.cuda.devices import driver
from opkit.backends.cuda.simulator import host
from opkit.core.dtypes import Array
from opkit.core.errors import DeviceError, ErrorCode
from opkit.core.locks import new_lock

# What unwritten memory reads as on the host: a NaN at every width, and the same on every run.
UNWRITTEN = np.array([0xF7, 0x7F], np.uint8)
UNWRITTEN_WORD = 0x7FF77FF7
_SMALLEST, _FIRST_SIZE, _WORTH_RELEASING = 256, 1 << 24, 1 << 24
_CHUNK = 1 << 22  # large buffers are worked through in pieces, to need no temporaries of their size


class Heap:
    """Slots are powers of two. Pages that are never touched cost nothing, so that wastes little."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self.file = host.shared_file()
        self.close = weakref.finalize(self, self.file.close)  # at exit too; the mapping stays
        self.size = self._end = 0
        self._free: defaultdict[int, list[int]] = defaultdict(list)
        self._lock = new_lock()
        self._grow(_FIRST_SIZE)

    def _grow(self, size: int) -> None:
        try:
            self._map = host.map_file(self.file, size)
        except OSError as error:
            raise MemoryError(error) from None
        self.bytes, self.size = np.frombuffer(self._map, np.uint8), size

    def take(self, room: int) -> int:
        """The start of `2 * room` bytes: the data, then a zero for each byte that is unwritten."""
        with self._lock:
            if self._free[room]:
                return self._free[room].pop()
            step = min(room, mmap.ALLOCATIONGRANULARITY * 16)
            start = -(-self._end // step) * step
            if start + 2 * room > self.size:
                self._grow(max(2 * self.size, start + 2 * room))
            self._end = start + 2 * room
            return start

    def give_back(self, start: int, room: int, used: int) -> None:
        """It takes no lock, since the garbage collector may call it at any moment."""
        if os.getpid() != self.owner:
            return
        if room < _WORTH_RELEASING or not host.release(self._map, start, 2 * room):
            self.bytes[start + room : start + room + used] = 0
        self._free[room].append(start)


class Buffer:
    """Bytes, and for each of them whether it has been written."""

    def __init__(self, heap: Heap, nbytes: int) -> None:
        self.room = 0
        if nbytes > _WORTH_RELEASING and nbytes > host.physical_bytes():
            raise MemoryError
        room = max(_SMALLEST, 1 << (nbytes - 1).bit_length())
        self.heap, self.nbytes, self.start = heap, nbytes, heap.take(room)
        self.room = room
        self.showed_holes = False

    def __del__(self) -> None:
        if self.room:
            self.heap.give_back(self.start, self.room, self.nbytes)

    def __reduce__(self) -> tuple[object, ...]:
        return _holding, (self.read(),)

    def check_owner(self) -> None:
        """A forked child would share this memory with its parent, who may reuse it at any time."""
        if self.heap.owner != os.getpid():
            raise DeviceError(
                "a tensor on 'sim' does not survive fork(), as one on a GPU does not.\n"
                "Move it to 'cpu' first, or start processes with the 'spawn' method.",
                ErrorCode.InvalidState,
            )

    def _pieces(self, offset: int, count: int) -> list[tuple[slice, Array, Array]]:
        self.check_owner()
        data = self.heap.bytes[self.start + offset :][:count]
        written = self.heap.bytes[self.start + self.room + offset :][:count].view(bool)
        parts = [slice(at, at + _CHUNK) for at in range(0, count, _CHUNK)]
        return [(part, data[part], written[part]) for part in parts]

    def read(self, offset: int = 0, count: int | None = None) -> Array:
        """A copy, with UNWRITTEN in the holes."""
        copy = np.empty(self.nbytes if count is None else count, np.uint8)
        for part, data, written in self._pieces(offset, len(copy)):
            if written.all():
                copy[part] = data
                continue
            self.showed_holes = True
            copy[part][::2], copy[part][1::2] = UNWRITTEN
            np.copyto(copy[part], data, where=written)
        return copy

    def write(self, values: Array, offset: int = 0) -> None:
        """Set some bytes. What `read` gave for a hole is a hole again, so copies keep them."""
        if offset + len(values) > self.nbytes:
            raise DeviceError(f"cannot copy {len(values)} bytes into a buffer of {self.nbytes}.")
        for part, data, written in self._pieces(offset, len(values)):
            data[:] = values[part]
            words = len(data) // 4 * 4
            holes = data[:words].view(np.uint32) == UNWRITTEN_WORD
            if holes.any():
                # One such word alone may be a real number, unless it is where a hole just was.
                beside = np.r_[holes[1:], False] | np.r_[False, holes[:-1]]
                holes &= beside | (self.showed_holes & ~written[:words:4])
                written[:words], written[words:] = ~holes.repeat(4), True
            else:
                written[:] = True

    def copy(self, offset: int, source: "Buffer", start: int, count: int) -> None:
        """Take bytes from a buffer of the same heap. What is unwritten there is unwritten here."""
        memory = self.heap.bytes
        for mine, theirs in ((0, 0), (self.room, source.room)):
            taken = memory[source.start + theirs + start :][:count]
            memory[self.start + mine + offset :][:count] = taken


def _holding(data: Array) -> object:
    buffer = driver("sim").allocate(len(data))
    buffer.write(data)
    return buffer
