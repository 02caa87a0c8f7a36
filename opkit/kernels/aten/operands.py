"""Dtype checks for composites, which have no dtype rule of their own."""

from opkit.core import dtypes
from opkit.core.errors import DTypeError
from opkit.core.tensor import Tensor


def require_floats(**tensors: Tensor | None) -> None:
    """Require a floating dtype of each tensor that is given."""
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype not in dtypes.FLOATS:
            raise DTypeError(
                f"'{name}' must be {dtypes.names(dtypes.FLOATS)}, found {tensor.dtype}.\n"
                "Convert with .to(dtype)."
            )


def require_one_dtype(**tensors: Tensor | None) -> None:
    """Require that each tensor that is given has the dtype of the first."""
    (first, dtype), *rest = ((name, x.dtype) for name, x in tensors.items() if x is not None)
    for name, other in rest:
        if other != dtype:
            raise DTypeError(
                f"'{name}' must be {dtype}, as '{first}' is; found {other}.\n"
                "This operator does not promote. Convert one with .to(dtype)."
            )
