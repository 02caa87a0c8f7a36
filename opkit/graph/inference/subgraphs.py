"""Subgraphs, such as the branches of ONNX's If. Calling one runs it, or on "meta" infers it."""

from collections.abc import Mapping, Sequence
from typing import Any

from opkit.core.conditions import supposing
from opkit.core.devices import META
from opkit.core.dims import Truth
from opkit.core.errors import GraphError, UndecidedError
from opkit.core.tensor import Tensor
from opkit.graph.inference.driver import infer_body
from opkit.graph.ir.fake_tensor import FakeTensor, fake_of, shape_of
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.interpreter import Executor
from opkit.graph.ir.nodes import Node


class Body:
    """A subgraph, with the values that it reads from outside bound already."""

    def __init__(self, graph: Graph, captured: Mapping[str, Tensor], device: str) -> None:
        self.graph = graph
        self.device = device
        self.pulls = [pull for pull in graph.pulls if not _is_captured(pull)]
        self.captured = {pull: captured[pull.name] for pull in graph.pulls if _is_captured(pull)}

    def inferring(self) -> "Body":
        """The same subgraph on "meta", for the shapes of a body that never runs."""
        captured = {pull.name: fake_of(tensor) for pull, tensor in self.captured.items()}
        return Body(self.graph, captured, META.name)

    def __call__(self, *inputs: Tensor, when: Truth | None = True) -> list[Tensor]:
        """Its outputs. `when` tells inference at which sizes it runs; None if data decides.

        Its conditions then bind only at those sizes. An output of unknown rank raises
        UndecidedError, and shapes that cannot fit raise as they would outside.
        """

        if len(inputs) != len(self.pulls):
            raise GraphError(f"its subgraph takes {len(self.pulls)} inputs, not {len(inputs)}.")
        given = dict(zip(self.pulls, inputs, strict=True)) | self.captured
        if self.device != META.name:
            return Executor(given, self.device).outputs(self.graph)
        with supposing(when):
            shapes = {pull: shape_of(tensor) for pull, tensor in given.items()}
            unknowns = infer_body(self.graph, shapes)
        found: list[Any] = [push.outputs[0].shape for push in self.graph.pushes]
        if any(shape is None or shape.dims is None or shape.dtype is None for shape in found):
            node, why = unknowns[0]
            raise UndecidedError(f"in its subgraph, node {node!r} is unknown: {why}")
        return [FakeTensor(shape.dims, shape.dtype, shape.contents) for shape in found]


def _is_captured(pull: Node) -> bool:
    """Import declares what a subgraph reads from outside as an input with this mark."""
    return "captured" in pull.attributes


def with_bodies(
    node: Node, args: Sequence[Any], attributes: dict[str, Any], device: str
) -> tuple[Sequence[Any], dict[str, Any]]:
    """The node's own inputs, and its attributes with a Body for each subgraph."""
    graphs = {key: value for key, value in attributes.items() if isinstance(value, Graph)}
    names = {pull.name for graph in graphs.values() for pull in graph.pulls if _is_captured(pull)}
    own = len(args) - len(names)
    captured = {v.name: tensor for v, tensor in zip(node.arguments[own:], args[own:], strict=True)}
    if captured.keys() != names:
        raise GraphError(f"its subgraphs read {sorted(names)}, which must be its last inputs.")
    return args[:own], attributes | {
        k: Body(graph, captured, device) for k, graph in graphs.items()
    }
