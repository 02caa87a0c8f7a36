"""Simplifying a graph: constant folding, dead code elimination, and common subexpressions."""

import hashlib
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from opkit.core.devices import CPU
from opkit.core.dims import SymDim, identity
from opkit.core.errors import OpkitError
from opkit.core.tensor import Tensor
from opkit.dispatch.operator import Operator
from opkit.graph.compiler.fuse import Fused
from opkit.graph.execution import default_dispatch_state
from opkit.graph.ir.dialect import is_pure
from opkit.graph.ir.fake_tensor import is_small
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.interpreter import evaluate
from opkit.graph.ir.nodes import (
    CONSTANT,
    PULL,
    PUSH,
    Constant,
    Node,
    Value,
    constant_of,
    is_a,
    is_check,
    post_order,
    substituted,
)
from opkit.graph.ir.rewriter import Rewriter, copied, has_default
from opkit.kernels.libraries import current_library


class Folds:
    """The results of folding, by how they were made, for as long as anyone holds them.

    So all sizes of a model share one transposed weight.
    """

    def __init__(self, source: Graph) -> None:
        weights = (node for node in source.nodes if is_a(node, CONSTANT))
        self._weights = {node.attributes["value"]: node.outputs[0].name for node in weights}
        self._results: WeakValueDictionary[bytes, Tensor] = WeakValueDictionary()

    def recipe(self, node: Node, recipes: dict[Value, bytes]) -> bytes | None:
        """A digest of all that the node's results depend on."""
        if is_a(node, CONSTANT):
            constant = node.attributes["value"]
            if constant in self._weights:
                return _digest(self._weights[constant])
            return _digest(constant.tensor.descriptor.key, constant.tensor.numpy().tobytes())
        is_named = isinstance(node.op, Operator) and not isinstance(node.op, Fused)
        if not is_named or any(value not in recipes for value in node.inputs):
            return None
        given = substituted((node.arguments, node.attributes), Value, recipes.__getitem__)
        return _digest((node.op_name, given, current_library()))

    def shared(self, recipe: bytes, tensor: Tensor) -> Tensor:
        return self._results.setdefault(recipe, tensor)

    def find(self, recipes: list[bytes]) -> list[Any] | None:
        found = [self._results.get(recipe) for recipe in recipes]
        return None if any(tensor is None for tensor in found) else found


def _digest(item: object, data: bytes = b"") -> bytes:
    return hashlib.blake2b(repr(item).encode() + data, digest_size=16).digest()


def fold(graph: Graph, folds: Folds, advance: Callable[[], None]) -> Graph:
    """Each pure node whose inputs are all constant becomes a constant."""
    rewriter = Rewriter(graph)
    uses_left = Counter(value for node in graph.nodes for value in node.inputs)
    known: dict[Value, Tensor] = {}  # folded, and still to be read
    recipes: dict[Value, bytes] = {}

    def is_constant(node: Node) -> bool:
        return is_a(node, CONSTANT) and not has_default(node, graph)

    def place(value: Value) -> None:
        if value not in rewriter.new:
            rewriter.replace_by_constant(value, constant_of(known[value]))

    for node in graph.nodes:
        is_ready = all(value in known or is_constant(value.node) for value in node.inputs)
        is_call = not is_a(node, PULL, PUSH, CONSTANT)
        results = _results(node, known, recipes, folds) if is_ready and is_call else None
        if results is None:
            for value in node.inputs:
                place(value)
            rewriter.copy(node)
        else:
            known.update((v, r) for v, r in zip(node.outputs, results, strict=True) if uses_left[v])
        for value in node.inputs:
            uses_left[value] -= 1
            if not uses_left[value]:
                known.pop(value, None)
        advance()
    return rewriter.graph


def _results(
    node: Node, known: dict[Value, Tensor], recipes: dict[Value, bytes], folds: Folds
) -> list[Tensor] | None:
    if not is_pure(node):
        return None

    def tensor_of(value: Value) -> Tensor:
        return known[value] if value in known else value.node.attributes["value"].tensor

    with (
        suppress(OpkitError),
        default_dispatch_state(),
    ):  # a node that fails stays, to fail when it runs
        for value in node.inputs:
            if value not in recipes and is_a(value.node, CONSTANT):
                recipes[value] = folds.recipe(value.node, recipes) or b""
        if (recipe := folds.recipe(node, recipes)) is None:
            results = evaluate(node, tensor_of, CPU.name)
            return results if all(isinstance(each, Tensor) for each in results) else None
        keys = [recipe + b"%d" % place for place in range(len(node.outputs))]
        results = folds.find(keys) or evaluate(node, tensor_of, CPU.name)
        recipes.update(zip(node.outputs, keys, strict=True))
        return list(map(folds.shared, keys, results))
    return None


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
    if isinstance(item, Constant) and is_small(item.shape.dims):  # weights are not compared
        with suppress(OpkitError):
            return item.tensor.descriptor.key, item.tensor.numpy().tobytes()
    if isinstance(item, SymDim):
        return identity(item)
    # 1 equals 1.0 and True, and 0.0 equals -0.0, but results tell them all apart.
    return (type(item), repr(item)) if isinstance(item, int | float | np.generic) else item
