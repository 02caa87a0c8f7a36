"""Storage: the bytes that a tensor and all its views share."""

import mmap
import sys
from contextlib import suppress
from typing import Any

import numpy as np

from opkit.core.devices import Device, address_of
from opkit.core.dims import Dim
from opkit.core.dtypes import Array, tensor_dtype, uint8
from opkit.core.errors import AllocationError, DeviceError, ShapeError
from opkit.core.locks import cached_property

_HUGE_PAGE = 2 << 20  # reading a mapped byte may map this much around it


class Storage:
    """A device's buffer. `version` counts writes, so that autograd can notice them."""

    version = 0

    def __init__(self, device: Device, buffer: Any, nbytes: Dim, writable: bool = True) -> None:
        self.device = device
        self.buffer = buffer
        self.nbytes = nbytes
        self.writable = writable

    @cached_property
    def address(self) -> int:
        """Of the first byte, on the CPU or a GPU. Other devices' memory has none, and gives 0."""
        if isinstance(self.buffer, np.ndarray):
            return address_of(self.buffer)
        return int(self.buffer.data.ptr) if self.device.name == "cuda" else 0

    def numpy(self, dtype: object = uint8) -> Array:
        """All of it as a flat array, in memory order."""
        if self.device.memory is None:
            raise DeviceError(
                f"a tensor on {self.device.name!r} has a shape and a dtype but no data.\n"
                "Create it on 'cpu' to compute values."
            )
        dtype = tensor_dtype(dtype)
        data = self.device.memory.read(self.buffer)
        return data[: len(data) // dtype.itemsize * dtype.itemsize].view(dtype)

    def grow(self, nbytes: Dim) -> None:
        """Move to a larger buffer. Views follow, as they hold the storage and not the buffer."""
        buffer = allocate(self.device, nbytes).buffer
        if self.device.memory is not None and self.nbytes:
            self.device.memory.write(buffer, self.numpy())
        self.buffer, self.nbytes = buffer, nbytes
        vars(self).pop("address", None)

    def may_overlap(self, other: "Storage") -> bool:
        """Whether the two can share bytes. Two storages do when they borrow from one array."""
        start, other_start = self.address, other.address
        if not (start and other_start):
            return self is other
        return -other.nbytes < other_start - start < self.nbytes  # type: ignore[return-value,unused-ignore]

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.device, self.buffer, self.nbytes)

    def __repr__(self) -> str:
        return f"Storage({self.nbytes} bytes on {self.device.name!r})"


def read_only_map(storage: Storage) -> mmap.mmap | None:
    """The map of a file that holds its bytes, if there is one and it cannot be written through."""
    owner = None if storage.writable else storage.buffer
    while owner is not None and not isinstance(owner, mmap.mmap):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return owner if owner is not None and memoryview(owner).readonly else None


def release_pages(storage: Storage) -> None:
    """Give back the memory that reading a mapped file has taken. A later read maps it again."""
    if (file := read_only_map(storage)) is None or sys.platform == "win32":
        return
    offset = storage.address - address_of(np.frombuffer(file, uint8))
    start, end = max(offset // _HUGE_PAGE - 1, 0) * _HUGE_PAGE, offset + int(storage.nbytes)
    with suppress(OSError):  # as for pages that are locked in memory
        file.madvise(mmap.MADV_DONTNEED, start, end + _HUGE_PAGE - start)
        if sys.platform == "linux":  # or looking up one row of a table could map 2 MB of it
            file.madvise(mmap.MADV_NOHUGEPAGE)


def _restored(device: Device, buffer: Any, nbytes: Dim) -> Storage:
    """A copy is as writable as its own memory, whatever the original was."""
    is_read_only = isinstance(buffer, np.ndarray) and not buffer.flags.writeable
    return Storage(device, buffer, nbytes, writable=not is_read_only)


def allocate(device: Device, nbytes: Dim) -> Storage:
    """New storage, with whatever bytes the memory held before."""
    memory = device.memory
    if memory is None:
        return Storage(device, None, nbytes)
    if not isinstance(nbytes, int):
        raise ShapeError(f"cannot allocate {nbytes} bytes: symbolic lengths need device='meta'.")
    try:
        return Storage(device, memory.allocate(nbytes), nbytes)
    except AllocationError:  # the backend has said it better
        raise
    except (MemoryError, ValueError, OverflowError):
        raise AllocationError(
            f"cannot allocate {nbytes:,} bytes on {device.name!r}.\n"
            "To work out shapes without memory, use device='meta'."
        ) from None
