"""Launches: what a call comes down to, written as data.

Once an operator knows its operands' descriptors, it is specialized: it lists the kernels to launch
in a `Schedule`, with their buffers and integer parameters. The schedule holds no memory, so it can
be printed, kept for the next call, or made part of a compiled graph's.

    %0 = float32[256, 256], %1 = float32[256, 256]
    loop[ok::exp(self)](%0, %1)
"""

import contextvars
import math
import struct
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeAlias, cast

import numpy as np

from opkit.backends.iterator import Ints
from opkit.core.conditions import known
from opkit.core.creation import from_numpy
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU, Device
from opkit.core.dims import Dim, SymDim, maximum, typical
from opkit.core.dtypes import Array, DType
from opkit.core.layouts import dense_strides
from opkit.core.locks import cached_property
from opkit.core.tensor import Tensor, host_array, new_tensor

Operand: TypeAlias = Tensor | int | float  # what a slot holds while a schedule runs
# A loaded launch. Native code on the CPU is called with the slots' words, of 8 bytes each: a
# tensor's address, or a number. Any other launch is called with the operands themselves.
Runner: TypeAlias = Callable[[Any], object]

VECTOR_BYTES = 16  # a GPU's widest load, whose address must be a multiple of it
_NUMBER_CODES = {"f": "d", "i": "q", "b": "?7x"}  # by the kind of dtype, for `struct`
# Running in a copy of this context is np.errstate(all="ignore"), at a tenth of the cost.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")


class Declined(Exception):
    """A kernel does not take this call, for the reason given. A slower one then serves it."""


class Buffer(NamedTuple):
    """A strided view of the memory in one slot of a schedule. `offset` counts elements.

    On a GPU, a Python number or a 0-dim CPU tensor lives on the host, and is passed by value.
    """

    slot: int
    dtype: DType
    lens: Ints
    strides: Ints
    offset: int = 0
    home: Literal["device", "host", "number"] = "device"
    misalignment: int = 0  # the slot's address modulo VECTOR_BYTES, where a kernel depends on it

    @property
    def descriptor(self) -> TensorDescriptor:
        return TensorDescriptor(self.dtype, self.lens, strides=self.strides)

    @property
    def ndim(self) -> int:
        return len(self.lens)

    @property
    def numel(self) -> int:
        return math.prod(self.lens)

    @property
    def is_symbolic(self) -> bool:
        """Whether a length or a stride is an expression, as it may be in a compiled graph."""
        return not all(type(number) is int for number in (*self.lens, *self.strides))

    @property
    def order(self) -> Ints:
        """The axes from outermost to innermost."""
        return tuple(sorted(range(self.ndim), key=lambda axis: -abs(typical(self.strides[axis]))))

    def broadcast_strides(self, rank: int | None = None) -> Ints:
        """Its strides when it is read at `rank`: 0 on every axis where it has one element."""
        own = tuple(0 if known(n == 1) else s for n, s in zip(self.lens, self.strides, strict=True))
        return own if rank is None else (0,) * (rank - self.ndim) + own

    def view(self, lens: Sequence[int], strides: Sequence[int], shift: int = 0) -> "Buffer":
        return self._replace(lens=tuple(lens), strides=tuple(strides), offset=self.offset + shift)

    def expand(self, lens: Sequence[int]) -> "Buffer":
        return self.view(lens, self.broadcast_strides(len(lens)))

    def narrow(self, axis: int, start: int, length: int) -> "Buffer":
        lens = list(self.lens)
        lens[axis] = length
        return self.view(lens, self.strides, start * self.strides[axis])

    def permute(self, *axes: int) -> "Buffer":
        return self.view([self.lens[a] for a in axes], [self.strides[a] for a in axes])

    def unflatten(self, axis: int, parts: int) -> "Buffer":
        """With that axis as two, of which the outer has length `parts`."""
        lens, strides = list(self.lens), list(self.strides)
        length, stride = lens[axis] // parts, strides[axis]
        lens[axis : axis + 1], strides[axis : axis + 1] = (parts, length), (length * stride, stride)
        return self.view(lens, strides)

    def flatten(self, *counts: int) -> "Buffer | None":
        """With each run of so many axes as one axis, if the strides allow that."""
        axes, lens, strides = zip(self.lens, self.strides, strict=True), [], []
        for count in counts:
            length, stride = 1, 1
            for n, s in reversed([next(axes) for _ in range(count)]):
                if n > 1 and length > 1 and not known(s == length * stride):
                    return None
                length, stride = length * n, stride if length > 1 else s
            lens.append(length)
            strides.append(stride)
        return self.view(lens, strides)

    def __repr__(self) -> str:
        return f"%{self.slot}" + f"+{self.offset}" * (not known(self.offset == 0))


@dataclass(frozen=True, repr=False)
class Launch:
    """One run of one kernel. Its arguments are buffers, numbers, and tuples of ints."""

    name: str
    arguments: tuple[object, ...]
    takes_words: ClassVar[bool] = False  # see Runner

    @property
    def buffers(self) -> list[Buffer]:
        """The memory that it reads or writes."""
        return [each for each in self.arguments if isinstance(each, Buffer)]

    def load(self, slots: Sequence[Buffer]) -> Runner:
        """Compile the kernel if need be, and return the function that runs it."""
        raise NotImplementedError

    def moved(self, move: Callable[[Buffer], Buffer]) -> Self:
        """The same launch on other memory."""
        arguments = (move(each) if isinstance(each, Buffer) else each for each in self.arguments)
        return replace(self, arguments=tuple(arguments))

    def with_numbers(self, number: Callable[[Dim], int]) -> Self:
        """The same launch at the sizes that `number` evaluates for."""
        return replace(self, arguments=_with_numbers(self.arguments, number))

    def _size(self) -> str:
        return ""

    def __repr__(self) -> str:
        shown = (_shortened(repr(each)) for each in self.arguments)
        return f"{self.name}{self._size()}({', '.join(shown)})"


def _with_numbers(item: Any, number: Callable[[Dim], int]) -> Any:
    if isinstance(item, Buffer):
        lens, strides, offset = _with_numbers((item.lens, item.strides, item.offset), number)
        return item._replace(lens=lens, strides=strides, offset=offset)
    if type(item) is tuple:
        return tuple(_with_numbers(part, number) for part in item)
    return number(item) if isinstance(item, SymDim) else item


def _shortened(text: str) -> str:
    return text if len(text) <= 40 else f"{text[:36]}...{text[-1]}"


@dataclass(frozen=True, repr=False)
class PythonLaunch(Launch):
    """A Python function, such as a check or a user's kernel. It gets a tensor for each buffer."""

    function: Callable[..., object]

    def load(self, slots: Sequence[Buffer]) -> Runner:
        function, pick = self.function, picker(self.buffers, slots)
        return lambda operands: function(*pick(operands))


@dataclass(frozen=True, repr=False)
class CheckLaunch(PythonLaunch):
    """It looks at whole operands before any kernel runs, and may raise.

    It takes every length from its tensors, so a compiled graph can use it at any size.
    """


@dataclass(frozen=True, repr=False)
class NumpyLaunch(PythonLaunch):
    """It gets a list of arrays. Overflow and NaN are results, so NumPy does not warn of them."""

    def load(self, slots: Sequence[Buffer]) -> Runner:
        function, pick = self.function, picker(self.buffers, slots)

        def run(operands: Sequence[Operand]) -> None:
            arrays = []
            for each in pick(operands):
                arrays.append(host_array(each) if type(each) is Tensor else as_array(each))
            _QUIET.copy().run(function, arrays)

        return run


def as_array(operand: Operand) -> Array:
    """A CPU tensor's own memory, or a number as a 0-dim array."""
    return host_array(operand) if isinstance(operand, Tensor) else np.asarray(operand)


def picker(
    buffers: Sequence[Buffer], slots: Sequence[Buffer]
) -> Callable[[Sequence[Operand]], Sequence[Operand]]:
    """A function from the slots' operands to a tensor, or a number, for each of `buffers`."""
    views = [None if each == slots[each.slot] else each.descriptor for each in buffers]
    if len(buffers) > 1 and not any(views):
        return itemgetter(*(each.slot for each in buffers))

    def pick(operands: Sequence[Operand]) -> list[Operand]:
        picked = []
        for buffer, view in zip(buffers, views, strict=True):
            base = operands[buffer.slot]
            if view is not None and isinstance(base, Tensor):
                base = Tensor(view, base.storage, base.offset + buffer.offset, "static")
            picked.append(base)
        return picked

    return pick


class Schedule:
    """Launches in order, and the slots that their buffers are in.

    The first slots are the operands, which the caller gives each time it runs. The others are the
    schedule's own: constants, and scratch memory that lasts for one run.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.launches: list[Launch] = []
        self.slots: list[Buffer] = []  # the whole of each
        self.constants: dict[int, Tensor] = {}  # by slot
        self.scratch_slots: dict[int, TensorDescriptor] = {}
        self._scratch_names: dict[tuple[str, DType], int] = {}

    def operand(self, like: Operand | TensorDescriptor) -> Buffer:
        """Add a slot for operands such as this one. They come before all other slots."""
        if isinstance(like, int | float):
            return self._slot(np.asarray(like).dtype, (), (), "number")
        descriptor = like.descriptor if isinstance(like, Tensor) else like
        lens, strides = cast(Ints, descriptor.lens), cast(Ints, descriptor.strides)
        if not isinstance(like, Tensor) or self.device is CPU:
            return self._slot(descriptor.dtype, lens, strides)
        if like.storage.device is not self.device:
            return self._slot(descriptor.dtype, lens, strides, "host")
        return self._slot(descriptor.dtype, lens, strides, misalignment=misalignment(like))

    def constant(self, value: Array | Tensor) -> Buffer:
        """Add a slot for a CPU tensor that never changes, such as the number to fill with."""
        tensor = value if isinstance(value, Tensor) else from_numpy(np.asarray(value))
        buffer = self.operand(tensor)
        self.constants[buffer.slot] = tensor
        return buffer

    def scratch(
        self, dtype: DType, lens: Ints, order: Ints | None = None, name: str = ""
    ) -> Buffer:
        """Dense memory for one run. The same name gives the same memory, still in the cache."""
        slot = self._scratch_names.get((name, dtype)) if name else None
        if slot is None:
            slot = self._scratch_names[name, dtype] = self._slot(dtype, (0,), (1,)).slot
        length = cast(int, maximum(math.prod(lens), self.slots[slot].numel))
        whole = self.slots[slot].view((length,), (1,))
        self.slots[slot], self.scratch_slots[slot] = whole, whole.descriptor
        return whole.view(lens, cast(Ints, dense_strides(lens, order)))

    def _slot(
        self,
        dtype: DType,
        lens: Ints,
        strides: Ints,
        home: Literal["device", "host", "number"] = "device",
        misalignment: int = 0,
    ) -> Buffer:
        self.slots.append(Buffer(len(self.slots), dtype, lens, strides, 0, home, misalignment))
        return self.slots[-1]

    def add(self, launch: Launch) -> None:
        """Put a launch after those that are there."""
        self.launches.append(launch)

    def call(self, name: str, function: Callable[..., object], *buffers: Buffer) -> None:
        """Add a launch of a Python function."""
        self.add(PythonLaunch(name, buffers, function))

    def extend(self, other: "Schedule", operands: Sequence[Buffer]) -> None:
        """Add the launches of `other`, as they are when it runs on these buffers."""
        homes: dict[int, Buffer] = dict(enumerate(operands))
        homes |= {slot: self.constant(tensor) for slot, tensor in other.constants.items()}
        for slot in other.scratch_slots:
            homes[slot] = self.scratch(other.slots[slot].dtype, other.slots[slot].lens)
        self.launches += [launch.moved(lambda b: _within(b, homes)) for launch in other.launches]

    @cached_property
    def run(self) -> Runner:
        """The function of the operands that runs every launch.

        All are compiled first, so a compile error leaves `out` alone.
        """
        runners = [(launch.load(self.slots), launch.takes_words) for launch in self.launches]
        own = [each for _, each in sorted((self.constants | self.scratch_slots).items())]
        needs_words = any(launch.takes_words for launch in self.launches)
        codes = (_NUMBER_CODES[x.dtype.kind] if x.home == "number" else "q" for x in self.slots)
        pack, device = struct.Struct("=" + "".join(codes)).pack, self.device

        def run(given: Sequence[Operand]) -> None:
            operands = [*given]
            for each in own:
                operands.append(each if isinstance(each, Tensor) else new_tensor(each, device))
            words = pack(*_words(operands)) if needs_words else None
            for runner, takes_words in runners:
                runner(words if takes_words else operands)

        if own or len(runners) != 1:
            return run
        only = runners[0][0]  # as for most calls, which so need no loop
        return (lambda operands: only(pack(*_words(operands)))) if needs_words else only

    def lines(self) -> Iterator[str]:
        """The launches as text, after a line for the slots that they use."""
        kinds = dict.fromkeys(self.constants, "constant ") | dict.fromkeys(
            self.scratch_slots, "scratch "
        )
        slots = (f"{x} = {kinds.get(x.slot, '')}{x.dtype}{list(x.lens)}" for x in self.slots)
        yield ", ".join(slots)
        yield from map(repr, self.launches)

    def __repr__(self) -> str:
        return "\n".join(self.lines())


def _within(buffer: Buffer, homes: Mapping[int, Buffer]) -> Buffer:
    home = homes[buffer.slot]
    return buffer._replace(slot=home.slot, offset=home.offset + buffer.offset, home=home.home)


def word(tensor: Tensor) -> int:
    """What native code is told of a tensor: the address of its first element."""
    return tensor.storage.address + int(tensor.offset) * tensor.dtype.itemsize


def _words(operands: Sequence[Operand]) -> list[int | float]:
    words: list[int | float] = []
    for each in operands:  # in CPython 3.11, a plain loop is quicker than a comprehension
        if isinstance(each, Tensor):
            words.append(word(each) if each.offset else each.storage.address)
        else:
            words.append(each)
    return words


def misalignment(tensor: Tensor) -> int:
    """How far its first element lies past an address from which a GPU can load a whole vector."""
    return word(tensor) % VECTOR_BYTES


class _Hooks(threading.local):
    after_launch: tuple[Callable[[object], None], ...] = ()


_hooks = _Hooks()


@contextmanager
def launch_hook(hook: Callable[[object], None]) -> Iterator[None]:
    """Inside the block, `hook` gets each `cpu.Kernel` or `cuda.Kernel` that this thread has run."""
    outer = _hooks.after_launch
    _hooks.after_launch = (*outer, hook)
    try:
        yield
    finally:
        _hooks.after_launch = outer


def call_launch_hooks(kernel: object) -> None:
    for hook in _hooks.after_launch:
        hook(kernel)
