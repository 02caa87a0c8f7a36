"""A debug allocator: new memory has known contents, and guard zones on both sides."""

import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from opkit.core import blocks
from opkit.core.devices import HostMemory, Memory, as_device
from opkit.core.dtypes import Array, uint8
from opkit.core.errors import InvalidValueError
from opkit.core.locks import new_lock

_MARGIN = 256  # bytes on each side: more than the widest vector
_INTACT = b"\x5a" * _MARGIN
_swapping = new_lock()


class _Guarded:
    """Wraps a device's memory. Allocations on other threads are left as they are."""

    def __init__(self, memory: Memory, fill: int) -> None:
        self.memory = memory
        self.fill = fill
        self.thread = threading.get_ident()
        self.blocks: list[Array] = []

    def allocate(self, nbytes: int) -> object:
        if threading.get_ident() != self.thread:
            return self.memory.allocate(nbytes)
        if type(self.memory) is not HostMemory:  # its buffers are opaque, so they get no margins
            buffer = self.memory.allocate(nbytes)
            self.memory.write(buffer, np.full(nbytes, self.fill, uint8))
            return buffer
        block = np.full(nbytes + 2 * _MARGIN, _INTACT[0], uint8)
        block[_MARGIN:-_MARGIN] = self.fill
        self.blocks.append(block)
        return block[_MARGIN:-_MARGIN]

    def damage(self) -> str | None:
        for block in self.blocks:
            for side, margin in (("past the end", block[-_MARGIN:]), ("in front", block[:_MARGIN])):
                if margin.tobytes() != _INTACT:
                    size = len(block) - 2 * _MARGIN
                    return f"something wrote {side} of an allocation of {size} bytes."
        return None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.memory, name)


@blocks.block
def guarded_memory(fill: int = 65, device: str = "cpu") -> Iterator[None]:
    """Inside the block, every byte of a new tensor starts as `fill`.

    A result that changes with `fill` holds memory that nothing wrote. In host memory, new tensors
    also get margins, and leaving the block raises AssertionError if one has been written to.
    """
    if not (isinstance(fill, int) and 0 <= fill <= 255):
        raise InvalidValueError(f"'fill' must be a byte, from 0 to 255; found {fill!r}.")
    owner = as_device(device)
    with _swapping:
        if (memory := owner.memory) is None:
            raise InvalidValueError(f"'device' must hold data, which {device!r} does not.")
        inner = memory.memory if isinstance(memory, _Guarded) else memory
        owner.memory = guarded = _Guarded(inner, fill)
        try:
            yield
        finally:
            owner.memory = memory
    if damage := guarded.damage():
        raise AssertionError(damage)
