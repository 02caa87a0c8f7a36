"""Choosing the layout for the whole graph: images stay channels-last for as long as they can.

Shapes never change, only strides. Most operators take any strides, and lay their result out like
their input. So this pass drops each `reorder`, lets the new strides spread, and puts one back only
in front of a node that counts on the old ones: an output, a fallback node, or a `view` that the
new strides do not allow. A value whose strides have changed is called *moved*.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from opkit.core.descriptor import TensorDescriptor
from opkit.core.errors import OpkitError
from opkit.core.tensor import Tensor
from opkit.dispatch.lookup import ops
from opkit.dispatch.operator import Operator
from opkit.graph.compiler.fuse import results_of
from opkit.graph.compiler.rewrites.matching import Matcher, are_equal, arguments, described, is_call
from opkit.graph.compiler.specialize import NEEDS_NUMBERS, Fallback
from opkit.graph.compiler.tracer import reads_storage
from opkit.graph.ir.dialect import is_pure
from opkit.graph.ir.fake_tensor import FakeTensor
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.nodes import ATEN, CONSTANT, PULL, Node, Value, is_a, is_described, substituted
from opkit.graph.ir.rewriter import Rewriter

_REORDER = "fused::reorder"
_SLOW_WHEN_MOVED = ("native_group_norm",)  # it gathers channels-last elements one by one


def choose_layout(graph: Graph) -> Graph:
    """The graph's outputs keep their strides."""
    matcher = Matcher(graph)
    if not matcher.calls(_REORDER) or any(reads_storage(node.op) for node in graph.nodes):
        return graph
    layouts = _Layouts(matcher)
    for node in graph.nodes:
        layouts.add(node)
    return layouts.rewriter.graph


def fake_tensors(graph: Graph) -> dict[Value, Tensor]:
    """A tensor for each value whose shape is known, with the strides that it has in a run."""
    tensors: dict[Value, Tensor] = {}
    for node in graph.nodes:
        if is_a(node, CONSTANT):
            tensors[node.outputs[0]] = node.attributes["value"].tensor
        elif results := _results(node, tensors):
            tensors.update(zip(node.outputs, results, strict=True))
        else:
            for value in filter(is_described, node.outputs):
                dense, strides = described(value), value.strides if is_a(node, PULL) else None
                descriptor = TensorDescriptor(dense.dtype, dense.lens, strides=strides)
                tensors[value] = FakeTensor.on_cpu(descriptor)
    return tensors


def _results(node: Node, tensors: Mapping[Value, Tensor]) -> list[Tensor] | None:
    """None if the node is left to the dispatcher, or refuses these strides."""
    if node.dialect != ATEN or not isinstance(node.op, Operator):
        return None
    if all(value in tensors for value in node.inputs):
        with suppress(Fallback, OpkitError, *NEEDS_NUMBERS):
            given = substituted((node.arguments, node.attributes), Value, tensors.get)
            results = results_of(node.op, *given)
            return results if len(results) == len(node.outputs) else None
    return None


class _Layouts:
    """`rewriter.new` has values with their old strides. `_moved` has those with new strides.

    `_tensors` has the new strides of an old value if it is moved, and otherwise its old strides.
    """

    def __init__(self, matcher: Matcher) -> None:
        self.rewriter, self._matcher = Rewriter(matcher.graph), matcher
        self._old = fake_tensors(matcher.graph)
        self._tensors = dict(self._old)
        self._moved: dict[Value, Value] = {}

    def add(self, node: Node) -> None:
        if is_call(node, _REORDER):
            (source,), (result,) = node.inputs, node.outputs
            self._moved[result], self._tensors[result] = self._latest(source), self._tensors[source]
        elif not any(value in self._moved for value in node.inputs):
            self.rewriter.copy(node)
        elif order := self._shuffle_order(node):
            op, (source,) = ops.fused.reorder.default, node.inputs
            results = results_of(op, [self._tensors[source], order], {})
            self._add_on_moved(node, op, [source, order], {}, results)
        elif _takes_any_strides(node) and (found := _results(node, self._tensors)):
            self._add_on_moved(node, node.op, node.arguments, node.attributes, found)
        else:
            self._add_as_it_was(node)

    def _latest(self, value: Value) -> Value:
        return self._moved.get(value) or self.rewriter.new[value]

    def _add_on_moved(
        self,
        node: Node,
        op: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        results: list[Tensor],
    ) -> None:
        args, kwargs = substituted((args, kwargs), Value, self._latest)
        pairs = list(zip(node.outputs, results, strict=True))
        if all(are_equal(self._old[value].strides, result.strides) for value, result in pairs):
            self.rewriter.replace(node.outputs, ATEN, op, args, kwargs, node.name)
            return
        names = [self.rewriter.unused(f"{value.name}_moved") for value in node.outputs]
        twin = self.rewriter.graph.add(
            ATEN, op, args, attributes=kwargs, outputs=names, name=node.name
        )
        for (value, result), new in zip(pairs, twin.outputs, strict=True):
            new.shape, self._moved[value], self._tensors[value] = value.shape, new, result

    def _add_as_it_was(self, node: Node) -> None:
        for value in node.inputs:
            if value not in self.rewriter.new:
                self._restore(value)
        self.rewriter.copy(node)

    def _restore(self, value: Value) -> None:
        """A view may have gaps or repeats, which no copy has. So it is taken anew, of a copy."""
        old, node = self._old[value], value.node
        if any(self._old[each].storage is old.storage for each in node.inputs):
            self._add_as_it_was(node)
        else:
            args = [self._moved[value], list(old.descriptor.dim_order)]
            self.rewriter.replace([value], ATEN, ops.fused.reorder.default, args, {}, node.name)

    def _shuffle_order(self, node: Node) -> list[int] | None:
        """A channel shuffle splits the channels into two axes, swaps them, copies, and joins them.

        The copy is contiguous only so that they can be joined. That works as well if they are last.
        """
        if not is_call(node, "clone") or arguments(node)["memory_format"] != "contiguous":
            return None
        if (view := self._matcher.only_user(node.outputs[0], "view")) is None:
            return None
        split, joined = described(node.outputs[0]).lens, described(view.outputs[0]).lens
        if len(joined) < 3 or len(split) != len(joined) + 1:
            return None
        keeps_the_rest = are_equal((split[0], *split[3:]), (joined[0], *joined[2:]))
        return [0, *range(3, len(split)), 1, 2] if keeps_the_rest else None


def _takes_any_strides(node: Node) -> bool:
    """A random operator does not: it may draw its numbers in the order of memory."""
    return is_pure(node) and not is_call(node, *_SLOW_WHEN_MOVED)
