"""Giving the same elements another shape: `view` if the strides allow it, `reshape` in any case."""

from opkit.core.conditions import known, require, wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, product, replaced
from opkit.core.dtypes import DType
from opkit.core.errors import InvalidValueError, OpkitError, ShapeError
from opkit.core.layouts import dense_strides
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import composite, view
from opkit.kernels.aten import function_only, library
from opkit.kernels.aten.views.slice import require_an_axis
from opkit.kernels.aten.views.views import composite_view
from opkit.kernels.patterns.ordering import is_in_format
from opkit.kernels.patterns.view import Window
from opkit.kernels.typed import aten


def resolved_shape(self: TensorDescriptor, size: list[Dim]) -> Shape:
    """`size` with its -1, if it has one, replaced by the length that keeps the element count."""
    free = [axis for axis, length in enumerate(size) if known(length < 0)]
    if len(free) > 1 or any(size[axis] != -1 for axis in free):
        raise ShapeError(f"a shape has lengths of 0 or more, and at most one -1; found {size}.")
    given = product([length for axis, length in enumerate(size) if axis not in free])
    mismatch = f"shape {size} cannot hold the {self.numel} elements of shape {self.lens}."
    if not free:
        require(given == self.numel, mismatch)
        return tuple(size)
    require(given != 0, f"in {size}, the -1 could be any length, since another is 0.")
    require(self.numel % given == 0, mismatch)
    return tuple(self.numel // given if axis in free else n for axis, n in enumerate(size))


def view_strides(self: TensorDescriptor, shape: Shape) -> Shape:
    """The strides with which `shape` visits the same memory in the same order.

    Adjacent axes form a contiguous chunk when the outer one's stride is the inner one's stride
    times its length. A view can split and merge axes freely within a chunk, but no axis can span
    two.
    """
    if self.is_contiguous:
        return dense_strides(shape)
    axes = [axis for axis, length in enumerate(self.lens) if not known(length == 1)]
    strides: list[Dim] = []
    chunk: Dim = 1  # the elements of the current chunk, and how many of them the new axes cover
    covered: Dim = 1
    step = self.strides[axes[-1]]
    for outer, inner in reversed(list(zip([None, *axes], axes, strict=False))):
        chunk = chunk * self.lens[inner]
        if outer is not None and known(self.strides[outer] == chunk * step):
            continue
        for length in reversed(shape[: len(shape) - len(strides)]):
            if known(covered >= chunk) and not known(length == 1):
                break
            strides.append(covered * step)
            covered = covered * length
        if outer is not None:
            if not known(covered == chunk):
                raise ShapeError(
                    f"shape {self.lens} with strides {self.strides} has no view as {shape}:\n"
                    f"axes {outer}-{inner} would merge, so axis {outer} needs stride "
                    f"{chunk * step}, but it has {self.strides[outer]}.\n"
                    "Use reshape, which copies when it must."
                )
            chunk, covered, step = 1, 1, self.strides[outer]
    return tuple(reversed(strides))


@view(
    library,
    "view(Tensor(a) self, SymInt[] size) -> Tensor(a)",
    grad={"self": lambda grad, self_shape: aten.reshape(grad, self_shape)},
)
def view_shape(self: TensorDescriptor, size: list[Dim]) -> Window:
    shape = resolved_shape(self, size)
    return Window(shape, view_strides(self, shape))


@view(library, "view.dtype(Tensor(a) self, ScalarType dtype) -> Tensor(a)", grad={})
def view_dtype(self: TensorDescriptor, dtype: DType, offset: Dim) -> Window:
    """The same bytes. If the elements change size, the last axis takes up the difference."""
    old, new = self.dtype.itemsize, dtype.itemsize
    if old == new:
        return Window(self.lens, self.strides, 0, dtype)
    given = f"to view {self.dtype} of shape {self.lens} and strides {self.strides} as {dtype}"
    require(bool(self.lens) and self.strides[-1] == 1, f"{given}, the last stride must be 1.")
    counts = offset, self.lens[-1], *self.strides[:-1]
    for count in counts:
        problem = f"the offset, the last length and the other strides must divide by {new // old}."
        require(count * old % new == 0, f"{given}, {problem}")
    start, length, *strides = (count * old // new for count in counts)
    return Window((*self.lens[:-1], length), (*strides, 1), start - offset, dtype)


def reshape(self: Tensor, shape: list[Dim]) -> Tensor:
    try:
        lens = resolved_shape(self.descriptor, shape)
    except OpkitError as error:
        raise error.within("aten::reshape") from None
    try:
        view_strides(self.descriptor, lens)
    except ShapeError:
        self = aten.clone(self, memory_format="contiguous")
    return aten.view(self, lens)


@composite(library, "view_copy(Tensor self, SymInt[] size) -> Tensor", tags=[Tag.data_movement])
def view_copy(self: Tensor, size: list[Dim]) -> Tensor:
    """Not derived from `view`: as in PyTorch, it copies anyway, so it takes any strides."""
    shape = resolved_shape(self.descriptor, size)
    return aten.clone(aten.reshape(self, shape), memory_format="contiguous")


def contiguous(self: Tensor, *, memory_format: str) -> Tensor:
    try:
        if is_in_format(self.descriptor, memory_format.replace("preserve", "contiguous")):
            return self
    except OpkitError as error:
        raise error.within("aten::contiguous") from None
    if memory_format == "preserve":
        raise InvalidValueError("aten::contiguous: 'memory_format' 'preserve' names no order.")
    return aten.clone(self, memory_format=memory_format)


library.op("reshape(Tensor(a) self, SymInt[] shape) -> Tensor(a)", reshape)
library.op("contiguous(Tensor(a) self, *, MemoryFormat memory_format=0) -> Tensor(a)", contiguous)


@composite(library, "_unsafe_view(Tensor self, SymInt[] size) -> Tensor", tags=[Tag.data_movement])
def unsafe_view(self: Tensor, size: list[Dim]) -> Tensor:
    """The schema promises a new tensor. PyTorch returns a view all the same; this is a copy."""
    return aten.clone(aten.view(self, size), memory_format="contiguous")


@composite_view("view_as(Tensor(a) self, Tensor other) -> Tensor(a)")
def view_as(self: Tensor, other: Tensor) -> Tensor:
    return aten.view(self, other.shape)


@composite_view("reshape_as(Tensor(a) self, Tensor other) -> Tensor(a)")
def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    return aten.reshape(self, other.shape)


@composite_view("ravel(Tensor(a) self) -> Tensor(a)")
def ravel(self: Tensor) -> Tensor:
    return aten.view(aten.contiguous(self), [product(self.shape)])


@composite_view("flatten.using_ints(Tensor(a) self, int start_dim=0, int end_dim=-1) -> Tensor(a)")
def flatten(self: Tensor, start_dim: int, end_dim: int) -> Tensor:
    first = wrap_axis(start_dim, self.ndim, "start_dim")
    last = wrap_axis(end_dim, self.ndim, "end_dim")
    require(first <= last, f"'start_dim' must not come after 'end_dim', found {first} and {last}.")
    if first == last and self.ndim:
        return self
    lens = self.shape  # not -1, which could be any length if another is 0
    return aten.reshape(self, [*lens[:first], product(lens[first : last + 1]), *lens[last + 1 :]])


@composite_view("unflatten.int(Tensor(a) self, int dim, SymInt[] sizes) -> Tensor(a)")
def unflatten(self: Tensor, dim: int, sizes: list[Dim]) -> Tensor:
    require_an_axis(self.descriptor)
    require(bool(sizes), "'sizes' must hold at least one length.")
    axis = wrap_axis(dim, self.ndim)
    lens = resolved_shape(TensorDescriptor(self.dtype, [self.shape[axis]]), sizes)
    return aten.view(self, replaced(self.shape, axis, *lens))


function_only("view_copy")
