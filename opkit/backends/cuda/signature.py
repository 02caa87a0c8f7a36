"""A kernel's parameters, and turning Python values into exactly the bytes that they take."""

import struct
from typing import Any, NamedTuple

import numpy as np

from opkit.backends.cuda.driver import Argument, Pointer
from opkit.core import dtypes
from opkit.core.dtypes import Array, DType
from opkit.core.errors import ArgumentError, DTypeError, InvalidValueError, ShapeError
from opkit.core.tensor import Tensor

_RECORD = struct.Struct("<5i")  # `Parameter` in signature.cuh
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_FLOATS = {2: "half", 4: "float", 8: "double"}
_OTHERS = {"b": "bool", "c": "char", "g": "nv_bfloat16", "v": "void", "p": "void*", "s": "struct"}


class Parameter(NamedTuple):
    """See signature.cuh."""

    name: str
    kind: str
    size: int
    lanes: int
    is_pointer: bool
    is_const: bool

    @property
    def dtype(self) -> DType:
        """Of a number, or of one lane of a vector."""
        if self.kind == "g":
            return dtypes.bfloat16
        return np.dtype(f"{'i' if self.kind == 'c' else self.kind}{self.size}")

    def __str__(self) -> str:
        base = _OTHERS.get(self.kind) or (_FLOATS if self.kind == "f" else _INTEGERS)[self.size]
        sign = "unsigned " if self.kind == "u" else ""
        lanes = str(self.lanes) if self.lanes > 1 else ""
        return f"{'const ' * self.is_const}{sign}{base}{lanes}{'*' * self.is_pointer} {self.name}"


def count(signature: bytes) -> int:
    """How many parameters `opkit_signature` describes."""
    return int.from_bytes(signature[:4], "little")


def parameters(signature: bytes, names: list[str]) -> list[Parameter]:
    """Read `opkit_signature`."""
    records = [_RECORD.unpack_from(signature, 4 + i * _RECORD.size) for i in range(len(names))]
    return [
        Parameter(name, chr(kind), size, lanes, bool(pointer), bool(const))
        for name, (kind, size, lanes, pointer, const) in zip(names, records, strict=True)
    ]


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
        return _number(parameter, value)
    if not isinstance(value, tuple | list) or len(value) != parameter.lanes:
        raise ArgumentError(f"'{parameter}' needs {parameter.lanes} numbers, found {value!r}.")
    return _packed(b"".join(_number(parameter, lane).tobytes() for lane in value))


def _pointer(parameter: Parameter, value: Any, strided: bool) -> Pointer:
    if not isinstance(value, Tensor):
        raise ArgumentError(
            f"'{parameter}' needs a tensor, found {type(value).__name__}.\n"
            "Check the order of the arguments, or make one with ok.tensor(data, device=...)."
        )
    if not _may_point_at(parameter, value.dtype):
        raise DTypeError(
            f"'{parameter}' cannot point at a tensor of {value.dtype}.\n"
            "Convert the tensor with .to(dtype), or change the parameter's type."
        )
    descriptor = value.descriptor
    if not (strided or descriptor.is_contiguous):
        raise ShapeError(
            f"{parameter.name!r} is not contiguous: shape {value.shape}, strides {value.strides}. "
            "A kernel gets only its address.\n"
            "Pass .contiguous(), or Kernel(..., strided=True) if the kernel applies the strides."
        )
    if not (parameter.is_const or value.storage.writable):
        raise InvalidValueError(f"'{parameter}' is not const, but its tensor is read-only.")
    offset = int(value.offset) * value.dtype.itemsize
    return Pointer(value.storage.buffer, offset, descriptor, parameter.name, parameter.is_const)


def _may_point_at(parameter: Parameter, dtype: DType) -> bool:
    if parameter.kind in "vs":  # the kernel alone knows what these mean
        return True
    if parameter.kind == "p":  # a tensor cannot hold addresses
        return False
    if parameter.kind in "cu" and dtype.itemsize == parameter.size:
        # Wider unsigned dtypes do not exist, so the signed ones stand in.
        return dtype.kind in ("biu" if parameter.kind == "u" else "iu")
    return bool(dtype == parameter.dtype)


def _number(parameter: Parameter, value: Any) -> Array:
    dtype = parameter.dtype
    is_float = parameter.kind in "fg"
    is_whole = isinstance(value, int | np.integer | np.bool_)
    if not is_whole and not (is_float and isinstance(value, (float, np.floating, _BFLOAT))):
        wanted = "a number" if is_float else "a bool" if parameter.kind == "b" else "an int"
        raise ArgumentError(f"'{parameter}' needs {wanted}, found {type(value).__name__}.")
    try:
        if is_float:
            with np.errstate(over="ignore"):  # too large a number becomes inf, as in C
                return dtypes.cast(np.array(float(value)), dtype)
        if parameter.kind != "b" or int(value) in (0, 1):
            return np.array(int(value), dtype)
    except OverflowError:
        pass
    raise InvalidValueError(f"'{parameter}' cannot hold {value}.\nGive the parameter a wider type.")


_BFLOAT: Any = dtypes.bfloat16.type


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
