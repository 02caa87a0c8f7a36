"""What is checked: one overload of an operator, or a function with a schema inferred for it."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from opkit.core import creation
from opkit.core.dtypes import Array
from opkit.core.errors import ArgumentError, OpkitError
from opkit.core.locks import cached_property
from opkit.core.tensor import Tensor, untracked
from opkit.dispatch import registry
from opkit.dispatch.annotations import infer_schema, signature_of
from opkit.dispatch.binding import Binder
from opkit.dispatch.converters import tensor_or_number
from opkit.dispatch.definition import Tag
from opkit.dispatch.lookup import Overloads
from opkit.dispatch.operator import Operator
from opkit.dispatch.schema import Alias, Argument, Schema, Type
from opkit.testing.checker.cases import Case, on_arrays

Example = tuple[tuple[object, ...], dict[str, object]]  # args and kwargs


class Observer:
    """What is seen of one call besides its results. New memory holds `fill` during the call."""

    def __init__(self, fill: int) -> None:
        self.fill = fill
        self.overrun: str | None = None  # a write outside an allocation
        self.is_random = False  # it is known to have drawn random numbers


class OpInfo:
    """One schema and the function that implements it. The name is that of PyTorch's record."""

    is_pytorch = False
    refuses_with = "an ok.OpkitError"

    def __init__(self, function: Callable[..., object], schema: Schema) -> None:
        self.function = function
        self.schema = schema
        self.name = schema.full_name
        self.op = function if isinstance(function, Operator) else None
        self.types = {a.name: a.type for a in schema.arguments}
        self.written = [a.name for a in schema.arguments if a.type.is_written]
        self.outs = [a.name for a in schema.arguments if _is_out(a)]
        self.inputs = [a for a in schema.arguments if not _is_out(a)]

    @cached_property
    def functional(self) -> "OpInfo | None":
        """The overload that returns what this one writes. It tells what `out` must look like."""
        return _functional(self) if self.written else None

    def siblings(self, name: str) -> Iterator["OpInfo"]:
        """The overloads that are registered under a name, if this is registered too."""
        for op in registry.overloads.get(name, ()) if self.op else ():
            yield OpInfo(op, op.schema)

    @property
    def has_shape_arguments(self) -> bool:
        """Whether an argument names axes or sizes, so that the tensors' shapes are not free."""
        return any(names_an_axis(name) or "[" in str(type_) for name, type_ in self.types.items())

    @property
    def is_uninitialized(self) -> bool:
        """Whether it may leave its result unwritten.

        An operator that is registered by hand has no tags, so the name `empty` says so too.
        """
        words = self.schema.name.partition("::")[2].split("_")
        return "empty" in words[:2] or (self.op is not None and Tag.uninitialized in self.op.tags)

    def call(self, values: Mapping[str, object]) -> object:
        arguments = self.schema.arguments
        keywords = {a.name: values[a.name] for a in arguments if a.kwarg_only}
        return self.function(*(values[a.name] for a in arguments if not a.kwarg_only), **keywords)

    def observer(self, fill: int) -> Observer:
        return Observer(fill)

    def observed_call(self, values: Mapping[str, object], observer: Observer) -> object:
        """The call on opkit's tensors. For opkit's own operators, `guarded_memory` sees it all."""
        return self.call(values)

    def bind(self, example: Example) -> Case:
        """An example as a case, with copies of its tensors. The example may omit `out`."""
        args, kwargs = example
        gives_out = set(self.outs) & set(kwargs) or len(args) > len(self.inputs)
        arguments = self.schema.arguments if gives_out else tuple(self.inputs)
        # Binary operators take a number for a Tensor, and only their own binder tells which do.
        checks = self.op.binder.checks if self.op else ()
        numbers = any(convert is tensor_or_number for *_, convert in checks)
        binder = Binder(replace(self.schema, arguments=arguments), numbers)
        stack = on_arrays(_values, binder.bind(args, kwargs), Tensor)
        named = {a.name: value for a, value in zip(arguments, stack, strict=True)}
        return Case({n: v for n, v in named.items() if not (self.functional and n in self.outs)})


def names_an_axis(name: str) -> bool:
    return bool(re.fullmatch(r"(\w+_)?(dim|dims|dimension|axis|axes)\d?", name))


def _values(tensor: Tensor) -> Array:
    return untracked(tensor).numpy().copy()


def _is_out(argument: Argument) -> bool:
    return argument.type.is_written and (argument.kwarg_only or argument.name.startswith("out"))


def _functional(info: OpInfo) -> OpInfo | None:
    def described(arguments: Sequence[Argument]) -> set[tuple[str, str, str]]:
        return {(a.name, a.type.kind, a.type.leaf.kind) for a in arguments}

    name, mine = info.schema.name, described(info.inputs)
    for op in info.siblings(name if info.outs else name.removesuffix("_")):
        theirs = op.schema.arguments
        extra = [a for a in theirs if a.name not in info.types]
        if any(map(_is_out, theirs)) or (op.schema.is_mutable and not info.outs):
            continue
        if mine == described([a for a in theirs if a not in extra]) and all(
            a.kwarg_only and a.default_text for a in extra
        ):
            return op
    return None


def op_infos(target: object, examples: Sequence[Example]) -> list[OpInfo]:
    """Functional overloads come first: a fault that all of them share is simplest there."""
    if isinstance(target, Operator):
        return [OpInfo(target, target.schema)]
    if isinstance(target, Overloads):
        names = (target.__name__, f"{target.__name__}_")
        found = [op for name in names for op in registry.overloads.get(name, ())]
        if not found:
            raise ArgumentError(f"check_op: {target.__name__} is no longer defined.")
        return sorted((OpInfo(op, op.schema) for op in found), key=lambda s: bool(s.written))
    if not callable(target) or isinstance(target, np.ufunc):
        raise ArgumentError(
            "check_op: 'op' must be an opkit operator, such as ok.ops.aten.exp, a PyTorch "
            f"operator, or a function of tensors; found {type(target).__name__}.\n"
            "A NumPy function goes in reference=, and ok.find_op looks up a name."
        )
    return [OpInfo(target, _schema_of(target, examples[0] if examples else ((), {})))]


def is_pytorch(function: object) -> bool:
    owner = getattr(function, "__objclass__", function)
    modules = (getattr(owner, "__module__", None), type(function).__module__)
    return any(str(module).partition(".")[0] == "torch" for module in modules)


def _schema_of(function: Callable[..., object], example: Example) -> Schema:
    name, signature = getattr(function, "__name__", "kernel"), signature_of(function)
    if signature is None:
        raise ArgumentError(f"check_op: cannot tell the parameters of {name}; wrap it in a def.")
    return inferred_schema(name, signature, example)


def inferred_schema(name: str, signature: inspect.Signature, example: Example) -> Schema:
    """PyTorch's conventions say what is written: `out`, and the first argument of a `name_`."""
    given: Mapping[str, object] = {}
    with suppress(TypeError):  # binding the example to the schema will word the error
        given = signature.bind_partial(*example[0], **example[1]).arguments
    arguments: list[Argument] = []
    is_in_place = name.endswith("_") and not re.fullmatch(r"__[^i]\w*__", name)
    for parameter in signature.parameters.values():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        has_default = parameter.default is not parameter.empty
        type_ = _type_of(parameter, given.get(parameter.name, parameter.default))
        is_out = parameter.name == "out" and not has_default
        if type_.kind == "Tensor" and (is_out or (is_in_place and not arguments)):
            type_ = Type("Tensor", alias=Alias(("a",), writes=True))
        by_keyword = parameter.kind is parameter.KEYWORD_ONLY
        text = repr(parameter.default) if has_default else None
        arguments.append(Argument(parameter.name, type_, by_keyword, text, parameter.default))
    return Schema(name, "", tuple(arguments), ())


def _type_of(parameter: inspect.Parameter, value: object) -> Type:
    """By its annotation, else by its value in the example or its default, else by its name."""

    def probe(x: object) -> None: ...

    probe.__annotations__["x"] = parameter.annotation
    with suppress(OpkitError):
        return infer_schema("probe", probe).arguments[0].type
    if value is parameter.empty:
        return Type("int" if names_an_axis(parameter.name) else "Tensor")
    if isinstance(value, list) and value and isinstance(value[0], Tensor):
        return Type("List", (Type("Tensor"),))
    kinds = {Tensor: "Tensor", bool: "bool", int: "Scalar", float: "float"}
    is_axis = type(value) is int and names_an_axis(parameter.name)
    return Type("int" if is_axis else kinds.get(type(value), "Any"))


def examples_of(examples: object) -> list[Example]:
    """A list of calls, or one. A call is a tuple that may end in a dict of keywords, or a dict."""
    calls = [] if examples is None else examples if isinstance(examples, list) else [examples]
    return [_example(call) for call in calls]


def _example(call: object) -> Example:
    args: list[object] = list(call) if isinstance(call, tuple | list) else [call]
    kwargs: dict[str, object] = {}
    if args and isinstance(last := args[-1], dict):
        args, kwargs = args[:-1], last
    return tuple(args), kwargs


def with_opkits_tensors(example: Example) -> Example:
    args, kwargs = example
    return tuple(map(_tensors, args)), {name: _tensors(value) for name, value in kwargs.items()}


def _tensors(value: object) -> object:
    """NumPy's and PyTorch's arrays become tensors."""
    if isinstance(value, Tensor):
        return value
    if hasattr(value, "__dlpack__"):
        return creation.tensor(value.detach() if hasattr(value, "detach") else value)
    if isinstance(value, list | tuple) and any(hasattr(item, "__dlpack__") for item in value):
        return [_tensors(item) for item in value]
    return value
