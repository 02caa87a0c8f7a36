"""Views that reorder, add or stretch axes. Each rule is arithmetic on lengths and strides."""

from collections.abc import Callable
from functools import partial

from opkit.core.conditions import known, require, wrap_axes, wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, select
from opkit.core.errors import DTypeError, InvalidValueError, ShapeError, UndecidedError
from opkit.core.tensor import Tensor
from opkit.kernels import composite, view
from opkit.kernels.aten import function_only, library
from opkit.kernels.patterns.definition import Gradients
from opkit.kernels.patterns.view import Rule, Window
from opkit.kernels.typed import aten


def aten_view(schema: str, grad: Gradients | None = None) -> Callable[[Rule], Rule]:
    """Define a view and its `_copy` operator. Of those, PyTorch makes one a method."""
    if (name := schema.partition("(")[0].partition(".")[0]) != "narrow":
        function_only(f"{name}_copy")
    return view(library, schema, grad=grad, copy=True)


composite_view = partial(composite, library, out=None)  # written over other views


@aten_view("alias(Tensor(a) self) -> Tensor(a)", grad={"self": lambda grad: grad})
@aten_view("lift_fresh(Tensor(a) self) -> Tensor(a)")
@aten_view("detach(Tensor(a) self) -> Tensor(a)", grad={})
def alias(self: TensorDescriptor) -> Window:
    return Window(self.lens, self.strides)


def _permute_gradient(grad: Tensor, dims: list[int]) -> Tensor:
    axes = wrap_axes(dims, grad.ndim)
    return aten.permute(grad, [axes.index(axis) for axis in range(grad.ndim)])


@aten_view("permute(Tensor(a) self, int[] dims) -> Tensor(a)", grad={"self": _permute_gradient})
def permute(self: TensorDescriptor, dims: list[int]) -> Window:
    if len(dims) != len(self.lens):
        raise ShapeError(f"'dims' must name each of the {len(self.lens)} axes once, found {dims}.")
    axes = wrap_axes(dims, len(self.lens), "dims")
    return Window(tuple(self.lens[a] for a in axes), tuple(self.strides[a] for a in axes))


@aten_view(
    "transpose.int(Tensor(a) self, int dim0, int dim1) -> Tensor(a)",
    grad={"self": lambda grad, dim0, dim1: aten.transpose(grad, dim0, dim1)},
)
def transpose(self: TensorDescriptor, dim0: int, dim1: int) -> Window:
    rank = len(self.lens)
    a, b = wrap_axis(dim0, rank, "dim0"), wrap_axis(dim1, rank, "dim1")
    return permute(self, [{a: b, b: a}.get(axis, axis) for axis in range(rank)])


@aten_view("t(Tensor(a) self) -> Tensor(a)", grad={"self": lambda grad: aten.t(grad)})
def t(self: TensorDescriptor) -> Window:
    if len(self.lens) > 2:
        raise ShapeError(f"'self' may have 2 axes at most, found {self.lens}.\nUse transpose.")
    return transpose(self, 0, -1)


@aten_view(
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


_RESHAPED = {"self": lambda grad, self_shape: aten.reshape(grad, self_shape)}


@aten_view("unsqueeze(Tensor(a) self, int dim) -> Tensor(a)", grad=_RESHAPED)
def unsqueeze(self: TensorDescriptor, dim: int) -> Window:
    axis = wrap_axis(dim, len(self.lens) + 1)
    stride = self.lens[axis] * self.strides[axis] if axis < len(self.lens) else 1
    lens, strides = self.lens, self.strides
    return Window((*lens[:axis], 1, *lens[axis:]), (*strides[:axis], stride, *strides[axis:]))


@aten_view("squeeze.dims(Tensor(a) self, int[] dim) -> Tensor(a)", grad=_RESHAPED)
@aten_view("squeeze.dim(Tensor(a) self, int dim) -> Tensor(a)", grad=_RESHAPED)
@aten_view("squeeze(Tensor(a) self) -> Tensor(a)", grad=_RESHAPED)
def squeeze(self: TensorDescriptor, dim: list[int] | int | None = None) -> Window:
    rank = len(self.lens)
    axes = range(rank) if dim is None else wrap_axes([dim] if isinstance(dim, int) else dim, rank)
    for axis, length in enumerate(self.lens):
        if axis in axes and not (known(length == 1) or known(length != 1)):
            raise UndecidedError(
                f"axis {axis} goes only if {length} is 1, so even the rank is unknown.\n"
                "Squeeze only axes of known length, or drop this one with aten.select."
            )
    kept = [axis for axis in range(rank) if axis not in axes or self.lens[axis] != 1]
    return Window(tuple(self.lens[a] for a in kept), tuple(self.strides[a] for a in kept))


@aten_view(
    "as_strided(Tensor(a) self, SymInt[] size, SymInt[] stride, SymInt? storage_offset=None)"
    " -> Tensor(a)",
)
def as_strided(
    size: list[Dim], stride: list[Dim], storage_offset: Dim | None, offset: Dim
) -> Window:
    if any(known(step < 0) for step in (*stride, storage_offset) if step is not None):
        raise InvalidValueError(
            f"'stride' and 'storage_offset' must not be negative, as in PyTorch; found {stride} "
            f"and {storage_offset}.\nok.from_memory takes a descriptor with any strides."
        )
    return Window(
        tuple(size), tuple(stride), 0 if storage_offset is None else storage_offset - offset
    )


@aten_view("view_as_real(Tensor(a) self) -> Tensor(a)")
def view_as_real(self: TensorDescriptor) -> Window:
    raise DTypeError(
        f"'self' must be complex, found {self.dtype}; and opkit has no complex dtypes.\n"
        "Keep real and imaginary parts along a last axis of length 2, which is what this returns."
    )


function_only("alias lift_fresh view_as_real")
