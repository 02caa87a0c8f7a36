"""Finding what can be applied to a product's sums before they are stored: see cpu/epilogue.h.

Exporters spell one activation in many ways: GELU may be `x * (erf(x / sqrt(2)) + 1) * 0.5`, or
have its factors in another order. So the nodes are multiplied out, and the results compared.
"""

import math
from collections import defaultdict
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np

from opkit.graph.compiler.rewrites.matching import (
    Matcher,
    arguments,
    described,
    is_call,
    is_like,
    made_by,
)
from opkit.graph.ir.nodes import Node, Value, is_described, short_name


class Activation(NamedTuple):
    """The last three arguments of a fused operator: see kernels/fused/epilogue.py."""

    name: str = "none"
    alpha: float = 0.0
    beta: float = 0.0


def activation_after(matcher: Matcher, x: Value) -> tuple[Activation, Value]:
    """The activation that is the only use of `x`, and its result. If there is none, that is `x`."""
    activation, result = _spelled_out(matcher, x) or _single(matcher, x) or _clamps(matcher, x)
    return (activation, result) if is_like(result, x) else (Activation(), x)


def operand_after(matcher: Matcher, x: Value, name: str) -> tuple[Value | None, Value]:
    """If the only use of `x` is "add.Tensor" or "mul.Tensor" with a tensor of its own shape and
    dtype, such as a residual: that tensor, and the result. Otherwise, None and `x`.
    """
    if (node := matcher.only_user(x, name)) and arguments(node).get("alpha", 1) == 1:
        others = [value for value in node.inputs if value is not x]
        if len(others) == 1 and is_like(others[0], x):
            return others[0], node.outputs[0]
    return None, x


def stays_contiguous(node: Node, x: Value) -> bool:
    """Whether a pointwise node of the contiguous `x` is known to have a contiguous result.

    The first operand decides, and a value has no strides, so this looks at how that was made.
    """
    value = node.arguments[0]
    while value is not x and (source := made_by(value, *_KEEP_CONTIGUOUS)):
        value = source.arguments[0]
        if not isinstance(value, Value) or not is_described(value):
            return False
        if not is_call(source, "view") and not is_like(value, source.outputs[0]):
            return False
    return value is x or made_by(value, *_MAKE_CONTIGUOUS) is not None


_KEEP_CONTIGUOUS = ("view", "add.Tensor", "mul.Tensor", "div.Tensor", "relu", "gelu", "silu")
_MAKE_CONTIGUOUS = ("mm", "addmm", "bmm", "embedding", "index_select", "native_layer_norm")


def _single(matcher: Matcher, x: Value) -> tuple[Activation, Value] | None:
    node = matcher.only_user(x, "gelu", "silu", "sigmoid", "tanh", "hardswish", "leaky_relu")
    if node is None:
        return None
    given = arguments(node)
    slope = matcher.number(given.get("negative_slope", 0))
    name = "gelu_tanh" if given.get("approximate") == "tanh" else short_name(node.op)
    return None if slope is None else (Activation(name, float(slope)), node.outputs[0])


def _clamps(matcher: Matcher, x: Value) -> tuple[Activation, Value]:
    """A chain of clamps is one clamp. ONNX's Clip is a `maximum` and then a `minimum`."""
    ends, last = [-math.inf, math.inf], x
    while len(users := matcher.users[last]) == 1 and (bounds := _bounds(matcher, users[0], last)):
        ends = [min(max(end, bounds[0]), bounds[1]) for end in ends]
        last = users[0].outputs[0]
    return Activation() if last is x else Activation("clamp", *ends), last


def _bounds(matcher: Matcher, node: Node, x: object) -> tuple[float, float] | None:
    """The numbers between which the node keeps `x`, if that is what it does."""
    if not is_call(node, *_CLAMPS) or node.arguments[0] is not x:
        return None
    given = arguments(node)
    low, high = (given.get(name) for name in _CLAMPS[node.op.name.removeprefix("aten::")])
    low = 0 if is_call(node, "relu") else -math.inf if low is None else matcher.number(low)
    high = math.inf if high is None else matcher.number(high)
    if low is None or high is None or math.isnan(low) or math.isnan(high):
        return None
    return float(low), float(high)


_CLAMPS = {  # with the names of their bounds
    "relu": ("", ""),
    "hardtanh": ("min_val", "max_val"),
    "maximum": ("other", ""),
    "minimum": ("", "other"),
    **dict.fromkeys(("clamp", "clamp.Tensor", "clamp_min", "clamp_max"), ("min", "max")),
}

# A polynomial in x and in one function f of x. It maps the powers of x and f to a coefficient.
Polynomial: TypeAlias = dict[tuple[int, int], float]
_X, _F, _STEEPNESS = (1, 0), (0, 1), math.sqrt(2 / math.pi)
_HALF_X_TIMES_1_PLUS_F = {_X: 0.5, (1, 1): 0.5}
# The activation, its polynomial, f (a name, or the bounds of a clamp), and the argument of f.
_SPELLINGS: list[tuple[str, Polynomial, object, Polynomial]] = [
    ("gelu", _HALF_X_TIMES_1_PLUS_F, "erf", {_X: math.sqrt(0.5)}),
    ("gelu_tanh", _HALF_X_TIMES_1_PLUS_F, "tanh", {_X: _STEEPNESS, (3, 0): _STEEPNESS * 0.044715}),
    ("silu", {(1, 1): 1}, "sigmoid", {_X: 1}),
    ("hardswish", {(1, 1): 1 / 6}, (0, 6), {_X: 1, (0, 0): 3}),
    ("hardswish", {(1, 1): 1}, (0, 1), {_X: 1 / 6, (0, 0): 0.5}),
    ("hardswish", {(1, 1): 1}, "hardsigmoid", {_X: 1}),
]
_MOST_NODES = 12


def _spelled_out(matcher: Matcher, x: Value) -> tuple[Activation, Value] | None:
    """Follow the uses of `x` until they have all met in one value that is a known activation."""
    found: dict[Value, Polynomial] = {x: {_X: 1}}
    f: tuple[object, Polynomial] | None = None
    waiting, rounding = list(matcher.users[x]), 4 * float(np.finfo(described(x).dtype).eps)
    while len(found) <= _MOST_NODES and (node := _next_ready(matcher, waiting, found)):
        first, result = node.arguments[0], node.outputs[0]
        function = _function(matcher, node) if f is None and first in found else None
        polynomial = {_F: 1.0} if function else _multiplied_out(matcher, node, found)
        if polynomial is None or described(result).dtype != described(x).dtype:
            return None
        f, found[result] = (function, found[first]) if function else f, polynomial
        waiting.remove(node)
        for name, outer, wanted, inner in _SPELLINGS if f and not waiting else ():
            assert f is not None
            is_close = _is_close(polynomial, outer, rounding) and _is_close(f[1], inner, rounding)
            if f[0] == wanted and is_close:
                return Activation(name), result
        waiting += [user for user in matcher.users[result] if user not in waiting]
    return None


def _next_ready(matcher: Matcher, nodes: list[Node], found: dict[Value, Polynomial]) -> Node | None:
    for node in nodes:
        if all(value in found or matcher.number(value) is not None for value in node.inputs):
            return node if is_call(node, *_ARITHMETIC, *_FUNCTIONS, *_CLAMPS) else None
    return None


_FUNCTIONS = ("erf", "tanh", "sigmoid", "hardsigmoid")
_ARITHMETIC = (
    *(f"{name}.{kind}" for name in ("add", "mul", "div") for kind in ("Tensor", "Scalar")),
    *("pow.Tensor_Tensor", "pow.Tensor_Scalar"),
)


def _function(matcher: Matcher, node: Node) -> object:
    if is_call(node, *_FUNCTIONS):
        return short_name(node.op)
    return _bounds(matcher, node, node.arguments[0])


def _multiplied_out(
    matcher: Matcher, node: Node, found: dict[Value, Polynomial]
) -> Polynomial | None:
    if not is_call(node, *_ARITHMETIC) or arguments(node).get("alpha", 1) != 1:
        return None
    operands = [*arguments(node).values()][:2]
    numbers = [matcher.number(each) for each in operands]
    pairs = list(zip(operands, numbers, strict=True))
    if any(n is None and not isinstance(each, Value) for each, n in pairs):
        return None
    a, b = (found[each] if n is None else {(0, 0): n} for each, n in pairs)
    match short_name(node.op):
        case "add":
            return {powers: a.get(powers, 0) + b.get(powers, 0) for powers in a | b}
        case "mul":
            return _times(a, b)
        case "div" if numbers[1]:
            return _times(a, {(0, 0): 1 / numbers[1]})
        case "pow" if numbers[1] == 3:
            return _times(a, _times(a, a))
    return None


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for (i, j), (k, m) in product(a, b):
        result[i + k, j + m] += a[i, j] * b[k, m]
    return result


def _is_close(a: Polynomial, b: Polynomial, rounding: float) -> bool:
    return a.keys() == b.keys() and all(math.isclose(a[k], b[k], rel_tol=rounding) for k in a)
