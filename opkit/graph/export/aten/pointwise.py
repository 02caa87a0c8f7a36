"""Arithmetic, comparisons, logic and activations, as formulas over terms."""

import functools
import math
import operator

import numpy as np

from opkit.core.dtypes import FLOATS, bool_, float32, int64
from opkit.graph.export.aten.functions import erf, exp, expm1, log1p, sigmoid, sqrt, tanh
from opkit.graph.export.builder import builder
from opkit.graph.export.table import FORMULAS, formula
from opkit.graph.export.terms import Term, node, term, where


def scaled(x: Term, factor: Term) -> Term:
    return x if factor.number == 1 else x * factor


formula("add")(lambda a, b, alpha: a + scaled(b, alpha))
formula("sub")(lambda a, b, alpha: a - scaled(b, alpha))
formula("rsub")(lambda a, b, alpha: b - scaled(a, alpha))
formula("addcmul")(lambda x, a, b, value: x + scaled(a, value) * b)
formula("addcdiv")(lambda x, a, b, value: x + scaled(a, value) / b)
formula("floor_divide")(operator.floordiv)
formula("remainder")(operator.mod)
formula("_conj_physical")(lambda x: x)
formula("sign")(lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype))  # ONNX's keeps NaN
formula("maximum")(functools.partial(node, "Max"))
formula("minimum")(functools.partial(node, "Min"))
formula("eq")(Term.equals)
formula("ne")(lambda a, b: ~a.equals(b))
for _name in ("mul", "neg", "abs", "lt", "le", "gt", "ge"):
    formula(_name)(getattr(operator, _name))
for _name in ("Floor", "Ceil", "Round"):
    formula(_name.lower())(lambda x, op=_name: node(op, x) if x.dtype in FLOATS else x)
for _name in ("IsNaN", "IsInf"):
    formula(_name.lower())(lambda x, op=_name: node(op, x if x.dtype in FLOATS else x.to(float32)))
for _name in ("And", "Or", "Xor", "Not"):
    formula(f"logical_{_name.lower()}")(lambda *xs, op=_name: node(op, *(x.to(bool_) for x in xs)))
    formula(f"bitwise_{_name.lower()}")(
        lambda *xs, op=_name: node(op if xs[0].dtype == bool_ else f"Bitwise{op}", *xs)
    )
formula("where")(lambda condition, a, b: where(condition.to(bool_), a, b))
formula("masked_fill")(lambda x, mask, value: where(mask, value, x))


@formula("trunc")
def trunc(x: Term) -> Term:
    return where(x < 0, node("Ceil", x), node("Floor", x)) if x.dtype in FLOATS else x


@formula("div")
def div(a: Term, b: Term, rounding_mode: str | None = None) -> Term:
    return a // b if rounding_mode == "floor" else trunc(a / b) if rounding_mode else a / b


@formula("fmod")
def fmod(a: Term, b: Term) -> Term:
    """ONNX Runtime takes the remainder of integers in float64, which loses digits."""
    return node("Mod", a, b, fmod=1) if a.dtype in FLOATS else a - a / b * b


@formula("pow")
def power(base: Term, exponent: Term) -> Term:
    if base.dtype in FLOATS:
        if exponent.number in (0.5, -0.5):
            return sqrt(base) if exponent.number == 0.5 else 1 / sqrt(base)
        return node("Pow", base, exponent)
    if exponent.number in (2, 3):
        return base * base if exponent.number == 2 else base * base * base
    # By squaring, since ONNX Runtime's Pow goes through float64.
    result, square, rest = term(1, int64), base.to(int64), exponent.to(int64)
    is_whole = (rest >= 0) | abs(square).equals(1)
    known = exponent.number
    for _ in range(
        min(8 * base.dtype.itemsize, 63) if known is None else int(known).bit_length() + 1
    ):
        result = result * where((rest % 2).equals(1), square, 1)
        square, rest = square * square, rest / 2
    return where(is_whole, result, 0)


def _power_of_two(count: Term, bits: int) -> Term:
    """In int64. A count that shifts every bit out gives 0."""
    table = np.array([*(1 << np.arange(bits, dtype=int64)), 0], int64)
    place = where((count < 0) | (count.to(int64) >= bits), bits, count.to(int64))
    return node("Gather", Term(builder().literal(table), int64), place)


@formula("bitwise_left_shift")
def left_shift(x: Term, count: Term) -> Term:
    return x.to(int64) * _power_of_two(count, 8 * x.dtype.itemsize)


@formula("bitwise_right_shift")
def right_shift(x: Term, count: Term) -> Term:
    divisor = _power_of_two(count, 63)
    return where(divisor > 0, x.to(int64) // node("Max", divisor, 1), -(x < 0).to(int64))


@formula("lerp")
def lerp(start: Term, end: Term, weight: Term) -> Term:
    gap = end - start
    return where(abs(weight) < 0.5, start + weight * gap, end + (weight - 1) * gap)


@formula("clamp hardtanh")
def clamp(x: Term, low: Term | None, high: Term | None) -> Term:
    bounds = [
        math.nan if each is None or each.number is None else each.number for each in (low, high)
    ]
    if bounds[0] <= bounds[1]:
        return node("Clip", x, low, high)
    x = x if low is None else node("Max", x, low)
    return x if high is None else node("Min", x, high)


def _softplus(x: Term) -> Term:
    return node("Relu", x) + log1p(exp(-abs(x)))


@formula("elu")
def elu(x: Term, alpha: Term, scale: Term, input_scale: Term) -> Term:
    return scaled(where(x < 0, scaled(expm1(scaled(x, input_scale)), alpha), x), scale)


@formula("gelu")
def gelu(x: Term, approximate: str) -> Term:
    if x.dtype == float32:
        return node("Gelu", x, approximate=approximate)
    if approximate == "none":
        return x / 2 * (1 + erf(x * math.sqrt(0.5)))
    return x / 2 * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


formula("relu")(lambda x: node("Relu", x) if x.dtype in FLOATS else node("Max", x, 0))
formula("relu6")(lambda x: node("Clip", x, 0, 6))
formula("hardsigmoid")(lambda x: node("Clip", x + 3, 0, 6) / 6)
formula("hardswish")(lambda x: x * FORMULAS["aten::hardsigmoid"](x))
formula("leaky_relu _prelu_kernel")(lambda x, slope: where(x > 0, x, x * slope))
formula("celu")(lambda x, alpha: where(x < 0, expm1(x / alpha) * alpha, x))
formula("selu")(lambda x: where(x < 0, expm1(x) * 1.6732632423543772, x) * 1.0507009873554805)
formula("silu")(lambda x: x * sigmoid(x))
formula("mish")(lambda x: x * tanh(_softplus(x)))
formula("log_sigmoid")(lambda x: -_softplus(-x))
formula("softplus")(lambda x, beta, most: where(x * beta > most, x, _softplus(x * beta) / beta))
formula("threshold")(lambda x, threshold, value: where(x <= threshold, value, x))
formula("hardshrink")(lambda x, lambd: where(abs(x) <= lambd, 0, x))
formula("softshrink")(lambda x, lambd: x - node("Clip", x, -lambd, lambd))
