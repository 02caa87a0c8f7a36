"""What the launcher asks of a driver: allocate, copy, compile, launch."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from opkit.backends.faults import Dim3
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import Memory
from opkit.core.dtypes import Array


class Pointer(NamedTuple):
    """A tensor, as a kernel gets it: the address `offset` bytes into a driver's buffer."""

    buffer: Any
    offset: int
    descriptor: TensorDescriptor  # the rest is for a driver that checks what the kernel does
    name: str
    is_const: bool


# None is a null pointer. An array has no axes, and holds exactly the parameter's bytes.
Argument: TypeAlias = Pointer | Array | None


class Launch(NamedTuple):
    """A launch that has been checked: nothing in it is empty or over CUDA's limits."""

    grid: Dim3
    block: Dim3
    arguments: Sequence[Argument]
    shared_bytes: int
    timeout: float  # seconds that one block may take, where the driver can stop it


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


class Driver(Memory, Protocol):
    """A device's memory (allocate, and copy by `read` and `write`), and a way to run kernels."""

    def compile(self, source: str, name: str) -> Program:
        """The kernel `name`, which may be "scale<float, 4>", out of `sources.complete(...)`.

        Raise `sources.compile_error(...)` if the compiler refuses it.
        """

    def launch(self, program: Any, launch: Launch) -> None:
        """Run a program that `compile` gave."""
