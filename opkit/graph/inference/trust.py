"""Bridging an unknown operator with the shape that its model's file stores for the result.

Nothing checks such a shape, and files often hold stale ones. So bridging is a second pass, after
all that can be computed is settled. What it finds is marked, and never changes what was computed.
"""

import copy
from collections.abc import Callable, Mapping

from opkit.core.conditions import fresh_dim
from opkit.core.dims import Dim, symbol
from opkit.core.errors import OpkitError
from opkit.core.shape_env import current
from opkit.graph.inference.report import Unknown
from opkit.graph.ir.dialect import dialect_of
from opkit.graph.ir.graph import Declared, Graph, subgraphs_of
from opkit.graph.ir.nodes import Node, Value
from opkit.graph.ir.shapes import TensorShape


class Bridges:
    """The second pass. Its own shape environment must be recording, to keep its conditions apart.

    `lost` is the first pass's record of the values that lack a shape, with the causes.
    """

    def __init__(self, graph: Graph, lost: dict[str, Unknown]) -> None:
        self._graph, self._lost = graph, lost
        self._stored = graph._signature.declared
        self._lengths: dict[str, Dim] = {}  # by the file's names for them
        self.taken: dict[str, str] = {}  # each value that got its stored shape, and its node
        self.causes: dict[str, Unknown] = {}  # for each marked value, the operator that is bridged
        self.condition_nodes: list[str] = []
        self.misfits: list[Unknown] = []

    def cross(self, visit: Callable[[Node], None]) -> None:
        """Give each bridge its shape, and `visit` the nodes after it again."""
        if not any(self._can_bridge(value) for value in self._graph.values.values()):
            return
        self._lengths = _named_lengths(self._graph, self._stored)
        for node in self._graph.nodes:
            if causes := [self.causes[v.name] for v in node.inputs if v.name in self.causes]:
                self._infer_again(node, visit, causes[0])
            for value in filter(self._can_bridge, node.outputs):
                self.taken[value.name] = node.name
                self._mark(value, self._stored_shape(value), self._lost[value.name])
                del self._lost[value.name]

    def _can_bridge(self, value: Value) -> bool:
        if value.name not in self._lost or (value.shape and value.shape.dims is not None):
            return False
        dtype, dims = self._stored.get(value.name, (None, None))
        return dtype is not None and dims is not None and _has_unknown_operator(value.node)

    def _stored_shape(self, value: Value) -> TensorShape:
        dtype, dims = self._stored[value.name]
        lens = []
        for dim in dims or ():
            if isinstance(dim, str) and dim not in self._lengths:
                self._lengths[dim] = fresh_dim()
            lens.append(self._lengths[dim] if isinstance(dim, str) else dim)
        return TensorShape([fresh_dim() if n is None else n for n in lens], dtype)

    def _infer_again(self, node: Node, visit: Callable[[Node], None], cause: Unknown) -> None:
        shape_env, before = current(), [value.shape for value in node.outputs]
        lost = {v.name: self._lost.pop(v.name) for v in node.outputs if v.name in self._lost}
        count = len(shape_env.conditions)
        for value in node.outputs:
            value.shape = None
        try:
            visit(node)
        except OpkitError as error:  # the stored shape may be at fault, and the model sound
            shape_env.keep_first(count)
            why = str(error).partition("\n")[0].removeprefix(f"{node.label}: ")
            self.misfits.append(Unknown(node.name, f"a shape on trust does not fit it: {why}"))
            self._lost |= lost
        self.condition_nodes += [node.name] * (len(shape_env.conditions) - count)
        for value, old in zip(node.outputs, before, strict=True):
            if value.shape is None or (old is not None and old.key == value.shape.key):
                value.shape = old
            else:
                self._mark(value, value.shape, cause)

    def _mark(self, value: Value, shape: TensorShape, cause: Unknown) -> None:
        value.shape = copy.copy(shape)  # nodes that are alike share one shape
        value.shape.on_trust = True
        self.causes[value.name] = cause


def _has_unknown_operator(node: Node) -> bool:
    inner = (each for graph in subgraphs_of(node) for each in graph.nodes)
    return bool(dialect_of(node).why_unsupported(node)) or any(map(_has_unknown_operator, inner))


def _named_lengths(graph: Graph, stored: Mapping[str, Declared]) -> dict[str, Dim]:
    """The inputs' names, and each other that the file gives to a length that was computed."""
    lengths: dict[str, Dim] = {name: symbol(name) for name in current().inputs}
    for name, (_, dims) in stored.items():
        shape = graph.values[name].shape if name in graph.values else None
        if dims and shape and shape.dims and len(dims) == len(shape.dims):
            for said, found in zip(dims, shape.dims, strict=True):
                if isinstance(said, str) and found is not None:
                    lengths.setdefault(said, found)
    return lengths
