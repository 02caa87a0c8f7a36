"""What a kernel's Python annotations say: a schema of its own, or a check against a written one."""

import functools
import inspect
import numbers
import re
import types
import typing
from abc import ABCMeta
from collections import abc
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from typing import Any

import numpy as np

from opkit.core.errors import SchemaError
from opkit.core.storage import Storage
from opkit.core.tensor import Tensor
from opkit.dispatch.converters import is_opaque
from opkit.dispatch.parser import parse_schema
from opkit.dispatch.schema import Argument, Schema, Type

_EMPTY = inspect.Parameter.empty
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_OPEN = Type("Any")  # an annotation that is absent, or too loose to compare
_PLAIN: dict[Any, str] = {
    Tensor: "Tensor",
    int: "int",
    float: "float",
    bool: "bool",
    str: "str",
    complex: "complex",
    np.dtype: "ScalarType",
    numbers.Number: "Scalar",
    Storage: "Storage",
}
# Schema types that Python spells with one annotation.
_SPELLED_AS = {"SymInt": "int", "SymFloat": "float", "SymBool": "bool", "DeviceIndex": "int"}
_SPELLED_AS |= dict.fromkeys(("Device", "Layout", "MemoryFormat", "Dimname"), "str")


def signature_of(kernel: Callable[..., Any]) -> inspect.Signature | None:
    """The parameters that are left for the dispatcher to fill. Some built-ins tell none."""
    try:
        signature = inspect.signature(kernel)
    except (TypeError, ValueError):
        return None
    with suppress(Exception):  # quoted annotations that do not evaluate stay as text
        signature = inspect.signature(kernel, eval_str=True)
    fixed = kernel.keywords if isinstance(kernel, functools.partial) else ()
    left = [parameter for name, parameter in signature.parameters.items() if name not in fixed]
    return signature.replace(parameters=left)


def infer_schema(name: str, kernel: Callable[..., Any]) -> Schema:
    """The schema that the annotations spell. Names and defaults are the kernel's own."""
    signature = signature_of(kernel)
    if signature is None:
        raise _cannot_infer(name, "it has no signature")
    parts = []
    for parameter in signature.parameters.values():
        if parameter.kind in _VARIADIC:
            raise _cannot_infer(name, f"'{parameter}' stands for any number of arguments")
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        type_ = _required_type(name, parameter.annotation, f"argument {parameter.name!r}")
        default = "" if parameter.default is _EMPTY else f"={_literal(parameter.default)}"
        parts.append(f"{type_} {parameter.name}{default}")
    returns = [_required_type(name, a, "the result") for a in _returns(signature.return_annotation)]
    return parse_schema(f"{name}({', '.join(parts)}) -> ({', '.join(map(str, returns))})")


def check_kernel(schema: Schema, signature: inspect.Signature) -> None:
    """Refuse a kernel whose annotations disagree with the schema. What has none is not checked."""
    difference = next(_differences(schema, signature), None)
    if difference is not None:
        raise SchemaError(
            f"{schema.full_name}: the kernel does not match the schema: {difference}.\n"
            f"The schema is {schema}\nChange the kernel's annotations, or the schema."
        )


def _differences(schema: Schema, signature: inspect.Signature) -> abc.Iterator[str]:
    """In PyTorch's order: the two counts, then the arguments' types, then the returns'."""
    parameters, result = list(signature.parameters.values()), signature.return_annotation
    if all(annotation is _EMPTY for annotation in (*(p.annotation for p in parameters), result)):
        return
    # After *args, positions no longer line up.
    fixed = list(takewhile(lambda parameter: parameter.kind not in _VARIADIC, parameters))
    if len(fixed) == len(parameters) != len(schema.arguments):
        yield f"the schema has {len(schema.arguments)} arguments, the kernel {len(fixed)}"
    returns_a_list = [r.type.kind for r in schema.returns] == ["List"] and result is not None
    returns = (result,) if returns_a_list else _returns(result)
    if len(returns) != len(schema.returns) and not _may_be_several(result):
        yield f"the schema has {len(schema.returns)} returns, the kernel {len(returns)}"
    by_keyword = {p.name: p for p in fixed if p.kind is not p.POSITIONAL_ONLY}
    for place, (argument, parameter) in enumerate(zip(schema.arguments, fixed, strict=False), 1):
        receiver = by_keyword.get(argument.name, parameter) if argument.kwarg_only else parameter
        yield from _difference(f"argument {place}", argument, receiver.annotation)
    if len(returns) == len(schema.returns):
        for place, (declared, found) in enumerate(zip(schema.returns, returns, strict=True), 1):
            yield from _difference(f"return {place}", declared, found)


def _difference(label: str, declared: Argument, annotation: Any) -> abc.Iterator[str]:
    found = _type_of(annotation)
    if not _agree(declared.type, found):
        name = f" ({declared.name!r})" if declared.name else ""
        yield f"{label}{name} is {declared.type} in the schema, {found} in the kernel"


def _agree(declared: Type, found: Type) -> bool:
    if found == _OPEN or is_opaque(declared):
        return True
    if (declared.kind, found.kind) == ("Scalar", "float"):
        return True  # Python's `float` admits ints too
    return _SPELLED_AS.get(declared.kind, declared.kind) == found.kind and all(
        _agree(a, b) for a, b in zip(declared.items, found.items, strict=True)
    )


def _returns(annotation: Any) -> tuple[Any, ...]:
    """One annotation for each return: a tuple stands for several, and None for none."""
    if annotation is None or annotation is type(None):
        return ()
    parts = typing.get_args(annotation)
    is_several = typing.get_origin(annotation) is tuple and ... not in parts and len(parts) != 1
    return parts if is_several else (annotation,)


def _may_be_several(annotation: Any) -> bool:
    """Whether a return annotation leaves the count open, as `Any` and `tuple[Tensor, ...]` do."""
    if annotation is tuple or ... in typing.get_args(annotation):
        return True
    return (
        annotation is not None and len(_returns(annotation)) == 1 and _type_of(annotation) == _OPEN
    )


def _type_of(annotation: Any) -> Type:
    """The schema type. A class that has none stands under its own name, and so fits no schema."""
    origin, parts = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return _union_type(parts)
    if origin is typing.Annotated:  # Annotated[list[int], 2] is int[2]
        inner = _type_of(parts[0])
        is_sized = inner.kind == "List" and type(parts[1]) is int
        return Type("List", inner.items, parts[1]) if is_sized else inner
    if not isinstance(origin, type) or origin in (_EMPTY, Any, object):
        return _OPEN
    items = tuple(_type_of(part) for part in parts if part is not ...)
    if origin in (list, tuple, abc.Sequence):
        length = len(parts) if origin is tuple and parts and ... not in parts else None
        return Type("List", items[:1] if len(set(items)) == 1 else (_OPEN,), length)
    if origin in (dict, abc.Mapping):
        return Type("Dict", items if len(items) == 2 else (_OPEN, _OPEN))
    if origin in _PLAIN:
        return Type(_PLAIN[origin])
    return _OPEN if isinstance(origin, ABCMeta) else Type(inspect.formatannotation(origin))


def _union_type(parts: tuple[Any, ...]) -> Type:
    rest = [part for part in parts if part is not type(None)]
    inner = _type_of(rest[0]) if len(rest) == 1 else _OPEN
    if {int, float} <= set(rest) <= {int, float, bool}:
        inner = Type("Scalar")
    return Type("Optional", (inner,)) if len(rest) < len(parts) else inner


def _is_spelled_out(type_: Type) -> bool:
    if type_.items:
        return all(map(_is_spelled_out, type_.items))
    return type_.kind in _PLAIN.values()


def _required_type(name: str, annotation: Any, what: str) -> Type:
    type_ = _type_of(annotation)
    if _is_spelled_out(type_):
        return type_
    if annotation is _EMPTY:
        raise _cannot_infer(name, f"{what} has no annotation")
    shown = inspect.formatannotation(annotation)
    why = "cannot be evaluated" if isinstance(annotation, str) else "is no schema type"
    raise _cannot_infer(name, f"{what} is annotated {shown}, which {why}")


def _literal(value: object) -> str:
    """A Python default as a schema writes it."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, str | np.dtype):
        escaped = re.sub(r'["\\\x00-\x1f]', lambda char: f"\\{ord(char[0]):03o}", str(value))
        return f'"{escaped}"'
    return str(value).replace("inf", "1e999") if isinstance(value, float) else str(value)


def _cannot_infer(name: str, why: str) -> SchemaError:
    return SchemaError(
        f"{name}: cannot infer a schema from the kernel: {why}.\n"
        "Annotate with ok.Tensor, int, float, bool, str, and list, dict or `| None` of those,\n"
        'or write the schema out: "scale(Tensor x, float k) -> Tensor".'
    )
