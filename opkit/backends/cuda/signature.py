"""Turning Python values into exactly the bytes that a CUDA kernel's parameters take."""

from typing import Any

import numpy as np

from opkit.backends.cuda.driver import Argument, Pointer
from opkit.backends.parameters import Parameter, as_number, check_pointer
from opkit.core.dtypes import Array
from opkit.core.errors import ArgumentError, InvalidValueError
from opkit.core.tensor import Tensor


def convert(parameter: Parameter, value: Any, strided: bool) -> Argument:
    """CuPy would pass any float as a double and any int as 64 bits, whatever the kernel reads."""
    if parameter.is_pointer:
        return None if value is None else _pointer(parameter, value, strided)
    if isinstance(value, Tensor):
        raise ArgumentError(
            f"'{parameter}' is passed by value, found a tensor.\n"
            "Check the order of the arguments, or pass tensor.item()."
        )
    if parameter.kind == "s":
        return _struct(parameter, value)
    if parameter.lanes == 1:
        return as_number(parameter, value)
    if not isinstance(value, tuple | list) or len(value) != parameter.lanes:
        raise ArgumentError(f"'{parameter}' needs {parameter.lanes} numbers, found {value!r}.")
    return _packed(b"".join(as_number(parameter, lane).tobytes() for lane in value))


def _pointer(parameter: Parameter, value: Any, strided: bool) -> Pointer:
    if not isinstance(value, Tensor):
        raise ArgumentError(
            f"'{parameter}' needs a tensor, found {type(value).__name__}.\n"
            "Check the order of the arguments, or make one with ok.tensor(data, device=...)."
        )
    descriptor = value.descriptor
    check_pointer(parameter, descriptor, strided)
    if not (parameter.is_const or value.storage.writable):
        raise InvalidValueError(f"'{parameter}' is not const, but its tensor is read-only.")
    offset = int(value.offset) * value.dtype.itemsize
    return Pointer(value.storage.buffer, offset, descriptor, parameter.name, parameter.is_const)


def _struct(parameter: Parameter, value: Any) -> Array:
    is_data = isinstance(value, bytes | np.ndarray | np.void)
    data = (value if isinstance(value, bytes) else value.tobytes()) if is_data else None
    if data is None or len(data) != parameter.size:
        found = type(value).__name__ if data is None else f"{len(data)} bytes"
        raise ArgumentError(
            f"'{parameter}' needs {parameter.size} bytes, found {found}.\n"
            "Pass bytes or a NumPy array, laid out as the struct is (np.dtype(..., align=True))."
        )
    return _packed(data)


def _packed(data: bytes) -> Array:
    return np.frombuffer(data, f"V{len(data)}").reshape(())
