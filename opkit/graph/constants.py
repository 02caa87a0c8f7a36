"""The data of a constant node."""

from collections.abc import Callable
from typing import Self

from opkit.core.tensor import Tensor
from opkit.graph.shapes import TensorShape


class Constant:
    """A shape now and the elements when they are first needed, so inference reads no weights."""

    def __init__(
        self,
        shape: TensorShape,
        load: Callable[[], Tensor],
        check: Callable[[], None] | None = None,
    ) -> None:
        self.shape = shape
        self.check = check  # raises if the elements are mapped from a file that has changed
        self._load = load
        self._tensor: Tensor | None = None

    @property
    def tensor(self) -> Tensor:
        if self.check is not None:
            self.check()
        if self._tensor is None:
            self._tensor = self._load()
        return self._tensor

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
