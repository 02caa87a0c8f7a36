"""All that a program has allocated, and which allocation an address is in.

A device pointer names a region of the simulator, so it means nothing on the host. Pinned and
managed memory is the program's own. Once a kernel may know its address, it is copied to the
simulator before each launch and back after it, as a driver moves the pages of managed memory.
"""

import collections
from collections.abc import Iterator

import numpy as np

from opkit.backends.cuda.programs.process import Process
from opkit.backends.cuda.programs.streams import Use, Work
from opkit.backends.cuda.simulator.driver import Simulator
from opkit.backends.cuda.simulator.heap import Buffer
from opkit.backends.cuda.simulator.regions import Allocation
from opkit.backends.cuda.simulator.translate import REGION_SHIFT, address
from opkit.core.dtypes import Array

_MOST_REGIONS = 1 << 15  # a pointer with its top bit set is to a local variable
_KEPT_FREED = 256  # so many freed regions wait before their numbers are used again
MARGIN = 4096  # the unused room on each side of what client.cpp allocates


class Memory:
    def __init__(self, simulator: Simulator, process: Process, first_region: int) -> None:
        self._simulator, self._process = simulator, process
        self.regions: dict[int, Allocation] = {}  # by number, the freed ones too
        self._next_region = first_region
        self._freed: collections.deque[int] = collections.deque()
        self._on_host: dict[int, Allocation] = {}  # by address
        self._bounds: tuple[Array, Array] | None = None  # theirs, in order
        self.shared: dict[int, Allocation] = {}  # those of them that a kernel may know of
        self._copied_out: dict[range, Allocation] = {}  # where unwritten bytes may have gone

    def add(self, allocation: Allocation) -> Allocation:
        """Give it a region, unless it has one, and room. Raises MemoryError."""
        if not allocation.host:
            allocation.buffer = self._simulator.allocate(allocation.size)
        if not allocation.number:
            allocation.number = self._new_region()
        self.regions[allocation.number] = allocation
        if allocation.host:
            self._on_host[allocation.host], self._bounds = allocation, None
        return allocation

    def _new_region(self) -> int:
        if len(self._freed) > _KEPT_FREED:
            self._forget(self.regions[self._freed[0]])
            return self._freed.popleft()
        if self._next_region == _MOST_REGIONS:
            raise MemoryError
        self._next_region += 1
        return self._next_region - 1

    def free(self, allocation: Allocation, site: str) -> None:
        allocation.freed, allocation.buffer = site, None
        self._freed.append(allocation.number)
        if allocation.maker == "cudaHostRegister":
            self._forget(allocation)
        elif allocation.host:
            kept = self._process.release(allocation.host, allocation.size)
            for number in self._freed:
                if self.regions[number].host not in kept:
                    self._forget(self.regions[number])

    def _forget(self, allocation: Allocation) -> None:
        """Its addresses on the host may now be something else's."""
        if self._on_host.get(allocation.host) is allocation:
            del self._on_host[allocation.host]
            self.shared.pop(allocation.host, None)
            self._bounds = None

    def live(self) -> Iterator[Allocation]:
        """Those that a call has made, and none has freed."""
        return (each for each in self.regions.values() if not (each.freed or each.is_variable))

    def find(self, pointer: int) -> tuple[Allocation, int] | None:
        """The allocation and the offset in it. None for ordinary memory of the host's."""
        if number := pointer >> REGION_SHIFT:
            found = self.regions.get(number)
            return (found, pointer - address(number)) if found else None
        for start in self._holders(np.array([pointer], np.uint64), 0):
            return self._on_host[start], pointer - start
        return None

    def _holders(self, words: Array, beyond: int) -> list[int]:
        """The starts of the host's allocations that these point into, or just `beyond`."""
        if not self._on_host:
            return []
        if self._bounds is None:
            starts = sorted(self._on_host)
            ends = [start + self._on_host[start].size for start in starts]
            self._bounds = np.array(starts, np.uint64), np.array(ends, np.uint64)
        lows, highs = self._bounds
        words = words[(words >= lows[0]) & (words <= highs[-1])]
        places = np.searchsorted(lows, words, "right") - 1
        found: list[int] = np.unique(lows[places[words < highs[places] + beyond]]).tolist()
        return found

    def note_pointers(self, data: bytes | bytearray) -> list[Allocation]:
        """These bytes go to the device, so a kernel may know whatever they seem to point into."""
        holders = self._holders(np.frombuffer(data, np.uint64, len(data) // 8), 1)
        new = {start: self._on_host[start] for start in holders if start not in self.shared}
        self.shared |= new
        return list(new.values())

    def manage(self, variable: Allocation, stand_in: int) -> None:
        """The host's stand-in for a `__managed__` variable is that variable."""
        self._process.write(stand_in, self.read(address(variable.number), variable.size))
        variable.host, self._bounds = stand_in, None
        self._on_host[stand_in] = self.shared[stand_in] = variable

    def _place(self, pointer: int) -> tuple[Buffer | None, int]:
        """Where the bytes are between launches: in a buffer, or else at the host's address."""
        if not (found := self.find(pointer)):
            return None, pointer
        allocation, offset = found
        return (None, allocation.host + offset) if allocation.host else (allocation.buffer, offset)

    def read(self, pointer: int, size: int) -> bytearray:
        buffer, at = self._place(pointer)
        return bytearray(buffer.read(at, size).data) if buffer else self._process.read(at, size)

    def write(self, pointer: int, data: bytes | bytearray) -> None:
        buffer, at = self._place(pointer)
        if buffer:
            self.note_pointers(data)
            buffer.write(np.frombuffer(data, np.uint8), at)
        else:
            self._process.write(at, data)

    def copy(self, to: int, source: int, size: int) -> None:
        (target, at), (origin, start) = self._place(to), self._place(source)
        if target and origin:
            target.copy(at, origin, start, size)
        else:
            self.write(to, self.read(source, size))
            if origin and origin.showed_holes:
                self._copied_out.pop(range(to, to + size), None)  # so that the latest is last
                self._copied_out[range(to, to + size)] = self.regions[source >> REGION_SHIFT]

    def unwritten_source(self, pointer: int) -> Allocation | None:
        """The allocation from which a copy may have brought unwritten bytes to a host's address."""
        copies = reversed(self._copied_out.items())
        return next((source for addresses, source in copies if pointer in addresses), None)

    def move_to_device(self) -> dict[Allocation, Array]:
        """Before a launch. Returns what each allocation held."""
        moved, waiting = {}, list(self.shared.values())
        while waiting:
            if not (allocation := waiting.pop()).freed:
                data = self._process.read(allocation.host, allocation.size)
                waiting += self.note_pointers(data)
                moved[allocation] = np.frombuffer(data, np.uint8)
                allocation.buffer = allocation.buffer or self._simulator.allocate(allocation.size)
                allocation.buffer.write(moved[allocation])
        return moved

    def move_to_host(self, before: dict[Allocation, Array], launch: Work) -> list[Use]:
        """Only the part that the launch changed, since other threads may be writing to the rest."""
        uses = []
        for allocation, old in before.items():
            assert allocation.buffer
            new = allocation.buffer.read()
            if (changed := new != old).any():
                low, high = int(changed.argmax()), len(new) - int(changed[::-1].argmax())
                self._process.write(allocation.host + low, new[low:high].data)
                bits = np.packbits(changed[low:high])
                uses.append(Use(launch, allocation, allocation.host + low, high - low, True, bits))
        return uses

    def host_table(self) -> Array:
        """For `opkit.view` in translate.py: where a kernel finds each of the host's addresses."""
        words = []
        for each in self.shared.values():
            margin = MARGIN if each.maker in ("cudaMallocManaged", "cudaMallocHost") else 0
            words += [each.host - margin, each.size + 2 * margin, address(each.number, -margin)]
        return np.array([*words, 0, 0, 0], np.uint64).view(np.uint8)
