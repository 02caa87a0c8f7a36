"""Collecting the nodes and the weights of an ONNX model, under names that are unique in it."""

from collections import Counter
from collections.abc import Iterable, Sequence

import onnx
from onnx import helper

from opkit.graph.ir.nodes import Constant


class Builder:
    """`nodes` are those of the graph or subgraph that is being written.

    Weights all go into the main graph, where subgraphs see them too. Their elements are not read
    until the model is saved.
    """

    def __init__(self, opsets: dict[str, int], reserved: Iterable[str]) -> None:
        self.opsets = opsets  # by domain
        self.nodes: list[onnx.NodeProto] = []
        self.weights: dict[str, Constant] = {}
        self._values, self._nodes = Names(reserved), Names(())

    def unused(self, wanted: str) -> str:
        """A new name for a value."""
        return self._values.new(wanted)

    def add(self, node: onnx.NodeProto, name: str) -> None:
        node.name = self._nodes.new(name)  # ONNX Runtime refuses two nodes of one name
        self.nodes.append(node)

    def identity(self, source: str, name: str) -> None:
        self.add(helper.make_node("Identity", [source], [name]), name)


class Names:
    """Counting goes on from the last name given, so that many alike take linear time."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken, self._numbers = set(taken), Counter[str]()

    def new(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._numbers[wanted] += 1
            name = f"{wanted}_{self._numbers[wanted]}"
        self._taken.add(name)
        return name


def value_info(name: str, dtype: object, dims: Sequence[object] | None) -> onnx.ValueInfoProto:
    """A symbolic length is stored as its expression."""
    if dtype is None:
        return onnx.ValueInfoProto(name=name)
    lengths = dims and [dim if isinstance(dim, int | None) else str(dim) for dim in dims]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), lengths)
