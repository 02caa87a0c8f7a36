"""Optimized kernels that take several launches, planned once over parts of tensors to come."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.dtypes import Array, DType
from opkit.core.layouts import dense_strides
from opkit.core.tensor import Tensor, host_array, new_tensor, strided_array

Ints = tuple[int, ...]
Launch = Callable[..., object]


class Region(NamedTuple):
    """A strided view of a tensor that does not exist yet. `slot` says which one."""

    slot: int
    dtype: DType
    lens: Ints
    strides: Ints
    offset: int = 0

    @property
    def descriptor(self) -> TensorDescriptor:
        return TensorDescriptor(self.dtype, self.lens, strides=self.strides)

    @property
    def size(self) -> int:
        return math.prod(self.lens)

    @property
    def order(self) -> Ints:
        """The axes from outermost to innermost."""
        return tuple(sorted(range(len(self.lens)), key=lambda axis: -abs(self.strides[axis])))

    def view(self, lens: Sequence[int], strides: Sequence[int], shift: int = 0) -> "Region":
        return Region(self.slot, self.dtype, tuple(lens), tuple(strides), self.offset + shift)

    def narrow(self, axis: int, start: int, length: int) -> "Region":
        lens = list(self.lens)
        lens[axis] = length
        return self.view(lens, self.strides, start * self.strides[axis])

    def permute(self, *axes: int) -> "Region":
        return self.view([self.lens[a] for a in axes], [self.strides[a] for a in axes])

    def expand(self, lens: Sequence[int]) -> "Region":
        own = [0 if n == 1 else s for n, s in zip(self.lens, self.strides, strict=True)]
        return self.view(lens, [0] * (len(lens) - len(own)) + own)

    def split(self, axis: int, parts: int) -> "Region":
        """With that axis as two, of which the outer has length `parts`."""
        lens, strides = list(self.lens), list(self.strides)
        length, stride = lens[axis] // parts, strides[axis]
        lens[axis : axis + 1], strides[axis : axis + 1] = (parts, length), (length * stride, stride)
        return self.view(lens, strides)

    def joined(self, *counts: int) -> "Region | None":
        """With each run of so many axes as one, if the strides allow that."""
        axes, lens, strides = zip(self.lens, self.strides, strict=True), [], []
        for count in counts:
            length, stride = 1, 1
            for n, s in reversed([next(axes) for _ in range(count)]):
                if n > 1 and length > 1 and s != length * stride:
                    return None
                length, stride = length * n, stride if length > 1 else s
            lens.append(length)
            strides.append(stride)
        return self.view(lens, strides)

    def array_in(self) -> Callable[[Tensor], Array]:
        """A function that gives NumPy's view of this region, from the tensor in its slot."""
        descriptor, shift = self.descriptor, self.offset

        def array(base: Tensor) -> Array:
            if not shift and base.descriptor.key == descriptor.key:
                return host_array(base)
            return strided_array(base.storage.buffer, descriptor, base.offset + shift)

        return array


class Steps:
    """Launches in a row. The slots hold the call's tensors, and then constants and scratch."""

    def __init__(self, *descriptors: Any) -> None:
        self.arguments = [Region(i, d.dtype, d.lens, d.strides) for i, d in enumerate(descriptors)]
        self._own: list[Tensor | TensorDescriptor] = []
        self._named: dict[tuple[str, DType], int] = {}
        self._launches: list[tuple[Launch, list[int]]] = []

    def constant(self, value: Array) -> Region:
        """A single number, as a 0-dim tensor."""
        tensor = new_tensor(TensorDescriptor(value.dtype, ()), CPU)
        host_array(tensor)[...] = value
        self._own.append(tensor)
        return Region(len(self.arguments) + len(self._own) - 1, value.dtype, (), ())

    def scratch(self, name: str, dtype: DType, lens: Ints, order: Ints | None = None) -> Region:
        """Dense memory for one call. The same name gives the same memory, still in the cache."""
        place = self._named.setdefault((name, dtype), len(self._own))
        wanted = TensorDescriptor(dtype, (math.prod(lens),))
        if place == len(self._own):
            self._own.append(wanted)
        elif self._own[place].shape < wanted.shape:
            self._own[place] = wanted
        strides: Any = dense_strides(lens, order)
        return Region(len(self.arguments) + place, dtype, lens, strides)

    def add(self, launch: Launch, *regions: Region) -> None:
        """`launch` gets the whole tensors that the regions are in."""
        self._launches.append((launch, [region.slot for region in regions]))

    def add_over(self, launch: Launch, *regions: Region) -> None:
        """`launch` gets tensors that start where the regions do."""
        if not any(region.offset for region in regions):
            return self.add(launch, *regions)
        parts = [(region.descriptor, region.offset) for region in regions]

        def shifted(*bases: Tensor) -> None:
            pairs = zip(bases, parts, strict=True)
            launch(*[Tensor(d, x.storage, x.offset + shift, "static") for x, (d, shift) in pairs])

        return self.add(shifted, *regions)

    def finished(self) -> Launch:
        """What an operator's fitting function returns."""
        launches, own = self._launches, self._own
        if len(launches) == 1 and launches[0][1] == [*range(len(self.arguments))]:
            return launches[0][0]

        def run(*given: Tensor) -> None:
            tensors = [*given, *[x if isinstance(x, Tensor) else new_tensor(x, CPU) for x in own]]
            for launch, slots in launches:
                launch(*[tensors[slot] for slot in slots])

        return run
