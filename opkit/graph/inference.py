"""Inferring a whole graph, and the report of what was found."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opkit.core.conditions import Ledger, recording
from opkit.graph.builtin_rules import builtin_rule
from opkit.graph.ir import Graph
from opkit.graph.nodes import Node
from opkit.graph.rules import Rule, annotate, check_graph, check_rule, is_ready, shape_erase
from opkit.graph.shapes import TensorShape

_MOST_LISTED = 10


class Requirement(NamedTuple):
    """A condition on the inputs' sizes, as a Python expression, and the first node to impose it."""

    holds: str
    node: str


class Unknown(NamedTuple):
    """A node where shapes were lost. Those that merely depend on it are not listed."""

    node: str
    why: str


@dataclass(repr=False)
class Report:
    """The shape of each value by name, None where there is none, and what the shapes assume."""

    values: dict[str, TensorShape | None] = field(default_factory=dict)
    conditions: list[Requirement] = field(default_factory=list)
    unknowns: list[Unknown] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """As plain data."""
        nothing = TensorShape(None)
        return {
            "values": {name: (shape or nothing).to_dict() for name, shape in self.values.items()},
            "conditions": [condition._asdict() for condition in self.conditions],
            "unknowns": [unknown._asdict() for unknown in self.unknowns],
        }

    def summary(self, most: int | None = None) -> str:
        """How many shapes were found, then the conditions and the unknowns."""
        found = sum(shape is not None and shape.dims is not None for shape in self.values.values())
        lines = [f"{found:,} of {len(self.values):,} values have a shape"]
        for rows in (
            [f"node {node!r} needs {holds}" for holds, node in self.conditions],
            [f"node {node!r} is unknown: {why}" for node, why in self.unknowns],
        ):
            lines += rows[:most]
            if most is not None and len(rows) > most:
                lines.append(f"... and {len(rows) - most:,} more")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.summary(_MOST_LISTED)


def infer(graph: Graph, rule: Rule | None = None) -> Report:
    """Give every node its shapes afresh, dead nodes too, by the built-in rules or by `rule`.

    Shapes that cannot fit raise an error that names the node. A shape that cannot be known is
    no error: the report says why.
    """
    check_graph(graph)
    rule = builtin_rule() if rule is None else rule
    check_rule(rule)
    for node in graph.nodes:
        shape_erase(node)
    report = Report()
    first_imposed: dict[str, str] = {}
    with recording(Ledger(graph.symbols())) as ledger:
        for node in filter(is_ready, graph.nodes):
            if why := _visit(node, rule):
                report.unknowns.append(Unknown(node.name, why))
            for condition in ledger.conditions if why is None else ():
                first_imposed.setdefault(str(condition), node.name)
            ledger.conditions.clear()
    report.values = {name: value.shape for name, value in graph.values.items()}
    report.conditions = [Requirement(*pair) for pair in first_imposed.items()]
    return report


def infer_body(graph: Graph, given: dict[Node, TensorShape]) -> list[Unknown]:
    """Infer a subgraph from the shapes of its inputs. Returns where shapes were lost."""
    rule, unknowns = builtin_rule(), []
    for node in graph.nodes:
        shape_erase(node)
        if node in given:
            node.outputs[0].shape = given[node]
        elif is_ready(node) and (why := _visit(node, rule)):
            unknowns.append(Unknown(node.name, why))
    return unknowns


def _visit(node: Node, rule: Rule) -> str | None:
    """Attach the node's shapes, and say why if any is missing."""
    if not rule.recognize(node.dialect):
        return f"no rule recognizes the dialect {node.dialect!r} of {node.op_name}."
    if reason := annotate(node, rule):
        return reason.why
    shapes = [value.shape for value in node.outputs]
    if None in shapes:
        return f"the rule gave no shape for {node.op_name}."
    if not node.inputs and any(shape and shape.dims is None for shape in shapes):
        return "its rank is not declared."
    return None
