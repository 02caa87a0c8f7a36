"""Copies that rearrange elements: flips, rotations, rolls and repeats."""

import itertools

import numpy as np

from opkit.backends.launch import Buffer, Declined, Schedule
from opkit.core.conditions import known, require, wrap_axes, wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, product, replaced
from opkit.core.dtypes import Array
from opkit.core.errors import AllocationError, InvalidValueError, ShapeError
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import composite, elementwise, general, same
from opkit.kernels.aten import ConcreteDescriptor, library
from opkit.kernels.aten.indexing.gather_scatter import INDEX_DTYPES
from opkit.kernels.aten.views.slice import require_an_axis
from opkit.kernels.patterns.ordering import Order, image_order, requested_order
from opkit.kernels.typed import aten


def _flip_shape(self: TensorDescriptor, dims: list[int]) -> Shape:
    wrap_axes(dims, len(self.lens), "dims")
    return self.lens


def _flip_on_cpu(schedule: Schedule, self: Buffer, dims: list[int], out: Buffer) -> None:
    source = self
    for axis in dims if self.lens else ():
        strides = list(source.strides)
        strides[axis] *= -1
        source = source.view(self.lens, strides, (self.lens[axis] - 1) * source.strides[axis])
    elementwise.copy(schedule, source, out)


@general(
    library,
    "flip(Tensor self, int[] dims) -> Tensor",
    same(),
    _flip_shape,
    order=lambda self: requested_order(self, "preserve"),
    widens=False,
    grad={"self": lambda grad, dims: aten.flip(grad, dims)},
    optimized=_flip_on_cpu,
    tags=[Tag.data_movement],
)
def flip(self: Array, dims: list[int]) -> Array:
    return np.flip(self, tuple(dims)) if self.ndim else self


@composite(library, "flipud(Tensor self) -> Tensor", out=None, tags=[Tag.data_movement])
def flipud(self: Tensor) -> Tensor:
    require_an_axis(self.descriptor)
    return aten.flip(self, [0])


@composite(library, "fliplr(Tensor self) -> Tensor", out=None, tags=[Tag.data_movement])
def fliplr(self: Tensor) -> Tensor:
    require(self.ndim >= 2, f"'self' must have at least 2 axes, found shape {self.shape}.")
    return aten.flip(self, [1])


@composite(
    library, "rot90(Tensor self, int k=1, int[] dims=[0, 1]) -> Tensor", tags=[Tag.data_movement]
)
def rot90(self: Tensor, k: int, dims: list[int]) -> Tensor:
    """`k` quarter turns, from the first of `dims` towards the second."""
    require(len(dims) == 2, f"'dims' must name 2 axes, found {dims}.")
    a, b = wrap_axes(dims, self.ndim, "dims")
    if k % 2:
        return aten.flip(aten.transpose(self, a, b), [a if k % 4 == 1 else b])
    return aten.flip(self, dims) if k % 4 else aten.clone(self, memory_format="contiguous")


def _roll_shape(self: TensorDescriptor, shifts: list[Dim], dims: list[int]) -> Shape:
    require(
        len(shifts) == max(len(dims), 1),
        f"'shifts' needs one number for each of 'dims', or a single one with no 'dims'; "
        f"found {shifts} and {dims}.",
    )
    if not known(self.numel == 0):  # PyTorch checks no axes of an empty tensor
        for dim in dims:
            require_an_axis(self)
            wrap_axis(dim, len(self.lens), "dims")
    return self.lens


def _roll_order(self: TensorDescriptor, dims: list[int]) -> Order:
    return image_order(self) if dims else ()


def _roll_on_cpu(
    schedule: Schedule, self: Buffer, shifts: list[int], dims: list[int], out: Buffer
) -> None:
    """Rolling an axis swaps two blocks, so there is a copy for each combination of blocks."""
    source, target = self, out
    if not dims:
        source, dims = elementwise.flattened(schedule, self, self.ndim), [0]
        target = out.view([out.numel], [1])
    totals: dict[int, int] = {}
    for shift, dim in zip(shifts, dims, strict=True):
        axis = dim % source.ndim
        totals[axis] = (totals.get(axis, 0) + shift) % source.lens[axis]
    if len(totals) > 4:
        raise Declined("each rolled axis doubles the launches, and there are over four")
    for wraps in itertools.product((False, True), repeat=len(totals)):
        block, place = source, target
        for (axis, shift), wrapped in zip(totals.items(), wraps, strict=True):
            rest = source.lens[axis] - shift
            start, to, length = (rest, 0, shift) if wrapped else (0, shift, rest)
            block, place = block.narrow(axis, start, length), place.narrow(axis, to, length)
        elementwise.copy(schedule, block, place)


@general(
    library,
    "roll(Tensor self, SymInt[1] shifts, int[1] dims=[]) -> Tensor",
    same(),
    _roll_shape,
    order=_roll_order,
    widens=False,
    grad={"self": lambda grad, shifts, dims: aten.roll(grad, [-n for n in shifts], dims)},
    optimized=_roll_on_cpu,
    tags=[Tag.data_movement],
)
def roll(self: Array, shifts: list[int], dims: list[int]) -> Array:
    """With no `dims`, all the elements rotate as one row."""
    if not self.size:
        return self
    rolled = self if dims else self.ravel()
    for shift, dim in zip(shifts, dims or [0], strict=True):
        rolled = np.roll(rolled, int(shift) % rolled.shape[dim], dim)
    return rolled.reshape(self.shape)


def _tiles(shape: Shape, repeats: list[Dim]) -> list[tuple[Dim, Dim]]:
    """For each axis of the result, how many tiles it has, and the length of one."""
    return list(zip(repeats, (1,) * (len(repeats) - len(shape)) + shape, strict=True))


def _repeat_shape(self: TensorDescriptor, repeats: list[Dim]) -> Shape:
    require(
        len(repeats) >= len(self.lens),
        f"'repeats' needs a count for each axis of {self.lens}, found {repeats}.",
    )
    for count in repeats:
        require(count >= 0, f"'repeats' must not be negative, found {repeats}.")
    return tuple(count * length for count, length in _tiles(self.lens, repeats))


def _repeat_gradient(grad: Tensor, self_shape: Shape, repeats: list[Dim]) -> Tensor:
    apart = aten.reshape(grad, [dim for pair in _tiles(self_shape, repeats) for dim in pair])
    return aten.reshape(aten.sum(apart, list(range(0, apart.ndim, 2))), self_shape)


def _repeat_on_cpu(schedule: Schedule, self: Buffer, repeats: list[int], out: Buffer) -> None:
    """Split each axis of the result into (repeats, length), and broadcast the input to that."""
    source = self.expand((1,) * (len(repeats) - self.ndim) + self.lens)
    for axis in reversed(range(len(repeats))):
        source, out = source.unflatten(axis, 1), out.unflatten(axis, repeats[axis])
    elementwise.copy(schedule, source, out)


@general(
    library,
    "repeat(Tensor self, SymInt[] repeats) -> Tensor",
    same(),
    _repeat_shape,
    widens=False,
    grad={"self": _repeat_gradient},
    optimized=_repeat_on_cpu,
    tags=[Tag.data_movement],
)
def repeat(self: Array, repeats: list[int], result: ConcreteDescriptor) -> Array:
    return np.tile(self, repeats) if result.numel else np.empty(result.lens, self.dtype)


@composite(
    library, "tile(Tensor self, SymInt[] dims) -> Tensor", out=None, tags=[Tag.data_movement]
)
def tile(self: Tensor, dims: list[Dim]) -> Tensor:
    return aten.repeat(self, [*[1] * (self.ndim - len(dims)), *dims])


def _interleaved_shape(repeats: TensorDescriptor, output_size: Dim | None) -> tuple[Dim | None]:
    require(len(repeats.lens) == 1, f"'repeats' must have one axis, found shape {repeats.lens}.")
    return (0 if known(repeats.numel == 0) else output_size,)


@general(
    library,
    "repeat_interleave.Tensor(Tensor repeats, *, SymInt? output_size=None) -> Tensor",
    same(INDEX_DTYPES),
    _interleaved_shape,
    out="Tensor_out",
    grad={},
    tags=[Tag.dynamic_output_shape],
)
def repeat_interleave(repeats: Array, output_size: int | None) -> Array:
    """Each index `i`, `repeats[i]` times. `output_size` gives the length without reading data."""
    if (repeats < 0).any():
        raise InvalidValueError(f"'repeats' must not be negative, found {repeats.min()}.")
    if repeats.sum(dtype=np.float64) >= 2**59:  # summed in floats, which cannot wrap around
        raise AllocationError("'repeats' adds up to more elements than any memory holds.")
    total = int(repeats.sum())
    if repeats.size and output_size not in (None, total):
        raise ShapeError(
            f"'output_size' must be {total}, the sum of 'repeats'; found {output_size}."
        )
    return np.repeat(np.arange(len(repeats)), repeats)


def _to_interleave(self: Tensor, dim: int | None) -> tuple[Tensor, int]:
    """The tensor and its axis. With no `dim`, all the elements count as one row."""
    if dim is None:
        return aten.reshape(self, [product(self.shape)]), 0
    require_an_axis(self.descriptor)
    return self, wrap_axis(dim, self.ndim)


@composite(
    library,
    "repeat_interleave.self_int(Tensor self, SymInt repeats, int? dim=None, *,"
    " SymInt? output_size=None) -> Tensor",
    out=None,
    tags=[Tag.data_movement],
)
def interleave_evenly(
    self: Tensor, repeats: Dim, dim: int | None, output_size: Dim | None
) -> Tensor:
    self, axis = _to_interleave(self, dim)
    require(repeats >= 0, f"'repeats' must not be negative, found {repeats}.")
    length = self.shape[axis] * repeats
    if output_size is not None:
        require(output_size == length, f"'output_size' must be {length}, found {output_size}.")
    counts = replaced((1,) * self.ndim, axis, 1, repeats)
    copies = aten.repeat(aten.unsqueeze(self, axis + 1), counts)
    return aten.view(copies, replaced(self.shape, axis, length))


@composite(
    library,
    "repeat_interleave.self_Tensor(Tensor self, Tensor repeats, int? dim=None, *,"
    " SymInt? output_size=None) -> Tensor",
    out=None,
    tags=[Tag.data_movement, Tag.dynamic_output_shape],
)
def interleave(self: Tensor, repeats: Tensor, dim: int | None, output_size: Dim | None) -> Tensor:
    self, axis = _to_interleave(self, dim)
    length, count = self.shape[axis], product(repeats.shape)
    require(
        repeats.ndim <= 1 and (count == length) | (count == 1),
        f"'repeats' must hold one count, or one for each of the {length} along axis {axis}; "
        f"found shape {repeats.shape}.",
    )
    index = aten.repeat_interleave.Tensor(aten.expand(repeats, [length]), output_size=output_size)
    return aten.index_select(self, axis, index)
