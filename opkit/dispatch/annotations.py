"""What a kernel's Python annotations say: a schema of its own, or a check against a written one."""

import inspect
import json
import numbers
import types
import typing
from collections import abc
from collections.abc import Callable
from typing import Any

import numpy as np

from opkit.core.errors import SchemaError
from opkit.core.tensor import Tensor
from opkit.dispatch.parser import parse_schema
from opkit.dispatch.schema import Schema, Type

_EMPTY = inspect.Parameter.empty
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_PLAIN: dict[Any, str] = {
    Tensor: "Tensor",
    int: "int",
    float: "float",
    bool: "bool",
    str: "str",
    np.dtype: "ScalarType",
    numbers.Number: "Scalar",
}
# Schema types that Python spells with one annotation.
_SPELLED_AS = {"SymInt": "int", "SymFloat": "float", "SymBool": "bool", "DeviceIndex": "int"}
_SPELLED_AS |= dict.fromkeys(("Device", "Layout", "MemoryFormat", "Dimname"), "str")


def infer_schema(name: str, kernel: Callable[..., Any]) -> Schema:
    """The schema that the annotations spell. Names and defaults are the kernel's own."""
    try:
        signature = inspect.signature(kernel, eval_str=True)
    except (NameError, AttributeError, SyntaxError, TypeError, ValueError) as error:
        raise _cannot_infer(name, f"its annotations cannot be read ({error})") from None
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


def check_kernel(schema: Schema, kernel: Callable[..., Any]) -> None:
    """Refuse a kernel whose annotations disagree with the schema. What has none is not checked."""
    try:
        signature = inspect.signature(kernel, eval_str=True)
    except (NameError, AttributeError, SyntaxError, TypeError, ValueError):
        return
    difference = next(_differences(schema, signature), None)
    if difference is not None:
        raise SchemaError(
            f"{schema.full_name}: the kernel does not match the schema: {difference}.\n"
            f"The schema is {schema}\nChange the kernel's annotations, or the schema."
        )


def _differences(schema: Schema, signature: inspect.Signature) -> abc.Iterator[str]:
    """In PyTorch's order: the two counts, then the arguments' types, then the returns'."""
    parameters = list(signature.parameters.values())
    fixed = [p.annotation for p in parameters if p.kind not in _VARIADIC]
    returns = _returns(signature.return_annotation)
    if all(annotation is _EMPTY for annotation in (*fixed, signature.return_annotation)):
        return
    if len(fixed) == len(parameters) != len(schema.arguments):
        yield f"the schema has {len(schema.arguments)} arguments, the kernel {len(fixed)}"
    is_open = len(returns) == 1 and _type_of(returns[0]) is None
    if not is_open and len(returns) != len(schema.returns):
        yield f"the schema has {len(schema.returns)} returns, the kernel {len(returns)}"
    if len(fixed) < len(parameters):  # after *args, positions no longer line up
        fixed = fixed[: [p.kind in _VARIADIC for p in parameters].index(True)]
    for what, declared, found in (
        ("argument", schema.arguments, fixed),
        ("return", schema.returns, returns),
    ):
        for place, (argument, annotation) in enumerate(zip(declared, found, strict=False), 1):
            type_ = _type_of(annotation)
            if type_ is not None and not _agree(argument.type, type_):
                label = f"{what} {place}" + (f" ({argument.name!r})" if argument.name else "")
                yield f"{label} is {argument.type} in the schema, {type_} in the kernel"


def _agree(declared: Type, found: Type) -> bool:
    if declared.kind == "Any" or (declared.kind, found.kind) == ("Scalar", "float"):
        return True  # Python's `float` admits ints too
    return _SPELLED_AS.get(declared.kind, declared.kind) == found.kind and all(
        _agree(a, b) for a, b in zip(declared.items, found.items, strict=True)
    )


def _returns(annotation: Any) -> tuple[Any, ...]:
    """One annotation for each return: a tuple stands for several, and None for none."""
    if annotation is None or annotation is type(None):
        return ()
    parts = typing.get_args(annotation)
    return parts if typing.get_origin(annotation) is tuple and ... not in parts else (annotation,)


def _type_of(annotation: Any) -> Type | None:
    origin, parts = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return _union_type(parts)
    if origin is typing.Annotated:  # Annotated[list[int], 2] is int[2]
        inner = _type_of(parts[0])
        sized = inner is not None and inner.kind == "List" and type(parts[1]) is int
        return Type("List", inner.items, parts[1]) if inner and sized else inner
    if isinstance(origin, type) and origin in _PLAIN:
        return Type(_PLAIN[origin])
    items = tuple(filter(None, (_type_of(part) for part in parts)))
    if not items or len(items) != len(parts) - (... in parts):
        return None
    if origin in (list, tuple, abc.Sequence) and len(set(items)) == 1:
        return Type("List", items[:1], len(parts) if origin is tuple and ... not in parts else None)
    return Type("Dict", items) if origin in (dict, abc.Mapping) and len(items) == 2 else None


def _union_type(parts: tuple[Any, ...]) -> Type | None:
    rest = [part for part in parts if part is not type(None)]
    inner = _type_of(rest[0]) if len(rest) == 1 else None
    if {int, float} <= set(rest) <= {int, float, bool}:
        inner = Type("Scalar")
    return Type("Optional", (inner,)) if inner and len(rest) < len(parts) else inner


def _required_type(name: str, annotation: Any, what: str) -> Type:
    type_ = _type_of(annotation)
    if type_ is not None:
        return type_
    if annotation is _EMPTY:
        raise _cannot_infer(name, f"{what} has no annotation")
    shown = inspect.formatannotation(annotation)
    raise _cannot_infer(name, f"{what} is annotated {shown}, which is no schema type")


def _literal(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, str | np.dtype):
        return json.dumps(str(value), ensure_ascii=False)
    return repr(value).replace("inf", "1e999") if isinstance(value, float) else repr(value)


def _cannot_infer(name: str, why: str) -> SchemaError:
    return SchemaError(
        f"{name}: cannot infer a schema from the kernel: {why}.\n"
        "Annotate with ok.Tensor, int, float, bool, str, and list, dict or `| None` of those,\n"
        'or write the schema out: "scale(Tensor x, float k) -> Tensor".'
    )
