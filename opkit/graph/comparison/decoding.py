"""Giving names back to a model that passes codes from one quantized operator to the next.

ONNX Runtime's quantizer calls the codes of `x` "x_quantized", and then the model has no `x` to
match. So the codes are dequantized into an `x`, which is quantized again. That changes no code.
"""

from typing import NamedTuple

import numpy as np

from opkit.core.dtypes import BYTES, float32
from opkit.graph.comparison.matching import CLAMPS
from opkit.graph.comparison.recording import array_of
from opkit.graph.comparison.rounding import kind_of
from opkit.graph.comparison.saturation import SCALE_PLACES
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.nodes import CONSTANT, ONNX, PUSH, Node, Value, is_a
from opkit.graph.ir.rewriter import Rewriter, has_default
from opkit.graph.onnx.table import OnnxOp

_SUFFIX = "_quantized"
_DEQUANTIZE, _QUANTIZE = OnnxOp("DequantizeLinear", 10), OnnxOp("QuantizeLinear", 10)


class Decoded(NamedTuple):
    """`added` has each new node, with the node whose codes it converts."""

    graph: Graph
    added: dict[Node, Node]


def decoded(graph: Graph, other: Graph) -> Decoded:
    """The graph with those values of `other` that it has only as codes."""
    if not any(name.endswith(_SUFFIX) and name not in other.values for name in graph.values):
        return Decoded(graph, {})
    rewriter, names = Rewriter(graph), _lost_names(graph, other)
    added: dict[Node, Node] = {}
    parameters: dict[Value, tuple[Value, ...]] = {}
    for node in graph.nodes:
        twin = rewriter.copy(node)
        for codes in () if is_a(node, PUSH) else node.outputs:
            pair = parameters[codes] = _parameters(node, graph, parameters)
            if pair and codes.name in names and kind_of(node) != "quantizelinear":
                added |= dict.fromkeys(_round_trip(rewriter, codes, pair, names[codes.name]), twin)
    return Decoded(rewriter.graph, added)


def _lost_names(graph: Graph, other: Graph) -> dict[str, str]:
    """By the name of the codes. Where their range does a Relu's work, they stand for its result."""
    names = {name + _SUFFIX: name for name in other.values if name not in graph.values}
    for node in other.nodes:
        if kind_of(node) in CLAMPS and (codes := node.inputs[0].name + _SUFFIX) in names:
            names[codes] = node.outputs[0].name
            if names[codes] + _SUFFIX in graph.values or names[codes] in graph.values:
                del names[codes]
    return {codes: name for codes, name in names.items() if codes not in other.values}


def _parameters(
    node: Node, graph: Graph, found: dict[Value, tuple[Value, ...]]
) -> tuple[Value, ...]:
    """The scale and the zero point of its results, if they are known and undo each other."""
    if (place := SCALE_PLACES.get(kind_of(node))) is None:
        moves_codes = node.inputs and node.outputs[0].name.endswith(_SUFFIX)  # as MaxPool does
        return found.get(node.inputs[0], ()) if moves_codes else ()
    pair = node.arguments[place : place + 2]
    is_fixed = all(v and is_a(v.node, CONSTANT) and not has_default(v.node, graph) for v in pair)
    if (
        len(pair) < 2
        or not is_fixed
        or not graph._signature.narrow.keys().isdisjoint(v.name for v in pair)
    ):
        return ()
    scale, zero = (array_of(value.node.attributes["value"].tensor) for value in pair)
    is_plain = scale.size == 1 and scale.dtype == float32 and zero.dtype in BYTES
    limits = np.finfo(float32)
    return pair if is_plain and limits.tiny <= scale.item() <= limits.max / 256 else ()


def _round_trip(
    rewriter: Rewriter, codes: Value, parameters: tuple[Value, ...], name: str
) -> tuple[Node, Node]:
    """The nodes after these two read the codes that the second makes."""
    graph, given = rewriter.graph, rewriter.translated(parameters)
    real = graph.add(ONNX, _DEQUANTIZE, [rewriter.new[codes], *given], outputs=[name])
    again = graph.add(
        ONNX, _QUANTIZE, [*real.outputs, *given], outputs=[rewriter.unused(codes.name)]
    )
    (rewriter.new[codes],) = again.outputs
    return real, again
