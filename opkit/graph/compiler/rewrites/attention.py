"""Two batched products with a softmax between them become `fused::attention`.

The pass starts from the second product and works backwards. Each step looks through one more thing
that models do on the way, such as a scale, a mask, or a copy of the keys for each head.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opkit.core.conditions import known
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import bool_, float32
from opkit.dispatch.lookup import ops
from opkit.graph.compiler.rewrites.matching import (
    Builder,
    Matcher,
    Replacement,
    are_equal,
    arguments,
    described,
    is_like,
    made_by,
    other_operand,
    replaced,
)
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.nodes import Node, Value
from opkit.kernels.fused.attention import MOST_WIDTH

# These are copies where they keep the shape and the dtype.
_COPIES = "view", "expand", "alias", "clone", "_to_copy", "slice.Tensor"
_SCALINGS = "mul.Tensor", "mul.Scalar", "div.Tensor", "div.Scalar"


@dataclass
class _Operand:
    """The query, keys or values: `value` as `lens`, if given, and then perhaps transposed."""

    value: Value
    lens: Shape | None = None
    is_transposed: bool = False
    past: Value | None = None  # what a `cat` puts in front

    def build(self, builder: Builder) -> Value:
        x = self.value
        x = x if self.lens is None else builder.call(ops.aten.view, x, list(self.lens))
        return builder.call(ops.aten.transpose, x, 2, 3) if self.is_transposed else x


@dataclass
class _Attention:
    matcher: Matcher
    last: Node  # the node whose result it gives
    scale: float = 1.0
    mask: Value | None = None
    is_inverted: bool = False  # the mask is True for the keys that are hidden
    options: dict[str, Any] = field(default_factory=dict)
    operands: list[_Operand] = field(default_factory=list)

    def match(self) -> bool:
        """Whether `last`, a `bmm`, ends the pattern. If so, `last` moves on as far as it can."""
        weights, values = self.last.inputs
        softmax = self._softmax(weights)
        product = softmax and self._scores(softmax.inputs[0], softmax)
        if not (softmax and product):
            return False
        lens = described(softmax.outputs[0]).lens
        if any(known(length == 0) for length in lens):
            return False
        stack = lens[:2] if len(lens) == 4 else (1, lens[0])
        self.operands = [
            self._operand(product.inputs[0], stack, is_transposed=False, may_scale=True),
            self._operand(product.inputs[1], stack, is_transposed=True, may_scale=True),
            self._operand(values, stack, is_transposed=False, may_scale=False),
        ]
        widths = described(product.inputs[0]).lens[2], described(values).lens[2]
        if not all(isinstance(width, int) and width <= MOST_WIDTH for width in widths):
            return False
        self._split_caches()
        self._follow_result(stack)
        return bool(np.finfo(float32).tiny < abs(self.scale) < np.finfo(float32).max)

    def _inner(self, value: Value, *users: Node) -> Value | None:
        """The value before any copies, if nothing but these nodes depends on it."""
        while set(self.matcher.users[value]) == set(users):
            if (source := _copied(value)) is None:
                return value
            value, users = source, (value.node,)
        return None

    def _softmax(self, weights: Value) -> Node | None:
        value = self._inner(weights, self.last)
        if (node := made_by(value, "view")) and _is_stack_of(node.outputs[0], node.inputs[0]):
            value = self._inner(node.inputs[0], node)
        if node := made_by(value, "where.self"):  # where(isnan(weights), 0, weights)
            test, zero, kept = node.arguments
            isnan = made_by(test, "isnan")
            if not isnan or isnan.inputs[0] is not kept or self.matcher.number(zero) != 0:
                return None
            self.options["zeroes_nan"] = True
            is_own = self.matcher.users[test] == [node] and is_like(node.outputs[0], kept)
            value = self._inner(kept, node, isnan) if is_own else None
        if (node := made_by(value, "_softmax")) is None:
            return None
        result = described(node.outputs[0])
        is_last = arguments(node)["dim"] in (-1, len(result.lens) - 1)
        return node if is_last and result.dtype == float32 and len(result.lens) in (3, 4) else None

    def _scores(self, scores: Value, softmax: Node) -> Node | None:
        """The first `bmm`, after taking in a mask and any scales."""
        value = self._inner(scores, softmax)
        if node := made_by(value, "add.Tensor"):
            for each in node.inputs:
                self.mask = other_operand(node, each)  # type: ignore[assignment]
                if self._is_bias(each, node) and (product := self._product(each, node)):
                    return product
            return None
        if node := made_by(value, "masked_fill.Scalar", "where.self"):
            given = arguments(node)
            self.mask = given["mask"] if "mask" in given else given["condition"]
            kept, fill = given["self"], given["value"] if "mask" in given else given["other"]
            self.is_inverted = "mask" in given
            if self.matcher.number(kept) == -math.inf:
                kept, fill, self.is_inverted = fill, kept, True
            is_mask = self.matcher.number(fill) == -math.inf and isinstance(kept, Value)
            if not is_mask or not is_like(node.outputs[0], kept):
                return None
            if self._is_causal(described(kept).lens):
                self.mask, self.options["is_causal"] = None, True
            return self._product(kept, node)
        return self._product(scores, softmax)

    def _is_bias(self, scores: Value, add: Node) -> bool:
        is_float = isinstance(self.mask, Value) and described(self.mask).dtype == float32
        return is_float and self.mask is not scores and is_like(add.outputs[0], scores)

    def _is_causal(self, scores: Shape) -> bool:
        """Whether the mask hides just the keys after each query, which the kernel can skip."""
        assert self.mask is not None
        lens = described(self.mask).lens
        if described(self.mask).dtype != bool_ or not are_equal(lens[-2:], scores[-2:]):
            return False
        if self.matcher.is_constant(self.mask):
            visible = self.mask.node.attributes["value"].tensor.numpy() != self.is_inverted
            return bool((visible == np.tri(*visible.shape[-2:], dtype=np.bool_)).all())
        future = made_by(self.mask, "lt.Tensor")  # arange(queries)[:, None] < arange(keys)
        column = future and made_by(future.arguments[0], "unsqueeze")
        if not (future and column and self.is_inverted and column.arguments[1] in (1, -1)):
            return False
        ranges = [made_by(each, "arange") for each in (column.arguments[0], future.arguments[1])]
        return all(
            node
            and are_equal(described(node.outputs[0]).lens, (n,))
            and "dtype" not in node.attributes
            for node, n in zip(ranges, lens, strict=True)
        )

    def _product(self, scores: Value, user: Node) -> Node | None:
        value, scale = self._inner(scores, user), 1.0
        while value and (scaled := self._scaled(value)):
            value, scale = self._inner(scaled[0], value.node), scale * scaled[1]
        if (node := made_by(value, "view")) and _is_stack_of(node.inputs[0], node.outputs[0]):
            value = self._inner(node.inputs[0], node)
        if product := made_by(value, "bmm"):
            self.scale = scale
        return product

    def _scaled(self, value: Value) -> tuple[Value, float] | None:
        """x and the number, if the value is x times a number."""
        if (node := made_by(value, *_SCALINGS)) is None:
            return None
        divides = "div" in node.op_name
        for x, other in [node.arguments, node.arguments[::-1]][: 2 - divides]:
            number = self.matcher.number(other)
            if number and isinstance(x, Value) and is_like(x, value):
                return x, 1 / number if divides else number
        return None

    def _operand(
        self, matrices: Value, stack: Shape, is_transposed: bool, may_scale: bool
    ) -> _Operand:
        """Looks through what turns a tensor of four axes into an operand of `bmm`."""
        lens = (*stack, *described(matrices).lens[1:])
        node = made_by(matrices, "view")
        if node is None or not are_equal(described(node.inputs[0]).lens, lens):
            return _Operand(matrices, lens, is_transposed)
        value, is_query = node.inputs[0], may_scale and not is_transposed
        while True:
            if source := _copied(value):
                value = source
            elif may_scale and (scaled := self._scaled(value)):
                value, self.scale = scaled[0], self.scale * scaled[1]
            elif source := _transposed(value):
                value, is_transposed = source, not is_transposed
            elif not is_query and (source := _repeated(value)):
                value = source
            else:
                return _Operand(value, None, is_transposed)

    def _split_caches(self) -> None:
        """Reads `cat([past, new])` of the keys and of the values in place."""
        keys, values = (_joined(each) for each in self.operands[1:])
        if keys and values and known(_length(keys[0]) == _length(values[0])):
            for operand, (past, new) in zip(self.operands[1:], (keys, values), strict=True):
                operand.past, operand.value = None if known(_length(past) == 0) else past, new

    def _follow_result(self, stack: Shape) -> None:
        """Takes in a guard for queries that see nothing, and the copy that joins the heads."""
        only_user, result = self.matcher.only_user, described(self.last.outputs[0]).lens
        node = only_user(self.last.outputs[0], "view")
        if node is None or not are_equal(described(node.outputs[0]).lens, (*stack, *result[1:])):
            return
        self.last = node
        if (node := only_user(node.outputs[0], "masked_fill.Scalar")) and self._clears_rows(node):
            self.last, self.options["cleared"] = node, node.inputs[1]
        swap = only_user(self.last.outputs[0], "permute", "transpose.int")
        copy = swap and only_user(swap.outputs[0], "clone")
        is_dense = copy and arguments(copy)["memory_format"] == "contiguous"
        if swap and copy and is_dense and _order(swap) == (0, 2, 1, 3):
            self.last, self.options["joins_heads"] = copy, True

    def _clears_rows(self, fill: Node) -> bool:
        x, rows, number = fill.arguments
        is_of_rows = all(known(n == 1) for n in described(rows).lens[-1:])
        return is_of_rows and repr(number) in ("0", "0.0") and is_like(x, fill.outputs[0])

    def build(self, builder: Builder) -> Value:
        mask, (_, key, value) = self.mask, self.operands
        if mask is not None and self.is_inverted:
            mask = builder.call(ops.aten.logical_not, mask)
        pasts = {"past_key": key.past, "past_value": value.past} if key.past else {}
        tensors = [each.build(builder) for each in self.operands]
        options = self.options | pasts
        result = builder.call(ops.fused.attention, *tensors, mask, self.scale, **options)
        if "joins_heads" in options:
            return builder.call(ops.aten.permute, result, [0, 2, 1, 3])
        is_stacked = len(described(self.last.outputs[0]).lens) == 3
        lens = list(described(self.last.outputs[0]).lens)
        return builder.call(ops.aten.view, result, lens) if is_stacked else result


def fuse_attention(graph: Graph) -> Graph:
    """Each `softmax(query @ key.T * scale + mask) @ value` of float32 becomes one call."""
    matcher = Matcher(graph)
    replacements: dict[Node, Replacement] = {}
    for product in matcher.calls("bmm"):
        attention = _Attention(matcher, product)
        if attention.match():
            replacements[attention.last] = attention.build
    return replaced(graph, replacements)


def _length(x: Value) -> Dim:
    return described(x).lens[2]


def _is_stack_of(stacked: Value, x: Value) -> bool:
    """Whether a view between them merges the batch and the heads, and no more."""
    three, four = described(stacked).lens, described(x).lens
    return (len(three), len(four)) == (3, 4) and are_equal(three[1:], four[2:])


def _copied(value: Value) -> Value | None:
    """x, if the value has the same elements in the same shape."""
    node = made_by(value, *_COPIES)
    return node.inputs[0] if node and is_like(node.inputs[0], value) else None


def _order(node: Node) -> tuple[int, ...]:
    """The axes that a `permute` or a `transpose` of four axes puts in each place."""
    given, axes = arguments(node), [0, 1, 2, 3]
    if "dims" in given:
        return tuple(axis % 4 for axis in given["dims"])
    axes[given["dim0"]], axes[given["dim1"]] = axes[given["dim1"]], axes[given["dim0"]]
    return tuple(axes)


def _transposed(value: Value) -> Value | None:
    node = made_by(value, "permute", "transpose.int")
    return node.inputs[0] if node and _order(node) == (0, 1, 3, 2) else None


def _repeated(value: Value) -> Value | None:
    """x, if the value has each head of x several times in a row, as `repeat_kv` makes it."""
    if (merge := made_by(value, "view")) is None:
        return None
    spread = merge.inputs[0]
    while source := _copied(spread):
        spread = source
    if (expand := made_by(spread, "expand")) is None:
        return None
    single = expand.inputs[0]
    while source := _copied(single):
        single = source
    if (split := made_by(single, "unsqueeze", "view")) is None:
        return None
    x, merged, lens = split.inputs[0], described(value).lens, described(spread).lens
    if len(lens) != 5 or not are_equal(described(single).lens, (*lens[:2], 1, *lens[3:])):
        return None
    is_merged = are_equal(merged, (lens[0], lens[1] * lens[2], *lens[3:]))
    return x if is_merged and are_equal(described(x).lens, (*lens[:2], *lens[3:])) else None


def _joined(operand: _Operand) -> tuple[Value, Value] | None:
    """The two parts of an operand that is a `cat` along the tokens."""
    node = made_by(operand.value, "cat")
    if node is None or operand.lens is not None or operand.is_transposed or len(node.inputs) != 2:
        return None
    past, new = node.inputs
    are_plain = all(
        described(x).dtype == float32 and len(described(x).lens) == 4 for x in node.inputs
    )
    return (past, new) if are_plain and arguments(node)["dim"] in (2, -2) else None
