"""Running a graph: each node is an ordinary call through the dispatcher."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opkit.core.devices import META, as_device
from opkit.core.errors import OpkitError, UndecidedError
from opkit.core.progress import slow
from opkit.core.storage import Storage
from opkit.core.tensor import Tensor
from opkit.graph.checks import running_order
from opkit.graph.contents import StandIn, shape_of
from opkit.graph.evaluation import evaluate, function_of
from opkit.graph.inputs import checked_inputs
from opkit.graph.ir import Graph
from opkit.graph.nodes import CANONICAL, CONSTANT, PULL, Node, Value
from opkit.graph.rules import check_graph
from opkit.graph.shapes import TensorShape


def run(graph: Graph, inputs: Mapping[str, Any], device: str = "cpu") -> list[Tensor]:
    """The outputs, in order, for arrays or tensors given by the inputs' names.

    No output shares memory with an input, a constant or another output.
    """
    check_graph(graph)
    as_device(device)
    check_runnable(graph)
    return run_nodes(graph, checked_inputs(graph, inputs), device)


def check_runnable(graph: Graph) -> None:
    """Refuse what is missing before time is spent."""
    check_graph(graph)
    for node in running_order(graph):
        with blaming(node):
            _ = _is_source(node) or function_of(node)


def run_nodes(graph: Graph, given: Mapping[Node, Tensor], device: str) -> list[Tensor]:
    """`run`, with unchecked tensors for the pull nodes and for any constants to override."""
    steps = running_order(graph)
    uses_left = Counter(value for node in steps for value in node.inputs)
    live: dict[Value, Tensor] = {}
    borrowed = set()
    with slow("running the graph", len(steps)) as advance:
        for node in steps:
            with blaming(node):
                if _is_source(node):
                    source = given[node] if node in given else node.attributes["value"].tensor
                    borrowed.add(source.storage)
                    results = [_placed(source, device)]
                else:
                    results = evaluate(node, live.__getitem__, device)
                if any(isinstance(result, TensorShape) for result in results):
                    raise UndecidedError("the rank of its result depends on data.")
            live.update(zip(node.outputs, results, strict=True))
            for value in node.inputs:
                uses_left[value] -= 1
                if not uses_left[value]:
                    del live[value]
            advance()
    return unshared([live[push.outputs[0]] for push in graph.pushes], borrowed)


def unshared(results: list[Tensor], borrowed: set[Storage]) -> list[Tensor]:
    """Copy each result whose storage is borrowed, or is that of an earlier result."""
    outputs = []
    for result in results:
        outputs.append(result.clone() if result.storage in borrowed else result)
        borrowed.add(result.storage)
    return outputs


@contextmanager
def blaming(node: Node) -> Iterator[None]:
    """Name the node in any error."""
    try:
        yield
    except OpkitError as error:
        raise node.blame(error) from None


def _is_source(node: Node) -> bool:
    return node.dialect == CANONICAL and node.op in (PULL, CONSTANT)


def _placed(source: Tensor, device: str) -> Any:
    if device == META.name:
        return StandIn(source.shape, source.dtype, shape_of(source).contents)
    return source.to(device=device)
