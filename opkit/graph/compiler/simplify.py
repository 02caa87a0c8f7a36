"""Simplifying a graph: constant folding, dead code elimination, and common subexpressions."""

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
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
from opkit.graph.ir.interpreter import NODE_ERRORS, Interpreter, evaluate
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


class FoldCache:
    """The results of folding, by a digest of how they were made, while any program holds them.

    So the programs for all sizes of a model share one transposed weight.
    """

    def __init__(self, source: Graph) -> None:
        weights = (node for node in source.nodes if is_a(node, CONSTANT))
        self._weights = {node.attributes["value"]: node.outputs[0].name for node in weights}
        self._results: WeakValueDictionary[bytes, Tensor] = WeakValueDictionary()

    def constant_key(self, constant: Constant) -> bytes:
        """A weight of the model is known by its name, and any other constant by its elements."""
        if constant in self._weights:
            return _digest(self._weights[constant])
        return _digest(constant.tensor.descriptor.key, constant.tensor.numpy().tobytes())

    def call_key(self, node: Node, keys: Mapping[Value, bytes]) -> bytes | None:
        """None unless the node calls a registered operator, on inputs that have keys."""
        is_named = isinstance(node.op, Operator) and not isinstance(node.op, Fused)
        if not is_named or any(value not in keys for value in node.inputs):
            return None
        given = substituted((node.arguments, node.attributes), Value, keys.__getitem__)
        return _digest((node.op_name, given, current_library()))

    def share(self, key: bytes, tensor: Tensor) -> Tensor:
        """The tensor that is there under the key already, or else this one."""
        return self._results.setdefault(key, tensor)

    def find(self, keys: list[bytes]) -> list[Tensor] | None:
        found = [tensor for key in keys if (tensor := self._results.get(key)) is not None]
        return found if len(found) == len(keys) else None


def _digest(item: object, data: bytes = b"") -> bytes:
    return hashlib.blake2b(repr(item).encode() + data, digest_size=16).digest()


def fold(graph: Graph, cache: FoldCache, advance: Callable[[], None]) -> Graph:
    """Constant folding: each pure node whose inputs are all constant becomes a constant."""
    folder = _Folder(graph, cache)
    with default_dispatch_state():
        folder.run(graph.nodes, advance)
    return folder.rewriter.graph


class _Folder(Interpreter):
    """`env` has the folded values. Those that an unfolded node reads become constant nodes."""

    def __init__(self, graph: Graph, cache: FoldCache) -> None:
        super().__init__()
        self.rewriter = Rewriter(graph)
        self._cache = cache
        self._keys: dict[Value, bytes] = {}  # in the cache

    def run_node(self, node: Node) -> Sequence[Tensor | None]:
        if not is_a(node, PULL, PUSH, CONSTANT) and self._can_fold(node):
            with suppress(*NODE_ERRORS):  # a node that fails stays, and fails when the graph runs
                results = self._compute(node)
                if all(isinstance(each, Tensor) for each in results):
                    return results
        for value in node.inputs:
            if value not in self.rewriter.new:
                self.rewriter.replace_by_constant(value, constant_of(self.env[value]))
        self.rewriter.copy(node)
        return [None] * len(node.outputs)

    def _can_fold(self, node: Node) -> bool:
        unfolded = [value.node for value in node.inputs if value not in self.env]
        graph = self.rewriter.old
        are_constant = all(is_a(n, CONSTANT) and not has_default(n, graph) for n in unfolded)
        return are_constant and is_pure(node)

    def _tensor(self, value: Value) -> Tensor:
        return self.env[value] if value in self.env else value.node.attributes["value"].tensor

    def _compute(self, node: Node) -> list[Tensor]:
        cache, keys = self._cache, self._keys
        for value in node.inputs:
            if value not in keys and is_a(value.node, CONSTANT):
                keys[value] = cache.constant_key(value.node.attributes["value"])
        if (key := cache.call_key(node, keys)) is None:
            return evaluate(node, self._tensor, CPU.name)
        own = [key + b"%d" % place for place in range(len(node.outputs))]
        results = cache.find(own) or evaluate(node, self._tensor, CPU.name)
        keys.update(zip(node.outputs, own, strict=True))
        return list(map(cache.share, own, results))


def remove_dead(graph: Graph, also: Sequence[Node] = ()) -> Graph:
    """Dead code elimination: only the inputs stay, and what feeds an output, a check or `also`."""
    roots = [node for node in graph.nodes if is_check(node) or has_default(node, graph)]
    live = set(post_order([*graph._all_pulls, *graph._all_pushes, *roots, *also]))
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
