"""Devices: a name, a dispatch key, and a way to get memory."""

import ctypes
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from opkit.core.dtypes import Array, uint8
from opkit.core.errors import DeviceError, ErrorCode, did_you_mean
from opkit.core.keys import tensor_keys

_LINE, _WORTH_ALIGNING = 64, 1 << 14  # bytes
_from_buffer: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer


class Memory(Protocol):
    """What a backend provides so that tensors can live on it. A buffer is any object."""

    def allocate(self, nbytes: int) -> Any:
        """A new buffer."""

    def read(self, buffer: Any) -> Array:
        """The buffer's bytes, as a flat uint8 array on the host."""

    def write(self, buffer: Any, data: Array) -> None:
        """Set the first bytes of the buffer to `data`."""


def address_of(memory: Array) -> int:
    """Of a flat array's first byte."""
    try:
        return ctypes.addressof(_from_buffer(memory))
    except (TypeError, ValueError):  # read-only or empty; this way takes three times as long
        return memory.ctypes.data


class HostMemory:
    """Buffers that are flat uint8 arrays. Large ones start a cache line, so no vector spans two."""

    def allocate(self, nbytes: int) -> Array:
        if nbytes < _WORTH_ALIGNING:
            return np.empty(nbytes, uint8)
        memory = np.empty(nbytes + _LINE, uint8)
        start = -address_of(memory) % _LINE
        return memory[start : start + nbytes]

    def read(self, buffer: Array) -> Array:
        return buffer

    def write(self, buffer: Array, data: Array) -> None:
        buffer[: len(data)] = data


class DeviceName(str):
    """A device as users see it: its name, with the attribute that PyTorch's code asks for."""

    __slots__ = ()

    @property
    def type(self) -> str:
        """The name itself, since there is one device of each type."""
        return str(self)


class Device:
    """Where tensors live. With no memory they have descriptors but no data."""

    def __init__(self, name: str, key: str, memory: Memory | None) -> None:
        self.name = DeviceName(name)
        self.key = key
        self.memory = memory
        self.tensor_keys = tensor_keys(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_device, (str(self.name),)  # a copied or unpickled tensor is on the same device


CPU = Device("cpu", "CPU", HostMemory())
META = Device("meta", "Meta", None)
DEVICES: dict[str, Device] = {device.name: device for device in (CPU, META)}


def as_device(name: object) -> Device:
    """The device called `name`. There is one of each kind, so "cuda:0" is "cuda"."""
    if isinstance(name, str) and name.removesuffix(":0") in DEVICES:
        return DEVICES[name.removesuffix(":0")]
    raise DeviceError(
        f"there is no device {name!r}; there are {', '.join(map(repr, DEVICES))}."
        + did_you_mean(name, DEVICES),
        ErrorCode.NotFound,
    )
