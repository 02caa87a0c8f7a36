"""Python numbers among a call's arguments, and rounding to a dtype inside a kernel."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from opkit.core import dtypes
from opkit.core.dims import SymDim
from opkit.core.dtypes import Array, DType
from opkit.core.errors import InvalidValueError, ShapeError


def number_array(number: Any) -> Array:
    """A Python number as a 0-dim array: to a kernel it is one more broadcast operand."""
    if isinstance(number, SymDim):
        raise ShapeError(f"the symbolic number {number} has no value on the CPU; use 'meta'.")
    return np.asarray(number)


def require_fits(number: Any, dtype: DType, name: str) -> None:
    """Refuse a number that would overflow, as PyTorch does. It lets -1 stand for 255 in uint8."""
    if isinstance(number, SymDim) or dtype == dtypes.bool_:
        return
    if dtype in dtypes.INTEGERS:
        limits = np.iinfo(dtype)
        lowest = -limits.max if dtype == dtypes.uint8 and isinstance(number, int) else limits.min
        fits = lowest <= number <= limits.max
    else:
        fits = not float(ml_dtypes.finfo(dtype).max) < abs(number) < np.inf
    if not fits:
        raise InvalidValueError(f"'{name}' is {number}, which {dtype} cannot hold.")


def round_step(array: Array, dtype: DType) -> Array:
    """An intermediate value, rounded where PyTorch does not keep a 16-bit float's in float32."""
    return dtypes.cast(dtypes.cast(np.asarray(array), dtype), dtypes.widened(dtype))


def round_step_in_c(expression: str, dtype: DType) -> str:
    """`round_step` as a C expression."""
    is_narrow = dtypes.widened(dtype) != dtype
    return f"ok::to<T>(ok::to<ok::{dtype.name}>({expression}))" if is_narrow else f"({expression})"


def converted(array: Array, casts: Sequence[DType]) -> Array:
    """The array after each of `casts` in turn."""
    for dtype in casts:
        if array.dtype is not dtype:
            array = dtypes.cast(array, dtype)
    return array
