"""A C++ kernel's parameters, as its compiler describes them, and what may be passed for each."""

import re
import struct
from typing import Any, NamedTuple

import numpy as np

from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import Array, DType
from opkit.core.errors import ArgumentError, DTypeError, InvalidValueError, ShapeError

_RECORD = struct.Struct("<5i")  # `Parameter` in cuda/signature.cuh and cpu/kernel.h
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_FLOATS = {2: "half", 4: "float", 8: "double"}
_OTHERS = {"b": "bool", "c": "char", "g": "nv_bfloat16", "v": "void", "p": "void*", "s": "struct"}
_BFLOAT: Any = dtypes.bfloat16.type


class Parameter(NamedTuple):
    """See cuda/signature.cuh."""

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


def check_source(source: str, name: str) -> tuple[str, str]:
    """A kernel's source and name, tidied. The name is pasted into C++, so it must be plain."""
    for label, text in (("source", source), ("name", name)):
        if not isinstance(text, str):
            raise ArgumentError(f"Kernel: {label!r} must be a str, found {type(text).__name__}.")
    if not re.fullmatch(r"[\w:]+ *(<[\w:<>,+*()' -]*>)?", name.strip()):
        raise InvalidValueError(
            f"Kernel: 'name' must be like 'scale' or 'scale<float, 4>', found {name[:60]!r}.\n"
            "The source comes first, then the name."
        )
    return source.removeprefix("\ufeff").replace("\r\n", "\n"), name.strip()


def parameter_names(declared: str, count: int) -> list[str]:
    """From the text between the parentheses, for messages. What a macro hides is numbered."""
    while (flat := re.sub(r"<[^<>]*>|\([^()]*\)|\[[^][]*\]", " ", declared)) != declared:
        declared = flat
    words = [re.findall(r"\w+", part.partition("=")[0]) for part in declared.split(",")]
    if len(words) != count:
        words = [[]] * count
    return [each[-1] if len(each) > 1 else f"#{i + 1}" for i, each in enumerate(words)]


def parameter_count(signature: bytes) -> int:
    """How many parameters `opkit_signature` describes."""
    return int.from_bytes(signature[:4], "little")


def signature_size(count: int) -> int:
    """The bytes that `opkit_signature` takes for so many parameters."""
    return 4 + count * _RECORD.size


def read_parameters(signature: bytes, names: list[str]) -> list[Parameter]:
    """Read `opkit_signature`."""
    records = [_RECORD.unpack_from(signature, signature_size(i)) for i in range(len(names))]
    return [
        Parameter(name, chr(kind), size, lanes, bool(pointer), bool(const))
        for name, (kind, size, lanes, pointer, const) in zip(names, records, strict=True)
    ]


def check_pointer(parameter: Parameter, descriptor: TensorDescriptor, strided: bool) -> None:
    """Refuse a tensor that the kernel would misread."""
    if not _may_point_at(parameter, descriptor.dtype):
        raise DTypeError(
            f"'{parameter}' cannot point at a tensor of {descriptor.dtype}.\n"
            "Convert the tensor with .to(dtype), or change the parameter's type."
        )
    if not (strided or descriptor.is_contiguous):
        raise ShapeError(
            f"{parameter.name!r} is not contiguous: shape {descriptor.lens}, strides "
            f"{descriptor.strides}. A kernel gets only its address.\n"
            "Pass .contiguous(), or Kernel(..., strided=True) if the kernel applies the strides."
        )


def _may_point_at(parameter: Parameter, dtype: DType) -> bool:
    if parameter.kind in "vs":  # the kernel alone knows what these mean
        return True
    if parameter.kind == "p":  # a tensor cannot hold addresses
        return False
    if parameter.kind in "cu" and dtype.itemsize == parameter.size:
        # Wider unsigned dtypes do not exist, so the signed ones stand in.
        return dtype.kind in ("biu" if parameter.kind == "u" else "iu")
    return bool(dtype == parameter.dtype)


def as_number(parameter: Parameter, value: Any) -> Array:
    """`value` in exactly the type of the parameter."""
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
