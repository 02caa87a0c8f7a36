"""Assertions on tensors. A failure says how many elements differ, where, and by how much."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from opkit.core import creation, dtypes
from opkit.core.dims import identity
from opkit.core.dtypes import Array, DType
from opkit.core.errors import ArgumentError, InvalidValueError
from opkit.core.tensor import Tensor

Compared: TypeAlias = Tensor | Array | Sequence[Tensor | Array]

# ExecuTorch's defaults. Every other dtype must match exactly.
_RTOL = 1e-5
_ATOL = {dtypes.float64: 1e-8, dtypes.float32: 1e-8, dtypes.float16: 1e-3, dtypes.bfloat16: 1e-2}
_MOST_SHOWN = 4


def assert_equal(actual: Compared, expected: Compared, *, check_strides: bool = False) -> None:
    """The same dtype, shape and values. NaN equals NaN, and 0.0 equals -0.0."""
    __tracebackhide__ = True  # pytest then points at the caller
    assert_close(actual, expected, rtol=0, atol=0, check_strides=check_strides)


def assert_close(
    actual: Compared,
    expected: Compared,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    check_strides: bool = False,
) -> None:
    """The same dtype and shape, and `|actual - expected| <= atol + rtol * |expected|` everywhere.

    NaN matches only NaN, and an infinity only itself. Takes tensors, arrays, or lists of them.
    """
    __tracebackhide__ = True
    rtol, atol = as_tolerance(rtol, "'rtol'"), as_tolerance(atol, "'atol'")
    if problem := _difference(actual, expected, rtol, atol, check_strides):
        raise AssertionError(problem)


def as_tolerance(value: object, label: str) -> float | None:
    if value is None:
        return None
    if not (isinstance(value, int | float | np.integer | np.floating) and value >= 0):
        raise InvalidValueError(f"{label} must be 0 or more, found {value!r}.")
    return float(value)


def _difference(
    actual: Any, expected: Any, rtol: float | None, atol: float | None, check_strides: bool
) -> str | None:
    if isinstance(actual, list | tuple) and isinstance(expected, list | tuple):
        if len(actual) != len(expected):
            return f"expected {len(expected)} tensors, found {len(actual)}."
        for place, (a, b) in enumerate(zip(actual, expected, strict=True)):
            if problem := _difference(a, b, rtol, atol, check_strides):
                return f"tensor {place}: {problem}"
        return None
    a, b = _tensor(actual, "actual"), _tensor(expected, "expected")
    if a.dtype != b.dtype:
        return f"expected dtype {b.dtype}, found {a.dtype}."
    if list(map(identity, a.shape)) != list(map(identity, b.shape)):
        return f"expected shape {b.shape}, found {a.shape}."
    if check_strides and _stepped(a) != _stepped(b):
        return f"expected strides {b.strides}, found {a.strides}."
    if "meta" in (a.device, b.device):  # no values, so nothing more can differ
        return None if a.device == b.device else f"expected device {b.device}, found {a.device}."
    return _value_difference(
        a.detach().numpy(), b.detach().numpy(), *_tolerances(a.dtype, rtol, atol)
    )


def _tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray):
        return creation.from_numpy(value)
    raise ArgumentError(
        f"'{name}' must be a Tensor or a NumPy array, found {type(value).__name__}.\n"
        "Make one with ok.tensor, or share another library's with ok.from_dlpack."
    )


def _stepped(tensor: Tensor) -> list[Any]:
    """The strides that matter: an axis of length 1 is never stepped, nor is an empty tensor."""
    lens = list(map(identity, tensor.shape))
    pairs = zip(lens, tensor.strides, strict=True)
    return [] if 0 in lens else [identity(stride) for length, stride in pairs if length != 1]


def _tolerances(dtype: DType, rtol: float | None, atol: float | None) -> tuple[float, float]:
    default_rtol, default_atol = (_RTOL, _ATOL[dtype]) if dtype in _ATOL else (0, 0)
    return default_rtol if rtol is None else rtol, default_atol if atol is None else atol


@np.errstate(all="ignore")
def _value_difference(a: Array, b: Array, rtol: float, atol: float) -> str | None:
    if a.dtype in dtypes.FLOATS:
        a, b = a.astype(np.float64), b.astype(np.float64)
        gap, same = np.abs(a - b), (a == b) | (np.isnan(a) & np.isnan(b))
    else:  # float64 cannot tell large integers apart, and their difference may not fit int64
        high, low = np.maximum(a, b).astype(np.uint64), np.minimum(a, b).astype(np.uint64)
        gap, same = (high - low).astype(np.float64), a == b
    near = np.isfinite(gap) & (gap <= atol + rtol * np.abs(b.astype(np.float64)))
    wrong = np.flatnonzero(~(same | near))
    if not wrong.size:
        return None
    allowed = f" by more than {atol:g} + {rtol:g} * |expected|" if rtol or atol else ""
    lines = [f"{wrong.size} of {a.size} elements differ{allowed}."]
    # The first shows where the trouble starts, and the worst how bad it gets.
    worst = wrong[np.argmax(np.ravel(gap)[wrong])]
    for flat in dict.fromkeys([*wrong[: _MOST_SHOWN - 1], worst]):
        index = tuple(map(int, np.unravel_index(flat, a.shape)))
        remark = " (the worst)" if flat == worst and wrong.size > 1 else ""
        lines.append(f"  at {list(index)}: expected {b[index]}, found {a[index]}{remark}")
    return "\n".join(lines)
