"""The graph: nodes in an order in which they can run, so that a cycle cannot be built."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opkit.core.creation import empty, tensor
from opkit.core.dims import Dim
from opkit.core.errors import ArgumentError, GraphError, did_you_mean
from opkit.core.tensor import Tensor
from opkit.dispatch.lookup import Overloads, resolve
from opkit.dispatch.operator import Operator
from opkit.dispatch.schema import Schema
from opkit.graph import names
from opkit.graph.constants import Constant, constant_of
from opkit.graph.nodes import (
    ATEN,
    CANONICAL,
    CONSTANT,
    PULL,
    PUSH,
    Node,
    Value,
    as_value,
    substituted,
)
from opkit.graph.shapes import TensorShape, symbols
from opkit.graph.signature import Signature
from opkit.graph.verifier import domain_of

_MOST_LINES = 60


class Graph:
    """Calls, wired together. Data enters at the pull nodes and leaves at the push nodes."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.pulls: list[Node] = []
        self.pushes: list[Node] = []
        self.values: dict[str, Value] = {}  # a push only passes a value on, so it adds none
        self._signature = Signature()

    def pull(self, name: str, dtype: object, dims: Sequence[Dim | str | None] | None) -> Node:
        """An input. A length may be a name; one that is None is named after the input and axis."""
        _check_name(name)
        declared = TensorShape(dims, dtype)
        if declared.dims is not None and any(dim is None for dim in declared.dims):
            taken = {*self.symbols(), *symbols(declared)}
            named = [
                names.unused(names.identifier(f"{name}_{axis}"), taken) if dim is None else dim
                for axis, dim in enumerate(declared.dims)
            ]
            declared = TensorShape(named, dtype)
        node = self.add(CANONICAL, PULL, attributes={"shape": declared}, outputs=[name])
        self.pulls.append(node)
        return node

    def push(self, name: str, value: Node | Value) -> Node:
        """An output."""
        _check_name(name)
        node = Node(name, CANONICAL, PUSH, [self._own(value)], {}, [name])
        self._append(node)
        self.pushes.append(node)
        return node

    def constant(self, data: Any, name: str | None = None) -> Node:
        """A copy of a tensor, or of anything that `ok.tensor` takes."""
        if not isinstance(data, Constant):
            data = constant_of(tensor(data.detach() if isinstance(data, Tensor) else data))
        outputs = [self._unused("constant") if name is None else name]
        return self.add(CANONICAL, CONSTANT, attributes={"value": data}, outputs=outputs)

    def call(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A call of an operator, with nodes in place of tensors. Several outputs give a tuple.

        `name=` names the node and its value, unless the operator has an argument of that name.
        """
        name = None if "name" not in kwargs or _takes_name(op) else kwargs.pop("name")
        if name is not None:
            _check_name(name)
        stand_in = empty((), device="meta")
        trial = substituted((args, kwargs), Node | Value | np.ndarray, lambda _: stand_in)
        operator, _ = resolve(op, *trial)
        _check_functional(operator.schema)
        count = len(operator.schema.returns)
        is_list = operator.schema.returns[0].type.kind == "List"
        if is_list:
            from opkit.graph.counting import list_length  # it infers, so it imports this module

            count = list_length(operator, *substituted((args, kwargs), Node | Value, self._own))
            if not count:
                return ()
        outputs = count if name is None else _numbered(name, count)
        node = self.add(ATEN, operator, args, attributes=kwargs, outputs=outputs, name=name)
        return node if count == 1 and not is_list else node.outputs

    def add(
        self,
        dialect: str,
        op: Any,
        arguments: Sequence[Any] = (),
        *,
        attributes: Mapping[str, Any] | None = None,
        outputs: int | Sequence[str] = 1,
        name: str | None = None,
    ) -> Node:
        """A node of any dialect. `outputs` is their number, or their names."""
        if not isinstance(arguments, list | tuple):
            raise ArgumentError(f"'arguments' must be a list, found {type(arguments).__name__}.")
        given = substituted([arguments, dict(attributes or {})], Node | Value, self._own)
        output_names = self._output_names(op, outputs)
        if dialect == ATEN:
            given = substituted(given, Tensor | np.ndarray, lambda t: as_value(self.constant(t)))
        node = Node(name or output_names[0], dialect, op, given[0], given[1], output_names)
        self._append(node)
        self.values.update((value.name, value) for value in node.outputs)
        return node

    def symbols(self) -> set[str]:
        """The names in the inputs' shapes."""
        return {name for pull in self.pulls for name in symbols(pull.attributes["shape"])}

    def __getitem__(self, name: str) -> Value:
        if name not in self.values:
            raise GraphError(f"the graph has no value {name!r}.{did_you_mean(name, self.values)}")
        return self.values[name]

    def __repr__(self) -> str:
        lines = [_line(node) for node in self.nodes[:_MOST_LINES]]
        if len(self.nodes) > _MOST_LINES:
            lines.append(f"... and {len(self.nodes) - _MOST_LINES:,} more nodes")
        return "\n".join(lines) or "an empty graph"

    def _append(self, node: Node) -> None:
        self.nodes.append(node)
        for value in node.outputs:
            value.domain = domain_of(node)

    def _own(self, item: Node | Value) -> Value:
        value = as_value(item)
        if self.values.get(value.name) is not value:
            is_push = value.node in self.pushes
            whose = "a push, which ends the graph" if is_push else "from another graph"
            raise GraphError(f"{value.node.label} cannot be used here: it is {whose}.")
        return value

    def _unused(self, wanted: str) -> str:
        # Numbered by place, since counting up from 1 would take time quadratic in the graph's size.
        return names.unused(wanted, self.values, len(self.nodes))

    def _output_names(self, op: Any, outputs: int | Sequence[str]) -> list[str]:
        if isinstance(outputs, int):
            stem = str(getattr(op, "name", op)).rpartition("::")[2].partition(".")[0]
            outputs = [self._unused(name) for name in _numbered(stem, outputs)]
        if isinstance(outputs, str) or not outputs:
            raise ArgumentError(f"'outputs' must be 1 or more, or a list of names: {outputs!r}.")
        seen = set()
        for name in outputs:
            _check_name(name)
            if name in self.values or name in seen:
                raise GraphError(f"the graph has a value named {name!r} already.")
            seen.add(name)
        return list(outputs)


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"a name must be a str that is not empty, found {name!r}.")


def _numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}.{place}" for place in range(count)]


def _takes_name(op: object) -> bool:
    overloads = [getattr(op, each) for each in dir(op)] if isinstance(op, Overloads) else [op]
    schemas = (each.schema for each in overloads if isinstance(each, Operator))
    return any(argument.name == "name" for schema in schemas for argument in schema.arguments)


def _check_functional(schema: Schema) -> None:
    if schema.is_mutable:
        raise GraphError(
            f"{schema.full_name} writes to an argument, but a graph's values never change.\n"
            "Use the overload that returns a new tensor."
        )
    if not schema.returns or any(result.type.leaf.kind != "Tensor" for result in schema.returns):
        raise GraphError(f"the outputs of a node are tensors, but the schema is {schema}")


def _line(node: Node) -> str:
    if node.dialect == CANONICAL and node.op == PUSH:
        return f"Push({node.name!r}, {node.arguments[0]})"
    shapes = [str(value.shape) for value in node.outputs if value.shape is not None]
    return f"{node}  # {', '.join(shapes)}" if shapes and node.inputs else repr(node)
