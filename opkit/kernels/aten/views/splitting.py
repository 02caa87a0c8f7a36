"""Views that cut one axis into pieces: a list of tensors, or windows that may overlap."""

import itertools
from typing import Any

from opkit.core.conditions import known, require, wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, minimum, replaced
from opkit.core.errors import InvalidValueError, UndecidedError
from opkit.core.tensor import Tensor
from opkit.kernels.aten import aten
from opkit.kernels.aten.indexing.gathering import zeros
from opkit.kernels.aten.views.slicing import need_an_axis, part, select_index
from opkit.kernels.aten.views.views import aten_view
from opkit.kernels.patterns.view import Window


def _axis(self: TensorDescriptor, dim: int) -> int:
    need_an_axis(self)
    return wrap_axis(dim, len(self.lens))


def _counted(count: Dim) -> range:
    if not isinstance(count, int):
        raise UndecidedError(
            f"the number of results, {count}, is symbolic.\n"
            "Use split_with_sizes, which gives one for each size."
        )
    return range(count)


def _joined(grad: list[Tensor | None], self_shape: Shape, split_sizes: list[Dim], dim: int) -> Any:
    """The pieces' gradients side by side. A piece that was never used has none."""
    like, axis = next(each for each in grad if each is not None), dim % len(self_shape)
    pieces = [
        zeros(replaced(self_shape, axis, size), like) if each is None else each
        for each, size in zip(grad, split_sizes, strict=True)
    ]
    return aten.cat(pieces, axis)


@aten_view(
    "split_with_sizes(Tensor(a -> *) self, SymInt[] split_sizes, int dim=0) -> Tensor(a)[]",
    grad={"self": _joined},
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
    return [minimum(split_size, length - piece * split_size) for piece in _counted(count)]


@aten_view(
    "split.Tensor(Tensor(a -> *) self, SymInt split_size, int dim=0) -> Tensor(a)[]",
    grad={
        "self": lambda grad, self_shape, split_size, dim: _joined(
            grad, self_shape, _even_sizes(self_shape[dim], split_size), dim
        )
    },
)
def split(self: TensorDescriptor, split_size: Dim, dim: int) -> list[Window]:
    return split_with_sizes(self, _even_sizes(self.lens[_axis(self, dim)], split_size), dim)


def _restacked(grad: list[Tensor | None], dim: int) -> Any:
    like = next(each for each in grad if each is not None)
    unused = zeros(like.shape, like)
    return aten.stack([unused if each is None else each for each in grad], dim)


@aten_view("unbind.int(Tensor(a -> *) self, int dim=0) -> Tensor(a)[]", grad={"self": _restacked})
def unbind(self: TensorDescriptor, dim: int) -> list[Window]:
    return [select_index(self, dim, index) for index in _counted(self.lens[_axis(self, dim)])]


def _folded(grad: Tensor, self_shape: Shape, dimension: int, size: int, step: int) -> Any:
    """Each element collects from all the windows that it is in."""
    if not self_shape:
        return aten.sum(grad)
    axis, rank = dimension % len(self_shape), len(self_shape)
    places = aten.unfold(aten.arange(self_shape[axis], device=grad.device), 0, size, step)
    grad = aten.permute(grad, [*range(axis + 1), rank, *range(axis + 1, rank)])
    return aten.index_put(zeros(self_shape, grad), [*[None] * axis, places], grad, True)


@aten_view(
    "unfold(Tensor(a) self, int dimension, int size, int step) -> Tensor(a)",
    grad={"self": _folded},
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
