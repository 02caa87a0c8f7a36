"""Constant folding: what depends on no input is computed once."""

import hashlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

from opkit.core.devices import CPU
from opkit.core.errors import OpkitError
from opkit.core.tensor import Tensor
from opkit.dispatch.operator import Operator
from opkit.graph.compiler.caller import undisturbed
from opkit.graph.compiler.fused import Fused
from opkit.graph.compiler.purity import is_pure
from opkit.graph.compiler.rewriting import Rewriter, has_default, is_a
from opkit.graph.constants import constant_of
from opkit.graph.evaluation import evaluate
from opkit.graph.ir import Graph
from opkit.graph.nodes import CONSTANT, PULL, PUSH, Node, Value, substituted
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

    with suppress(OpkitError), undisturbed():  # a node that fails stays, to fail when it runs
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
