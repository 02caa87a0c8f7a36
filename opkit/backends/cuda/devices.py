"""The devices "sim" and "cuda", and what each one's driver does: allocate, copy, compile, launch.

Both devices have the CUDA dispatch key. A driver is imported when its device is first used.
"""

import functools
import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from opkit.backends.faults import Dim3, KernelFault
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import DEVICES, Device, Memory
from opkit.core.dtypes import Array
from opkit.core.errors import DeviceError

_DRIVERS = {"sim": ("simulator.driver", "Simulator"), "cuda": ("cupy_driver", "CuPyDriver")}


class Pointer(NamedTuple):
    """A tensor, as a kernel gets it: the address `offset` bytes into a driver's buffer."""

    buffer: Any
    offset: int
    descriptor: TensorDescriptor  # the rest is for a driver that checks what the kernel does
    name: str
    is_const: bool
    array: tuple[str, list[int], int] | None = None  # a variable's name, shape and element size


# None is a null pointer. An array has no axes, and holds exactly the parameter's bytes.
Argument: TypeAlias = Pointer | Array | None


class Launch(NamedTuple):
    """A launch that has been checked: nothing in it is empty or over CUDA's limits."""

    grid: Dim3
    block: Dim3
    arguments: Sequence[Argument]
    shared_bytes: int
    timeout: float  # seconds that one block may take, where the driver can stop it
    keep_going: bool = False  # after a fault, where the driver can find one
    cooperative: bool = False  # all its blocks are on the card at once, and may wait for each other
    # The kernel's own arguments are followed by a pointer for each of these, in this order.
    members: Sequence[tuple[int, int]] = ()  # which struct argument holds it, and at which byte
    variable_count: int = 0  # those of the kernel's module

    @property
    def parameter_count(self) -> int:
        return len(self.arguments) - len(self.members) - self.variable_count

    def with_members(self, values: Sequence[bytes]) -> list[bytes]:
        """Of all the arguments' bytes, the kernel's own, with the addresses put in structs."""
        own = list(values[: self.parameter_count])
        for (i, at), address in zip(self.members, values[len(own) :], strict=False):
            own[i] = own[i][:at] + address + own[i][at + len(address) :]
        return own


class Program(Protocol):
    """One compiled kernel."""

    @property
    def signature(self) -> bytes:
        """The contents of the device variable `opkit_signature`; see signature.cuh."""

    @property
    def most_threads(self) -> int:
        """In a block. `__launch_bounds__` lowers it, and on a GPU so can the use of registers."""

    @property
    def static_shared_bytes(self) -> int:
        """What its `__shared__` variables take."""


class Variables(Protocol):
    """The `__device__` and `__constant__` variables of one module, on one device."""

    def compile(self, source: str, name: str) -> Program:
        """As a driver's, but the kernel uses these variables, and must be launched with them."""

    def find(self, source: str, probe: str) -> tuple[bytes, object] | None:
        """The signature of the kernel `probe`, and the buffer of the variable that it names."""

    def pointers(self) -> list[Pointer]:
        """One for each variable that has been met so far."""


class Driver(Memory, Protocol):
    """A device's memory (allocate, and copy by `read` and `write`), and a way to run kernels."""

    @property
    def most_shared_bytes(self) -> int:
        """What the card can give one block, if the kernel opts in."""

    def compile(self, source: str, name: str) -> Program:
        """The kernel `name`, which may be "scale<float, 4>", out of `sources.complete(...)`.

        Raise `sources.compile_error(...)` if the compiler refuses it.
        """

    def new_variables(self) -> Variables:
        """For a new module."""

    def launch(self, program: Any, launch: Launch) -> list[KernelFault]:
        """Run a program that `compile` gave, and return the faults that it kept going after."""


def driver(device: str) -> Driver:
    """The driver of "sim" or "cuda". One that cannot work here raises a DeviceError."""
    return _load_driver(str(device))  # the cache tells a tensor's `DeviceName` from a plain str


@functools.cache
def _load_driver(device: str) -> Driver:
    module, name = _DRIVERS[device]
    loaded: Driver = getattr(importlib.import_module(f"opkit.backends.cuda.{module}"), name)()
    return loaded


def is_available() -> bool:
    """Whether the "cuda" device works here: it needs a GPU and CuPy. "sim" always does."""
    try:
        driver("cuda")
    except DeviceError:
        return False
    return True


class DriverMemory:
    """A device's memory. It forwards to the driver, which loads on the first call."""

    def __init__(self, device: str) -> None:
        self.device = device

    def allocate(self, nbytes: int) -> object:
        return driver(self.device).allocate(nbytes)

    def read(self, buffer: object) -> Array:
        return driver(self.device).read(buffer)

    def write(self, buffer: object, data: Array) -> None:
        driver(self.device).write(buffer, data)


CUDA_DEVICES = {name: Device(name, "CUDA", DriverMemory(name)) for name in _DRIVERS}
DEVICES.update(CUDA_DEVICES)


def has_driver(device: Device) -> bool:
    """Whether it runs CUDA source. A user's own device may have the CUDA key but no driver."""
    return CUDA_DEVICES.get(device.name) is device
