"""Boxing: from a Python call to a stack with one checked value for each argument, and back."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from opkit.core.errors import ArgumentError, did_you_mean
from opkit.core.tensor import Tensor
from opkit.dispatch.converters import Converter, Mismatch, converter, tensor_or_number
from opkit.dispatch.schema import Argument, Schema

Stack: TypeAlias = list[Any]

_MISSING = object()
_NEEDS_NO_CHECK = {"Tensor": Tensor, "float": float, "bool": bool, "str": str}


class Binder:
    """Everything that a call needs from its schema, worked out once."""

    def __init__(self, schema: Schema, numbers_as_tensors: bool = False) -> None:
        arguments = schema.arguments
        self.schema = schema
        self.places = {argument.name: place for place, argument in enumerate(arguments)}
        self.positional = sum(not argument.kwarg_only for argument in arguments)
        self.defaults = [_MISSING if a.default_text is None else a.default for a in arguments]
        self.checks = [
            (place, _NEEDS_NO_CHECK.get(a.type.kind), _converter(a, numbers_as_tensors))
            for place, a in enumerate(arguments)
        ]
        # As in PyTorch, tensors in a Dict bring no keys.
        self.tensor_places = [i for i, a in enumerate(arguments) if a.type.leaf.kind == "Tensor"]

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Stack:
        """The stack of a call. With `kwargs` None, `args` may hold the keyword-only ones too."""
        count = len(args)
        if count > self.positional and (kwargs is not None or count > len(self.defaults)):
            raise self._too_many(count, boxed=kwargs is None)
        stack = [*args, *self.defaults[count:]]
        if kwargs:
            for name, value in kwargs.items():
                place = self.places.get(name, -1)
                if place < count:
                    raise self._bad_keyword(name)
                stack[place] = value
        for place, plain_type, convert in self.checks:
            value = stack[place]
            if type(value) is not plain_type:
                if value is _MISSING:
                    raise self._error(f"argument {self.schema.arguments[place].name!r} is missing.")
                try:
                    stack[place] = convert(value)
                except Mismatch as mismatch:
                    bad = self.schema.arguments[place]
                    raise self._error(
                        f"argument {bad.name!r} must be {bad.type}, {mismatch}"
                    ) from None
        return stack

    def _too_many(self, count: int, boxed: bool) -> ArgumentError:
        if boxed:
            return self._error(f"the stack takes {len(self.defaults)} values, found {count}.")
        keywords = list(self.places)[self.positional :]
        hint = f"\nPass {keywords[0]!r} by keyword." if keywords else ""
        return self._error(f"takes {self.positional} positional arguments, found {count}.{hint}")

    def _bad_keyword(self, name: str) -> ArgumentError:
        if name in self.places:
            return self._error(f"argument {name!r} is given twice.")
        return self._error(f"there is no argument {name!r}.{did_you_mean(name, self.places)}")

    def _error(self, problem: str) -> ArgumentError:
        return ArgumentError(f"{self.schema.full_name}: {problem}\nThe schema is {self.schema}")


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


def boxed(schema: Schema, function: Callable[..., Any]) -> Callable[[Any, Any, Stack], Any]:
    """Wrap a plain kernel so that it takes a stack, and so that its result is checked."""
    check = _result_check(schema)
    has_keywords = any(argument.kwarg_only for argument in schema.arguments)
    plain_type = (
        _NEEDS_NO_CHECK.get(schema.returns[0].type.kind) if len(schema.returns) == 1 else None
    )

    def run(op: Any, keys: Any, stack: Stack) -> Any:
        if has_keywords:
            args, kwargs = unbox(schema, stack)
            result = function(*args, **kwargs)
        else:
            result = function(*stack)
        return result if type(result) is plain_type else check(result)

    return run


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
            problem = f"the kernel must return {wanted}, {mismatch}"
            raise ArgumentError(f"{schema.full_name}: {problem}") from None

    return check


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in a stack, an argument or a result, looking inside lists and tuples."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []
