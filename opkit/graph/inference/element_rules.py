"""What pointwise operators do to one element that is symbolic. None stands for "unknown".

Integers and bools are dimension expressions. A float is a Ratio, which is propagated only while
floating-point arithmetic is exact, so that no rounding has to be predicted.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opkit.core import dtypes
from opkit.core.conditions import known, require
from opkit.core.dims import Dim, SymDim, apply, is_too_long, maximum, minimum, select
from opkit.core.errors import UndecidedError
from opkit.graph.ir.shapes import Element, Ratio, assume

_LONGEST = 2**20  # floats propagate where they are exact for all named lengths up to this


def converted(element: Any, dtype: dtypes.DType) -> Element:
    """The element in another dtype, where lengths of any practical size fit into that."""
    if element is None:
        return None
    if dtype == dtypes.bool_:
        return _flag((element.top if isinstance(element, Ratio) else element) != 0)
    if dtype in dtypes.FLOATS:
        ratio = element if isinstance(element, Ratio) else as_ratio(element)
        if ratio is not None and isinstance(ratio.top, int):
            return float(dtype.type(ratio.top / ratio.bottom))
        return ratio if ratio is not None and _fits(ratio, dtype) else None
    if isinstance(element, float):
        return None
    whole = _truncated(element.top, element.bottom) if isinstance(element, Ratio) else element
    if dtype.itemsize < 4:
        return whole if known((whole >= 0) & (whole <= 127)) else None
    return whole if _assume_no_overflow(whole, dtype) else None


def _assume_no_overflow(whole: Dim, dtype: dtypes.DType) -> bool:
    """False if it overflows at every size, or is too long to keep anyway."""
    if is_too_long(whole):
        return False
    limits = np.iinfo(dtype)
    # Every product of lengths overflows int64 at some size. Only those that can do so soon count.
    if dtype == dtypes.int64 and apply("within", whole, int(limits.max), _LONGEST):
        return True
    return _assume_between(whole, int(limits.min), int(limits.max), f"as {dtype} overflows beyond.")


def _assume_between(value: Dim, least: int, most: int, why: str) -> bool:
    fits = (value >= least) & (value <= most)
    if fits is not False:
        assume(fits, why)
    return fits is not False


def _fits(ratio: Ratio, dtype: dtypes.DType) -> bool:
    """Whether its digits fit into the float's. A factor of 2 takes none, unless it was rounded."""
    top = ratio.top
    while ratio.is_exact and isinstance(top, SymDim) and known(top % 2 == 0):
        top = top // 2
    digits = {dtypes.float32: 24, dtypes.float64: 53}.get(dtype, 0)
    if not apply("within", top, 2**digits, _LONGEST):
        return False
    return _assume_between(top, -(2**digits), 2**digits, f"as {dtype} rounds a larger number.")


def _flag(condition: Any) -> Dim:
    return select(condition, 1, 0)


def _truncated(a: Dim, b: Dim) -> Dim:
    require(b != 0, "an integer is divided by 0.")
    if known(b < 0):
        a, b = -a, -b
    same_sign = ((a >= 0) & (b > 0)) | ((a <= 0) & (b < 0))
    return select(same_sign, a // b, -(-a // b))


def _floored(a: Dim, b: Dim) -> Dim:
    require(b != 0, "an integer is divided by 0.")
    return a // b


def _power(a: Dim, b: Dim) -> Any:
    return math.prod([a] * b) if isinstance(b, int) and 0 <= b <= 4 else None


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "rsub": lambda a, b: b - a,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": lambda a: maximum(a, -a),
    "sign": lambda a: maximum(minimum(a, 1), -1),
    "relu": lambda a: maximum(a, 0),
    "minimum": minimum,
    "maximum": maximum,
    "pow": _power,
    "floor_divide": _floored,
    "div.floor": _floored,
    "div.trunc": _truncated,
    "remainder": lambda a, b: a - b * _floored(a, b),
    "fmod": lambda a, b: a - b * _truncated(a, b),
    "logical_not": lambda a: _flag(a == 0),
    "logical_and": lambda a, b: _flag((a != 0) & (b != 0)),
    "logical_or": lambda a, b: _flag((a != 0) | (b != 0)),
    "logical_xor": lambda a, b: _flag(_flag(a != 0) != _flag(b != 0)),
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), lambda a: a),
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ROUNDINGS: dict[str, Callable[[Dim, int], Dim]] = {
    "floor": operator.floordiv,
    "ceil": lambda top, bottom: (top + bottom - 1) // bottom,
    "trunc": _truncated,
}
ELEMENT_OPS = {*_ON_INTEGERS, *_COMPARISONS, "div", "where"}


def applied(name: str, operands: list[Any], dtype: dtypes.DType) -> Element:
    """One element of the result of the aten operator `name`, which has that dtype."""
    try:
        return _applied(name, operands, dtype)
    except UndecidedError:  # the expression is too large to work out
        return None


def _applied(name: str, operands: list[Any], dtype: dtypes.DType) -> Element:
    if name == "where":
        return _chosen(*operands, dtype)  # type: ignore[call-arg]
    if any(operand is None for operand in operands):
        return None
    if name == "div" or any(isinstance(operand, float | Ratio) for operand in operands):
        return converted(_on_floats(name, [as_ratio(operand) for operand in operands]), dtype)
    if name in _COMPARISONS:
        return _flag(_COMPARISONS[name](*operands))
    return converted(_ON_INTEGERS[name](*operands), dtype)


def _chosen(condition: Any, a: Any, b: Any, dtype: dtypes.DType) -> Element:
    if isinstance(condition, int):
        picked = a if condition else b
        return picked if isinstance(picked, float) else converted(picked, dtype)
    if any(each is None or isinstance(each, float | Ratio) for each in (condition, a, b)):
        return None
    return converted(select(condition != 0, a, b), dtype)


def as_ratio(element: Any) -> Ratio | None:
    if isinstance(element, Ratio):
        return element
    if not isinstance(element, float):
        return Ratio(element, 1)
    if not math.isfinite(element):
        return None
    top, bottom = element.as_integer_ratio()
    return Ratio(top, bottom)


def _on_floats(name: str, ratios: list[Any]) -> Any:
    if any(ratio is None for ratio in ratios):
        return None
    a, b = ratios[0], ratios[-1]
    if name in _ROUNDINGS:  # one rounded quotient never crosses a whole number
        return _ROUNDINGS[name](a.top, a.bottom)
    if not (a.is_exact and b.is_exact):
        return None
    left, right, bottom = a.top * b.bottom, b.top * a.bottom, a.bottom * b.bottom
    if name in _COMPARISONS:
        return _flag(_COMPARISONS[name](left, right))
    if name in ("add", "sub", "rsub", "minimum", "maximum"):
        return _reduced(_ON_INTEGERS[name](left, right), bottom)
    if name in ("neg", "abs", "relu"):
        return Ratio(_ON_INTEGERS[name](a.top), a.bottom)
    if name == "mul":
        return _reduced(a.top * b.top, bottom)
    if name == "div" and isinstance(right, int) and right:
        return _reduced(left if right > 0 else -left, abs(right))
    return None


def _reduced(top: Dim, bottom: int) -> Ratio:
    if known(top % bottom == 0):
        return Ratio(top // bottom, 1)
    return Ratio(top, bottom)
