"""The data of a constant node."""

from collections.abc import Callable
from functools import cached_property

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

    def __repr__(self) -> str:
        return repr(self.shape)
