"""The one loop that executes a graph's nodes, in the manner of `torch.fx.Interpreter`.

`graph.run`, subgraphs and function bodies execute on real tensors, with `Executor`. Constant
folding, lowering and fused nodes override `run_node` to do something else with each node.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opkit.core.devices import CPU, META
from opkit.core.errors import GraphError, OpkitError, UndecidedError
from opkit.core.progress import slow
from opkit.core.storage import Storage
from opkit.core.tensor import Tensor
from opkit.graph.ir.dialect import function_of
from opkit.graph.ir.fake_tensor import fake_of
from opkit.graph.ir.graph import Graph, running_order
from opkit.graph.ir.nodes import CONSTANT, PULL, Node, Value, blame, is_a, substituted
from opkit.graph.ir.sequences import TensorSequence
from opkit.graph.ir.shapes import TensorShape

# What a node raises for inputs that it refuses. Arithmetic on lengths raises Python's own errors.
NODE_ERRORS = (OpkitError, ArithmeticError)


def evaluate(node: Node, tensor_of: Callable[[Value], Tensor], device: str) -> list[Any]:
    """Execute one node. On meta tensors, this is its shape rule."""
    args, attributes = substituted((node.arguments, node.attributes), Value, tensor_of)
    results = function_of(node)(*args, **attributes | {"device": device})
    if len(results) != len(node.outputs):
        raise GraphError(f"it has {len(node.outputs)} outputs, but gives {len(results)} tensors.")
    return list(results)


class Interpreter:
    """Executes nodes in order. `env` has the tensor of each value that is still needed."""

    frees_values = True  # after their last use

    def __init__(self, device: str = CPU.name) -> None:
        self.device = device
        self.env: dict[Value, Tensor] = {}

    def run(self, nodes: Sequence[Node], advance: Callable[[], None] = lambda: None) -> None:
        """`advance` is called after each node, for a progress display."""
        env, uses_left = self.env, Counter(value for node in nodes for value in node.inputs)
        for node in nodes:
            for value, result in zip(node.outputs, self.run_node(node), strict=True):
                if result is not None:
                    env[value] = result
            for value in node.inputs if self.frees_values else ():
                uses_left[value] -= 1
                if not uses_left[value]:
                    env.pop(value, None)
            advance()

    def run_node(self, node: Node) -> Sequence[Tensor | None]:
        """A tensor for each of the node's outputs. An override may give None where it has none."""
        if is_a(node, CONSTANT):
            return [node.attributes["value"].tensor]
        return evaluate(node, self.env.__getitem__, self.device)


class Executor(Interpreter):
    """Runs a whole graph. `given` has a tensor for each input, and for any constant to override."""

    def __init__(self, given: Mapping[Node, Tensor], device: str) -> None:
        super().__init__(device)
        self._given = given
        self._borrowed: set[Storage] = set()

    def outputs(self, graph: Graph) -> list[Tensor]:
        """The graph's outputs and then its next state. They share memory with nothing."""
        nodes = running_order(graph)
        with slow("running the graph", len(nodes)) as advance:
            self.run(nodes, advance)
        return unshared([self.env[push.outputs[0]] for push in graph._all_pushes], self._borrowed)

    def run_node(self, node: Node) -> Sequence[Tensor | None]:
        with blame(node):
            if is_a(node, PULL, CONSTANT):
                return [self._source(node)]
            results = super().run_node(node)
            if any(isinstance(result, TensorShape) for result in results):
                raise UndecidedError("the rank of its result depends on data.")
            return results

    def _source(self, node: Node) -> Tensor:
        tensor: Tensor = (
            self._given[node] if node in self._given else node.attributes["value"].tensor
        )
        if isinstance(tensor, TensorSequence):
            return tensor.to(device=self.device)
        self._borrowed.add(tensor.storage)
        return fake_of(tensor) if self.device == META.name else tensor.to(device=self.device)


def unshared(results: list[Tensor], borrowed: set[Storage]) -> list[Tensor]:
    """Copy each result whose storage is borrowed, or is that of an earlier result."""
    outputs = []
    for result in results:
        if isinstance(result, TensorSequence):  # copied only when it leaves the outermost graph
            outputs.append(result)
            continue
        outputs.append(result.clone() if result.storage in borrowed else result)
        borrowed.add(result.storage)
    return outputs
