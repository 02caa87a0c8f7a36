"""The Reduce operators, ArgMax and ArgMin, and cumulative sums and products.

Unlike aten's reductions, all of ONNX's Reduce operators accept an axis of length 0.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from opkit.core.conditions import known, require, wrap_axis
from opkit.core.dims import Dim, maximum, product
from opkit.core.dtypes import FLOATS, bool_, float64
from opkit.core.tensor import Tensor
from opkit.graph.ir.fake_tensor import FakeTensor, partial_elements, unknown_length
from opkit.graph.onnx.ops.common import aten_op, known_ints, scalar, upcast
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten

Reduce: TypeAlias = Callable[[Tensor, list[int], bool], Tensor]  # data, axes, whether to keep them


def _reduced(
    reduce: Reduce, data: Tensor, axes: Sequence[Dim], keep: bool, noop: bool = False
) -> Tensor:
    if not axes and (noop or not data.ndim):  # ReduceSumSquare still squares, and so on
        return reduce(aten.unsqueeze(data, -1), [data.ndim], False).to(data.dtype)
    chosen = {wrap_axis(int(axis), data.ndim, "axes") for axis in axes or range(data.ndim)}
    return reduce(data, sorted(chosen), keep).to(data.dtype)


def _along_unknown_axes(data: Tensor, count: int, keep: bool) -> Tensor:
    rank = data.ndim if keep else data.ndim - count
    require(rank >= 0, f"'axes' has {count} elements, but 'data' has shape {data.shape}.")
    is_one = [keep and known(length == 1) for length in data.shape[:rank]]
    return FakeTensor(tuple(1 if one else unknown_length("axes") for one in is_one), data.dtype)


def _reduction(name: str, axes_as_input: int = 18) -> Callable[[Reduce], Reduce]:
    """Register both forms: `axes` is an attribute, or an input from opset `axes_as_input` on."""

    def register(reduce: Reduce) -> Reduce:
        @operator(name)
        def by_attribute(data: Tensor, *, axes: Sequence[int] = (), keepdims: int = 1) -> Tensor:
            return _reduced(reduce, data, axes, bool(keepdims))

        @operator(name, since=axes_as_input)
        def by_input(
            data: Tensor,
            axes: Tensor | None = None,
            *,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Tensor:
            if axes is None:
                return _reduced(reduce, data, (), bool(keepdims), bool(noop_with_empty_axes))
            if (listed := known_ints(axes, "axes")) is None:
                return _along_unknown_axes(data, int(axes.descriptor.numel), bool(keepdims))
            return _reduced(reduce, data, listed, bool(keepdims), bool(noop_with_empty_axes))

        return reduce

    return register


@_reduction("ReduceSum", axes_as_input=13)
def sum_(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return aten.sum(x, axes, keep)


@_reduction("ReduceMean")
def mean(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    count = product([x.shape[axis] for axis in axes])
    if x.dtype not in FLOATS:
        return aten.div(aten.sum(x, axes, keep), maximum(count, 1), rounding_mode="trunc")
    # ONNX leaves the mean of nothing undefined. ONNX Runtime gives 0.
    return aten.sum(x, axes, keep) if known(count == 0) else aten.mean(x, axes, keep)


@_reduction("ReduceProd")
def prod(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    x = x.to(float64) if x.dtype in FLOATS else x  # a partial product could overflow
    for axis in reversed(axes):
        x = aten.prod(x, axis, keep)
    return x


def _never_empty(x: Tensor, axes: list[int], lowest: bool) -> Tensor:
    """Pad each of `axes` that may be empty with the identity of max (if `lowest`) or of min."""
    pads = [int(a in axes and not known(length > 0)) for a, length in enumerate(x.shape)]
    if not any(pads):
        return x
    if x.dtype in FLOATS or x.dtype == bool_:
        low, high = (False, True) if x.dtype == bool_ else (-math.inf, math.inf)
    else:
        low, high = np.iinfo(x.dtype.name).min, np.iinfo(x.dtype.name).max
    sides = [side for pad in reversed(pads) for side in (0, pad)]
    return aten.constant_pad_nd(x, sides, low if lowest else high)


@_reduction("ReduceMax")
def max_(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return aten.amax(_never_empty(x, axes, lowest=True), axes, keep)


@_reduction("ReduceMin")
def min_(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return aten.amin(_never_empty(x, axes, lowest=False), axes, keep)


@_reduction("ReduceL1")
def l1(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    return aten.sum(aten.abs(x), axes, keep)


@_reduction("ReduceSumSquare")
def sum_square(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    x = upcast(x)
    return aten.sum(x * x, axes, keep)


def scaled_norm(x: Tensor, axes: list[int], p: int = 2) -> tuple[Tensor, Tensor | int]:
    """The p-norm of `x / unit` in float64, with `axes` kept, and that unit.

    Powers overflow and underflow long before the norm does. float64 holds those of a narrower
    dtype up to the sixth. Otherwise the unit is the largest element, wherever that is far from 1.
    """
    sizes = aten.abs(x.to(float64))
    unit: Tensor | int = 1
    if x.dtype == float64 or p > 6:
        top, limit = max_(sizes, axes, True), 2 ** (800 / p)
        is_far = ((top > limit) | (top < 1 / limit)) & (top > 0) & (top < math.inf)
        unit = aten.where(is_far, top, 1)
        sizes = sizes / unit
    if p == 2:
        return aten.sqrt(aten.sum(sizes * sizes, axes, True)), unit
    return aten.sum(sizes**p, axes, True) ** (1 / p), unit


def norm(x: Tensor, axes: list[int], keep: bool, p: int = 2) -> Tensor:
    scaled, unit = scaled_norm(x, axes, p)
    return scaled * unit if keep else aten.squeeze(scaled * unit, axes)


_reduction("ReduceL2")(norm)


@_reduction("ReduceLogSum")
def log_sum(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    """A sum in float32 could overflow, or round to 1 and lose all of a small logarithm."""
    return aten.log(aten.sum(x, axes, keep, dtype=float64))


@_reduction("ReduceLogSumExp")
def log_sum_exp(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    """The largest element is taken out first, so that exp cannot overflow."""
    x = upcast(x) if x.dtype in FLOATS else x.to(float64)
    top = max_(x, axes, True)
    top = aten.where(aten.isinf(top), 0, top)
    kept = log_sum(aten.exp(x - top), axes, True) + top
    return kept if keep else aten.squeeze(kept, axes)


def _arg_reduction(name: str) -> None:
    @operator(name)
    def find(
        data: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        require(data.ndim > 0, "'data' needs an axis, found a scalar.")
        axis = wrap_axis(axis, data.ndim, "axis")
        others = product([*data.shape[:axis], *data.shape[axis + 1 :]])
        problem = f"'data' has shape {data.shape}, so axis {axis} has no element to choose."
        require((data.shape[axis] > 0) | (others == 0), problem)
        data, first = _never_empty(data, [axis], name == "ArgMax"), aten_op(name.lower())
        if not select_last_index:
            return first(data, axis, bool(keepdims))
        return data.shape[axis] - 1 - first(aten.flip(data, [axis]), axis, bool(keepdims))


_arg_reduction("ArgMax")
_arg_reduction("ArgMin")


def _cumprod(x: Tensor, axis: int) -> Tensor:
    if x.device == "meta" or not x.shape[axis]:
        return FakeTensor(x.shape, x.dtype) if x.device == "meta" else x
    slices = aten.unbind(upcast(x), axis)
    return aten.stack(list(itertools.accumulate(slices, aten.mul)), axis)


def _cumulative(name: str, since: int, total: Callable[[Tensor, int], Tensor], start: int) -> None:
    @operator(name, since)
    def run(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        require(x.ndim > 0, "'x' needs an axis, found a scalar.")
        (along,) = partial_elements(scalar(axis, "axis"), "axis")
        if not isinstance(along, int):
            return FakeTensor(x.shape, x.dtype)
        along = wrap_axis(along, x.ndim, "axis")
        y = aten.flip(x, [along]) if reverse else x
        if exclusive:
            later = aten.constant_pad_nd(y, [0, 0] * (x.ndim - 1 - along) + [1, 0], start)
            y = aten.narrow(later, along, 0, x.shape[along])
        y = total(y, along).to(x.dtype)
        return aten.flip(y, [along]) if reverse else y


_cumulative("CumSum", 11, lambda x, axis: aten.cumsum(x, axis), start=0)
_cumulative("CumProd", 26, _cumprod, start=1)


def _log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    top = aten.maximum(a, b)
    return aten.where(aten.isinf(top), top, top + aten.log1p(aten.exp(-aten.abs(a - b))))


@operator("LogCumSumExp", since=29)
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    """A parallel scan: each step doubles the span of every total, so few rounding errors add up."""
    require(x.ndim > 0, "'X' needs an axis, found a scalar.")
    axis = wrap_axis(axis, x.ndim, "axis")
    if x.device == "meta":
        return FakeTensor(x.shape, x.dtype)
    totals, step = x.to(float64), 1
    while step < x.shape[axis]:
        moved = aten.constant_pad_nd(
            totals, [0, 0] * (x.ndim - 1 - axis) + [step, -step], -math.inf
        )
        totals, step = _log_add_exp(totals, moved), 2 * step
    return totals.to(x.dtype)
