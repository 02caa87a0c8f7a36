"""The data of a constant node."""

from collections.abc import Callable
from functools import cached_property
from typing import Self

from opkit.core.tensor import Tensor
from opkit.graph.shapes import TensorShape


class Constant:
    """A shape now and the elements when they are first needed, so inference reads no weights."""

    def __init__(self, shape: TensorShape, load: Callable[[], Tensor]) -> None:
        self.shape = shape
        self._load = load

    @cached_property
    def tensor(self) -> Tensor:
        return self._load()

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle holds the elements, as the file that they come from may not be there later."""
        return constant_of, (self.tensor,)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # it never changes

    def __repr__(self) -> str:
        return repr(self.shape)


def constant_of(tensor: Tensor) -> Constant:
    """It shares the tensor's memory and keeps its strides."""
    return Constant(TensorShape(tensor.shape, tensor.dtype), lambda: tensor)
