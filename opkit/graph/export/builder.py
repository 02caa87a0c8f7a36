"""Collecting the nodes and the weights of an ONNX model, under names that are unique in it."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import onnx
from onnx import helper

from opkit.core.creation import tensor
from opkit.core.dims import simplified
from opkit.core.dtypes import Array, DType
from opkit.graph.ir.nodes import Constant, constant_of
from opkit.graph.ir.sequences import SequenceShape
from opkit.graph.ir.shapes import TensorShape

_active: ContextVar["Builder"] = ContextVar("builder")


def builder() -> "Builder":
    """The one of the model that is being written."""
    return _active.get()


class Builder:
    """Weights all go into the main graph, where subgraphs see them too.

    Their elements are not read until the model is saved.
    """

    def __init__(self, opsets: dict[str, int], reserved: Iterable[str]) -> None:
        self.opsets = opsets  # by domain
        self.weights: dict[str, Constant] = {}
        self.narrow: dict[str, DType] = {}  # the weights of 4 or 2 bits, which opkit holds in bytes
        self.source = ""  # the name of the graph's node that is being written
        # These belong to the graph or subgraph that is being written. Lengths go by their text.
        self.nodes: list[onnx.NodeProto] = []
        self.axes: dict[str, tuple[str, int]] = {}  # a value and an axis that have the length
        self.lengths: dict[str, str] = {}  # a vector that holds just the length
        self.checks: list[str] = []  # values that are 0, or else fail to be computed
        self.own: set[str] = set()  # the outputs of the nodes that translations have added
        self._small: dict[tuple[object, ...], str] = {}
        self._values, self._nodes = Names(reserved), Names(())

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    @contextmanager
    def subgraph(self) -> Iterator[list[onnx.NodeProto]]:
        """The nodes that are added in the block go into this list. They see the values around."""
        around = self.nodes, self.axes, self.lengths, self.checks, self.source
        self.nodes, self.axes, self.lengths, self.checks = [], {**self.axes}, {**self.lengths}, []
        yield self.nodes
        self.nodes, self.axes, self.lengths, self.checks, self.source = around

    def unused(self, wanted: str) -> str:
        """A new name for a value."""
        return self._values.new(wanted)

    def add(self, node: onnx.NodeProto, name: str | None = None) -> None:
        node.name = self._nodes.new(name or self.source)  # ONNX Runtime refuses two of one name
        self.nodes.append(node)

    def identity(self, source: str, name: str) -> None:
        self.add(helper.make_node("Identity", [source], [name]), name)

    def weight(self, constant: Constant, wanted: str) -> str:
        self.weights[name := self.unused(wanted)] = constant
        return name

    def literal(self, array: Array) -> str:
        """A few numbers, such as axes. Equal ones are stored once."""
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._small:
            self._small[key] = self.weight(constant_of(tensor(array)), "literal")
        return self._small[key]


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


def value_info(
    name: str, dtype: DType | None = None, dims: Sequence[object] | None = None
) -> onnx.ValueInfoProto:
    """A symbolic length is stored as its expression."""
    if dtype is None:
        return onnx.ValueInfoProto(name=name)
    lengths = None if dims is None else [n if isinstance(n, int | None) else str(n) for n in dims]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), lengths)


def info_of(name: str, shape: TensorShape) -> onnx.ValueInfoProto:
    if not isinstance(shape, SequenceShape):
        return value_info(name, shape.dtype, shape.dims and list(map(simplified, shape.dims)))
    item = info_of(name, TensorShape(shape.common, shape.dtype)).type
    return helper.make_value_info(name, helper.make_sequence_type_proto(item))


def pruned(nodes: Sequence[onnx.NodeProto], needed: set[str]) -> list[onnx.NodeProto]:
    """The nodes that make the `needed` values. What they read is added to that set."""
    kept = []
    for node in reversed(nodes):
        if not needed.isdisjoint(filter(None, node.output)):
            kept.append(node)
            needed.update(_read_by(node))
    return kept[::-1]


def _read_by(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _read_by(inner)


def merged(nodes: Sequence[onnx.NodeProto], mergeable: Container[str]) -> list[onnx.NodeProto]:
    """Without each node that repeats an earlier one, if its outputs are `mergeable`."""
    first: dict[tuple[str | bytes, ...], onnx.NodeProto] = {}
    same: dict[str, str] = {}
    kept = []
    for node in nodes:
        rename([node], same)
        if node.op_type.startswith("Random") or any(n not in mergeable for n in node.output):
            kept.append(node)
            continue
        attributes = (attribute.SerializeToString() for attribute in node.attribute)
        twin = first.setdefault((node.op_type, *node.input, *attributes), node)
        if twin is node or len(twin.output) != len(node.output):
            kept.append(node)
        else:
            same |= zip(node.output, twin.output, strict=True)
    return kept


def rename(nodes: Iterable[onnx.NodeProto], new: Mapping[str, str]) -> None:
    for node in nodes:
        for names in (node.input, node.output):
            if any(name in new for name in names):
                names[:] = [new.get(name, name) for name in names]
        for attribute in node.attribute:
            rename(attribute.g.node, new)
