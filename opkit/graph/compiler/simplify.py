"""Simplifying a graph: constant folding, dead code elimination, and common subexpressions."""

import hashlib
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from opkit.core.devices import CPU
from opkit.core.dims import SymDim, identity
from opkit.core.dtypes import FLOATS
from opkit.core.errors import OpkitError
from opkit.core.shape_env import recording
from opkit.core.storage import release_pages
from opkit.core.tensor import Tensor
from opkit.dispatch.lookup import ops
from opkit.dispatch.operator import Operator
from opkit.graph.compiler.fuse import Fused
from opkit.graph.execution import default_dispatch_state
from opkit.graph.ir.dialect import is_pure
from opkit.graph.ir.fake_tensor import is_small
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.interpreter import NODE_ERRORS, Interpreter, evaluate
from opkit.graph.ir.nodes import (
    ATEN,
    CONSTANT,
    PULL,
    PUSH,
    Constant,
    Node,
    Value,
    constant_of,
    has_symbols,
    is_a,
    is_check,
    is_described,
    post_order,
    substituted,
)
from opkit.graph.ir.rewriter import Rewriter, copied, has_default
from opkit.graph.ir.shapes import TensorShape, dense_descriptor
from opkit.kernels.libraries import current_library, kernel_library

_LEAST_DEFERRED = 1 << 16  # elements. A smaller result is not worth putting off
_MOST_DEFERRED = 5  # steps in a row, since each user of a deferred result repeats them all

DEQUANTIZE = "fused::dequantize"


class FoldCache:
    """The results of folding, by a digest of how they were made, while any program holds them.

    So the programs for all sizes of a model share one transposed weight.
    """

    def __init__(self, source: Graph) -> None:
        weights = (node for node in source.nodes if is_a(node, CONSTANT))
        self._weights = {node.attributes["value"]: node.outputs[0].name for node in weights}
        self.keys: WeakKeyDictionary[Constant, bytes] = WeakKeyDictionary()  # of folded ones
        self._results: WeakValueDictionary[bytes, Tensor] = WeakValueDictionary()

    def constant_key(self, constant: Constant) -> bytes:
        """A weight is known by its name, a folded constant by its making, others by elements."""
        if constant in self.keys:
            return self.keys[constant]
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
    """`env` has the folded values. Those that an unfolded node reads become constant nodes.

    A step on a large weight is deferred: its constant is computed when it is read. So a weight that
    is widened, transposed and at last packed takes no memory in the forms between.
    """

    def __init__(self, graph: Graph, cache: FoldCache) -> None:
        super().__init__()
        self.rewriter = Rewriter(graph)
        self._cache = cache
        self._keys: dict[Value, bytes] = {}  # in the cache
        self._deferred: dict[Value, Constant] = {}
        self._placed: dict[Hashable, Constant] = {}  # one for each key, so that `merge` joins them

    def run_node(self, node: Node) -> Sequence[Tensor | None]:
        if not is_a(node, PULL, PUSH, CONSTANT) and self._can_fold(node):
            if self._defer(node):
                return [None]
            with suppress(*NODE_ERRORS):  # a node that fails stays, and fails when the graph runs
                results = self._compute(node)
                if all(isinstance(each, Tensor) for each in results):
                    return results
        for value in node.inputs:
            if value not in self.rewriter.new:
                constant = self._placed.setdefault(
                    self._keys.get(value, value), self._constant(value)
                )
                self.rewriter.replace_by_constant(value, constant)
        self.rewriter.copy(node)
        return [None] * len(node.outputs)

    def _can_fold(self, node: Node) -> bool:
        unfolded = [v.node for v in node.inputs if v not in self.env and v not in self._deferred]
        graph = self.rewriter.old
        are_constant = all(is_a(n, CONSTANT) and not has_default(n, graph) for n in unfolded)
        is_kept = has_symbols(node) or _is_quantized_matrix(node)
        return are_constant and is_pure(node) and not is_kept

    def _constant(self, value: Value) -> Constant:
        if is_a(value.node, CONSTANT):
            return cast(Constant, value.node.attributes["value"])
        constant = self._deferred.get(value) or constant_of(self.env[value])
        if value in self._keys:
            self._cache.keys[constant] = self._keys[value]
        return constant

    def _result_keys(self, node: Node) -> list[bytes]:
        """One for each result, or none if the cache cannot name the call."""
        for value in node.inputs:
            if value not in self._keys and is_a(value.node, CONSTANT):
                self._keys[value] = self._cache.constant_key(self._constant(value))
        key = self._cache.call_key(node, self._keys)
        own = [key + b"%d" % place for place in range(len(node.outputs))] if key else []
        self._keys.update(zip(node.outputs, own, strict=False))
        return own

    def _compute(self, node: Node) -> list[Tensor]:
        inputs = {value: self._constant(value) for value in node.inputs}
        return _computed(node, inputs, self._result_keys(node), self._cache)

    def _defer(self, node: Node) -> bool:
        """Only a call on floats is put off, since no index or divisor can make that fail later."""
        result = dense_descriptor(node.outputs[0].shape) if len(node.outputs) == 1 else None
        if result is None or int(result.numel) < _LEAST_DEFERRED or not node.inputs:
            return False
        inputs = {value: self._constant(value) for value in node.inputs}
        if any(constant.shape.dtype not in FLOATS for constant in inputs.values()):
            return False
        if not (keys := self._result_keys(node)):
            return False
        constant = _Deferred(node, inputs, keys, self._cache)
        if constant.steps <= _MOST_DEFERRED:
            self._deferred[node.outputs[0]] = constant
        return constant.steps <= _MOST_DEFERRED


def _computed(
    node: Node, inputs: Mapping[Value, Constant], keys: list[bytes], cache: FoldCache
) -> list[Tensor]:
    if keys and (results := cache.find(keys)):
        return results
    tensors = {value: constant.read() for value, constant in inputs.items()}
    results = evaluate(node, tensors.__getitem__, CPU.name)
    for tensor in tensors.values():
        release_pages(tensor.storage)
    return list(map(cache.share, keys, results)) if keys else results


class _Deferred(Constant):
    """The result of a call on constants. `steps` counts the deferred calls that lead to it."""

    def __init__(
        self, node: Node, inputs: Mapping[Value, Constant], keys: list[bytes], cache: FoldCache
    ) -> None:
        library, described = current_library(), dense_descriptor(node.outputs[0].shape)
        assert described is not None

        def load() -> Tensor:
            with default_dispatch_state(), kernel_library(library), recording(None):
                return _computed(node, inputs, keys, cache)[0]

        super().__init__(TensorShape(described.lens, described.dtype), load)
        earlier = (each.steps for each in inputs.values() if isinstance(each, _Deferred))
        self.steps: int = 1 + max(earlier, default=0)


def load_constants(graph: Graph) -> None:
    """Largest first: the copies that are made on its way then come while memory is still empty."""
    constants = [node.attributes["value"] for node in graph.nodes if is_a(node, CONSTANT)]
    for constant in sorted(constants, key=lambda each: -math.prod(each.shape.dims)):
        _ = constant.tensor


def _is_quantized_matrix(node: Node) -> bool:
    """A product is faster on its bytes than on its floats, so rewrites/quantized.py decides."""
    shape = node.outputs[0].shape
    return node.op_name == DEQUANTIZE and shape is not None and len(shape.dims or ()) == 2


def remove_dead(graph: Graph, also: Sequence[Node] = ()) -> Graph:
    """Dead code elimination: only the inputs stay, and what feeds an output, a check or `also`."""
    roots = [node for node in graph.nodes if is_check(node) or has_default(node, graph)]
    live = set(post_order([*graph._all_pulls, *graph._all_pushes, *roots, *also]))
    return copied(graph, [node for node in graph.nodes if node in live])


def remove_dead_pure(graph: Graph) -> Graph:
    """An impure node stays: a random one still advances the generator, as under `run`."""
    return remove_dead(graph, [node for node in graph.nodes if not is_pure(node)])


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


def separate_outputs(graph: Graph) -> Graph:
    """A copy for each further output with the same value, such as each layer's count of tokens.

    Outputs may share no memory, and a launch makes that copy much sooner than Python would.
    """
    pushed = [push.inputs[0] for push in graph._all_pushes]
    if len(set(pushed)) == len(pushed):
        return graph
    rewriter, seen = Rewriter(graph), set[Value]()
    for node in graph.nodes:
        value = node.inputs[0] if is_a(node, PUSH) else None
        if value is None or value not in seen or not is_described(value):
            seen.update(node.inputs if value else ())
            rewriter.copy(node)
            continue
        shared, name = rewriter.new[value], rewriter.unused("clone")
        (own,) = rewriter.graph.add(ATEN, ops.aten.clone.default, [shared], outputs=[name]).outputs
        own.shape, rewriter.new[value] = shared.shape, own
        rewriter.copy(node)
        rewriter.new[value] = shared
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
