"""Giving the same elements another shape: `view` if the strides allow it, `reshape` in any case."""

from typing import Any

from opkit.core.conditions import known, require
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, product
from opkit.core.errors import InvalidValueError, OpkitError, ShapeError
from opkit.core.layouts import dense_strides
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import composite, view
from opkit.kernels.aten import aten, library
from opkit.kernels.patterns.ordering import is_in_format
from opkit.kernels.patterns.view import Window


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
    """Strides that walk the same memory in the same order.

    Neighbouring axes form a run when one step of the outer is a whole sweep of the inner. A view
    can split and merge axes at will within a run, but no new axis can span two runs.
    """
    if self.is_contiguous:
        return dense_strides(shape)
    axes = [axis for axis, length in enumerate(self.lens) if not known(length == 1)]
    strides: list[Dim] = []
    run: Dim = 1  # the elements of the current run, and how many of them the new axes cover
    covered: Dim = 1
    step = self.strides[axes[-1]]
    for outer, inner in reversed(list(zip([None, *axes], axes, strict=False))):
        run = run * self.lens[inner]
        if outer is not None and known(self.strides[outer] == run * step):
            continue
        for length in reversed(shape[: len(shape) - len(strides)]):
            if known(covered >= run) and not known(length == 1):
                break
            strides.append(covered * step)
            covered = covered * length
        if outer is not None:
            if not known(covered == run):
                raise ShapeError(
                    f"shape {self.lens} with strides {self.strides} has no view as {shape}:\n"
                    f"axes {outer}-{inner} would merge, so axis {outer} needs stride {run * step}, "
                    f"but it has {self.strides[outer]}.\nUse reshape, which copies when it must."
                )
            run, covered, step = 1, 1, self.strides[outer]
    return tuple(reversed(strides))


@view(
    library,
    "view(Tensor(a) self, SymInt[] size) -> Tensor(a)",
    grad={"self": lambda grad, self_shape: aten.reshape(grad, self_shape)},
)
def view_as(self: TensorDescriptor, size: list[Dim]) -> Window:
    shape = resolved_shape(self, size)
    return Window(shape, view_strides(self, shape))


def reshape(self: Tensor, shape: Any) -> Any:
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
def view_copy(self: Tensor, size: list[Dim]) -> Any:
    """Not derived from `view`: as in PyTorch, it copies anyway, so it takes any strides."""
    shape = resolved_shape(self.descriptor, size)
    return aten.clone(aten.reshape(self, shape), memory_format="contiguous")


def contiguous(self: Tensor, *, memory_format: str) -> Any:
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
