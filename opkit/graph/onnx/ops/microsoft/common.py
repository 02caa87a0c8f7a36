"""Checks that a schema would make."""

from collections.abc import Collection

from opkit.core.dtypes import FLOATS, DType, int32, names
from opkit.core.errors import DTypeError, UnsupportedError
from opkit.core.tensor import Tensor

INT32 = (int32,)


def require_dtype(allowed: Collection[DType], **operands: Tensor | None) -> None:
    """Require that the operands that are given have one dtype, out of `allowed`."""
    for name, tensor in operands.items():
        if tensor is None:
            continue
        if tensor.dtype not in allowed:
            raise DTypeError(f"{name!r} must be {names(tuple(allowed))}, found {tensor.dtype}.")
        allowed = (tensor.dtype,)


def require_floats(**operands: Tensor | None) -> None:
    require_dtype(FLOATS, **operands)


def refuse(operator: str, **options: object) -> None:
    """Refuse the first of these inputs and attributes that is given, or is switched on."""
    for name, value in options.items():
        if isinstance(value, Tensor) or value:
            raise UnsupportedError(f"opkit's {operator} does not implement {name!r}.")
