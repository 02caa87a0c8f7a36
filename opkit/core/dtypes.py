"""Dtypes. They are NumPy's objects, under PyTorch's names."""

import platform
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from opkit.core.errors import DTypeError, did_you_mean

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, DType]

bool_: DType = np.dtype(np.bool_)
uint8: DType = np.dtype(np.uint8)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)
float8: DType = np.dtype(ml_dtypes.float8_e4m3fnuz)
bfloat8: DType = np.dtype(ml_dtypes.float8_e5m2fnuz)

INTEGERS = (uint8, int8, int16, int32, int64)
FLOATS = (float16, bfloat16, float32, float64)
BYTES, HALVES = (uint8, int8), (float16, bfloat16)
NUMBERS = (*INTEGERS, *FLOATS)
REAL = (bool_, *NUMBERS)  # the ten that a tensor can hold
MIOPEN = (float16, float32, int32, int8, bfloat16, float64, float8, bfloat8, int64)

_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_KNOWN = {dtype: dtype for dtype in (*REAL, float8, bfloat8)}
_CLASSES: list[Any] = [bool, int, float, np.intc, np.long, np.longlong, *(d.type for d in _KNOWN)]
_BY_CLASS: dict[type, DType] = {cls: _KNOWN[np.dtype(cls)] for cls in _CLASSES}
_BY_NAME = {dtype.name: dtype for dtype in _KNOWN} | {
    "byte": uint8,
    "char": int8,
    "short": int16,
    "int": int32,
    "long": int64,
    "half": float16,
    "float": float32,
    "double": float64,
    "float8": float8,
    "bfloat8": bfloat8,
}


def as_dtype(value: object) -> DType:
    """The dtype for a name or a dtype object. Names mean what they do in PyTorch, not in NumPy."""
    if isinstance(value, np.dtype):
        if value in _KNOWN:
            return _KNOWN[value]
        name = str(value)
    elif isinstance(value, type):
        if value in _BY_CLASS:
            return _BY_CLASS[value]
        name = value.__name__
    else:
        name = str(value).lower().removeprefix("torch.")
        if name in _BY_NAME:
            return _BY_NAME[name]
    hint = did_you_mean(name, _BY_NAME) if isinstance(value, str) else ""
    raise DTypeError(f"opkit has no dtype {name!r}. Tensors hold {names(REAL)}.{hint}")


def tensor_dtype(value: object) -> DType:
    """As `as_dtype`, but only the dtypes that have kernels."""
    dtype = as_dtype(value)
    if dtype not in REAL:
        raise DTypeError(f"{dtype} is for descriptors only. Tensors hold {names(REAL)}.")
    return dtype


def names(dtypes: tuple[DType, ...]) -> str:
    """The dtypes as a list in a sentence."""
    *first, last = (dtype.name for dtype in dtypes)
    return f"{', '.join(first)} or {last}" if first else last


def widened(dtype: DType) -> DType:
    """The dtype to do arithmetic in: 16-bit floats are only a way to store float32."""
    return float32 if dtype in HALVES else dtype


def cast(array: Array, dtype: DType) -> Array:
    """Convert as PyTorch does, which reaches a 16-bit float by way of float32."""
    if array.dtype == dtype:
        return array
    if dtype in INTEGERS and (array.dtype.kind == "f" or array.dtype == bfloat16):
        array = _for_integer(array, dtype)
    return array.astype(widened(dtype), copy=False).astype(dtype, copy=False)


def _for_integer(floats: Array, dtype: DType) -> Array:
    """What `astype` can take to `dtype` with the same result on every processor.

    The rule is that of `whole_part` in the CPU's prelude.h. A small integer is reached through a
    larger one, so that it wraps. What the larger cannot hold becomes its lowest value, as on x86.
    """
    if _IS_X86:
        return floats.astype(int64) if dtype == uint8 else floats
    larger = int64 if dtype in (uint8, int64) else int32
    limit = np.float32(2 ** (8 * larger.itemsize - 1))  # it widens a 16-bit float
    return np.where(np.abs(floats) < limit, floats, -limit).astype(larger)
