"""A copy into any order of the axes. aten's `clone` has only a few memory formats."""

from opkit.backends.launch import Buffer, Schedule
from opkit.core.conditions import require
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape
from opkit.core.dtypes import Array
from opkit.dispatch.definition import Tag
from opkit.kernels import PROMOTE, elementwise, general
from opkit.kernels.fused import library


def _shape(self: TensorDescriptor, order: list[int]) -> Shape:
    problem = f"'order' must hold each axis of shape {self.lens} once, found {order}."
    require(sorted(order) == list(range(len(self.lens))), problem)
    return self.lens


def _specialize(schedule: Schedule, self: Buffer, out: Buffer) -> None:
    elementwise.copy(schedule, self, out)


@general(
    library,
    "reorder(Tensor self, int[] order) -> Tensor",
    PROMOTE,
    _shape,
    order=lambda order: tuple(order),
    widens=False,
    optimized=_specialize,
    tags=[Tag.data_movement],
)
def reorder(self: Array) -> Array:
    """The same elements. In memory the axes lie in `order`, from outermost to innermost."""
    return self
