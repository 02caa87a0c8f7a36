"""Operators that read a tensor's shape, or give its elements a new one."""

from collections.abc import Sequence

from opkit.core import dtypes
from opkit.core.conditions import broadcast, known, require, require_equal, wrap_axes
from opkit.core.dims import Dim, maximum, product, select
from opkit.core.errors import InvalidValueError, UndecidedError
from opkit.core.tensor import Tensor
from opkit.graph.ir.fake_tensor import partial_elements, tensor_of, unknown_length
from opkit.graph.onnx.ops.common import (
    is_meta_or_empty,
    known_ints,
    require_list,
    require_one_of,
    shape_operand,
    unknown_shape,
    zeros,
)
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten


@operator("Shape")
def shape(data: Tensor, *, device: str, start: int = 0, end: int | None = None) -> Tensor:
    lens = data.shape[start:end]
    return tensor_of(lens, (len(lens),), dtypes.int64, device)


@operator("Size")
def size(data: Tensor, *, device: str) -> Tensor:
    return tensor_of([data.descriptor.numel], (), dtypes.int64, device)


@operator("Identity")
def identity(x: Tensor) -> list[Tensor]:
    return [x]  # which may be a sequence


@operator("Reshape", since=5)
def reshape(data: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    wanted = partial_elements(require_list(shape, "shape"), "shape")
    shown = f"[{', '.join('?' if length is None else str(length) for length in wanted)}]"
    problem = f"shape {shown} cannot hold the {data.descriptor.numel} elements of {data.shape}."
    free = [axis for axis, n in enumerate(wanted) if n is not None and known(n == -1)]
    require(len(free) < 2, f"only one length of 'shape' may be -1, found {shown}.")
    given: list[Dim | None] = []
    for axis, length in enumerate(wanted):
        if length is not None and axis not in free:
            require(length >= (0 if free else -1), f"'shape' {shown} has a negative length.")
            length = length if allowzero else _resolve_zero(data, axis, length)
        given.append(length)
    lens = [unknown_length("shape") if length is None else length for length in given]
    resolved = list(lens)
    for axis, length in enumerate(lens):
        others = lens[:axis] + lens[axis + 1 :]
        if not known(length >= 0):
            resolved[axis] = _resolve_minus_one(data, length, others, allowzero, problem)
        elif wanted[axis] is None and not free and sum(n is None for n in wanted) == 1:
            resolved[axis] = _resolve_unknown(data, length, others)
    require(product(resolved) == data.descriptor.numel, problem)
    return aten.reshape(data, resolved)


def _resolve_zero(data: Tensor, axis: int, length: Dim) -> Dim:
    """A 0 in 'shape' copies the input's length on that axis. A symbolic length may be 0 too."""
    if axis < data.ndim:
        return select(length == 0, data.shape[axis], length)
    require(length != 0, f"the 0 on axis {axis} of 'shape' copies no length of {data.shape}.")
    return length


def _resolve_minus_one(
    data: Tensor, length: Dim, others: list[Dim], allowzero: int, problem: str
) -> Dim:
    """`length`, unless it is -1, which means the length that keeps the number of elements."""
    count, rest, is_given = data.descriptor.numel, product(others), length != -1
    if not allowzero:
        require(is_given | (rest != 0), f"{problem}\nBeside a 0, the -1 could be any length.")
    quotient = 0 if known(rest == 0) else count // rest
    if allowzero and not known(rest != 0):  # ONNX Runtime then leaves the zeros out on both sides
        top, bottom = (product([maximum(n, 1) for n in each]) for each in (data.shape, others))
        require(is_given | (rest != 0) | (top % bottom == 0), problem)
        quotient = select(rest != 0, quotient, top // bottom)
    return select(is_given, length, quotient)


def _resolve_unknown(data: Tensor, unknown: Dim, others: list[Dim]) -> Dim:
    """A single unknown length follows from the number of elements, unless another is 0."""
    if not all(known(length >= 0) for length in others) or known(product(others) == 0):
        return unknown
    return select(product(others) != 0, data.descriptor.numel // product(others), unknown)


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    require(-x.ndim <= axis <= x.ndim, f"'axis' is {axis}, but the input has shape {x.shape}.")
    return aten.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


def _axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    require(rank > 0 or not axes, f"a 0-dim tensor has no axes {list(axes)}.")
    return wrap_axes(axes, rank, "axes")


@operator("Unsqueeze")
def unsqueeze(data: Tensor, *, axes: Sequence[int]) -> Tensor:
    for axis in sorted(_axes(axes, data.ndim + len(axes))):
        data = aten.unsqueeze(data, axis)
    return data


@operator("Unsqueeze", since=13)
def unsqueeze_by_input(data: Tensor, axes: Tensor) -> Tensor:
    found = known_ints(axes, "axes")
    if found is None:
        return unknown_shape(data.ndim + int(axes.descriptor.numel), data, "axes")
    return unsqueeze(data, axes=found)


@operator("Squeeze")
def squeeze(data: Tensor, *, axes: Sequence[int] = ()) -> Tensor:
    chosen = {place for axis in axes for place in _axes([axis], data.ndim)}  # one may repeat
    for axis, length in enumerate(data.shape):
        if axis in chosen:
            require(length == 1, f"axis {axis} of {data.shape} must have length 1, to be squeezed.")
        elif not axes and not isinstance(length == 1, bool):
            raise UndecidedError(f"with no 'axes', its rank depends on whether {length} is 1.")
    return aten.squeeze(data, sorted(chosen)) if axes else aten.squeeze(data)


@operator("Squeeze", since=13)
def squeeze_by_input(data: Tensor, axes: Tensor | None = None) -> Tensor:
    if axes is None:
        return squeeze(data)
    if (found := known_ints(require_list(axes, "axes"), "axes")) is not None:
        return squeeze(data, axes=found)
    require(data.ndim > 0, "a 0-dim tensor has no axis to squeeze.")
    return unknown_shape(data.ndim - int(axes.shape[0]), data, "axes")  # ONNX lets no axis repeat


@operator("Transpose")
def transpose(data: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return aten.permute(data, list(reversed(range(data.ndim))) if perm is None else perm)


@operator("Expand", since=8)
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return aten.expand(x, broadcast(x.shape, shape_operand(shape, "shape")))


@operator("Tile", since=6)
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    count = require_list(repeats, "repeats").shape[0]
    require_equal(count, x.ndim, f"the length of 'repeats' and the rank of {x.shape}")
    if not isinstance(count, int):
        return unknown_shape(x.ndim, x, "repeats")
    return aten.repeat(x, shape_operand(repeats, "repeats"))


def _check_blocks(x: Tensor, blocksize: int, mode: str) -> None:
    require(x.ndim == 4, f"'input' must be N, C, H, W; found {x.shape}.")
    require_one_of(mode, ("DCR", "CRD"), "mode")
    if blocksize < 1:
        raise InvalidValueError(f"'blocksize' must be 1 or more, found {blocksize}.")


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    (n, depth, h, w), b = x.shape, blocksize
    require(depth % (b * b) == 0, f"the channels of {x.shape} must be a multiple of {b * b}.")
    shape = (n, depth // (b * b), h * b, w * b)
    if is_meta_or_empty(shape, x):
        return zeros(shape, x)
    if mode == "CRD":
        return aten.pixel_shuffle(x, b)
    return x.reshape(n, b, b, shape[1], h, w).permute(0, 3, 4, 1, 5, 2).reshape(shape)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _check_blocks(x, blocksize, mode)
    (n, c, h, w), b = x.shape, blocksize
    for length in (h, w):
        require(length % b == 0, f"the height and width of {x.shape} must be multiples of {b}.")
    shape = (n, c * b * b, h // b, w // b)
    if is_meta_or_empty(shape, x):
        return zeros(shape, x)
    if mode == "CRD":
        return aten.pixel_unshuffle(x, b)
    return x.reshape(n, c, h // b, b, w // b, b).permute(0, 3, 5, 1, 2, 4).reshape(shape)
