"""loco's framework for shape inference. It decides the order of nodes; a rule decides shapes."""

from collections.abc import Sequence
from typing import Any, Protocol, Self, TypeAlias

from opkit.core.errors import ArgumentError, GraphError, OpkitError, RegistrationError
from opkit.graph.ir.graph import Graph, check_graph
from opkit.graph.ir.nodes import Node, Value, as_value, post_order
from opkit.graph.ir.shapes import NoShape, TensorShape

Answer: TypeAlias = TensorShape | Sequence[TensorShape | None] | NoShape | None


class Rule(Protocol):
    """Any object with these two methods."""

    def recognize(self, dialect: str) -> bool:
        """Whether to ask it about this dialect's nodes."""

    def infer(self, node: Node) -> Answer:
        """A shape, one for each output, or None. Every input of `node` has its shape already."""


class MultiDialectRule:
    """A rule made of one rule for each dialect."""

    def __init__(self) -> None:
        self._rules: dict[str, Rule] = {}

    def bind(self, dialect: str, rule: Rule) -> Self:
        """Hand the nodes of `dialect` to `rule`. Calls can be chained."""
        check_rule(rule)
        if dialect in self._rules:
            raise RegistrationError(f"dialect {dialect!r} has a rule already.")
        if not rule.recognize(dialect):
            raise RegistrationError(f"{type(rule).__name__} does not recognize {dialect!r}.")
        self._rules[dialect] = rule
        return self

    def recognize(self, dialect: str) -> bool:
        """Whether a rule is bound to the dialect."""
        return dialect in self._rules

    def infer(self, node: Node) -> Answer:
        """What the rule of the node's dialect says."""
        return self._rules[node.dialect].infer(node) if self.recognize(node.dialect) else None


class Session:
    """A rule, ready to be applied to graphs."""

    def __init__(self, rule: Rule) -> None:
        check_rule(rule)
        self._rule = rule

    def to(self, graph: Graph) -> bool:
        """One pass over the nodes that feed an output. Returns whether it added any shape."""
        check_graph(graph)
        added = False
        for node in post_order(graph._all_pushes):
            if self._rule.recognize(node.dialect) and is_ready(node) and not has_shape(node):
                annotate(node, self._rule)
                added = added or has_shape(node)
        return added


def apply(rule: Rule) -> Session:
    """`apply(rule).to(graph)` gives shapes to the nodes that lack one, inputs before users."""
    return Session(rule)


def is_ready(node: Node) -> bool:
    """Whether every input has a shape."""
    return all(value.shape is not None for value in node.inputs)


def has_shape(node: Node) -> bool:
    """Whether a rule has answered for it."""
    return any(value.shape is not None for value in node.outputs)


def annotate(node: Node, rule: Rule) -> NoShape | None:
    """Attach what the rule answers. Returns its reason, if it gave one instead."""
    try:
        answer = rule.infer(node)
    except OpkitError as error:
        node.problem = error
        raise node.blame(error) from None
    node.problem = answer if isinstance(answer, NoShape) else None
    if answer is None or isinstance(answer, NoShape):
        return answer
    shapes: Sequence[Any] = answer if isinstance(answer, list | tuple) else [answer]
    if len(shapes) != len(node.outputs) or not all(
        isinstance(shape, TensorShape | None) for shape in shapes
    ):
        raise ArgumentError(
            f"{node.label}: a rule must return None, or a graph.TensorShape for each of its "
            f"{len(node.outputs)} outputs; found {answer!r}."
        )
    for value, shape in zip(node.outputs, shapes, strict=True):
        value.shape = shape
    return None


def shape_known(item: Node | Value) -> bool:
    """Whether a rule has given it a shape. A node with several outputs needs one for each."""
    return all(value.shape is not None for value in _values(item))


def shape_get(item: Node | Value) -> TensorShape:
    """The shape that a rule gave it."""
    value = as_value(item)
    if value.shape is None:
        raise GraphError(
            f"{value.node.label} has no shape.\n"
            "graph.infer(g) gives the shapes, and its report says why any is missing."
        )
    return value.shape


def shape_erase(item: Node | Value) -> None:
    """Forget its shape, so that `apply` asks the rule again."""
    for value in _values(item):
        value.shape = value.node.problem = None


def _values(item: Node | Value) -> tuple[Value, ...]:
    return item.outputs if isinstance(item, Node) else (as_value(item),)


def check_rule(rule: object) -> None:
    if isinstance(rule, type):
        raise ArgumentError(f"a rule is an object, found the class {rule.__name__}: call it.")
    if not all(callable(getattr(rule, method, None)) for method in ("recognize", "infer")):
        raise ArgumentError(
            f"a rule needs the methods recognize(dialect) and infer(node); "
            f"found {type(rule).__name__}."
        )
