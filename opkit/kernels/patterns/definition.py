"""What every pattern shares: a plan for each call, made from descriptors alone, and the cache."""

import inspect
import keyword
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar, cast

from opkit.core.cache import BoundedCache
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Condition, SymDim, identity
from opkit.core.dtypes import DType
from opkit.core.errors import SchemaError, did_you_mean
from opkit.core.shape_env import current, has_hints
from opkit.core.symbolic.expr import Expr
from opkit.core.tensor import Tensor
from opkit.dispatch import registry, sites
from opkit.dispatch.binding import Stack
from opkit.dispatch.definition import Tag
from opkit.dispatch.operator import Operator
from opkit.dispatch.parser import parse_schema

Gradients: TypeAlias = Mapping[str, Callable[..., object]]
Entry = TypeVar("Entry")
Result = TypeVar("Result", covariant=True)

# The one cache below the dispatcher. It holds what descriptors and options decide about a call:
# a `Plan` for the rules, and a `Specialization` for the launches. Only the addresses are left.
cache: BoundedCache[Any] = BoundedCache(8192)


def remember(key: Hashable, entry: Entry) -> Entry:
    """Put an entry into the cache, unless its call has symbols and must record conditions.

    While a graph is compiled, an entry with symbols is kept by the shape environment instead.
    """
    if _is_concrete(key):
        if not cache:  # or it would keep a closed library's definitions alive
            registry.on_next_removal.append(cache.clear)
        cache.add(key, entry)
    elif has_hints():
        current().answers[key] = entry
    return entry


def recall(key: Hashable) -> Any:
    """What `remember` has kept, or None."""
    return cache.get(key) or (current().answers.get(key) if has_hints() else None)


@dataclass(frozen=True)
class Plan:
    """All that the rules decide about a call."""

    results: tuple[TensorDescriptor, ...]
    common: DType  # the dtype that the operands are promoted to
    why: str
    open_axes: tuple[int, ...] = ()  # of the result: their lengths depend on data, and stand at 0
    masked: tuple[int, ...] = ()  # results that the call does not want: empty here, None to callers


PlanType = TypeVar("PlanType", bound=Plan)


class ByName(Generic[Result]):
    """A rule, a kernel or a gradient, which is called with just the values that it names."""

    def __init__(self, function: Callable[..., Result], names: Sequence[str], role: str) -> None:
        names = [f"{name}_" if keyword.iskeyword(name) else name for name in names]  # as `from_`
        parameters = inspect.signature(function).parameters.values()
        wanted = [p for p in parameters if p.name in names or p.default is p.empty]
        for parameter in wanted:
            if parameter.name not in names:
                raise SchemaError(
                    f"the {role} asks for {parameter.name!r}, but may ask only for "
                    f"{', '.join(names)}.{did_you_mean(parameter.name, names)}"
                )
        self.function = function
        self.places = {parameter.name: names.index(parameter.name) for parameter in wanted}

    def __call__(self, values: Sequence[object]) -> Result:
        return self.function(**{name: values[place] for name, place in self.places.items()})


class Definition(Generic[PlanType]):
    """An operator's functional schema, its rules, its gradients and its tags.

    `grad` maps each differentiable argument to a function written over operators. It may ask for
    `grad`, `result`, any argument, or an argument's shape as `<name>_shape`; autograd keeps just
    what is asked for. Of several results it may ask for one, as `result0`, `result1` and so on.
    An empty mapping says that no gradient flows.
    """

    returns_lists = False  # whether it may return a Tensor[]
    constant_results: tuple[int, ...] = ()  # floating, but with no gradient, as a norm's statistics
    any_value: Collection[int] = ()  # places of numbers of which only the type matters to a plan

    def __init__(self, schema: str, grad: Gradients | None, tags: Iterable[Tag] = ()) -> None:
        self.site = sites.caller(__package__)
        self.schema = parse_schema(schema)
        self.names = [argument.name for argument in self.schema.arguments]
        kinds = {(r.type.leaf if self.returns_lists else r.type).kind for r in self.schema.returns}
        if self.schema.is_mutable or kinds != {"Tensor"}:
            raise SchemaError(
                f"{self.schema.full_name}: a definition has the functional schema, which returns "
                "Tensors and writes to no argument.\nThe others are derived from it."
            )
        self.gradients = None if grad is None else self._gradients(grad)
        self.tags = frozenset(tags)
        if not all(isinstance(tag, Tag) for tag in self.tags):
            raise SchemaError(f"{self.schema.full_name}: 'tags' holds members of ok.Tag alone.")

    def rule(self, values: Stack) -> PlanType:
        """Apply the dtype and shape rules. Tensors come as descriptors."""
        raise NotImplementedError

    def plan(self, args: Stack) -> PlanType:
        """The plan for a call. This alone is the Meta kernel."""
        key = self, call_key(args, self.any_value)
        return cast(PlanType, recall(key)) or remember(key, self.rule(described(args)))

    def by_name(self, function: Callable[..., Result], role: str, *extras: str) -> ByName[Result]:
        """`function` over this operator's arguments, followed by `extras`."""
        return ByName(function, [*self.names, *extras], f"{role} of {self.schema.full_name}")

    def _gradients(self, grad: Gradients) -> dict[int, ByName[object]]:
        if unknown := set(grad) - set(self.names):
            raise SchemaError(
                f"{self.schema.full_name} has no argument {min(unknown)!r} for `grad`."
            )
        extras = [*(f"{name}_shape" for name in self.names), "result", "grad"]
        if len(self.schema.returns) > 1:
            extras += [f"result{place}" for place in range(len(self.schema.returns))]
        return {self.names.index(n): self.by_name(f, "gradient", *extras) for n, f in grad.items()}


def definition_of(op: Operator) -> Definition[Plan] | None:
    """The definition that an operator's kernels were derived from, if they were."""
    definition = op.definition
    return definition if isinstance(definition, Definition) else None


def call_key(args: Stack, any_value: Collection[int]) -> Hashable:
    """Everything about the arguments that a plan can depend on."""
    parts: list[object] = []
    for value in args:
        kind = type(value)
        if kind is Tensor:
            parts.append(value.descriptor.key)
        elif value is None or (len(parts) in any_value and not isinstance(value, Tensor)):
            parts.append(kind)
        elif kind is int or kind is bool:  # the usual options, without a call
            parts.append((kind, value))
        else:
            parts.append(key_of(value))
    return tuple(parts)


def key_of(value: object) -> Hashable:
    """What stands for an argument in a cache."""
    if type(value) is int:
        return int, value
    if type(value) is float:
        return float, value.hex()  # 0.0 equals -0.0, and NaN not itself
    if isinstance(value, (list, tuple)):  # `list | tuple` would be built anew in each call
        return tuple(map(key_of, value))
    if isinstance(value, Tensor):
        return value.descriptor.key
    if isinstance(value, SymDim):
        return cast(Hashable, identity(value))
    if isinstance(value, dict):
        return key_of([[*pair] for pair in value.items()])
    return type(value), value  # with the type, since 1, 1.0 and True are equal


def _is_concrete(key: object) -> bool:
    if isinstance(key, tuple):
        return all(map(_is_concrete, key))
    return not isinstance(key, Expr | SymDim | Condition)


def described(values: Sequence[object]) -> Stack:
    """With descriptors in place of the tensors."""
    return [
        v.descriptor if isinstance(v, Tensor) else described(v) if isinstance(v, list) else v
        for v in values
    ]
