"""Views of parts of a tensor: select, slice, narrow, diagonal, split, unbind and unfold.

`select_scatter` and `slice_scatter`, which replace such a part in a copy, are here too.
"""

import itertools

from opkit.core.conditions import known, require, require_same_shape, wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, Truth, maximum, minimum, replaced, select
from opkit.core.errors import IndexingError, InvalidValueError, ShapeError, UndecidedError
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import composite
from opkit.kernels.aten import function_only, library
from opkit.kernels.aten.views.views import aten_view
from opkit.kernels.patterns.gradients import zeros
from opkit.kernels.patterns.view import Window
from opkit.kernels.typed import Returns, aten


def require_an_axis(self: TensorDescriptor) -> None:
    if not self.lens:
        raise IndexingError("'self' must have an axis, found a 0-dim tensor.")


def require_index(condition: Truth, problem: str) -> None:
    """`require`, for a mistake that Python users catch as an IndexError."""
    if condition is False:
        raise IndexingError(problem)
    require(condition, problem)


def _view_gradient(grad: Tensor, shape: Shape, view_op: Returns[Tensor], *args: object) -> Tensor:
    """The gradient of a view of a part: zeros, with `grad` copied into that part."""
    whole = aten.zeros(shape, dtype=grad.dtype, device=grad.device)
    view_op(whole, *args).copy_(grad)
    return whole


@aten_view(
    "select.int(Tensor(a) self, int dim, SymInt index) -> Tensor(a)",
    grad={
        "self": lambda grad, self_shape, dim, index: _view_gradient(
            grad, self_shape, aten.select, dim, index
        )
    },
)
def select_index(self: TensorDescriptor, dim: int, index: Dim) -> Window:
    require_an_axis(self)
    axis = wrap_axis(dim, len(self.lens))
    length = self.lens[axis]
    problem = f"index {index} is outside axis {axis}, of length {length}."
    require_index((index < length) & (index >= -length), problem)
    shift = select(index < 0, index + length, index) * self.strides[axis]
    return Window(replaced(self.lens, axis), replaced(self.strides, axis), shift)


@aten_view(
    "slice.Tensor(Tensor(a) self, int dim=0, SymInt? start=None, SymInt? end=None, SymInt step=1)"
    " -> Tensor(a)",
    grad={
        "self": lambda grad, self_shape, dim, start, end, step: _view_gradient(
            grad, self_shape, aten.slice, dim, start, end, step
        )
    },
)
def slice_axis(
    self: TensorDescriptor, dim: int, start: Dim | None, end: Dim | None, step: Dim
) -> Window:
    require_an_axis(self)
    axis = wrap_axis(dim, len(self.lens))
    length, stride = self.lens[axis], self.strides[axis]
    if known(step <= 0):
        raise InvalidValueError(
            f"'step' must be positive, as in PyTorch; found {step}.\n"
            "aten.flip gives a reversed copy, and ok.from_numpy(x.numpy()[::-1]) a reversed view."
        )

    def clamped(position: Dim) -> Dim:
        return select(position < 0, maximum(position + length, 0), minimum(position, length))

    first = 0 if start is None else clamped(start)
    last = length if end is None or known(end >= 2**63 - 1) else clamped(end)
    count = (maximum(last - first, 0) + step - 1) // step
    new_stride = stride if known(count <= 1) and known(step > length) else stride * step
    return Window(
        replaced(self.lens, axis, count), replaced(self.strides, axis, new_stride), first * stride
    )


def part(self: TensorDescriptor, axis: int, first: Dim, length: Dim) -> Window:
    """The view of `length` elements along `axis`, starting at `first`."""
    return Window(replaced(self.lens, axis, length), self.strides, first * self.strides[axis])


@aten_view(
    "narrow(Tensor(a) self, int dim, SymInt start, SymInt length) -> Tensor(a)",
    grad={
        "self": lambda grad, self_shape, dim, start, length: _view_gradient(
            grad, self_shape, aten.narrow, dim, start, length
        )
    },
)
def narrow(self: TensorDescriptor, dim: int, start: Dim, length: Dim) -> Window:
    """Unlike `slice`, it raises if the range exceeds the axis, and does not clamp it."""
    require_an_axis(self)
    axis = wrap_axis(dim, len(self.lens))
    full = self.lens[axis]
    problem = f"'start' must be from {-full} to {full}, found {start}."
    require_index((start >= -full) & (start <= full), problem)
    first = select(start < 0, start + full, start)
    require(
        (length >= 0) & (length <= full - first),
        f"'length' must be from 0 to {full - first}, which is what axis {axis} has left from "
        f"{first}; found {length}.",
    )
    return part(self, axis, first, length)


@aten_view(
    "diagonal(Tensor(a) self, int offset=0, int dim1=0, int dim2=1) -> Tensor(a)",
    grad={
        "self": lambda grad, self_shape, offset, dim1, dim2: _view_gradient(
            grad, self_shape, aten.diagonal, offset, dim1, dim2
        )
    },
)
def diagonal(self: TensorDescriptor, offset: int, dim1: int, dim2: int) -> Window:
    """The two axes are replaced by a last one, whose stride is the sum of theirs."""
    lens, strides = self.lens, self.strides
    a, b = wrap_axis(dim1, len(lens), "dim1"), wrap_axis(dim2, len(lens), "dim2")
    if a == b:
        raise ShapeError(f"'dim1' and 'dim2' must be two axes of {lens}, but both are axis {a}.")
    row, column = max(-offset, 0), max(offset, 0)
    length = maximum(minimum(lens[a] - row, lens[b] - column), 0)
    others = [axis for axis in range(len(lens)) if axis not in (a, b)]
    return Window(
        (*(lens[axis] for axis in others), length),
        (*(strides[axis] for axis in others), strides[a] + strides[b]),
        0 if known(length == 0) else row * strides[a] + column * strides[b],
    )


def _with_part(self: Tensor, src: Tensor, view_op: Returns[Tensor], *args: object) -> Tensor:
    """A copy of `self` with `src` written into that view of it. `src` is cast, never broadcast."""
    whole = aten.clone(self)
    window = view_op(whole, *args)
    problem = f"'src' must have shape {window.shape}, as the part it replaces; found {src.shape}."
    require_same_shape(src.shape, window.shape, problem)
    aten.copy_(window, src)
    return whole


@composite(
    library,
    "select_scatter(Tensor self, Tensor src, int dim, SymInt index) -> Tensor",
    tags=[Tag.data_movement],
)
def select_scatter(self: Tensor, src: Tensor, dim: int, index: Dim) -> Tensor:
    return _with_part(self, src, aten.select, dim, index)


@composite(
    library,
    "slice_scatter(Tensor self, Tensor src, int dim=0, SymInt? start=None, SymInt? end=None,"
    " SymInt step=1) -> Tensor",
    tags=[Tag.data_movement],
)
def slice_scatter(
    self: Tensor, src: Tensor, dim: int, start: Dim | None, end: Dim | None, step: Dim
) -> Tensor:
    return _with_part(self, src, aten.slice, dim, start, end, step)


def _axis(self: TensorDescriptor, dim: int) -> int:
    require_an_axis(self)
    return wrap_axis(dim, len(self.lens))


def result_range(count: Dim) -> range:
    if not isinstance(count, int):
        raise UndecidedError(
            f"the number of results, {count}, is symbolic.\n"
            "Use split_with_sizes, which gives one for each size."
        )
    return range(count)


def _split_gradient(
    grad: list[Tensor | None], self_shape: Shape, split_sizes: list[Dim], dim: int
) -> Tensor:
    """Concatenate the pieces' gradients, with zeros for a piece that was never used."""
    like, axis = next(each for each in grad if each is not None), dim % len(self_shape)
    pieces = [
        zeros(replaced(self_shape, axis, size), like) if each is None else each
        for each, size in zip(grad, split_sizes, strict=True)
    ]
    return aten.cat(pieces, axis)


@aten_view(
    "split_with_sizes(Tensor(a -> *) self, SymInt[] split_sizes, int dim=0) -> Tensor(a)[]",
    grad={"self": _split_gradient},
)
def split_with_sizes(self: TensorDescriptor, split_sizes: list[Dim], dim: int) -> list[Window]:
    axis = _axis(self, dim)
    for size in split_sizes:
        require(size >= 0, f"'split_sizes' must not be negative, found {size}.")
    *starts, total = itertools.accumulate(split_sizes, initial=0)
    require(
        total == self.lens[axis],
        f"'split_sizes' must add up to {self.lens[axis]}, the length of axis {axis}; "
        f"found {split_sizes}, which make {total}.",
    )
    return [part(self, axis, *piece) for piece in zip(starts, split_sizes, strict=True)]


def _even_sizes(length: Dim, split_size: Dim) -> list[Dim]:
    """The last piece takes what is left. An empty axis gives one empty piece."""
    if known(length == 0) and known(split_size >= 0):
        return [0]
    if known(split_size <= 0):
        raise InvalidValueError(f"'split_size' must be positive, found {split_size}.")
    count = 1 if known(length <= split_size) else (length + split_size - 1) // split_size
    return [minimum(split_size, length - piece * split_size) for piece in result_range(count)]


@aten_view(
    "split.Tensor(Tensor(a -> *) self, SymInt split_size, int dim=0) -> Tensor(a)[]",
    grad={
        "self": lambda grad, self_shape, split_size, dim: _split_gradient(
            grad, self_shape, _even_sizes(self_shape[dim], split_size), dim
        )
    },
)
def split(self: TensorDescriptor, split_size: Dim, dim: int) -> list[Window]:
    return split_with_sizes(self, _even_sizes(self.lens[_axis(self, dim)], split_size), dim)


def _unbind_gradient(grad: list[Tensor | None], dim: int) -> Tensor:
    like = next(each for each in grad if each is not None)
    unused = zeros(like.shape, like)
    return aten.stack([unused if each is None else each for each in grad], dim)


@aten_view(
    "unbind.int(Tensor(a -> *) self, int dim=0) -> Tensor(a)[]", grad={"self": _unbind_gradient}
)
def unbind(self: TensorDescriptor, dim: int) -> list[Window]:
    return [select_index(self, dim, index) for index in result_range(self.lens[_axis(self, dim)])]


def _unfold_gradient(
    grad: Tensor, self_shape: Shape, dimension: int, size: int, step: int
) -> Tensor:
    """Each element's gradient is the sum over all the windows that contain it."""
    if not self_shape:
        return aten.sum(grad)
    axis, rank = dimension % len(self_shape), len(self_shape)
    places = aten.unfold(aten.arange(self_shape[axis], device=grad.device), 0, size, step)
    grad = aten.permute(grad, [*range(axis + 1), rank, *range(axis + 1, rank)])
    return aten.index_put(zeros(self_shape, grad), [*[None] * axis, places], grad, True)


@aten_view(
    "unfold(Tensor(a) self, int dimension, int size, int step) -> Tensor(a)",
    grad={"self": _unfold_gradient},
)
def unfold(self: TensorDescriptor, dimension: int, size: int, step: int) -> Window:
    """Axis `dimension` counts the windows, and a new last axis runs along each."""
    axis = wrap_axis(dimension, len(self.lens), "dimension")
    length, stride = (self.lens[axis], self.strides[axis]) if self.lens else (1, 1)
    if step <= 0 or size < 0:
        raise InvalidValueError(
            f"'size' must not be negative and 'step' must be positive, found {size} and {step}."
        )
    require(length >= size, f"'size' is {size}, but axis {axis} has only length {length}.")
    if not self.lens:
        return Window((size,), (stride,))
    count = (length - size) // step + 1
    between = stride if known(step > length) else stride * step  # unused, and it could overflow
    return Window(
        (*replaced(self.lens, axis, count), size), (*replaced(self.strides, axis, between), stride)
    )


function_only("slice")
