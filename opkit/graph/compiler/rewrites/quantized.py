"""Quantized products take in the steps after them, and dequantized weights stay quantized."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from opkit.core.conditions import known
from opkit.core.creation import from_numpy
from opkit.core.dtypes import BYTES, Array, float32
from opkit.dispatch.lookup import ops
from opkit.graph.compiler.rewrites.linear import Linear, extend, is_row, through_views, viewed
from opkit.graph.compiler.rewrites.matching import (
    Builder,
    Matcher,
    Replacement,
    arguments,
    described,
    made_by,
    replaced,
)
from opkit.graph.compiler.simplify import DEQUANTIZE, FoldCache, fold, remove_dead_pure
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.nodes import Node, Value, substituted
from opkit.kernels.fused.quantized.blocks import SMALLEST_BLOCK

_NBITS, _INTEGERS = "fused::linear_nbits", "fused::linear_integers"
_MOST_TERMS = 2**31 // 255**2  # of a sum that is sure to fit int32


def fuse_quantized_linear(graph: Graph) -> Graph:
    """Each quantized product takes in its cast and scale, and then what `fuse_linear` takes in.

    A float product by a dequantized constant first becomes a quantized one: an integer product if
    its input is dequantized too, and otherwise one that reads the weight as bytes. The graph must
    be lowered, and its constants folded.
    """
    graph = _other_weights_as_floats(_without_dequantizing(graph))
    matcher, found = Matcher(graph), dict[Node, Replacement]()
    taken: set[Node] = set()
    for node in matcher.calls(_NBITS, _INTEGERS):
        if linear := _as_floats(matcher, node):
            extend(linear, matcher, taken)
            if linear.result.node is not node:
                found[linear.result.node] = linear.build
    return replaced(graph, found)


@dataclass(kw_only=True)
class _Quantized(Linear):
    node: Node
    scale: Value | None = None

    def build(self, builder: Builder) -> Value:
        given = [*arguments(self.node).values()][1:5]
        if self.scale is not None:
            given[-1] = viewed(builder, self.scale, (described(self.scale).numel,))
        input, *operands = self.operands(builder)
        return builder.call(self.node.op, input, *given, *operands, *self.activation)


def _as_floats(matcher: Matcher, node: Node) -> _Quantized | None:
    """The product up to its first result in floats, if it has no epilogue yet."""
    given, (result,) = arguments(node), node.outputs
    has_more = any(given[name] for name in ("bias", "residual", "gate"))
    if has_more or given["activation"] != "none" or len(described(result).lens) != 2:
        return None
    if given.get("zero_point") and described(given["zero_point"]).lens:
        return None  # one for each row would have to follow the views
    linear = _Quantized(
        given["input"], given["packed"], result, node=node, scale=given.get("scale")
    )
    if described(result).dtype == float32:
        return linear
    cast = matcher.only_user(through_views(matcher, result), "_to_copy")
    if cast is None or described(cast.outputs[0]).dtype != float32:
        return None
    if (mul := matcher.only_user(cast.outputs[0], "mul.Tensor")) is None:
        return None
    others = [value for value in mul.inputs if value is not cast.outputs[0]]
    if len(others) != 1 or not _is_scale(others[0], cast.outputs[0]):
        return None
    linear.scale, linear.result = others[0], mul.outputs[0]
    return linear


def _is_scale(value: Value, floats: Value) -> bool:
    """Whether it has one float32, or one for each column."""
    own = described(value)
    is_one = known(own.numel == 1) and len(own.lens) <= len(described(floats).lens)
    return own.dtype == float32 and (is_one or is_row(value, floats))


# Models in the QDQ format say `MatMul(x, DequantizeLinear(codes))`, and runtimes do the rest.


@dataclass
class _Weight:
    """A dequantized constant. Its arrays have a row for each column of the product's result."""

    codes: Value
    is_transposed: bool  # whether `codes` has such rows too
    block_size: int
    scales: Array  # for each block
    zero_points: Array


def _without_dequantizing(graph: Graph) -> Graph:
    matcher, found = Matcher(graph), dict[Node, Replacement]()
    for node in matcher.calls("mm", "addmm"):
        if weight := _weight(matcher, arguments(node)["mat2"]):
            found[node] = partial(_build_product, node, weight)
    return replaced(graph, found)


def _weight(matcher: Matcher, value: Value) -> _Weight | None:
    transposed = made_by(value, "t")
    if (permuted := made_by(value, "permute")) and arguments(permuted)["dims"][0] % 2:
        transposed = permuted
    node = made_by(transposed.arguments[0] if transposed else value, DEQUANTIZE)
    if node is None or not all(map(matcher.is_constant, node.arguments)):
        return None
    codes, *parameters = (each.node.attributes["value"].tensor.numpy() for each in node.arguments)
    if codes.dtype not in BYTES or parameters[1].dtype != codes.dtype or codes.size == 0:
        return None
    if codes.shape != described(node.outputs[0]).lens or not np.isfinite(parameters[0]).all():
        return None
    spread = [np.broadcast_to(each, codes.shape) for each in parameters]
    spread = spread if transposed else [each.T for each in spread]
    for size in _block_sizes(spread[0].shape[1]):
        if all(_is_constant_in_blocks(each, size) for each in spread):
            scales, zero_points = (each[:, ::size] for each in spread)
            return _Weight(node.arguments[0], bool(transposed), size, scales, zero_points)
    return None


def _block_sizes(length: int) -> Iterator[int]:
    """One block for a whole row, and then ever smaller ones."""
    yield -(-length // SMALLEST_BLOCK) * SMALLEST_BLOCK
    yield from (size for size in (256, 128, 64, 32, SMALLEST_BLOCK) if size < length)


def _is_constant_in_blocks(rows: Array, size: int) -> bool:
    if rows.strides[1] == 0:
        return True
    return np.array_equal(rows, rows[:, ::size].repeat(size, 1)[:, : rows.shape[1]])


def _build_product(node: Node, weight: _Weight, builder: Builder) -> Value:
    aten, given = ops.aten, arguments(node)
    x = given.get("mat1", given["self"])
    result = _integer_product(x, weight, builder) or _nbits_product(x, weight, builder)
    if given.get("alpha", 1) != 1:
        result = builder.call(aten.mul.Scalar, result, given["alpha"])
    if given.get("beta", 0) == 0:
        return result
    return builder.call(aten.add.Tensor, result, given["self"], alpha=given["beta"])


def _nbits_product(x: Value, weight: _Weight, builder: Builder) -> Value:
    rows = weight.codes if weight.is_transposed else builder.call(ops.aten.t, weight.codes)
    parameters = (
        _constant(builder, each.astype(float32)) for each in (weight.scales, weight.zero_points)
    )
    packed = builder.call(ops.fused.pack_nbits, rows, *parameters, 8, weight.block_size)
    return builder.call(ops.fused.linear_nbits, x, packed, 8, weight.block_size, len(weight.scales))


def _integer_product(x: Value, weight: _Weight, builder: Builder) -> Value | None:
    """None unless `x` is dequantized from bytes with one scale, and the weight has one a column."""
    view = made_by(x, "view", "_unsafe_view")
    node = made_by(view.arguments[0] if view else x, DEQUANTIZE)
    if node is None or weight.scales.shape[1] > 1 or weight.block_size > _MOST_TERMS:
        return None
    codes, scale, zero_point = map(described, node.arguments)
    if codes.dtype not in BYTES or zero_point.dtype != codes.dtype or scale.lens or zero_point.lens:
        return None
    aten, (input, input_scale, input_zero_point) = ops.aten, node.arguments
    input = builder.call(aten.view, input, [*described(x).lens]) if view else input
    matrix = builder.call(aten.t, weight.codes) if weight.is_transposed else weight.codes
    packed = builder.call(ops.fused.pack_integers, matrix, _constant(builder, weight.zero_points.T))
    scales = builder.call(aten.mul.Tensor, _constant(builder, weight.scales[:, 0]), input_scale)
    operands = input, input_zero_point, packed, len(weight.scales), scales
    return builder.call(ops.fused.linear_integers, *operands)


def _constant(builder: Builder, array: Array) -> Value:
    return builder.constant(from_numpy(array.copy()))


def _other_weights_as_floats(graph: Graph) -> Graph:
    """Constant folding has left every dequantized matrix for this pass. Fold those that remain."""
    matcher = Matcher(graph)
    left = [n for n in matcher.calls(DEQUANTIZE) if all(map(matcher.is_constant, n.inputs))]
    if not left:
        return graph

    def computed(node: Node, builder: Builder) -> Value:
        tensors = substituted(node.arguments, Value, lambda v: v.node.attributes["value"].tensor)
        return builder.constant(node.op(*tensors))

    graph = replaced(graph, {node: partial(computed, node) for node in left})
    return remove_dead_pure(fold(graph, FoldCache(graph), lambda: None))
