"""The schema of a PyTorch operator, and one for a function, a module or an autograd.Function."""

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from inspect import Parameter, Signature
from typing import Any

import torch
from torch._ops import OpOverload

from opkit.core.errors import ArgumentError
from opkit.dispatch.annotations import signature_of
from opkit.dispatch.binding import Binder, Stack
from opkit.dispatch.schema import Alias, Argument, Schema, Type
from opkit.testing.checker.op_info import Example, inferred_schema

_KINDS = {"Int": "int", "Float": "float", "Bool": "bool", "String": "str", "Number": "Scalar"}
_KINDS |= {"DeviceObj": "Device"}
_KINDS |= {kind: kind for kind in ("Tensor", "SymInt", "ScalarType", "Layout", "MemoryFormat")}
_PYTORCHS_OWN_VALUES = ("ScalarType", "Layout", "MemoryFormat", "Device")
_NAMESPACES = ("", ".nn.functional", ".linalg", ".special", ".fft", ".Tensor")
_WRITTEN = Type("Tensor", alias=Alias(("a",), writes=True))
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def overloads(name: str) -> list[OpOverload]:
    """Those of a name such as "aten::add", less the ones that only TorchScript has."""
    namespace, _, bare = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), bare, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return []
    names = packet.overloads()  # type: ignore[no-untyped-call]
    found = [getattr(packet, overload) for overload in names]
    return [op for op in found if torch._C._dispatch_has_kernel(op.name())]


def public_name(function: object) -> str | None:
    """Such as "torch.linalg.norm", if the function is one of PyTorch's own."""
    name = str(getattr(function, "__name__", ""))
    for path in _NAMESPACES:
        owner: object = torch
        for part in path.split(".")[1:]:
            owner = getattr(owner, part)
        names = [name, name.removeprefix(f"{path[1:]}_")]
        if path == ".nn.functional":  # some of these have other names than they were defined by
            names += [key for key, value in vars(owner).items() if value is function]
        for each in names:
            if inspect.getattr_static(owner, each, None) is function:
                return f"torch{path}.{each}"
    return None


def autograd_function(function: object) -> type[torch.autograd.Function] | None:
    """The class whose `apply` this is."""
    owner = getattr(function, "__self__", None)
    return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


def operator_schema(op: OpOverload) -> Schema:
    theirs = op._schema
    arguments, returns = (
        tuple(map(_argument, each)) for each in (theirs.arguments, theirs.returns)
    )
    schema = Schema(theirs.name, theirs.overload_name, arguments, returns)
    return _with_statistics_written(schema) if torch._library.utils.is_builtin(op) else schema


def _argument(theirs: Any) -> Argument:
    alias = None
    if marks := theirs.alias_info:  # of `Tensor(a)[]`, Python is not told the set
        alias = Alias(tuple(marks.before_set) or ("*",), marks.is_write)
    text = repr(theirs.default_value) if theirs.has_default_value() else None
    type_ = _type(theirs.real_type, theirs.N, alias)
    return Argument(theirs.name, type_, theirs.kwarg_only, text, theirs.default_value)


def _type(theirs: Any, length: int | None, alias: Alias | None) -> Type:
    kind = theirs.kind().removesuffix("Type")
    if kind in ("List", "Optional"):
        item = _type(theirs.getElementType(), length, alias)
        return Type(kind, (item,), length if kind == "List" else None)
    return Type(_KINDS.get(kind, "Any"), alias=alias)


def _with_statistics_written(schema: Schema) -> Schema:
    """PyTorch's batch norms update their running statistics, though their schemas do not say so."""
    names = ("running_mean", "running_var")
    if not re.search("(batch|instance)_norm", schema.name):
        return schema
    written = Type("Optional", (_WRITTEN,))
    arguments = (replace(a, type=written) if a.name in names else a for a in schema.arguments)
    return replace(schema, arguments=tuple(arguments))


def bound(schema: Schema, example: Example) -> Stack:
    """The example's value for each argument. Dtypes, devices and the like stay PyTorch's."""
    arguments = tuple(
        replace(a, type=Type("Any")) if a.type.leaf.kind in _PYTORCHS_OWN_VALUES else a
        for a in schema.arguments
    )
    name = schema.name.removeprefix("aten::").removeprefix("torch.").removeprefix("Tensor.")
    takes_numbers = torch._C._should_allow_numbers_as_tensors(name)
    return Binder(replace(schema, arguments=arguments), takes_numbers).bind(*example)


def function_schema(function: Callable[..., object], example: Example | None) -> Schema:
    """Names come from its signature, or from the aten operator that a built-in function calls."""
    owner, public = autograd_function(function), public_name(function)
    name = str(getattr(owner or function, "__name__", type(function).__name__))
    signature = _signature(function)
    if public and signature is None and (schema := next(_like_aten(name, example), None)):
        return replace(schema, name=public)
    if example is None and (signature is None or not _required(signature)):
        raise ArgumentError(
            f"check_op: cannot tell the parameters of {name}.\n"
            "Give an example of a valid call: check_op(op, examples=[(a, b)])."
        )
    # `apply` wants a gradient for each argument that it is given, so it gets no more of them.
    keeps_defaults = not (owner or public)
    example = example or ((), {})
    schema = inferred_schema(name, _for_example(signature, example, keeps_defaults), example)
    schema = _with_writes(replace(schema, name=public or name), function, example)
    return _with_statistics_written(schema) if public else schema


def _signature(function: Callable[..., object]) -> Signature | None:
    if isinstance(function, torch.nn.Module):
        return signature_of(function.forward)
    if (owner := autograd_function(function)) and (signature := signature_of(owner.forward)):
        parameters = list(signature.parameters.values())
        has_context = owner.setup_context is torch.autograd.Function.setup_context
        skipped = has_context and parameters[0].kind not in _VARIADIC
        return signature.replace(parameters=parameters[skipped:])
    is_compiled = inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)
    return None if is_compiled else signature_of(function)


def _required(signature: Signature) -> list[Parameter]:
    parameters = signature.parameters.values()
    return [p for p in parameters if p.default is p.empty and p.kind not in _VARIADIC]


def _for_example(signature: Signature | None, example: Example, keeps_defaults: bool) -> Signature:
    """The parameters of this call, with one for each value that `*args` and `**kwargs` take."""
    args, kwargs = example
    declared = list(signature.parameters.values()) if signature else []
    is_open = signature is None or any(p.kind is p.VAR_POSITIONAL for p in declared)
    by_position = [p for p in declared if p.kind < Parameter.VAR_POSITIONAL]
    found = by_position[: len(args)]
    later = [p for p in declared[len(found) :] if p.kind not in _VARIADIC]
    if is_open:
        extra = range(len(found), len(args))
        found = [p.replace(default=p.empty) if extra else p for p in found]
        found += [Parameter(f"arg{place}", Parameter.POSITIONAL_OR_KEYWORD) for place in extra]
    has_gap = False  # after a parameter that is left out, the rest have to be passed by keyword
    for parameter in later:
        if keeps_defaults or parameter.name in kwargs or parameter.default is parameter.empty:
            found.append(parameter.replace(kind=Parameter.KEYWORD_ONLY) if has_gap else parameter)
        else:
            has_gap = True
    if signature is None or any(p.kind is p.VAR_KEYWORD for p in declared):
        others = [key for key in kwargs if all(key != p.name for p in found)]
        found += [Parameter(key, Parameter.KEYWORD_ONLY) for key in others]
    given = dict(zip((p.name for p in found), args, strict=False)) | kwargs
    return Signature([_annotated_truly(p, given.get(p.name, p.default)) for p in found])


def _annotated_truly(parameter: Parameter, value: object) -> Parameter:
    """Python enforces no annotation, so one is kept only where the value bears it out."""
    is_number = parameter.annotation in (int, float, bool)
    fits = value is parameter.empty or type(value) in (parameter.annotation, int)
    return parameter if is_number and fits else parameter.replace(annotation=parameter.empty)


def _with_writes(schema: Schema, function: object, example: Example) -> Schema:
    """`inplace=True` says that the first argument is written, and an `out` that is given is too."""
    args, kwargs = example
    given = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
    given = {a.name: a.default for a in schema.arguments} | given
    is_in_place = given.get("inplace", getattr(function, "inplace", False)) is True

    def marked(place: int, argument: Argument) -> Argument:
        is_written = argument.name == "out" or (is_in_place and place == 0)
        if argument.type.kind == "Tensor" and is_written:
            return replace(argument, type=_WRITTEN)
        # An argument of no known type is never varied.
        return replace(argument, type=Type("Any")) if argument.name == "inplace" else argument

    return replace(schema, arguments=tuple(marked(*each) for each in enumerate(schema.arguments)))


def _like_aten(name: str, example: Example | None) -> Iterator[Schema]:
    """The overloads that take the example, each with only the arguments that the example gives."""
    for schema in map(operator_schema, overloads(f"aten::{name}")):
        if example is None:
            kept = [a for a in schema.arguments if a.default_text is None]
            fits = not any(a.kwarg_only for a in kept)
        else:
            args, kwargs = example
            named = [replace(a, kwarg_only=True) for a in schema.arguments if a.name in kwargs]
            kept, fits = [*schema.arguments[: len(args)], *named], _takes(schema, example)
        if fits:
            yield replace(schema, overload_name="", arguments=tuple(kept))


def _takes(schema: Schema, example: Example) -> bool:
    try:
        bound(schema, example)
    except ArgumentError:
        return False
    return True
