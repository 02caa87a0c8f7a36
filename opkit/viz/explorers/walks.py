"""Shape inference on a copy of a graph, with a note of what was known after each node."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from opkit.core.errors import OpkitError
from opkit.core.shape_env import current
from opkit.graph.inference.driver import infer
from opkit.graph.inference.report import Report
from opkit.graph.inference.rules import Answer, Rule
from opkit.graph.ir.graph import Graph, Signature
from opkit.graph.ir.nodes import Node, Value, post_order, substituted
from opkit.graph.ir.shapes import TensorShape

MOST_NODES = 5000


def copied(graph: Graph, most: int | None = None, seen: dict[int, Graph] | None = None) -> Graph:
    """Its first nodes, without shapes. Weights are shared, but subgraphs get shapes, so are not."""
    seen = {} if seen is None else seen
    other, values = seen.setdefault(id(graph), Graph()), dict[Value, Value]()

    def replace(item: Value | Graph) -> Value | Graph:
        if isinstance(item, Value):
            return values[item]
        return seen[id(item)] if id(item) in seen else copied(item, None, seen)

    pulls, pushes = set(graph.pulls), set(graph.pushes)
    for node in graph.nodes[:most]:
        args, attributes = substituted([node.arguments, node.attributes], Value | Graph, replace)
        names = [value.name for value in node.outputs]
        twin = Node(node.name, node.dialect, node.op, args, attributes, names)
        for value, own in zip(node.outputs, twin.outputs, strict=True):
            values[value], own.domain = own, value.domain
        other.nodes.append(twin)
        other.pulls += [twin] * (node in pulls)
        other.pushes += [twin] * (node in pushes)
    other.values = {name: values[value] for name, value in graph.values.items() if value in values}
    if len(other.pulls) == len(graph.pulls):  # what a file declares is for its own input shapes
        other._signature = Signature(graph._signature.guards)
    return other


@dataclass
class _Watching:
    """A rule that asks another, and keeps its answers before later conditions simplify them."""

    rule: Rule
    answers: dict[Value, TensorShape] = field(default_factory=dict)
    conditions: dict[Node, list[str]] = field(default_factory=dict)
    asked: Node | None = None  # while its answer is outstanding

    def recognize(self, dialect: str) -> bool:
        return self.rule.recognize(dialect)

    def infer(self, node: Node) -> Answer:
        self.asked, conditions = node, current().conditions
        count = len(conditions)
        answer = self.rule.infer(node)
        self.asked, self.conditions[node] = None, list(map(str, conditions[count:]))
        shapes: Any = answer if type(answer) in (list, tuple) else [answer]
        for value, shape in zip(node.outputs, shapes, strict=False):
            if isinstance(shape, TensorShape) and not any(n is None for n in shape.dims or [None]):
                self.answers[value] = shape
        return answer


class Walk:
    """`order` holds the nodes as inference takes them, less the weights, up to any that fails."""

    def __init__(self, graph: Graph, rule: Rule, shapes: Mapping[str, TensorShape]) -> None:
        self.graph = graph = copied(graph)
        for pull in graph.pulls:
            if pull.name in shapes:
                pull.attributes["shape"] = shapes[pull.name]
        watching = _Watching(rule)
        self.report: Report | None = None
        self.error: str | None = None
        try:
            self.report = infer(graph, watching)
        except Exception as error:  # a learner's own rule may raise anything
            self.error = f"{type(error).__name__}: " * (not isinstance(error, OpkitError))
            self.error += str(error)
        failed = (node for node in graph.nodes if isinstance(node.problem, OpkitError))
        self.failed = next(failed, watching.asked)
        self.answers, self.conditions = watching.answers, watching.conditions
        self.live = {*post_order(graph.pushes or graph.nodes), *graph.pulls}
        self.order = sorted(self._shown(), key=lambda node: node not in self.live)
        self.reached = self.order.index(self.failed) + 1 if self.failed else len(self.order)

    def shape(self, value: Value) -> TensorShape | None:
        """What the value's shape was when its node had just been inferred."""
        return self.answers.get(value, value.shape)

    def _shown(self) -> list[Node]:
        found = dict.fromkeys(self.graph.pulls)
        for node in self.graph.nodes:
            if node.problem or node is self.failed or any(v.node in found for v in node.inputs):
                found[node] = None
        return [node for node in self.graph.nodes if node in found or not self.graph.pulls]
