"""Products by constant weights become `fused::linear`, with what follows them as its epilogue."""

from dataclasses import dataclass, field

from opkit.core.conditions import known
from opkit.core.dims import Shape
from opkit.dispatch.lookup import ops
from opkit.graph.compiler.rewrites.epilogue import (
    Activation,
    activation_after,
    operand_after,
    stays_contiguous,
)
from opkit.graph.compiler.rewrites.matching import (
    Builder,
    Matcher,
    Replacement,
    are_equal,
    arguments,
    described,
    is_like,
    made_by,
    replaced,
)
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.nodes import Node, Value
from opkit.kernels.fused.linear import DTYPES

_VIEWS = "view", "_unsafe_view"


def fuse_linear(graph: Graph) -> Graph:
    """Each product by a constant matrix becomes one call on a packed weight.

    The call also takes in a bias, a residual, an activation and a gate, where they follow in that
    order and nothing else reads the values between. The graph must be lowered.
    """
    matcher, found = Matcher(graph), dict[Node, Replacement]()
    taken: set[Node] = set()
    for node in matcher.calls("mm", "addmm"):
        if linear := _product(matcher, node):
            extend(linear, matcher, taken)
            found[linear.result.node] = linear.build
    return replaced(graph, found)


@dataclass
class Linear:
    """The arguments of a call, and the value of the old graph that it gives."""

    input: Value
    weight: Value
    result: Value
    bias: Value | None = None
    residual: Value | None = None
    gate: Value | None = None
    activation: Activation = field(default_factory=Activation)

    def build(self, builder: Builder) -> Value:
        input, *operands = self.operands(builder)
        panels = builder.call(ops.fused.pack_matrix, self.weight)
        columns = described(self.weight).lens[1]
        return builder.call(ops.fused.linear, input, panels, columns, *operands, *self.activation)

    def operands(self, builder: Builder) -> tuple[Value | None, ...]:
        """The input, the bias, the residual and the gate, in the shapes that the call takes."""
        *rows, columns = described(self.result).lens
        lens = (*rows, described(self.input).lens[-1])
        view = made_by(self.input, "view")  # `matmul` made a matrix of a batch, which is undone
        is_undone = view and are_equal(described(view.arguments[0]).lens, lens)
        input = view.arguments[0] if view and is_undone else self.input
        input, bias = viewed(builder, input, lens), viewed(builder, self.bias, (columns,))
        return input, bias, self.residual, self.gate


def _product(matcher: Matcher, node: Node) -> Linear | None:
    given, (result,) = arguments(node), node.outputs
    linear = Linear(given.get("mat1", given["self"]), given["mat2"], result)
    if described(result).dtype not in DTYPES or not _is_weight(matcher, linear.weight):
        return None
    inner, columns = described(linear.weight).lens
    if known(columns <= 4) and known(inner >= 64):
        return None  # its one panel would be mostly zeros, and `mm` takes dot products
    if given.get("alpha", 1) != 1 or given.get("beta", 0) not in (0, 1):
        return None
    if given.get("beta", 0) == 0:
        return linear
    if is_row(given["self"], result):
        linear.bias = given["self"]
    elif is_like(given["self"], result):
        linear.residual = given["self"]
    return linear if linear.bias or linear.residual else None


def extend(linear: Linear, matcher: Matcher, taken: set[Node]) -> None:
    """Take in the nodes that follow. Of two products that meet in a node, the first gets it."""

    def operand(name: str) -> Value | None:
        other, result = operand_after(matcher, linear.result, name)
        if other is None or result.node in taken:
            return None
        if not stays_contiguous(result.node, linear.result):
            return None
        taken.add(result.node)
        linear.result = result
        return other

    if linear.residual is None:
        linear.result = through_views(matcher, linear.result)
        add = matcher.only_user(linear.result, "add.Tensor")
        if add and linear.bias is None and add not in taken and arguments(add)["alpha"] == 1:
            others = [value for value in add.inputs if value is not linear.result]
            if len(others) == 1 and is_row(others[0], linear.result):
                taken.add(add)
                linear.bias, linear.result = others[0], through_views(matcher, add.outputs[0])
        linear.residual = operand("add.Tensor")
    linear.activation, linear.result = activation_after(matcher, linear.result)
    linear.gate = operand("mul.Tensor")
    # Views at the end stay. A product after them reads what they view, which must still exist.
    while view := made_by(linear.result, *_VIEWS):
        linear.result = view.arguments[0]


def _is_weight(matcher: Matcher, value: Value) -> bool:
    """Whether it is a constant, or a transposed one that has not been folded yet."""
    transposed = made_by(value, "t", "permute", "transpose.int")
    return matcher.is_constant(transposed.arguments[0] if transposed else value)


def through_views(matcher: Matcher, value: Value) -> Value:
    """The last of the views that only regroup the rows."""
    while view := matcher.only_user(value, *_VIEWS):
        lens, columns = described(view.outputs[0]).lens, described(value).lens[-1]
        if not lens or not known(lens[-1] == columns) or not known(columns > 0):
            break  # with no columns, a view may have any number of rows
        value = view.outputs[0]
    return value


def is_row(value: Value, result: Value) -> bool:
    """Whether it has one number for each column of the result, and no more axes."""
    own, wanted = described(value), described(result)
    if own.dtype != wanted.dtype or not 0 < len(own.lens) <= len(wanted.lens):
        return False
    return are_equal(own.lens, (*[1] * (len(own.lens) - 1), wanted.lens[-1]))


def viewed(builder: Builder, value: Value | None, lens: Shape) -> Value | None:
    if value is None or are_equal(described(value).lens, lens):
        return value
    return builder.call(ops.aten.view, value, [*lens])
