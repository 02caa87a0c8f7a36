"""Layer norm and RMS norm, as exporters and models spell them out, become one call each.

Both divide by the root of a mean square over the last axis. A layer norm subtracts the mean first.
"""

from dataclasses import dataclass

from opkit.core.conditions import known
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import float32
from opkit.dispatch.lookup import ops
from opkit.graph.compiler.rewrites.matching import (
    Builder,
    Matcher,
    Replacement,
    arguments,
    described,
    made_by,
    other_operand,
    replaced,
)
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.nodes import Node, Value


@dataclass
class _Norm:
    input: Value
    eps: float
    is_centred: bool
    weight: Value | None = None
    bias: Value | None = None

    def build(self, builder: Builder) -> Value:
        if not self.is_centred:
            return builder.call(ops.fused.rms_norm, self.input, self.weight, self.eps)
        parameters = [described(self.input).lens[-1]], self.weight, self.bias, self.eps
        return builder.call(ops.aten.native_layer_norm, self.input, *parameters)


def fuse_norms(graph: Graph) -> Graph:
    """Each spelled-out layer norm or RMS norm of float32 becomes one call."""
    matcher = Matcher(graph)
    replacements: dict[Node, Replacement] = {}
    for mean in matcher.calls("mean.dim"):
        if found := _match(matcher, mean):
            replacements[found[0]] = found[1].build
    return replaced(graph, replacements)


def _match(matcher: Matcher, mean: Node) -> tuple[Node, _Norm] | None:
    """The last node of the norm whose mean square this node takes, and the norm."""
    square = _averaged(mean)
    x = square and _squared(matcher, square)
    shifted = matcher.only_user(mean.outputs[0], "add.Tensor", "add.Scalar")
    if not (square and x and shifted) or matcher.users[square] != [mean]:
        return None
    eps = matcher.number(other_operand(shifted, mean.outputs[0]))
    last = _division(matcher, x, shifted.outputs[0])
    if eps is None or last is None or not _keeps_dtype_and_rank(last.outputs[0], x):
        return None

    norm = _Norm(x, float(eps), is_centred=False)
    if (source := _centred(x)) and set(matcher.users[x]) == {square.node, last}:
        norm = _Norm(source, float(eps), is_centred=True)
    if scaled := _parameter(matcher, last, "mul.Tensor"):
        last, norm.weight = scaled
    if norm.is_centred and (moved := _parameter(matcher, last, "add.Tensor")):
        last, norm.bias = moved
    dense, strides = described(last.outputs[0]), last.outputs[0].strides
    traced = TensorDescriptor(dense.dtype, dense.lens, strides=strides)
    return (last, norm) if traced.is_contiguous else None  # as the fused call's result will be


def _averaged(mean: Node) -> Value | None:
    """The operand of a mean of float32 over the last axis alone, which keeps that axis."""
    given = arguments(mean)
    x: Value = given["self"]
    rank = len(described(x).lens)
    is_last = rank > 0 and list(given["dim"] or ()) in ([-1], [rank - 1])
    is_float = described(x).dtype == described(mean.outputs[0]).dtype == float32
    return x if is_last and is_float and given["keepdim"] else None


def _squared(matcher: Matcher, value: Value) -> Value | None:
    if node := made_by(value, "mul.Tensor"):
        return node.inputs[0] if node.arguments[0] is node.arguments[1] else None
    node = made_by(value, "pow.Tensor_Scalar")
    return node.inputs[0] if node and matcher.number(node.arguments[1]) == 2 else None


def _division(matcher: Matcher, x: Value, variance: Value) -> Node | None:
    """The node that gives `x / sqrt(variance)`, in any of three spellings."""
    inverse = matcher.only_user(variance, "rsqrt")
    if root := matcher.only_user(variance, "sqrt"):
        inverse = matcher.only_user(root.outputs[0], "reciprocal", "div.Tensor")
        if inverse and len(inverse.arguments) == 2:
            if inverse.arguments[0] is x:
                return inverse
            if matcher.number(inverse.arguments[0]) != 1:
                return None
    product = inverse and matcher.only_user(inverse.outputs[0], "mul.Tensor")
    is_of_x = inverse and product and other_operand(product, inverse.outputs[0]) is x
    return product if is_of_x else None


def _centred(value: Value) -> Value | None:
    """x, if the value is `x - mean(x)`."""
    node = made_by(value, "sub.Tensor")
    mean = node and made_by(node.arguments[1], "mean.dim")
    if not (node and mean) or arguments(node)["alpha"] != 1:
        return None
    return _averaged(mean) if _averaged(mean) is node.arguments[0] else None


def _parameter(matcher: Matcher, last: Node, name: str) -> tuple[Node, Value] | None:
    """The next node and its other operand, if that has one float32 for each element of a row."""
    node = matcher.only_user(last.outputs[0], name)
    other = node and other_operand(node, last.outputs[0])
    if not (node and isinstance(other, Value)) or other is last.outputs[0]:
        return None
    vector, row = described(other), described(last.outputs[0]).lens[-1]
    fits = vector.dtype == float32 and len(vector.lens) == 1 and known(vector.lens[0] == row)
    return (node, other) if fits else None


def _keeps_dtype_and_rank(value: Value, x: Value) -> bool:
    """Whether a constant of one element has changed neither the dtype nor the rank."""
    a, b = described(value), described(x)
    return a.dtype == b.dtype == float32 and len(a.lens) == len(b.lens)
