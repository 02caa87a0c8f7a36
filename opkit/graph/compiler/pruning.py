"""Removing work: nodes that no output needs, and nodes that repeat an earlier one."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from opkit.core.dims import SymDim, identity
from opkit.core.errors import OpkitError
from opkit.graph.checks import is_check
from opkit.graph.compiler.purity import is_pure
from opkit.graph.compiler.rewriting import Rewriter, copied, has_default, is_a
from opkit.graph.constants import Constant
from opkit.graph.contents import is_followed
from opkit.graph.ir import Graph
from opkit.graph.nodes import PULL, PUSH, Node, post_order


def prune(graph: Graph, also: Sequence[Node] = ()) -> Graph:
    """Only the inputs, and what feeds an output, a check or one of `also`."""
    kept = [node for node in graph.nodes if is_check(node) or has_default(node, graph)]
    live = set(post_order([*graph.pulls, *graph.pushes, *kept, *also]))
    return copied(graph, [node for node in graph.nodes if node in live])


def merge(graph: Graph) -> Graph:
    """Of the pure nodes with one operator, the same inputs and the same options, the first stays.

    Inputs are compared after merging, so one sweep finds whole repeated chains.
    """
    rewriter = Rewriter(graph)
    seen: dict[Hashable, Node] = {}
    for node in graph.nodes:
        is_end = is_a(node, PULL, PUSH) or has_default(node, graph)
        key = None if is_end or not is_pure(node) else _key(node, rewriter)
        if key in seen:
            rewriter.new.update(zip(node.outputs, seen[key].outputs, strict=True))
            continue
        twin = rewriter.copy(node)
        if key is not None:
            seen[key] = twin
    return rewriter.graph


def _key(node: Node, rewriter: Rewriter) -> Hashable | None:
    given = rewriter.translated((node.arguments, node.attributes))
    with suppress(TypeError):  # an attribute may be anything
        key = node.dialect, node.op, tuple(value.domain for value in node.outputs), _frozen(given)
        hash(key)
        return key
    return None


def _frozen(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return tuple([_frozen(part) for part in item])
    if isinstance(item, dict):
        return frozenset((name, _frozen(part)) for name, part in item.items())
    if isinstance(item, Constant) and is_followed(item.shape.dims):  # weights are not compared
        with suppress(OpkitError):
            return item.tensor.descriptor.key, item.tensor.numpy().tobytes()
    if isinstance(item, SymDim):
        return identity(item)
    # 1 equals 1.0 and True, and 0.0 equals -0.0, but results tell them all apart.
    return (type(item), repr(item)) if isinstance(item, int | float | np.generic) else item
