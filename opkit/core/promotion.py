"""Which dtype results when dtypes meet: PyTorch's rules, which are not NumPy's."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import SymDim
from opkit.core.dtypes import DType
from opkit.core.errors import ArgumentError
from opkit.core.tensor import Tensor

_TIERS = ("tensors with dimensions", "0-dim tensors", "Python numbers")
_CATEGORIES = ("bool", "integer", "floating")


class Promotion(NamedTuple):
    """A promoted dtype and the reason for it."""

    dtype: DType
    why: str


def category(dtype: DType) -> int:
    """0 for bool, 1 for integers, 2 for floats."""
    return 0 if dtype == dtypes.bool_ else 1 if dtype in dtypes.INTEGERS else 2


def can_cast(source: DType, target: DType) -> bool:
    """Whether a result may be stored in `target`: it may lose bits, but not its category."""
    return category(source) <= category(target)


def promote_types(a: DType, b: DType) -> DType:
    """The common dtype of two operands of one tier."""
    if category(a) != category(b):
        return max(a, b, key=category)  # int64 with float16 is float16; NumPy says float64
    if {a, b} == {dtypes.float16, dtypes.bfloat16}:
        return dtypes.float32
    if a in dtypes.FLOATS:
        return max(a, b, key=lambda dtype: dtype.itemsize)
    return np.promote_types(a, b)


def number_dtype(number: object) -> DType:
    """The dtype that a Python number counts as."""
    if isinstance(number, bool):
        return dtypes.bool_
    return dtypes.float32 if isinstance(number, float) else dtypes.int64


def result_type(*operands: object) -> DType:
    """The dtype that tensors, descriptors and numbers promote to, as in `a + b`.

    A dtype, or its name, counts as a tensor with dimensions.
    """
    if not operands:
        raise ArgumentError("result_type needs at least one tensor, dtype or number.")
    return promote(map(_as_operand, operands)).dtype


def _as_operand(value: object) -> object:
    if isinstance(value, Tensor | TensorDescriptor):
        descriptor = value.descriptor if isinstance(value, Tensor) else value
        dtypes.tensor_dtype(descriptor.dtype)
        return descriptor
    if isinstance(value, np.generic) and value.dtype in dtypes.FLOATS:
        return 0.0
    if isinstance(value, np.bool_ | np.integer):
        return value.item()
    if isinstance(value, int | float | SymDim):
        return value
    if isinstance(value, np.ndarray | list | tuple | complex | None):
        raise ArgumentError(
            f"result_type takes tensors, dtypes and real numbers, found {type(value).__name__}."
        )
    return TensorDescriptor(dtypes.tensor_dtype(value), (1,))


def promote(operands: Iterable[object]) -> Promotion:
    """The common dtype of descriptors and numbers. A lower tier counts only by its category."""
    tiers: dict[int, DType] = {}
    for operand in operands:
        if isinstance(operand, TensorDescriptor):
            tier, dtype = (0 if operand.lens else 1), operand.dtype
        else:
            tier, dtype = 2, number_dtype(operand)
        tiers[tier] = promote_types(tiers.get(tier, dtype), dtype)

    (first, result), *lower = sorted(tiers.items())
    why = f"{_TIERS[first]} give {result}"
    for tier, dtype in lower:
        if category(dtype) > category(result):
            result = dtype
            why += f"; {_TIERS[tier]} bring the {_CATEGORIES[category(dtype)]} category: {dtype}"
        else:
            why += f"; {_TIERS[tier]} bring no higher category, so they do not count"
    return Promotion(result, why)
