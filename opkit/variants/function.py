"""From a call as one writes it in PyTorch to an overload and its stack.

`ok.ops.aten.view(x, [2, 3])` takes exactly what the schema says. `x.view(2, 3)` is more lenient, in
the ways that PyTorch's argument parser is, and those are all here.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opkit.core.dtypes import FLOATS
from opkit.core.errors import ArgumentError
from opkit.core.tensor import Tensor
from opkit.dispatch import registry
from opkit.dispatch.binding import Stack
from opkit.dispatch.lookup import Overloads, no_overload
from opkit.dispatch.operator import Operator
from opkit.dispatch.schema import Argument, Type
from opkit.transforms.autograd.attributes import requires_grad_
from opkit.variants import nn_forms

Args: TypeAlias = tuple[object, ...]
Kwargs: TypeAlias = dict[str, object]

# Other names for an argument: PyTorch's for `self`, NumPy's, and those of torch.nn.functional.
_ALIASES = {"input": "self", "axis": "dim", "keepdims": "keepdim", "training": "train"}
_INTS = ("int", "SymInt")
_SEQUENCES = (list, tuple, range, np.ndarray)
_BOOLS = (bool, np.bool_)


class ValuesAndIndices(NamedTuple):
    """What `max`, `sort`, `topk` and their kin return."""

    values: Tensor
    indices: Tensor


class MinAndMax(NamedTuple):
    """What `aminmax` returns."""

    min: Tensor
    max: Tensor


_RETURN_TYPES: dict[tuple[str, ...], type[ValuesAndIndices | MinAndMax]] = {
    each._fields: each for each in (ValuesAndIndices, MinAndMax)
}


class Signature:
    """One overload, as Python may call it."""

    def __init__(self, op: Operator) -> None:
        self.op, self.binder = op, op.binder
        arguments, returns = op.schema.arguments, op.schema.returns
        self.positional = [argument for argument in arguments if not argument.kwarg_only]
        self.outs = [a.name for a in arguments if a.kwarg_only and a.type.is_written]
        self.is_factory = "pin_memory" in self.binder.places
        self.return_type = _RETURN_TYPES.get(tuple(result.name for result in returns))
        self.returns_list = any(result.type.kind == "List" for result in returns)
        # Ints may be given apart where their list is all that there is to give: zeros(2, 3).
        others = [argument for argument in self.positional if argument.name != "self"]
        has_varargs = len(others) == 1 and _is_int_list(others[0].type)
        self.varargs = len(self.positional) - 1 if has_varargs else None
        self._flags = [i for i, a in enumerate(self.positional) if a.type.leaf.kind == "bool"]
        # F.elu has `inplace` where the operator has `scale`.
        self._numbers = [i for i, a in enumerate(self.positional) if a.name in ("dim", "scale")]

    def bind(self, args: Args, kwargs: Kwargs, is_lenient: bool) -> Stack | None:
        """The call's stack, or None if the count of arguments or a keyword rules it out."""
        kwargs = kwargs and self._renamed(kwargs)
        if self.varargs is not None:
            args = self._gathered(self.varargs, args, kwargs, is_lenient)
        if not self.binder.could_take(len(args), kwargs):
            return None
        if self._flags or self._numbers:
            self._tell_bools_from_ints(args)
        if is_lenient:
            by_name = {argument.name: argument for argument in self.op.schema.arguments}
            args = tuple(map(_converted, self.positional, args))
            kwargs = {name: _converted(by_name[name], value) for name, value in kwargs.items()}
        return self.binder.bind(args, kwargs)

    def explain_refusal(self, args: Args, kwargs: Kwargs) -> None:
        """Raise the binder's own error for a call that `bind` has ruled out."""
        if self.varargs is not None:
            args = self._gathered(self.varargs, args, kwargs, False)
        self.binder.bind(args, self._renamed(kwargs))

    def _renamed(self, given: Kwargs) -> Kwargs:
        places = self.binder.places
        kwargs: Kwargs = {}
        for name, value in given.items():
            if name == "out" and self.outs and name not in places:
                outs = value if isinstance(value, tuple | list) else [value]
                fits = len(outs) == len(self.outs)
                kwargs |= dict(zip(self.outs, outs, strict=True)) if fits else {name: value}
            elif name not in places and _ALIASES.get(name) in places.keys() - given.keys():
                kwargs[_ALIASES[name]] = value
            elif name in places or not self._is_dropped(name, value):
                kwargs[name] = value
        return kwargs

    def _is_dropped(self, name: str, value: object) -> bool:
        """A keyword that no schema has, or that says nothing."""
        if name == "requires_grad":
            return self.is_factory
        return value is None and name in ("out", "generator")

    def _gathered(self, place: int, args: Args, kwargs: Kwargs, is_lenient: bool) -> Args:
        """With the ints from `place` on as one list."""
        rest, listed = args[place:], self.positional[place]
        if len(rest) == 1:  # for an `int[2]`, the binder repeats a single int
            is_apart = not (isinstance(rest[0], _SEQUENCES) or rest[0] is None or _length(listed))
        else:
            is_left_out = listed.name not in kwargs and listed.default_text is None
            is_apart = bool(rest) or (is_lenient and is_left_out and len(args) == place)
        is_for_another = bool in map(type, rest)  # as in x.var(1, False)
        return (*args[:place], rest) if is_apart and not is_for_another else args

    def _tell_bools_from_ints(self, args: Args) -> None:
        """Or `x.var(1)` could mean `unbiased=True`, and `x.sum(0, 1)` mean `keepdim=True`."""
        for place in self._flags:
            if place < len(args) and type(args[place]) is int:
                raise self._refusal(place, args[place])
        for place in self._numbers:
            if place < len(args) and isinstance(args[place], _BOOLS):
                raise self._refusal(place, args[place])

    def _refusal(self, place: int, value: object) -> ArgumentError:
        argument = self.positional[place]
        found = f"{type(value).__name__} {value}"
        return self.binder.error(
            f"argument {argument.name!r} must be {argument.type}, found {found}."
        )


def _is_int_list(type_: Type) -> bool:
    return type_.leaf.kind in _INTS and type_.depth > (type_.kind == "Optional")


def _length(argument: Argument) -> int | None:
    """The N of `int[N]`."""
    type_ = argument.type
    return (type_.items[0] if type_.kind == "Optional" else type_).length


def _converted(argument: Argument, value: object) -> object:
    """A 0-dim tensor may stand for its number, and a loss's reduction may be given by name."""
    kind = argument.type.leaf.kind
    if isinstance(value, list | tuple) and kind != "Tensor":
        return [_converted(argument, item) for item in value]
    if isinstance(value, str) and argument.name == "reduction" and kind in _INTS:
        return nn_forms.REDUCTIONS.get(value, value)
    if value is None and argument.default_text == "[]":  # as a pooling's `stride=None`
        return []
    if not isinstance(value, Tensor) or value.ndim or value.requires_grad:  # or it would be lost
        return value
    is_number = kind in ("Scalar", "float") or (kind in _INTS and value.dtype not in FLOATS)
    return value.item() if is_number else value


class Function(Overloads):
    """An aten operator as a function of `opkit`. A method is the same, with the tensor first."""

    def __init__(self, name: str) -> None:
        super().__init__(f"aten::{name}")
        self._known: tuple[tuple[Operator, ...] | None, list[Signature]] = None, []

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            signature, stack = self._parse(args, kwargs)
        except ArgumentError:
            if (form := nn_forms.bound(self.__name__.removeprefix("aten::"), args, kwargs)) is None:
                raise
            return form()
        result = signature.op.dispatch(signature.binder, stack)
        if signature.is_factory and "requires_grad" in kwargs:
            return requires_grad_(result, kwargs["requires_grad"])
        if signature.return_type:
            return signature.return_type(*result)
        return tuple(result) if signature.returns_list else result

    def _resolve(self, args: Args, kwargs: Kwargs) -> tuple[Operator, Stack]:
        signature, stack = self._parse(args, kwargs)
        return signature.op, stack

    def _parse(self, args: Args, kwargs: Kwargs) -> tuple[Signature, Stack]:
        """The first overload that takes the call as it is, or else with some values converted."""
        signatures = self._signatures()
        for is_lenient in (False, True):
            errors = []
            for signature in signatures:
                try:
                    if (stack := signature.bind(args, kwargs, is_lenient)) is not None:
                        return signature, stack
                except ArgumentError as error:
                    errors.append(error)
        for signature in [] if errors else signatures:
            try:
                if bool(signature.outs) == ("out" in kwargs) or len(signatures) == 1:
                    signature.explain_refusal(args, kwargs)
            except ArgumentError as error:
                errors.append(error)
        raise no_overload(self.__name__, [*map(str, errors)] or [self._no_out()])

    def _no_out(self) -> str:
        return f"{self.__name__}: it has no `out=` form."

    def _signatures(self) -> list[Signature]:
        overloads, signatures = self._known
        if overloads is None or registry.overloads.get(self.__name__) is not overloads:
            registry.load("aten")
            overloads = registry.overloads.get(self.__name__, ())
            signatures = [Signature(op) for op in overloads]
            self._known = overloads, signatures
        return signatures

    @property
    def __doc__(self) -> str:  # type: ignore[override]
        """For `help` and Jupyter's `?`: the schemas."""
        return "\n".join(str(signature.op.schema) for signature in self._signatures())

    def __reduce__(self) -> tuple[Any, ...]:
        return Function, (self.__name__.removeprefix("aten::"),)
