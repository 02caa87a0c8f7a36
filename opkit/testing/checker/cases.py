"""A test case: a call's arguments with NumPy arrays for tensors, and a memory layout for each."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import as_device
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import Array, DType
from opkit.core.layouts import dense_strides
from opkit.core.storage import allocate
from opkit.core.tensor import Tensor, strided_array

CONTIGUOUS = "contiguous"
ROOM = 4  # spare elements round a tensor that is not contiguous
OFFSETS = {"offset": ROOM, "unaligned": 1}  # the second spoils a load of several elements at once
# What the spare elements hold. They differ, so that a copy that runs on too far shows.
BETWEEN_INPUTS, ROUND_OUTPUTS = 77, 99


@dataclass(frozen=True, eq=False)
class Case:
    """Arguments by name, and the layouts of those that are not contiguous."""

    args: Mapping[str, Any]
    layouts: Mapping[str, str] = field(default_factory=dict)

    def arrays(self) -> list[tuple[str, Array]]:
        """Each tensor's values, with the name of its argument."""
        return [(name, array) for name, value in self.args.items() for array in arrays_in(value)]

    def changed(self, change: Callable[[str, Array], object]) -> "Case":
        """The same call with `change(name, array)` in place of each array."""

        def one(name: str) -> object:
            return on_arrays(lambda array: np.asarray(change(name, array)), self.args[name])

        return Case({name: one(name) for name in self.args}, self.layouts)

    def on_all(self, function: Callable[..., object], *extra: object) -> "Case":
        """The same call with `function(array, *extra)` in place of each array."""
        return self.changed(lambda _, array: function(array, *extra))

    def on_floats(self, function: Callable[..., object], *extra: object) -> "Case":
        """Likewise, for the floating arrays alone."""
        return self.changed(lambda _, a: function(a, *extra) if is_float(a) else a)

    def given(self, name: str, value: object) -> "Case":
        return Case({**self.args, name: value}, self.layouts)

    def laid_out(self, layouts: Mapping[str, str]) -> "Case":
        return Case(self.args, layouts)

    def lengths(self) -> list[int]:
        """The different lengths of its axes, the last axes' first. Equal ones vary together."""
        return list(dict.fromkeys(n for _, array in self.arrays() for n in array.shape[::-1]))

    def dtypes(self) -> frozenset[DType]:
        return frozenset(array.dtype for _, array in self.arrays())

    @property
    def size(self) -> int:
        """The number of elements in its largest tensor."""
        return max((array.size for _, array in self.arrays()), default=0)


def arrays_in(value: object) -> Iterator[Array]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from arrays_in(item)


def on_arrays(function: Callable[[Any], object], value: object, kind: type = np.ndarray) -> Any:
    """`value` with `function` applied to each array, inside lists and dicts too."""
    if isinstance(value, list):
        return [on_arrays(function, item, kind) for item in value]
    if isinstance(value, dict):
        return {key: on_arrays(function, item, kind) for key, item in value.items()}
    return function(value) if isinstance(value, kind) else value


def is_float(array: Array) -> bool:
    return array.dtype in dtypes.FLOATS


class StridedData(NamedTuple):
    """Values in flat memory, and how to find them there."""

    memory: Array
    descriptor: TensorDescriptor
    offset: int

    def tensor(self, device: str, dynamism: str = "static") -> Tensor:
        storage = allocate(as_device(device), self.memory.nbytes)
        if storage.device.memory is not None:
            storage.device.memory.write(storage.buffer, self.memory.view(np.uint8))
        return Tensor(self.descriptor, storage, self.offset, dynamism)

    def spare(self) -> Array:
        """Which elements of the memory do not belong to the tensor."""
        slots = np.ones(len(self.memory), np.int8)
        flags = TensorDescriptor("int8", self.descriptor.lens, strides=self.descriptor.strides)
        strided_array(slots, flags, self.offset)[...] = 0
        return slots.astype(bool)


def lay_out(values: Array, layout: str, filler: int) -> StridedData:
    """Lay values out. Each layout is awkward in one way, so that a failure has one cause."""
    if layout == CONTIGUOUS:
        return StridedData(values.ravel(), _descriptor(values.dtype, values.shape, None), 0)
    descriptor = _descriptor(values.dtype, values.shape, tuple(_strides(values, layout)))
    offset = OFFSETS.get(layout, -int(descriptor.lowest_offset))
    size = int(descriptor.element_space)
    size += ROOM if layout == "padded" or layout in OFFSETS else 0
    memory = np.full(size, filler).astype(values.dtype)
    strided_array(memory, descriptor, offset)[...] = values
    return StridedData(memory, descriptor, offset)


@functools.lru_cache(maxsize=256)
def _descriptor(dtype: DType, shape: tuple[int, ...], strides: Shape | None) -> TensorDescriptor:
    return TensorDescriptor(dtype, shape, strides=strides)


def _strides(values: Array, layout: str) -> list[Dim]:
    axes = list(range(values.ndim))
    orders = {"transposed": axes[::-1], "channels-last": [*axes[:1], *axes[2:], *axes[1:2]]}
    strides = list(dense_strides(values.shape, orders.get(layout, axes)))
    if layout == "expanded" and values.ndim and values.tobytes() == repeated(values).tobytes():
        return [0, *strides[1:]]
    return [stride * {"stepped": 2, "reversed": -1}.get(layout, 1) for stride in strides]


def repeated(values: Array) -> Array:
    """The first row in every row, which is what a stride of 0 can hold."""
    return np.broadcast_to(values[:1], values.shape).copy() if values.ndim else values
