"""Gather and scatter: reading and writing along one axis, at a tensor of indices."""

from pathlib import Path

import numpy as np

from opkit.backends.iterator import Ints, coalesce
from opkit.backends.launch import Buffer, Schedule
from opkit.backends.loop_ir import stored
from opkit.core import dtypes
from opkit.core.conditions import broadcast, known, require, wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, replaced
from opkit.core.dtypes import Array
from opkit.core.errors import IndexingError
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import DtypeRule, composite, general, same
from opkit.kernels.aten import Scalar, library
from opkit.kernels.aten.copy.copy import scalar_array
from opkit.kernels.cuda.launch import blocks_for, launch
from opkit.kernels.cuda.reduce import search
from opkit.kernels.patterns.dtype_rules import require_dtype
from opkit.kernels.patterns.gradients import zeros
from opkit.kernels.typed import aten

INDEX_DTYPES = (dtypes.int32, dtypes.int64)


def require_inside(
    index: Array, length: int, name: str, axis: int, from_the_end: bool = False
) -> None:
    """Check every index before any is used. NumPy would count a negative one from the end."""
    lowest = -length if from_the_end else 0
    if index.size and not lowest <= int(index.min()) <= int(index.max()) < length:
        place = np.argwhere((index < lowest) | (index >= length))[0].tolist()
        allowed = f"Indices run from {lowest} to {length - 1}." if length else "It has no elements."
        raise IndexingError(
            f"'{name}' holds {index[tuple(place)]}{f' at {place}' if place else ''}, which is "
            f"outside axis {axis}, of length {length}.\n{allowed}"
        )


def indexed_dtypes(index: TensorDescriptor) -> DtypeRule:
    """As in PyTorch, an index with no elements may have any dtype and any shape."""
    return same(fixed={"index": dtypes.REAL if known(index.numel == 0) else INDEX_DTYPES})


def _require_within(
    index: TensorDescriptor, other: TensorDescriptor, name: str, free: int | None = None
) -> None:
    """`index` may be shorter than `other` on any axis, and longer only on the `free` one."""
    is_empty = index.numel == 0
    lens, limits = index.lens or (1,), other.lens or (1,)
    both = f"'index' has shape {index.lens} and '{name}' {other.lens}"
    require(is_empty | (len(lens) == len(limits)), f"{both}, but their ranks must be equal.")
    for axis, (length, limit) in enumerate(zip(lens, limits, strict=False)):
        if axis != free:
            problem = f"{both}, but 'index' must not be the longer on axis {axis}."
            require(is_empty | (length <= limit), problem)


def _coordinates(shape: tuple[int, ...], dim: int, index: Array) -> tuple[Array, ...]:
    """The coordinates that `index` selects: each element's own, but its value on axis `dim`."""
    shape, index = shape or (1,), np.atleast_1d(index)
    axis = dim % len(shape)
    require_inside(index, shape[axis], "index", axis)
    coordinates: list[Array] = list(np.indices(index.shape, sparse=True))
    coordinates[axis] = index
    return tuple(coordinates)


def flat_positions(shape: tuple[int, ...], dim: int, index: Array) -> Array:
    """Those coordinates as a vector of flat positions, which fixes the order of the writes."""
    return np.ravel(np.ravel_multi_index(_coordinates(shape, dim, index), shape or (1,)))


def _gather_shape(self: TensorDescriptor, dim: int, index: TensorDescriptor) -> Shape:
    _require_within(index, self, "self", free=wrap_axis(dim, len(self.lens)))
    return index.lens


def _gather_gradient(grad: Tensor, self_shape: Shape, dim: int, index: Tensor) -> Tensor:
    return aten.scatter_add(zeros(self_shape, grad), dim, index, grad)


def check_on_cuda(schedule: Schedule, index: Buffer, length: int, name: str, axis: int) -> None:
    """Check the indices on the device. They are copied to the host only to word an error."""

    def check(found: Tensor, index: Tensor) -> None:
        if found:
            require_inside(index.numpy(), length, name, axis)

    if index.numel:
        found = search(schedule, "AnyOutside", index, index.dtype, length)
        schedule.call("check the indices", check, found, index)


def launch_gather(
    schedule: Schedule, out: Buffer, index: Buffer, steps: Ints, source: Buffer, axis: int
) -> None:
    """Launch the gather kernel. `steps` are the strides of `index` along the axes of `out`."""
    strides = list(source.broadcast_strides() or (0,))
    stride, strides[axis] = strides[axis], 0
    over = coalesce(out.lens, out.strides, steps, strides[: out.ndim])
    launch(
        *(schedule, Path(__file__).with_suffix(".cu"), "gather", *blocks_for(over.size)),
        *(out, index, source, over, stride),
        T=stored(out.dtype),
        Position=index.dtype,
    )


def _gather_on_cuda(schedule: Schedule, self: Buffer, dim: int, index: Buffer, out: Buffer) -> None:
    if index.numel:
        axis = dim % max(self.ndim, 1)
        check_on_cuda(schedule, index, (self.lens or (1,))[axis], "index", axis)
        launch_gather(schedule, out, index, index.strides, self, axis)


@general(
    library,
    "gather(Tensor self, int dim, Tensor index, *, bool sparse_grad=False) -> Tensor",
    indexed_dtypes,
    _gather_shape,
    widens=False,
    grad={"self": _gather_gradient},
    cuda=_gather_on_cuda,
    tags=[Tag.data_movement],
)
def gather(self: Array, dim: int, index: Array) -> Array:
    if not index.size:
        return np.empty(index.shape, self.dtype)
    return np.atleast_1d(self)[_coordinates(self.shape, dim, index)].reshape(index.shape)


@composite(
    library,
    "take_along_dim(Tensor self, Tensor indices, int? dim=None) -> Tensor",
    tags=[Tag.data_movement],
)
def take_along_dim(self: Tensor, indices: Tensor, dim: int | None) -> Tensor:
    """`gather`, but the other axes broadcast, and a negative index counts from the end."""
    require_dtype((dtypes.int64,), indices=indices)
    if dim is None:
        self, indices, dim = aten.flatten(self), aten.flatten(indices), 0
    require(
        self.ndim == indices.ndim,
        f"'indices' must have the rank of 'self' {self.shape}, found shape {indices.shape}.",
    )
    axis = wrap_axis(dim, self.ndim)
    shape = broadcast(replaced(self.shape, axis, 1), replaced(indices.shape, axis, 1))
    if self.ndim:
        self, indices = (aten.expand(x, replaced(shape, axis, -1)) for x in (self, indices))
        indices = aten.where(indices < 0, indices + self.shape[axis], indices)
    return aten.gather(self, axis, indices)


def scatter_shape(
    self: TensorDescriptor, dim: int, index: TensorDescriptor, src: TensorDescriptor | None = None
) -> Shape:
    _require_within(index, self, "self", free=wrap_axis(dim, len(self.lens)))
    if src is not None:
        _require_within(index, src, "src")
    return self.lens


def used_part(src: Array, index: Array) -> Array:
    """The part of `src` that has the shape of `index`, flattened."""
    return np.atleast_1d(src)[tuple(map(slice, index.shape or (1,)))].ravel()


def _src_gradient(grad: Tensor, dim: int, index: Tensor, src_shape: Shape) -> Tensor | None:
    if known(index.descriptor.numel == 0):
        return None
    return padded_to(src_shape, aten.gather(grad, dim, index))


def padded_to(src_shape: Shape, used: Tensor) -> Tensor:
    """The gradient of `src` from that of the part of it that was used."""
    used = aten.atleast_1d(used)
    pad: list[Dim] = []
    for length, full in zip(used.shape, src_shape or (1,), strict=True):
        pad = [0, full - length, *pad]
    return aten.reshape(aten.constant_pad_nd(used, pad), src_shape)


def _self_gradient(grad: Tensor, dim: int, index: Tensor) -> Tensor:
    return aten.scatter.value(grad, dim, index, 0)


@general(
    library,
    "scatter.src(Tensor self, int dim, Tensor index, Tensor src) -> Tensor",
    indexed_dtypes,
    scatter_shape,
    out="src_out",
    in_place=True,
    widens=False,
    grad={"self": _self_gradient, "src": _src_gradient},
)
def scatter(self: Array, dim: int, index: Array, src: Array) -> Array:
    """Where an index repeats, the last one wins."""
    flat = self.flatten()
    if index.size:
        flat[flat_positions(self.shape, dim, index)] = used_part(src, index)
    return flat.reshape(self.shape)


@general(
    library,
    "scatter.value(Tensor self, int dim, Tensor index, Scalar value) -> Tensor",
    indexed_dtypes,
    scatter_shape,
    out="value_out",
    in_place=True,
    widens=False,
    grad={"self": _self_gradient},
)
def scatter_value(self: Array, dim: int, index: Array, value: Scalar) -> Array:
    flat = self.flatten()
    if index.size:
        flat[flat_positions(self.shape, dim, index)] = scalar_array(value, self.dtype, "value")
    return flat.reshape(self.shape)


@general(
    library,
    "scatter_add(Tensor self, int dim, Tensor index, Tensor src) -> Tensor",
    indexed_dtypes,
    scatter_shape,
    in_place=True,
    grad={"self": lambda grad: grad, "src": _src_gradient},
)
def scatter_add(self: Array, dim: int, index: Array, src: Array) -> Array:
    flat = self.flatten()
    if index.size:  # not `flat[positions] += ...`, which adds a repeated position only once
        np.add.at(flat, flat_positions(self.shape, dim, index), used_part(src, index))
    return flat.reshape(self.shape)
