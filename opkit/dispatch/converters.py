"""For each schema type, a function that checks a Python value and puts it in its plain form."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from opkit.core import dtypes
from opkit.core.devices import as_device
from opkit.core.dims import Condition, SymDim
from opkit.core.errors import OpkitError
from opkit.core.layouts import MEMORY_FORMATS
from opkit.core.storage import Storage
from opkit.core.tensor import Tensor
from opkit.dispatch.schema import Type

Converter: TypeAlias = Callable[[Any], Any]

_INTS = (int, np.integer, np.bool_)
_FLOATS = (float, np.floating, dtypes.bfloat16.type)
# PyTorch's enums, by which a schema writes a default as a number.
_ENUMS: dict[str, dict[int, str]] = {
    "MemoryFormat": dict(enumerate(MEMORY_FORMATS)),
    "Layout": {0: "strided"},
    "ScalarType": {
        **dict(enumerate(("byte", "char", "short", "int", "long", "half", "float", "double"))),
        11: "bool",
        15: "bfloat16",
    },
}


class Mismatch(Exception):
    """A value is not of its type. The caller, who knows the argument, words the error."""

    def __init__(self, value: object, hint: str = "") -> None:
        self.value = value
        self.hint = hint
        self.path = ""  # to the value within a list or a dict, such as "[2]"

    def __str__(self) -> str:
        value, found = self.value, type(self.value).__name__
        if value is None:
            found = "None"
        elif isinstance(value, float | str) or (isinstance(value, int) and abs(value) < 2**128):
            found += f" {reprlib.repr(value)}"
        where = f" at {self.path}" if self.path else ""
        return f"found {found}{where}.\n{self.hint}".strip()


def _tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray):
        raise Mismatch(value, "Wrap it with ok.from_numpy.")
    if hasattr(value, "__dlpack__"):
        raise Mismatch(value, "It belongs to another library; wrap it with ok.from_dlpack.")
    raise Mismatch(
        value, "Make one with ok.tensor." if isinstance(value, int | float | list) else ""
    )


def _int(value: Any) -> int:
    if type(value) is int and -(2**63) <= value < 2**63:
        return value
    if not isinstance(value, _INTS):
        raise Mismatch(value)
    if not -(2**63) <= int(value) < 2**63:
        raise Mismatch(value, "An int must fit in 64 bits.")
    return int(value)


def _float(value: Any) -> float:
    if not isinstance(value, _FLOATS) and not isinstance(value, _INTS):
        raise Mismatch(value)
    try:
        return float(value)
    except OverflowError:
        raise Mismatch(value, "It is too large for a float.") from None


def _bool(value: Any) -> bool:
    if isinstance(value, _INTS) and value in (0, 1):
        return bool(value)
    raise Mismatch(value)


def _sym_int(value: Any) -> Any:
    return value if isinstance(value, SymDim) else _int(value)


def _scalar(value: Any) -> Any:
    if isinstance(value, _FLOATS):
        return float(value)
    if isinstance(value, (bool, np.bool_)):
        return bool(value)
    if isinstance(value, (complex, np.complexfloating)):
        raise Mismatch(value, "opkit has no complex numbers.")
    return _sym_int(value)


def tensor_or_number(value: Any) -> Any:
    """For binary operators, which take a number where the schema says Tensor."""
    if type(value) is float:
        return value
    is_number = isinstance(value, (int, float, complex, np.generic, SymDim))
    return _scalar(value) if is_number else _tensor(value)


def _instance(*classes: type) -> Converter:
    def convert(value: Any) -> Any:
        if not isinstance(value, classes):
            raise Mismatch(value)
        return value

    return convert


def _one_of(*choices: str) -> Converter:
    def convert(value: Any) -> Any:
        if not (isinstance(value, str) and value in choices):
            raise Mismatch(value, f"It is one of {', '.join(map(repr, choices))}.")
        return value

    return convert


def _through(lookup: Converter) -> Converter:
    def convert(value: Any) -> Any:
        try:
            return lookup(value)
        except OpkitError as error:
            raise Mismatch(value, str(error)) from None

    return convert


_NAMED: dict[str, Converter] = {
    "Tensor": _tensor,
    "int": _int,
    "float": _float,
    "bool": _bool,
    "str": _instance(str),
    "Scalar": _scalar,
    "SymInt": _sym_int,
    "SymFloat": _float,
    "SymBool": lambda value: value if isinstance(value, Condition) else _bool(value),
    "ScalarType": _through(dtypes.tensor_dtype),
    "Device": _through(lambda name: str(as_device(name).name)),
    "DeviceIndex": _int,
    "Layout": _one_of("strided"),
    "MemoryFormat": _one_of(*MEMORY_FORMATS),
    "Storage": _instance(Storage),
    "Dimname": _instance(str),
    "complex": _instance(complex, float, int),
}
TYPE_NAMES = (*_NAMED, "Dict", "Generator", "Stream", "QScheme", "Any")


def is_opaque(type_: Type) -> bool:
    """Whether opkit has no class for the type, so that its values pass through as they come."""
    return not type_.items and type_.kind not in _NAMED


def converter(type_: Type) -> Converter:
    """The function for a type, built once from those of its parts."""
    if type_.kind == "Optional":
        inner = converter(type_.items[0])
        return lambda value: None if value is None else inner(value)
    if type_.kind == "List":
        return _list_converter(type_)
    if type_.kind == "Dict":
        return _dict_converter(*map(converter, type_.items))
    return _instance(object) if is_opaque(type_) else _NAMED[type_.kind]


def _list_converter(type_: Type) -> Converter:
    item = converter(type_.items[0])
    # The N of `int[N]` is what one number expands to. It is no check: `int[1] dim` takes [0, 2].
    repeats = type_.length if type_.items[0].kind in ("int", "SymInt", "float") else None

    def convert(values: Any) -> list[Any]:
        if not isinstance(values, (list, tuple, range)):
            if isinstance(values, np.ndarray) and values.ndim == 1:
                return convert(values.tolist())
            if repeats:
                return [item(values)] * repeats
            raise Mismatch(values, "Pass a list or a tuple.")
        converted: list[Any] = []
        try:
            for value in values:
                converted.append(item(value))
        except Mismatch as mismatch:
            mismatch.path = f"[{len(converted)}]{mismatch.path}"
            raise
        return converted

    return convert


def _dict_converter(key_type: Converter, value_type: Converter) -> Converter:
    def convert(values: Any) -> dict[Any, Any]:
        if not isinstance(values, Mapping):
            raise Mismatch(values)
        converted = {}
        for key, value in values.items():
            try:
                converted[key_type(key)] = value_type(value)
            except Mismatch as mismatch:
                mismatch.path = f"[{reprlib.repr(key)}]{mismatch.path}"
                raise
        return converted

    return convert


def default_value(type_: Type, literal: object) -> object:
    """The value of a default as a schema writes it."""
    if type_.leaf.kind == "Device" and isinstance(literal, str):
        return literal  # the device need not exist until the call
    if type_.leaf.kind in _ENUMS and isinstance(literal, int):
        literal = _ENUMS[type_.leaf.kind].get(literal, literal)
    return converter(type_)(literal)
