"""Operators that make a tensor out of nothing. BackendSelect routes them by their `device`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opkit.core.conditions import require
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import FLOATS, NUMBERS, Array
from opkit.core.errors import InvalidValueError
from opkit.kernels import PROMOTE, DtypeRule, general
from opkit.kernels.aten import library
from opkit.kernels.aten.copies import filler

_OPTIONS = "ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None"


def _sized(size: list[Dim]) -> Shape:
    return tuple(size)


def _factory(
    name: str,
    arguments: str,
    out: str | None = "out",
    dtype: DtypeRule = PROMOTE,
    shape: Callable[..., Shape] = _sized,
) -> Callable[[Any], Any]:
    """Its `out=` overload has none of the options: `out` gives the dtype and the device."""
    schema = f"{name}({arguments}, *, {_OPTIONS}) -> Tensor"
    out = out and f"{name.partition('.')[0]}.{out}({arguments}, *, Tensor(a!) out) -> Tensor(a!)"
    return general(library, schema, dtype, shape, out=out, out_dtype="accumulator")


@_factory("full", "SymInt[] size, Scalar fill_value")
@_factory("zeros", "SymInt[] size")
def full(result: Any, fill_value: Any = 0) -> Array:
    return np.broadcast_to(filler(fill_value, result.dtype, "fill_value"), result.lens)


@_factory("ones", "SymInt[] size")
def ones(result: Any) -> Array:
    return full(result, 1)


def _count(end: Any, start: Any = 0, step: Any = 1) -> Shape:
    given = f"start {start}, end {end} and step {step}"
    if any(isinstance(n, float) and not math.isfinite(n) for n in (start, end, step)) or step == 0:
        raise InvalidValueError(
            f"a range needs finite ends and a step other than 0, found {given}."
        )
    require(end >= start if step > 0 else end <= start, f"with {given}, the end is never reached.")
    if any(isinstance(n, float) for n in (start, end, step)):
        return (math.ceil((end - start) / step),)
    return (-((start - end) // step),)


def _range_rule(*operands: str) -> DtypeRule:
    return DtypeRule(NUMBERS, operands=operands)


@_factory(
    "arange.start_step",
    "Scalar start, Scalar end, Scalar step=1",
    "start_out",
    _range_rule("start", "end", "step"),
    _count,
)
@_factory("arange", "Scalar end", "out", _range_rule("end"), _count)
def arange(result: Any, start: Any = 0, step: Any = 1) -> Any:
    if result.dtype not in FLOATS:
        start, step = int(start), int(step)
    return start + step * np.arange(result.lens[0])
