"""Which lengths of a program's inputs become symbols, and how a later call's are read off.

As in PyTorch, a length of 0 or 1 stays a number. Broadcasting, strides and empty tensors all turn
on those two, so a program that knows each symbol to be 2 or more has few cases to tell apart.
"""

from collections.abc import Mapping, Sequence

from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, SymDim, hint, symbol
from opkit.core.shape_env import ShapeEnv
from opkit.core.tensor import Tensor
from opkit.graph.ir.graph import identifier, unused_name
from opkit.graph.ir.nodes import Value


class InputSymbols:
    """Adds symbols to a shape environment, which must be the one that is recording."""

    def __init__(self, shape_env: ShapeEnv, sizes: Mapping[str, int]) -> None:
        self._shape_env = shape_env
        self._hints = shape_env.hints = dict(sizes)
        self._sources: dict[str, tuple[Value, int]] = {}  # the input and axis of each new symbol

    def describe(
        self, value: Value, found: TensorDescriptor, declared: Sequence[Dim | None] | None
    ) -> TensorDescriptor:
        """`found`, with an expression for each length that `declared` does not give as a number."""
        if declared is None or len(declared) != len(found.lens):
            declared = [None] * len(found.lens)
        pairs = enumerate(zip(found.lens, declared, strict=True))
        lens = [self._length(value, axis, int(length), dim) for axis, (length, dim) in pairs]
        return TensorDescriptor(found.dtype, lens, strides=_strides(found, lens))

    def _length(self, value: Value, axis: int, length: int, declared: Dim | None) -> Dim:
        if length < 2 or isinstance(declared, int):
            return length
        if declared is not None and declared.symbols <= self._hints.keys():
            if hint(declared) == length:
                return declared
        elif declared is not None and declared.name is not None:
            return self._new_symbol(declared.name, value, axis, length)
        name = unused_name(identifier(f"{value.name}_{axis}"), self._hints)
        return self._new_symbol(name, value, axis, length)

    def _new_symbol(self, name: str, value: Value, axis: int, length: int) -> SymDim:
        inputs = self._shape_env.inputs
        inputs.setdefault(name, len(inputs))
        self._hints[name], self._sources[name] = length, (value, axis)
        bool(symbol(name) >= 2)  # which records the guard
        return symbol(name)

    def read(self, tensors: Mapping[Value, Tensor]) -> dict[str, int]:
        """The size of each new symbol in another call, whose tensors have the same ranks."""
        return {name: int(tensors[v].shape[axis]) for name, (v, axis) in self._sources.items()}


def _strides(found: TensorDescriptor, lens: Sequence[Dim]) -> list[Dim]:
    """A stride that steps over the whole next axis inwards grows with it. Others are numbers."""
    strides = list(found.strides)
    inner = None
    for axis in reversed(found.dim_order):
        if inner is not None and strides[axis] == found.strides[inner] * found.lens[inner]:
            strides[axis] = strides[inner] * lens[inner]
        if found.lens[axis] > 1:
            inner = axis
    return strides
