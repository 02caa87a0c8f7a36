"""Views of a part of a tensor, and the operators that write such a part into a copy."""

from typing import Any

from opkit.core.conditions import known, require, require_same_shape, wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, Truth, maximum, minimum, replaced, select
from opkit.core.errors import IndexingError, InvalidValueError, ShapeError
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import composite
from opkit.kernels.aten import aten, library
from opkit.kernels.aten.views.views import aten_view
from opkit.kernels.patterns.view import Window


def need_an_axis(self: TensorDescriptor) -> None:
    if not self.lens:
        raise IndexingError("'self' must have an axis, found a 0-dim tensor.")


def require_index(condition: Truth, problem: str) -> None:
    """`require`, for a mistake that Python users catch as an IndexError."""
    if condition is False:
        raise IndexingError(problem)
    require(condition, problem)


def _scattered(grad: Tensor, shape: Shape, view_op: Any, *args: Any) -> Any:
    """The gradient of a view that leaves elements out: zeros, with `grad` where it looked."""
    whole = aten.zeros(shape, dtype=grad.dtype, device=grad.device)
    view_op(whole, *args).copy_(grad)
    return whole


@aten_view(
    "select.int(Tensor(a) self, int dim, SymInt index) -> Tensor(a)",
    grad={
        "self": lambda grad, self_shape, dim, index: _scattered(
            grad, self_shape, aten.select, dim, index
        )
    },
)
def select_index(self: TensorDescriptor, dim: int, index: Dim) -> Window:
    need_an_axis(self)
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
        "self": lambda grad, self_shape, dim, start, end, step: _scattered(
            grad, self_shape, aten.slice, dim, start, end, step
        )
    },
)
def slice_axis(
    self: TensorDescriptor, dim: int, start: Dim | None, end: Dim | None, step: Dim
) -> Window:
    need_an_axis(self)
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
    """`length` steps along `axis`, from `first`."""
    return Window(replaced(self.lens, axis, length), self.strides, first * self.strides[axis])


@aten_view(
    "narrow(Tensor(a) self, int dim, SymInt start, SymInt length) -> Tensor(a)",
    grad={
        "self": lambda grad, self_shape, dim, start, length: _scattered(
            grad, self_shape, aten.narrow, dim, start, length
        )
    },
)
def narrow(self: TensorDescriptor, dim: int, start: Dim, length: Dim) -> Window:
    """Unlike a slice, it is refused where it does not fit, and not clamped."""
    need_an_axis(self)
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
        "self": lambda grad, self_shape, offset, dim1, dim2: _scattered(
            grad, self_shape, aten.diagonal, offset, dim1, dim2
        )
    },
)
def diagonal(self: TensorDescriptor, offset: int, dim1: int, dim2: int) -> Window:
    """The two axes make way for a last one, each step of which is a step along both."""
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


def _with_part(self: Tensor, src: Tensor, view_op: Any, *args: Any) -> Any:
    """A copy of `self`, in which the view shows `src`. That is converted, but never broadcast."""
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
def select_scatter(self: Tensor, src: Tensor, dim: int, index: Dim) -> Any:
    return _with_part(self, src, aten.select, dim, index)


@composite(
    library,
    "slice_scatter(Tensor self, Tensor src, int dim=0, SymInt? start=None, SymInt? end=None,"
    " SymInt step=1) -> Tensor",
    tags=[Tag.data_movement],
)
def slice_scatter(
    self: Tensor, src: Tensor, dim: int, start: Dim | None, end: Dim | None, step: Dim
) -> Any:
    return _with_part(self, src, aten.slice, dim, start, end, step)
