"""Boxing: from a Python call to a stack with one checked value for each argument, and back."""

import re
from collections.abc import Callable, Sequence
from inspect import Signature
from typing import Any, TypeAlias

from opkit.core.errors import ArgumentError, OpkitError, did_you_mean
from opkit.core.locks import cached_property
from opkit.core.tensor import Tensor
from opkit.dispatch.converters import Converter, Mismatch, converter, tensor_or_number
from opkit.dispatch.schema import Argument, Schema, Type

Stack: TypeAlias = list[Any]

BAD_RETURN = "the kernel must return"

_MISSING = object()
_NEEDS_NO_CHECK = {"Tensor": Tensor, "float": float, "Scalar": float, "bool": bool, "str": str}


class Binder:
    """Everything that a call needs from its schema, worked out once."""

    def __init__(self, schema: Schema, numbers_as_tensors: bool = False) -> None:
        arguments = schema.arguments
        self.schema = schema
        self.numbers_as_tensors = numbers_as_tensors
        self.places = {argument.name: place for place, argument in enumerate(arguments)}
        self.positional = sum(not argument.kwarg_only for argument in arguments)
        self.defaults = [_MISSING if a.default_text is None else a.default for a in arguments]
        self.checks = [
            (place, _plain_type(a.type), _plain_default(a), _converter(a, numbers_as_tensors))
            for place, a in enumerate(arguments)
        ]
        self.tensor_places = [i for i, a in enumerate(arguments) if _brings_keys(a.type)]
        self._required = sum(argument.default_text is None for argument in arguments)
        self._count = len(arguments)
        self.counts = range(self._required, self.positional + 1)  # of a call with no keywords

    def could_take(self, count: int, kwargs: dict[str, Any]) -> bool:
        """A quick test by the count and the keywords alone, for choosing among overloads."""
        fits = count <= self.positional and count + len(kwargs) >= self._required
        return fits and (not kwargs or kwargs.keys() <= self.places.keys())

    def takes_number(self, name: str) -> bool:
        """Whether a number may stand for this Tensor argument, as it may in `add`."""
        return self.checks[self.places[name]][-1] is tensor_or_number

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Stack:
        """The stack of a call. With `kwargs` None, `args` may hold the keyword-only ones too."""
        stack = [*args]
        count = len(stack)
        if count > self.positional and (kwargs is not None or count > self._count):
            raise self._too_many(count, boxed=kwargs is None)
        if count < self._count:
            stack += self.defaults[count:]
        if kwargs:
            for name in kwargs:
                place = self.places.get(name, -1)
                if place < count:
                    raise self._bad_keyword(name)
                stack[place] = kwargs[name]
        for place, plain_type, plain_default, convert in self.checks:
            value = stack[place]
            if type(value) is not plain_type and value is not plain_default:
                if value is _MISSING:
                    raise self.error(f"argument {self.schema.arguments[place].name!r} is missing.")
                try:
                    stack[place] = convert(value)
                except Mismatch as mismatch:
                    bad = self.schema.arguments[place]
                    raise self.error(
                        f"argument {bad.name!r} must be {bad.type}, {mismatch}"
                    ) from None
        return stack

    def _too_many(self, count: int, boxed: bool) -> ArgumentError:
        if boxed:
            return self.error(f"the stack takes {len(self.defaults)} values, found {count}.")
        keywords = list(self.places)[self.positional :]
        hint = f"\nPass {keywords[0]!r} by keyword." if keywords else ""
        return self.error(f"takes {self.positional} positional arguments, found {count}.{hint}")

    def _bad_keyword(self, name: str) -> ArgumentError:
        if name in self.places:
            return self.error(f"argument {name!r} is given twice.")
        return self.error(f"there is no argument {name!r}.{did_you_mean(name, self.places)}")

    def error(self, problem: str) -> ArgumentError:
        """An error that names the operator, and ends with its schema."""
        return ArgumentError(f"{self.schema.full_name}: {problem}\n{self._schema_line}")

    @cached_property
    def _schema_line(self) -> str:
        return f"The schema is {self.schema}"  # kept, since trying overloads makes many errors


def _plain_type(type_: Type) -> type | None:
    """The class whose instances are fine as they are."""
    return _NEEDS_NO_CHECK.get((type_.items[0] if type_.kind == "Optional" else type_).kind)


def _plain_default(argument: Argument) -> object:
    """The default, if it is fine as it is. A list must be copied, and a device looked up."""
    is_plain = argument.default is None or isinstance(argument.default, int)
    return argument.default if argument.default_text is not None and is_plain else object()


def _brings_keys(type_: Type) -> bool:
    """As in PyTorch: Tensor, Tensor?, Tensor[] and Tensor?[] do; Dicts and Tensor[]? do not."""
    for wrapper in ("List", "Optional"):
        if type_.kind == wrapper:
            type_ = type_.items[0]
    return type_.kind == "Tensor"


def _converter(argument: Argument, numbers_as_tensors: bool) -> Converter:
    if numbers_as_tensors and argument.type.kind == "Tensor" and argument.type.alias is None:
        return tensor_or_number
    return converter(argument.type)


def unbox(schema: Schema, stack: Stack) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A stack as the positional and keyword arguments of a Python call."""
    kwargs = {
        a.name: value for a, value in zip(schema.arguments, stack, strict=True) if a.kwarg_only
    }
    return tuple(stack[: len(stack) - len(kwargs)]), kwargs


def boxed(
    schema: Schema, function: Callable[..., Any], signature: Signature | None = None
) -> Callable[[Any, Any, Stack], Any]:
    """Wrap a plain kernel to take a stack, with its result checked and its errors named."""
    check = _result_check(schema)
    keywords = _keywords(schema, signature)
    positional = len(schema.arguments) - len(keywords)
    kinds = [result.type.kind for result in schema.returns]
    plain_type = _NEEDS_NO_CHECK.get(kinds[0]) if len(kinds) == 1 else None

    def run(op: Any, keys: Any, stack: Stack) -> Any:
        try:
            if keywords:
                result = function(*stack[:positional], **{name: stack[i] for i, name in keywords})
            else:
                result = function(*stack)
        except OpkitError as error:
            if not _names_an_operator(error, schema):
                error.within(schema.full_name)
            raise
        return result if type(result) is plain_type else check(result)

    return run


def _names_an_operator(error: OpkitError, schema: Schema) -> bool:
    """It does if it comes from an operator that the kernel called, or if the kernel signed it."""
    bare = schema.name.rpartition("::")[2]
    return bool(re.match(rf"\w+::\w|{bare}(\.\w+)?: ", str(error)))


def _keywords(schema: Schema, signature: Signature | None) -> list[tuple[int, str]]:
    """What a kernel gets by keyword: the keyword-only arguments, unless it names them otherwise."""
    keywords = [(i, a.name) for i, a in enumerate(schema.arguments) if a.kwarg_only]
    if signature is None:
        return keywords
    problems = []
    for chosen in (keywords, []):
        try:
            signature.bind(*schema.arguments[len(chosen) :], **{name: i for i, name in chosen})
        except TypeError as error:
            problems.append(error)
        else:
            return chosen
    raise ArgumentError(
        f"{schema.full_name}: its kernel cannot take the schema's arguments: {problems[0]}.\n"
        f"The schema is {schema}\nA kernel gets every argument, with the defaults filled in.\n"
        "Register one that takes (op, keys, stack) with boxed=True."
    )


def _result_check(schema: Schema) -> Converter:
    converters = [converter(result.type) for result in schema.returns]
    wanted = str(schema).rpartition(") -> ")[2] if converters else "None"

    def check(result: Any) -> Any:
        try:
            if len(converters) == 1:
                return converters[0](result)
            values = () if result is None else result
            if not isinstance(values, tuple | list) or len(values) != len(converters):
                raise Mismatch(result, f"The schema has {len(converters)} returns.")
            return tuple(f(value) for f, value in zip(converters, values, strict=True)) or None
        except Mismatch as mismatch:
            problem = f"{BAD_RETURN} {wanted}, {mismatch}"
            raise ArgumentError(f"{schema.full_name}: {problem}") from None

    return check


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in a stack, an argument or a result, looking inside lists and tuples."""
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []
