"""Views that reorder, narrow or stretch axes. Each rule is arithmetic on lengths and strides."""

from typing import Any

from opkit.core.conditions import known, require, wrap_axes, wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, maximum, minimum, select
from opkit.core.errors import IndexingError, InvalidValueError, ShapeError
from opkit.core.tensor import Tensor
from opkit.kernels import view
from opkit.kernels.aten import aten, library
from opkit.kernels.patterns.view import Window


def _with(dims: Shape, axis: int, *new: Dim) -> Shape:
    """`dims` with the entry at `axis` replaced by none, one or several."""
    return (*dims[:axis], *new, *dims[axis + 1 :])


def _need_an_axis(self: TensorDescriptor) -> None:
    if not self.lens:
        raise IndexingError("'self' must have an axis, found a 0-dim tensor.")


def _scattered(grad: Tensor, shape: Shape, view_op: Any, *args: Any) -> Any:
    """The gradient of a view that leaves elements out: zeros, with `grad` where it looked."""
    whole = aten.zeros(shape, dtype=grad.dtype, device=grad.device)
    view_op(whole, *args).copy_(grad)
    return whole


@view(library, "alias(Tensor(a) self) -> Tensor(a)", grad={"self": lambda grad: grad})
@view(library, "detach(Tensor(a) self) -> Tensor(a)", grad={})
def alias(self: TensorDescriptor) -> Window:
    return Window(self.lens, self.strides)


def _unpermuted(grad: Tensor, dims: list[int]) -> Any:
    axes = wrap_axes(dims, grad.ndim)
    return aten.permute(grad, [axes.index(axis) for axis in range(grad.ndim)])


@view(library, "permute(Tensor(a) self, int[] dims) -> Tensor(a)", grad={"self": _unpermuted})
def permute(self: TensorDescriptor, dims: list[int]) -> Window:
    if len(dims) != len(self.lens):
        raise ShapeError(f"'dims' must name each of the {len(self.lens)} axes once, found {dims}.")
    axes = wrap_axes(dims, len(self.lens), "dims")
    return Window(tuple(self.lens[a] for a in axes), tuple(self.strides[a] for a in axes))


@view(
    library,
    "transpose.int(Tensor(a) self, int dim0, int dim1) -> Tensor(a)",
    grad={"self": lambda grad, dim0, dim1: aten.transpose(grad, dim0, dim1)},
)
def transpose(self: TensorDescriptor, dim0: int, dim1: int) -> Window:
    rank = len(self.lens)
    a, b = wrap_axis(dim0, rank, "dim0"), wrap_axis(dim1, rank, "dim1")
    return permute(self, [{a: b, b: a}.get(axis, axis) for axis in range(rank)])


@view(library, "t(Tensor(a) self) -> Tensor(a)", grad={"self": lambda grad: aten.t(grad)})
def t(self: TensorDescriptor) -> Window:
    if len(self.lens) > 2:
        raise ShapeError(f"'self' may have 2 axes at most, found {self.lens}.\nUse transpose.")
    return transpose(self, 0, -1)


@view(
    library,
    "expand(Tensor(a) self, SymInt[] size, *, bool implicit=False) -> Tensor(a)",
    grad={"self": lambda grad: grad},  # autograd sums over broadcast axes by itself
)
def expand(self: TensorDescriptor, size: list[Dim]) -> Window:
    added = len(size) - len(self.lens)
    if added < 0 or any(known(length < 0) for length in size[:added]):
        raise ShapeError(
            f"'size' needs a length for each axis of {self.lens} and each new one, found {size}."
        )
    lens, strides = list(size), [0] * added + list(self.strides)
    for axis, old in enumerate(self.lens, added):
        lens[axis] = new = old if known(size[axis] == -1) else size[axis]
        require(
            (new == old) | (old == 1),
            f"cannot expand {self.lens} to {size}: only length 1 stretches, but axis {axis} "
            f"has {old}.",
        )
        strides[axis] = select(new == old, strides[axis], 0)
    return Window(tuple(lens), tuple(strides))


@view(
    library,
    "select.int(Tensor(a) self, int dim, SymInt index) -> Tensor(a)",
    grad={
        "self": lambda grad, self_shape, dim, index: _scattered(
            grad, self_shape, aten.select, dim, index
        )
    },
)
def select_index(self: TensorDescriptor, dim: int, index: Dim) -> Window:
    _need_an_axis(self)
    axis = wrap_axis(dim, len(self.lens))
    length = self.lens[axis]
    inside = (index < length) & (index >= -length)
    problem = f"index {index} is outside axis {axis}, of length {length}."
    if inside is False:
        raise IndexingError(problem)
    require(inside, problem)
    shift = select(index < 0, index + length, index) * self.strides[axis]
    return Window(_with(self.lens, axis), _with(self.strides, axis), shift)


@view(
    library,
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
    _need_an_axis(self)
    axis = wrap_axis(dim, len(self.lens))
    length, stride = self.lens[axis], self.strides[axis]
    if known(step <= 0):
        raise InvalidValueError(
            f"'step' must be positive, as in PyTorch; found {step}.\n"
            "For a reversed view, use ok.from_numpy(x.numpy()[::-1])."
        )

    def clamped(position: Dim) -> Dim:
        return select(position < 0, maximum(position + length, 0), minimum(position, length))

    first = 0 if start is None else clamped(start)
    last = length if end is None or known(end >= 2**63 - 1) else clamped(end)
    count = (maximum(last - first, 0) + step - 1) // step
    new_stride = stride if known(count <= 1) and known(step > length) else stride * step
    return Window(
        _with(self.lens, axis, count), _with(self.strides, axis, new_stride), first * stride
    )


_RESHAPED = {"self": lambda grad, self_shape: aten.reshape(grad, self_shape)}


@view(library, "unsqueeze(Tensor(a) self, int dim) -> Tensor(a)", grad=_RESHAPED)
def unsqueeze(self: TensorDescriptor, dim: int) -> Window:
    axis = wrap_axis(dim, len(self.lens) + 1)
    stride = self.lens[axis] * self.strides[axis] if axis < len(self.lens) else 1
    lens, strides = self.lens, self.strides
    return Window((*lens[:axis], 1, *lens[axis:]), (*strides[:axis], stride, *strides[axis:]))


@view(library, "squeeze.dims(Tensor(a) self, int[] dim) -> Tensor(a)", grad=_RESHAPED)
@view(library, "squeeze.dim(Tensor(a) self, int dim) -> Tensor(a)", grad=_RESHAPED)
@view(library, "squeeze(Tensor(a) self) -> Tensor(a)", grad=_RESHAPED)
def squeeze(self: TensorDescriptor, dim: list[int] | int | None = None) -> Window:
    rank = len(self.lens)
    axes = range(rank) if dim is None else wrap_axes([dim] if isinstance(dim, int) else dim, rank)
    # This branches on a length, so a symbolic one raises: even the rank would depend on it.
    kept = [axis for axis in range(rank) if axis not in axes or self.lens[axis] != 1]
    return Window(tuple(self.lens[a] for a in kept), tuple(self.strides[a] for a in kept))


@view(
    library,
    "as_strided(Tensor(a) self, SymInt[] size, SymInt[] stride, SymInt? storage_offset=None)"
    " -> Tensor(a)",
)
def as_strided(
    size: list[Dim], stride: list[Dim], storage_offset: Dim | None, offset: Dim
) -> Window:
    if any(known(step < 0) for step in (*stride, storage_offset or 0)):
        raise InvalidValueError(
            f"'stride' and 'storage_offset' must not be negative, as in PyTorch; found {stride} "
            f"and {storage_offset}.\nok.from_memory takes a descriptor with any strides."
        )
    return Window(
        tuple(size), tuple(stride), 0 if storage_offset is None else storage_offset - offset
    )
