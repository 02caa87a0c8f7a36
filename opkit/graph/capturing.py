"""Capture: a dispatch mode that writes down each call as a node."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from opkit.core.creation import empty
from opkit.core.errors import ArgumentError, GraphError
from opkit.core.storage import Storage
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import tensors_in
from opkit.dispatch.lookup import find_op, ops
from opkit.dispatch.operator import Operator
from opkit.graph.ir import Graph
from opkit.graph.nodes import ATEN, Value, as_value, substituted
from opkit.transforms.modes import DispatchMode


class Capture(DispatchMode):
    """Runs each call, and adds it to `graph` with values in place of the tensors."""

    def __init__(self) -> None:
        self.graph = Graph()
        # Each tensor is kept beside its value, or Python could give its id to another.
        self._seen: dict[int, tuple[Tensor, Value]] = {}
        self._writes: Counter[Storage] = Counter()
        self._writes_when_seen: dict[int, int] = {}

    def dispatch(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        recorded = _functional(op) if op.schema.is_mutable else op
        arguments, attributes = substituted(
            (args, without_defaults(op, kwargs)), Tensor, self.value_of
        )
        result = op(*args, **kwargs)
        tensors = tensors_in(result)
        if not tensors:
            return result
        node = self.graph.add(
            ATEN, recorded, arguments, attributes=attributes, outputs=len(tensors)
        )
        if op.schema.is_mutable:
            self._writes[result.storage] += 1
            if recorded(*substituted(args, Tensor, _on_meta), **kwargs).dtype != result.dtype:
                node = self.graph.call(ops.aten._to_copy, node, dtype=result.dtype)
        for tensor, value in zip(tensors, node.outputs, strict=True):
            self.remember(tensor, value)
        return result

    def remember(self, tensor: Tensor, value: Value) -> None:
        self._seen[id(tensor)] = tensor, value
        self._writes_when_seen[id(tensor)] = self._writes[tensor.storage]

    def value_of(self, tensor: Tensor) -> Value:
        """A tensor that no call made, such as a weight, becomes a constant."""
        if self._writes_when_seen.get(id(tensor), 0) != self._writes[tensor.storage]:
            raise GraphError(
                "cannot capture a tensor that was changed in place through another view of it: "
                "a graph's values share no memory.\nUse operators that return new tensors."
            )
        if id(tensor) not in self._seen:
            self.remember(tensor, as_value(self.graph.constant(tensor)))
        return self._seen[id(tensor)][1]


def without_defaults(op: Operator, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Without the defaults, which a mode gets too but a reader of the graph does not need."""
    defaults = {a.name: repr(a.default) for a in op.schema.arguments if a.default_text}
    return {name: value for name, value in kwargs.items() if repr(value) != defaults.get(name)}


def _on_meta(tensor: Tensor) -> Tensor:
    return empty(tensor.shape, tensor.dtype, "meta")


def _functional(op: Operator) -> Operator:
    """`add` for `add_`. From there on, the tensor stands for the new value."""
    name, overload = op.schema.name, op.schema.overload_name
    found = name.endswith("_") and find_op(f"{name[:-1]}.{overload or 'default'}")
    if not found:
        raise GraphError(
            f"cannot capture {op.name}: it writes to an argument, and a graph's values never "
            "change.\nUse the overload that returns a new tensor."
        )
    return found


def capture(function: Callable[..., Any], examples: Mapping[str, Tensor]) -> Graph:
    """The graph of the calls that `function(*examples.values())` makes. The keys name the inputs.

    Only operator calls are seen. A Python branch or number that came from a tensor's elements is
    fixed at what the examples gave.
    """
    if not isinstance(examples, Mapping) or not all(
        isinstance(example, Tensor) for example in examples.values()
    ):
        raise ArgumentError("'examples' must be a dict from each input's name to a tensor.")
    mode = Capture()
    # Each is a new view, so that one tensor given for two inputs still makes two.
    inputs = [example.detach() for example in examples.values()]
    for name, example in zip(examples, inputs, strict=True):
        mode.remember(example, as_value(mode.graph.pull(name, example.dtype, example.shape)))
    with mode:
        result = function(*inputs)
    outputs = tensors_in(result)
    if not outputs:
        raise ArgumentError(f"the function must return tensors, found {type(result).__name__}.")
    for place, output in enumerate(outputs):
        mode.graph.push(f"output_{place}" if len(outputs) > 1 else "output", mode.value_of(output))
    return mode.graph
