"""The portable kernel of a pointwise definition: its NumPy expression, on converted operands."""

import contextvars
from collections.abc import Callable
from typing import Any

import numpy as np

from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.dtypes import Array, DType
from opkit.core.errors import ShapeError
from opkit.core.storage import Storage
from opkit.core.tensor import Tensor, host_array
from opkit.dispatch.binding import Stack
from opkit.kernels.patterns.definition import Plan
from opkit.kernels.patterns.numbers import number_array
from opkit.kernels.patterns.shortcuts import Fitted

# Running in a copy of this is np.errstate(all="ignore"), at a tenth of the cost.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")


def operand(value: Any, casts: tuple[DType, ...]) -> Any:
    """An argument as the expression sees it. One with no casts is an option."""
    if not casts:
        return value
    array = host_array(value) if isinstance(value, Tensor) else number_array(value)
    for dtype in casts:
        if array.dtype is not dtype:
            array = dtypes.cast(array, dtype)
    return array


def stretched(array: Array, result: TensorDescriptor) -> Array:
    """An expression need not use every operand, so it may give less than the result's shape."""
    try:
        return np.broadcast_to(array, result.lens)  # type: ignore[arg-type]
    except ValueError:
        raise ShapeError(f"its kernel gave shape {array.shape}, not {result.lens}.") from None


def fitted(numpy: Callable[..., Any], plan: Plan, args: Stack) -> Fitted:
    """For a small tensor the expression is the least of the cost, so all else is settled here."""
    (result,), casts = plan.results, plan.notes["casts"]
    dtype, lens, nbytes = result.dtype, result.lens, result.nbytes
    pairs = zip(args, casts, strict=True)
    is_plain = all(isinstance(arg, Tensor) and each == (arg.dtype,) for arg, each in pairs)
    rounds_as_numpy = dtype in (dtypes.float32, dtypes.float64)

    def compute(values: Any) -> Array:
        found = numpy(*(map(host_array, values) if is_plain else map(operand, values, casts)))
        if not rounds_as_numpy:
            found = dtypes.cast(np.asarray(found), dtype)
        return np.array(found, dtype, order="C")  # a copy, since it may be an input

    def fill(*values: Any) -> None:
        host_array(values[-1])[...] = _QUIET.copy().run(compute, values[:-1])

    def make(values: Stack) -> Tensor:
        array = _QUIET.copy().run(compute, values)
        if array.shape != lens:
            array = stretched(array, result).copy()
        return Tensor(result, Storage(CPU, array.ravel().view(dtypes.uint8), nbytes), 0, "unbound")

    places = tuple(range(len(args) + 1))
    return Fitted("portable", fill, places, True, make if result.is_contiguous else None)
