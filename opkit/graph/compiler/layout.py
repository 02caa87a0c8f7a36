"""Where each value of a lowered graph lies: in which storage, at what offset, with what strides."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from opkit.core.descriptor import TensorDescriptor
from opkit.core.errors import OpkitError
from opkit.core.tensor import Tensor
from opkit.dispatch.operator import Operator
from opkit.graph.compiler.fused import Fused, fused_from, is_compiled
from opkit.graph.compiler.fusion import is_fusable
from opkit.graph.compiler.loops import Fit
from opkit.graph.compiler.placeholders import CannotPlan, placeholder, results_of
from opkit.graph.compiler.rewriting import FORWARD, is_a
from opkit.graph.domains import NUMBER
from opkit.graph.ir import Graph
from opkit.graph.nodes import ATEN, CONSTANT, PULL, PUSH, Node, Value, substituted


class Layout:
    """`tensors` has a placeholder for each value of known shape, and a constant's own tensor.

    `steps` are the nodes that compute, in order. A view is none: it only names part of a storage.
    `kept` are those of them that run through the dispatcher and allocate their own results.
    `loops` has the generated loop of each step that has one, with the values that it reads.

    One large step makes all of them optimized: between large steps, NumPy's code has left the
    caches, and a small portable call costs as much as a large loop.
    """

    def __init__(self, graph: Graph, inputs: Mapping[str, TensorDescriptor]) -> None:
        self.graph = graph
        self.tensors: dict[Value, Tensor] = {}
        self.steps: list[Node] = []
        self.kept: set[Node] = set()
        self.loops: dict[Node, tuple[Fit, list[Value]]] = {}
        for node in graph.nodes:
            if is_a(node, PULL):
                self.tensors[node.outputs[0]] = placeholder(inputs[node.name])
            elif is_a(node, CONSTANT):
                self.tensors[node.outputs[0]] = node.attributes["value"].tensor
            elif not is_a(node, PUSH):
                self._add(node)
        planned = [node for node in self.steps if node not in self.kept]
        touched = (self.tensors[v] for node in planned for v in (*node.inputs, *node.outputs))
        self.is_optimized = is_compiled(max((int(t.descriptor.numel) for t in touched), default=0))
        for node in planned if self.is_optimized else ():
            self._fit_loop(node)

    def _add(self, node: Node) -> None:
        results = self._results(node)
        if results is None:
            self.steps.append(node)
            self.kept.add(node)
            for value in node.outputs:
                if value.shape is not None:
                    dims: Any = value.shape.dims
                    self.tensors[value] = placeholder(TensorDescriptor(value.shape.dtype, dims))
            return
        self.tensors.update(zip(node.outputs, results, strict=True))
        if all(results[0].storage is not self.tensors[value].storage for value in node.inputs):
            self.steps.append(node)

    def _results(self, node: Node) -> list[Tensor] | None:
        if any(value not in self.tensors for value in node.inputs):
            return None
        if is_a(node, FORWARD):
            return [self.tensors[node.inputs[0]]]
        is_call = node.dialect == ATEN and isinstance(node.op, Operator)
        if not is_call or any(value.domain == NUMBER for value in node.inputs):
            return None
        with suppress(CannotPlan, OpkitError):
            args, kwargs = substituted((node.arguments, node.attributes), Value, self.tensors.get)
            results = results_of(node.op, args, kwargs)
            return results if len(results) == len(node.outputs) else None
        return None

    def _fit_loop(self, node: Node) -> None:
        """A pointwise node on its own is a loop of one step."""
        is_fused = isinstance(node.op, Fused)
        is_copy = node.op_name in ("aten::clone", "aten::_to_copy")  # their own kernels use tiles
        if is_fused or (not is_copy and is_fusable(node)):
            op, inputs = (node.op, node.inputs) if is_fused else fused_from([node], node.outputs)
            if fit := op.fit([self.tensors[value].descriptor for value in inputs]):
                self.loops[node] = fit, list(inputs)
