"""What every pattern shares: a plan for each call, made from descriptors alone and remembered."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import DType
from opkit.core.errors import SchemaError
from opkit.core.tensor import Tensor
from opkit.dispatch import sites
from opkit.dispatch.binding import Stack
from opkit.dispatch.parser import parse_schema
from opkit.kernels.patterns.by_name import ByName

Gradients: TypeAlias = Mapping[str, Callable[..., Any]]

_MOST_PLANS = 512  # for each definition


@dataclass
class Plan:
    """All that the rules decide about a call."""

    results: tuple[TensorDescriptor, ...]
    common: DType  # the dtype that the operands are promoted to
    why: str
    notes: dict[Any, Any] = field(default_factory=dict)  # what the pattern wants to remember
    open_axes: tuple[int, ...] = ()  # of the result: their lengths depend on data, and stand at 0
    masked: tuple[int, ...] = ()  # results that the call does not want: empty here, None to callers


class Definition:
    """An operator's functional schema, its rules and its gradients.

    `grad` maps each differentiable argument to a function written over operators. It may ask for
    `grad`, `result`, any argument, or an argument's shape as `<name>_shape`; autograd keeps just
    what is asked for. Of several results it may ask for one, as `result0`, `result1` and so on.
    An empty mapping says that no gradient flows.
    """

    returns_lists = False  # whether it may return a Tensor[]
    constant_results: tuple[int, ...] = ()  # floating, but with no gradient, as a norm's statistics
    any_value: Collection[int] = ()  # places of numbers of which only the type matters to a plan

    def __init__(self, schema: str, grad: Gradients | None) -> None:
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
        self._plans: dict[Hashable, Plan] = {}

    def rule(self, values: list[Any]) -> Plan:
        """Apply the dtype and shape rules. Tensors come as descriptors."""
        raise NotImplementedError

    def plan(self, args: Stack) -> Plan:
        """The plan for a call. One with symbols is made afresh, to record its conditions."""
        key = call_key(args, self.any_value)
        plan = self._plans.get(key)
        if plan is None:
            plan = self.rule(described(args))
            if _is_concrete(key):
                if len(self._plans) >= _MOST_PLANS:
                    self._plans.clear()
                self._plans[key] = plan
        return plan

    def by_name(self, function: Callable[..., Any], role: str, *extras: str) -> ByName:
        """`function` over this operator's arguments, followed by `extras`."""
        return ByName(function, [*self.names, *extras], f"{role} of {self.schema.full_name}")

    def _gradients(self, grad: Gradients) -> dict[int, ByName]:
        if unknown := set(grad) - set(self.names):
            raise SchemaError(
                f"{self.schema.full_name} has no argument {min(unknown)!r} for `grad`."
            )
        extras = [*(f"{name}_shape" for name in self.names), "result", "grad"]
        if len(self.schema.returns) > 1:
            extras += [f"result{place}" for place in range(len(self.schema.returns))]
        return {self.names.index(n): self.by_name(f, "gradient", *extras) for n, f in grad.items()}


def call_key(args: Stack, any_value: Collection[int]) -> Hashable:
    """Everything about the arguments that a plan can depend on."""
    parts: list[Any] = []
    for value in args:
        kind = type(value)
        if kind is Tensor:
            parts.append(value.descriptor.key)
        elif kind is int or kind is bool or value is None:  # the usual options, without a call
            parts.append(kind if len(parts) in any_value else (kind, value))
        elif len(parts) in any_value and not isinstance(value, Tensor):
            parts.append(kind)
        else:
            parts.append(key_of(value))
    return tuple(parts)


def key_of(value: Any) -> Hashable:
    """What stands for an argument in a cache."""
    if isinstance(value, Tensor):
        return value.descriptor.key
    if isinstance(value, list):
        return tuple([key_of(item) for item in value])
    if isinstance(value, dict):
        return key_of([[*pair] for pair in value.items()])
    kind: Any = type(value)
    if kind is float:
        return kind, value.hex()  # 0.0 equals -0.0, and NaN not itself
    return kind, value  # with the type, since 1, 1.0 and True are equal


def _is_concrete(key: Any) -> bool:
    if isinstance(key, tuple):
        return all(map(_is_concrete, key))
    return not hasattr(key, "free_symbols") and not hasattr(key, "symbols")


def described(values: Sequence[Any]) -> list[Any]:
    """With descriptors in place of the tensors."""
    return [
        v.descriptor if isinstance(v, Tensor) else described(v) if isinstance(v, list) else v
        for v in values
    ]
