"""What all passes share: building a new graph, node by node, from an old one that is unchanged."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from opkit.core.dims import Dim, SymDim
from opkit.graph.ir.graph import Graph, check_graph, subgraphs_of
from opkit.graph.ir.nodes import (
    ATEN,
    CANONICAL,
    CONSTANT,
    FORWARD,
    PULL,
    PUSH,
    Constant,
    Node,
    Value,
    is_a,
    substituted,
)
from opkit.graph.ir.shapes import NUMBER, SEQUENCE, TensorShape


class Rewriter:
    """`new[v]` is the value of `graph` that stands for the old graph's `v`. Names are kept."""

    def __init__(self, old: Graph) -> None:
        check_graph(old)
        self.old, self.graph = old, Graph()
        self.graph._signature = old._signature
        self.graph.state = dict(old.state)
        self.new: dict[Value, Value] = {}
        self._numbers: Counter[str] = Counter()

    def unused(self, wanted: str) -> str:
        """A name that neither graph has. Counting goes on from the last one, for speed."""
        name = wanted
        while name in self.old.values or name in self.graph.values:
            self._numbers[wanted] += 1
            name = f"{wanted}_{self._numbers[wanted]}"
        return name

    def copy(self, node: Node) -> Node:
        """The same node, over the new values."""
        arguments, attributes = node.arguments, node.attributes
        if node.inputs:
            arguments, attributes = self.translated(arguments), self.translated(attributes)
        if attributes and subgraphs_of(node):
            arguments = tuple(map(self._named, node.arguments))
            attributes = substituted(attributes, Graph, copied)
        if is_a(node, PUSH):
            push = self.graph._push_state if node in self.old._state_pushes else self.graph.push
            twin = push(node.name, arguments[0])
            twin.outputs[0].shape = node.outputs[0].shape
            return twin
        twin = self.replace(node.outputs, node.dialect, node.op, arguments, attributes, node.name)
        if node in self.old._state_pulls:
            self.graph._state_pulls[twin] = self.old._state_pulls[node]
        elif is_a(node, PULL):
            self.graph.pulls.append(twin)
        return twin

    def replace(
        self,
        values: Sequence[Value],
        dialect: str,
        op: Any,
        arguments: Sequence[Any],
        attributes: dict[str, Any],
        name: str,
    ) -> Node:
        """Add a node whose outputs stand for these old values. Its inputs must be new values."""
        outputs = [value.name for value in values]
        node = self.graph._add_trusted(Node(name, dialect, op, arguments, attributes, outputs))
        for old, new in zip(values, node.outputs, strict=True):
            new.shape, new.domain, self.new[old] = old.shape, old.domain, new
            new.strides = old.strides
        return node

    def replace_by_constant(self, value: Value, constant: Constant) -> None:
        self.replace([value], CANONICAL, CONSTANT, [], {"value": constant}, value.name)

    def take_names(self, node: Node, start: int, results: Sequence[Value | None]) -> None:
        """Let `results` stand for the node's outputs. Those made since `start` get their names."""
        unnamed = {value for made in self.graph.nodes[start:] for value in made.outputs}
        for old, new in zip(node.outputs, results, strict=False):
            if new is None:
                continue
            self.new[old] = new
            if new in unnamed:
                unnamed.remove(new)
                del self.graph.values[new.name]
                new.name, self.graph.values[old.name] = old.name, new
                new.domain = NUMBER if old.domain == NUMBER else new.domain

    def translated(self, item: Any) -> Any:
        return substituted(item, Value, self.new.__getitem__)

    def _named(self, argument: Any) -> Any:
        """A subgraph finds what it reads from outside by name, so the old name must come back."""
        if not isinstance(argument, Value) or self.new[argument].name == argument.name:
            return self.translated(argument)
        if argument.name not in self.graph.values:
            node = self.graph.add(CANONICAL, FORWARD, [self.new[argument]], outputs=[argument.name])
            node.outputs[0].shape = self.new[argument].shape
        return self.graph[argument.name]


def copied(graph: Graph, nodes: Iterable[Node] | None = None) -> Graph:
    """A copy of the graph, or of just these nodes. Constants share their memory."""
    rewriter = Rewriter(graph)
    for node in graph.nodes if nodes is None else nodes:
        rewriter.copy(node)
    return rewriter.graph


def with_lengths(graph: Graph, replace: Callable[[SymDim], Dim]) -> Graph:
    """A copy with each symbolic length replaced, in the shapes and in the calls' arguments."""
    new = copied(graph)
    shapes: dict[Hashable, TensorShape] = {}

    def changed(shape: TensorShape) -> TensorShape:
        if shape.domain == SEQUENCE:  # no program depends on its length
            return shape
        if shape.key not in shapes:
            dims = substituted(shape.dims, SymDim, replace)
            shapes[shape.key] = shape if dims is None else shape.with_dims(dims)
        return shapes[shape.key]

    for node in new.nodes:
        if is_a(node, PULL):
            node.attributes["shape"] = changed(node.attributes["shape"])
        elif node.dialect == ATEN and not isinstance(node.op, str):
            given = substituted((node.arguments, node.attributes), SymDim, replace)
            node.arguments, node.attributes = given
        for value in node.outputs:
            value.shape = value.shape and changed(value.shape)
            value.strides = substituted(value.strides, SymDim, replace)
    return new


def has_default(node: Node, graph: Graph) -> bool:
    """Whether it is a constant that a run may override, so that no pass may build on it."""
    return node.name in graph._signature.defaults and is_a(node, CONSTANT)


def with_defaults_as_inputs(graph: Graph, names: Collection[str]) -> Graph:
    """A copy in which these inputs with defaults are plain inputs, and the others constants."""
    rewriter, defaults = Rewriter(graph), graph._signature.defaults
    for node in graph.nodes:
        if node.name in names and has_default(node, graph):
            shape = {"shape": defaults[node.name]}
            pull = rewriter.replace(node.outputs, CANONICAL, PULL, [], shape, node.name)
            rewriter.graph.pulls.append(pull)
        else:
            rewriter.copy(node)
    rewriter.graph._signature = replace(graph._signature, defaults={})
    return rewriter.graph
