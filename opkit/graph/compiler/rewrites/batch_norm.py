"""Folding batch norm: a scale and a shift of each channel move into the convolution before them.

Lowering spells inference batch norm as `x * scale + shift`, and models converted from Caffe follow
it with another such pair. So any chain of arithmetic with one constant for each channel is folded.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from opkit.core.conditions import known
from opkit.core.creation import from_numpy
from opkit.core.dtypes import Array
from opkit.dispatch.lookup import ops
from opkit.graph.compiler.rewrites.matching import (
    Builder,
    Matcher,
    Replacement,
    arguments,
    described,
    is_like,
    replaced,
)
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.nodes import Node, Value, short_name
from opkit.kernels.fused.convolution import DTYPES

_STEPS = [f"{op}.{kind}" for op in ("mul", "add", "sub", "div") for kind in ("Tensor", "Scalar")]


class _Affine(NamedTuple):
    """`result = sums * scale + shift`, where the sums are the convolution's without its bias."""

    scale: Array
    shift: Array
    result: Value


def fold_batch_norm(graph: Graph) -> Graph:
    """The products with the weights are left as nodes, for constant folding to compute."""
    matcher = Matcher(graph)
    replacements: dict[Node, Replacement] = {}
    for node in matcher.calls("convolution"):
        if (found := _chain(matcher, node)) and found.result.node is not node:
            replacements[found.result.node] = partial(_folded, node, found)
    return replaced(graph, replacements)


def _chain(matcher: Matcher, node: Node) -> _Affine | None:
    given, (result,) = arguments(node), node.outputs
    weight, bias = given["weight"], given["bias"]
    is_fixed = matcher.is_constant(weight) and (bias is None or matcher.is_constant(bias))
    if not is_fixed or described(result).dtype not in DTYPES or not described(weight).numel:
        return None
    ones = np.ones(int(described(result).lens[1]))
    found = _Affine(ones, 0 * ones if bias is None else _elements(bias), result)
    while longer := _extended(matcher, found):
        found = longer
    return found


@np.errstate(all="ignore")
def _extended(matcher: Matcher, chain: _Affine) -> _Affine | None:
    scale, shift, x = chain
    node = matcher.only_user(x, *_STEPS)
    if node is None or not is_like(node.outputs[0], x) or arguments(node).get("alpha", 1) != 1:
        return None
    first, second = node.arguments[:2]
    name = short_name(node.op)
    if first is not x and name in ("sub", "div"):
        return None
    if (operand := _per_channel(matcher, second if first is x else first, x)) is None:
        return None
    operand = {"sub": -operand, "div": 1 / operand}.get(name, operand)
    is_sum = name in ("add", "sub")
    scale, shift = (scale, shift + operand) if is_sum else (scale * operand, shift * operand)
    # Infinite weights of both signs would add up to NaN.
    is_finite = np.isfinite(np.array([scale, shift], described(x).dtype)).all()
    return _Affine(scale, shift, node.outputs[0]) if is_finite else None


def _per_channel(matcher: Matcher, operand: object, x: Value) -> Array | None:
    """Its numbers, if it is a constant that differs only along the channels of `x`."""
    if (number := matcher.number(operand)) is not None:
        return np.array(number, np.float64)
    if not isinstance(operand, Value) or not matcher.is_constant(operand):
        return None
    lens = described(operand).lens
    axes = enumerate(lens, len(described(x).lens) - len(lens))
    return _elements(operand) if all(axis == 1 or known(n == 1) for axis, n in axes) else None


def _elements(constant: Value) -> Array:
    array: Array = constant.node.attributes["value"].tensor.numpy()
    return array.astype(np.float64).reshape(-1)


def _folded(node: Node, chain: _Affine, builder: Builder) -> Value:
    given = arguments(node)
    weight = described(given["weight"])

    def constant(array: Array) -> Value:
        return builder.constant(from_numpy(array.astype(weight.dtype)))

    if (chain.scale != 1).any():
        scale = chain.scale.reshape(-1, 1)
        if given["transposed"]:  # the weight's axes are (input channels, filters of their group)
            groups = given["groups"]
            scale = scale.reshape(groups, -1).repeat(int(weight.lens[0]) // groups, 0)
        scale = scale.reshape(*scale.shape, *[1] * (len(weight.lens) - 2))
        given["weight"] = builder.call(ops.aten.mul.Tensor, given["weight"], constant(scale))
    given["bias"] = constant(chain.shift)
    return builder.call(node.op, *given.values())
