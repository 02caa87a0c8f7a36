"""Fusing a convolution with the residual and the activation that follow it.

The fused operator takes packed filters, and gives a channels-last result. A `reorder` after it
restores the strides that the graph had. layout.py then removes nearly all of those.
"""

from functools import partial
from itertools import chain
from typing import cast

from opkit.backends.iterator import Ints
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import typical
from opkit.core.dtypes import float32
from opkit.dispatch.lookup import ops
from opkit.graph.compiler.rewrites.epilogue import Activation, activation_after, operand_after
from opkit.graph.compiler.rewrites.layout import fake_tensors
from opkit.graph.compiler.rewrites.matching import (
    Builder,
    Matcher,
    Replacement,
    arguments,
    described,
    replaced,
)
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.nodes import Node, Value
from opkit.kernels.aten.conv import planar
from opkit.kernels.aten.conv.cpu import channels_last, has_few_filters
from opkit.kernels.aten.conv.windows import slides
from opkit.kernels.fused.convolution import DTYPES

_LEAST_PIXELS = 100


def fuse_convolution(graph: Graph) -> Graph:
    """Packing is left as a node, which constant folding computes if the weight is a constant."""
    matcher = Matcher(graph)
    nodes = list(filter(_can_fuse, matcher.calls("convolution")))
    tensors = fake_tensors(graph) if nodes else {}
    replacements: dict[Node, Replacement] = {}
    for node in reversed(nodes):  # where two convolutions are added, the later one takes the sum
        residual, total = operand_after(matcher, node.outputs[0], "add.Tensor")
        activation, result = activation_after(matcher, total)
        if result.node in replacements:
            residual, activation, result = None, Activation(), node.outputs[0]
        wanted = tensors[result].descriptor
        replacements[result.node] = partial(_fused, node, residual, activation, wanted)
    return replaced(graph, replacements)


def _can_fuse(node: Node) -> bool:
    """With a few filters, aten's own choice of kernel is the faster, and it needs no packing."""
    x, weight, _, *options, transposed, _, groups = arguments(node).values()
    dtype, lens = described(weight).dtype, cast(Ints, described(weight).lens)
    is_fixed = all(type(n) is int for n in (*lens, groups, *chain(*options)))
    if not is_fixed or dtype not in DTYPES or 0 in lens:
        return False
    shapes, along = (described(x).lens, described(node.outputs[0]).lens), slides(lens[2:], *options)
    return transposed or not (has_few_filters(lens, groups) and planar.suits(*shapes, along))


def _suits_winograd(node: Node) -> bool:
    """Its filters are 16/9 as large. On a small image, reading them costs what is saved."""
    given, result = arguments(node), described(node.outputs[0])
    _, depth, *window = described(given["weight"]).lens
    is_plain = not given["transposed"] and {*given["stride"], *given["dilation"]} == {1}
    if not (is_plain and window == [3, 3] and depth % 16 == 0 and result.dtype == float32):
        return False
    batch, _, height, width = map(typical, result.lens)
    return min(height, width) > 1 and batch * height * width >= _LEAST_PIXELS


def _fused(
    node: Node,
    residual: Value | None,
    activation: Activation,
    wanted: TensorDescriptor,
    builder: Builder,
) -> Value:
    given = arguments(node)
    x, weight, bias, *options = given.values()
    filters = builder.call(ops.fused.pack_filters, weight, given["transposed"], given["groups"])
    operands = x, filters, bias, residual, wanted.lens[1]
    winograd = builder.call(ops.fused.winograd_filters, filters) if _suits_winograd(node) else None
    result = builder.call(ops.fused.convolution, *operands, *options, *activation, winograd)
    if wanted.dim_order == channels_last(len(wanted.lens)):
        return result
    return builder.call(ops.fused.reorder, result, list(wanted.dim_order))
