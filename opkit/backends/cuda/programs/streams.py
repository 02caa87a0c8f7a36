"""Which work the host has waited for.

The simulator does all work at once, but a GPU may still be at it until the host waits. So the host
races with that work if it touches the same pinned or managed memory. As in a race detector, the
order is kept in vector clocks. Where CUDA leaves it open whether a call waits, it is taken to.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from opkit.backends.cuda.simulator.regions import Allocation
from opkit.core.dtypes import Array

Clock: TypeAlias = dict[int, int]  # by stream, the number of its last work that comes before

DEFAULT_STREAMS = (0, 1, 2)  # null, cudaStreamLegacy and cudaStreamPerThread
_MOST_USES = 64  # as in client.cpp
_MOST_NEAR_MISSES = 1000  # each costs a call through the pipe


class Work(NamedTuple):
    """A launch or a copy."""

    stream: int
    number: int
    name: str


class Use(NamedTuple):
    """Some of the host's addresses, which the work reads or writes."""

    work: Work
    allocation: Allocation
    start: int
    size: int
    writes: bool
    bits: Array | None = None  # one for each byte, unless it uses them all

    def meets(self, start: int, size: int) -> bool:
        low, high = max(start - self.start, 0), min(start + size - self.start, self.size)
        if low >= high or self.bits is None:
            return low < high
        return bool(
            np.unpackbits(self.bits[low // 8 : high // 8 + 1])[low % 8 :][: high - low].any()
        )


def _joined(*clocks: Clock) -> Clock:
    return dict(sorted(item for clock in clocks for item in clock.items()))


class Streams:
    def __init__(self) -> None:
        self.uses: list[Use] = []  # of the work that the host has not waited for, oldest first
        self.non_blocking: set[int] = set()  # the streams that ignore the default one
        self._clocks: dict[int, Clock] = {}
        self._waited: Clock = {}
        self._count = self._near_misses = 0

    def mark(self, stream: int, *after: Clock) -> Clock:
        """All that comes before the next work of the stream, which is also to wait for `after`."""
        stream = 0 if stream == 1 else stream
        if stream == 0:
            others = self._clocks.keys() - self.non_blocking
        else:
            others = {stream} if stream in self.non_blocking else {stream, 0}
        self._clocks[stream] = _joined(*after, *(self._clocks.get(each, {}) for each in others))
        return self._clocks[stream]

    def add(self, stream: int, name: str) -> Work:
        self._count += 1
        self.mark(stream, {stream: self._count})
        return Work(stream, self._count, name)

    def note(self, use: Use) -> None:
        self.uses.append(use)
        if len(self.uses) > _MOST_USES:
            oldest = self.uses[0].work
            self.uses = [each for each in self.uses if each.work != oldest]

    def has_waited_for(self, clock: Clock) -> bool:
        return all(number <= self._waited.get(stream, 0) for stream, number in clock.items())

    def wait_for(self, clock: Clock) -> None:
        self._waited = waited = _joined(self._waited, clock)
        self.uses = [use for use in self.uses if use.work.number > waited.get(use.work.stream, 0)]

    def wait_for_all(self) -> None:
        self.wait_for(_joined(*self._clocks.values()))
        self._clocks, self._near_misses = {}, 0

    def racing_with(self, start: int, size: int, writes: bool) -> Use | None:
        """For an access of the host's. If it keeps to the gaps in a use for long, we give up."""
        for use in reversed(self.uses):
            if (writes or use.writes) and use.meets(start, size):
                return use
        self._near_misses += 1
        if self._near_misses > _MOST_NEAR_MISSES:
            self.wait_for_all()
        return None
