"""Keeping ONNX Runtime from the shortcuts that would make it an inexact reference."""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from opkit.graph.ir.graph import unused_name

_QLINEAR = {0: 2, 3: 5}
# For each operator, the places of its codes, each with the place of its zero point.
_CODES = {
    "MatMulInteger": {0: 2, 1: 3},
    "ConvInteger": {0: 2, 1: 3},
    "MatMulIntegerToFloat": {0: 4, 1: 5},
    "DynamicQuantizeMatMul": {1: 3},
    "DynamicQuantizeLSTM": {1: 9, 2: 11},
    "QAttention": {0: 6, 1: 7},
    "QLinearMatMul": _QLINEAR,
    "QLinearConv": _QLINEAR,
    "QGemm": _QLINEAR,
}
_RESULT_ZERO_POINTS = {"QLinearMatMul": 7, "QLinearConv": 7, "QGemm": 8}


def remove_shortcuts(model: onnx.ModelProto) -> None:
    """It goes by the dtypes that the model stores."""
    graphs = list(_graphs_in(model.graph))
    for attribute in (each for g in graphs for node in g.node for each in node.attribute):
        if attribute.name == "accuracy_level":  # or MatMulNBits may round its input to 8 bits
            attribute.i = 0
    unsigned = _Unsigned(graphs)
    for graph in reversed(graphs):  # a subgraph first, since it is copied with its node
        if any(node.op_type in _CODES for node in graph.node):
            nodes = [new for node in graph.node for new in unsigned.rewritten(node)]
            del graph.node[:]
            graph.node.extend(nodes)


def most_threads(model: onnx.ModelProto) -> int:
    """0 for any number. In a quantized LSTM, each thread would choose a scale for its own rows."""
    nodes = (node for graph in _graphs_in(model.graph) for node in graph.node)
    return int(any(node.op_type == "DynamicQuantizeLSTM" for node in nodes))


def _graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and then its subgraphs."""
    yield graph
    for attribute in (each for node in graph.node for each in node.attribute):
        if attribute.HasField("g"):
            yield from _graphs_in(attribute.g)


class _Unsigned:
    """Adds 128 to a product's signed codes and to their zero points, which changes no result.

    On x86 CPUs without VNNI, the runtime multiplies signed codes with an instruction that
    saturates at 16 bits. Unsigned codes take an exact route.
    """

    def __init__(self, graphs: list[onnx.GraphProto]) -> None:
        infos = (info for g in graphs for info in (*g.input, *g.value_info, *g.output))
        dtypes = {info.name: info.type.tensor_type.elem_type for info in infos}
        dtypes |= {weight.name: weight.data_type for g in graphs for weight in g.initializer}
        self._signed = {name for name, dtype in dtypes.items() if dtype == TensorProto.INT8}
        self._names = {*dtypes, *(name for g in graphs for n in g.node for name in n.output)}

    def rewritten(self, node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
        for codes, zero_point in _CODES.get(node.op_type, {}).items():
            if node.input[codes] in self._signed:
                yield from self._unsigned(node, codes)
                yield from self._unsigned(node, zero_point)
        place = _RESULT_ZERO_POINTS.get(node.op_type, len(node.input))
        if self._signed.isdisjoint(node.input[place : place + 1]):
            yield node
            return
        yield from self._unsigned(node, place)
        result, node.output[0] = node.output[0], self._new_name()
        yield node
        yield from self._shifted(node.output[0], -128, TensorProto.INT8, result)

    def _unsigned(self, node: onnx.NodeProto, place: int) -> list[onnx.NodeProto]:
        """Replace one of the node's inputs. A zero point that is left out is 0."""
        node.input.extend([""] * (place + 1 - len(node.input)))
        old, node.input[place] = node.input[place], self._new_name()
        if not old:
            return [_constant(np.uint8(128), node.input[place])]
        return self._shifted(old, 128, TensorProto.UINT8, node.input[place])

    def _shifted(self, name: str, shift: int, dtype: int, result: str) -> list[onnx.NodeProto]:
        wide, step, total = (self._new_name() for _ in range(3))
        return [
            helper.make_node("Cast", [name], [wide], to=TensorProto.INT32),
            _constant(np.int32(shift), step),
            helper.make_node("Add", [wide, step], [total]),
            helper.make_node("Cast", [total], [result], to=dtype),
        ]

    def _new_name(self) -> str:
        self._names.add(name := unused_name(f"unsigned_{len(self._names)}", self._names))
        return name


def _constant(number: np.generic, name: str) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(number)))
