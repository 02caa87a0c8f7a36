"""The graph, and the signature that describes its inputs.

A graph lists its nodes in an order in which they can run. A node can read only earlier ones, so a
cycle cannot be built.
"""

import keyword
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from opkit.core.creation import tensor
from opkit.core.dims import Dim
from opkit.core.dtypes import DType, float32
from opkit.core.errors import ArgumentError, GraphError, did_you_mean
from opkit.core.tensor import Tensor
from opkit.dispatch.lookup import Overloads, resolve
from opkit.dispatch.operator import Operator
from opkit.dispatch.schema import Schema
from opkit.graph.ir.dialect import Problem, dialect_of, dialects
from opkit.graph.ir.fake_tensor import FakeTensor
from opkit.graph.ir.nodes import (
    ATEN,
    CANONICAL,
    CONSTANT,
    PULL,
    PUSH,
    Constant,
    Node,
    Value,
    as_value,
    constant_of,
    is_check,
    post_order,
    short_name,
    substituted,
)
from opkit.graph.ir.shapes import TensorShape, symbols

_MOST_LINES = 60


class Source(NamedTuple):
    """Where a named size comes from: that axis of that input is `factor*size + offset` long."""

    input: str
    axis: int | None  # with none, the input is an int
    factor: int = 1
    offset: int = 0

    def size(self, length: Dim) -> Dim:
        return (length - self.offset) // self.factor


class Guard(NamedTuple):
    """A condition on the inputs under which the graph was traced, as a Python expression."""

    holds: str
    sources: Mapping[str, Source]  # of each name in it
    input: str  # the last one that it reads, and the one that is blamed


class Fixed(NamedTuple):
    """An input of the model that is a constant in the graph. It may be given only as `value`."""

    why: str
    value: object = NotImplemented  # which nothing equals


class Declared(NamedTuple):
    """What a file says that a value is. A length is a number, a name, or None."""

    dtype: DType | None
    dims: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class Signature:
    """What a model says about its inputs and values, beyond what its nodes say.

    All of it goes by name, and passes keep names, so a rewritten graph shares its source's.
    """

    guards: tuple[Guard, ...] = ()
    strides: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # that inputs must have
    fixed: Mapping[str, Fixed] = field(default_factory=dict)
    defaults: Mapping[str, TensorShape] = field(default_factory=dict)  # constants that may be fed
    declared: Mapping[str, Declared] = field(default_factory=dict)
    modules: Mapping[str, str] = field(default_factory=dict)  # the path of each node's module
    narrow: Mapping[str, DType] = field(default_factory=dict)  # such as int4, held in a byte

    def without_defaults(self) -> Self:
        """For a graph that builds on the elements of every constant."""
        why = Fixed("lowering has built its default into the graph. Use the graph from before.")
        fixed = {**self.fixed, **dict.fromkeys(self.defaults, why)}
        return replace(self, fixed=fixed, defaults={})


class Graph:
    """Calls, wired together. Data enters at the pull nodes and leaves at the push nodes.

    `state` holds the buffers that an imported model updates, by name. Each run replaces them.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.pulls: list[Node] = []
        self.pushes: list[Node] = []
        self.values: dict[str, Value] = {}  # a push only passes a value on, so it adds none
        self.state: dict[str, Tensor] = {}
        # A run reads each buffer at a pull of its own, and leaves its next value at a push.
        self._state_pulls: dict[Node, str] = {}
        self._state_pushes: dict[Node, str] = {}
        self._signature = Signature()

    @property
    def _all_pulls(self) -> list[Node]:
        return [*self.pulls, *self._state_pulls]

    @property
    def _all_pushes(self) -> list[Node]:
        return [*self.pushes, *self._state_pushes]

    def pull(self, name: str, dtype: object, dims: Sequence[Dim | str | None] | None) -> Node:
        """An input. A length may be a name; one that is None is named after the input and axis."""
        _check_name(name)
        declared = TensorShape(dims, dtype)
        if declared.dims is not None and any(dim is None for dim in declared.dims):
            taken = {*self.symbols(), *symbols(declared)}
            named = [
                unused_name(identifier(f"{name}_{axis}"), taken) if dim is None else dim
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

    def _push_state(self, name: str, value: Value) -> Node:
        self.push(name, value)
        self._state_pushes[self.pushes.pop()] = name
        return self.nodes[-1]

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
        fake = FakeTensor((), float32)
        trial = substituted((args, kwargs), Node | Value | np.ndarray, lambda _: fake)
        operator, _ = resolve(op, *trial)
        _check_functional(operator.schema)
        count = len(operator.schema.returns)
        is_list = operator.schema.returns[0].type.kind == "List"
        if is_list:
            arguments, attributes = substituted((args, kwargs), Node | Value, self._own)
            count = dialects[ATEN].count_outputs(
                Node("", ATEN, operator, arguments, attributes, ())
            )
            if not count:
                return ()
        outputs = count if name is None else numbered_names(name, count)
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
        return self._add_trusted(node)

    def _add_trusted(self, node: Node) -> Node:
        """Without `add`'s checks, which would be most of the time that a pass takes."""
        self._append(node)
        for value in node.outputs:
            self.values[value.name] = value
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
            value.domain = dialect_of(node).domain(node)

    def _truncate(self, count: int) -> None:
        """Drop all but the first `count` nodes. None of the others is a pull or a push."""
        for node in self.nodes[count:]:
            for value in node.outputs:
                del self.values[value.name]
        del self.nodes[count:]

    def _own(self, item: Node | Value) -> Value:
        value = as_value(item)
        if self.values.get(value.name) is not value:
            is_push = value.node in self.pushes
            whose = "a push, which ends the graph" if is_push else "from another graph"
            raise GraphError(f"{value.node.label} cannot be used here: it is {whose}.")
        return value

    def _unused(self, wanted: str) -> str:
        # Numbered by place, since counting up from 1 would take time quadratic in the graph's size.
        return unused_name(wanted, self.values, len(self.nodes))

    def _output_names(self, op: Any, outputs: int | Sequence[str]) -> list[str]:
        if isinstance(outputs, int):
            outputs = [self._unused(name) for name in numbered_names(short_name(op), outputs)]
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


def numbered_names(stem: str, count: int) -> list[str]:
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


def check_graph(graph: object) -> None:
    if not isinstance(graph, Graph):
        raise ArgumentError(
            f"expected a graph.Graph, found {type(graph).__name__}.\n"
            "For an ONNX model, call graph.from_onnx first."
        )


def verify(graph: Graph) -> list[Problem]:
    """Every missing argument, wrong domain and unknown attribute, in dead nodes too.

    It needs no shapes. An empty list means that the graph is well formed.
    """
    check_graph(graph)
    return [
        Problem(node.name, why) for node in graph.nodes for why in dialect_of(node).problems(node)
    ]


def running_order(graph: Graph) -> list[Node]:
    """The nodes that a run needs. Checks come first, so nothing is built on a false one."""
    roots = [*filter(is_check, graph.nodes), *graph._all_pushes]
    return list(post_order(roots[::-1]))


def subgraphs_of(node: Node) -> list[Graph]:
    return [each for each in node.attributes.values() if isinstance(each, Graph)]


def unused_name(wanted: str, taken: Container[str], number: int = 1) -> str:
    """`wanted`, or if that is taken, `wanted` with the first free number from `number` on."""
    name = wanted
    while name in taken:
        name, number = f"{wanted}_{number}", number + 1
    return name


def identifier(text: str) -> str:
    """`text` made fit to be a variable in a Python expression, as a symbol's name must be."""
    name = re.sub(r"\W+", "_", text, flags=re.ASCII)
    is_reserved = keyword.iskeyword(name) or name in ("min", "max")
    return name if name.isidentifier() and not is_reserved else f"_{name}"
