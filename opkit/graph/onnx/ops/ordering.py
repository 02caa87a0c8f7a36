"""Operators for which the order along an axis matters: running totals, TopK and Unique."""

# mypy: warn-return-any=False

import itertools
import math
from collections.abc import Callable
from typing import Any

from opkit.core.conditions import fresh_dim, require, wrap_axis
from opkit.core.dims import Dim
from opkit.core.dtypes import bool_, float64, int64
from opkit.core.tensor import Tensor
from opkit.graph.contents import StandIn, lengths, partial_elements
from opkit.graph.onnx.ops.arithmetic import scalar
from opkit.graph.onnx.ops.precision import wide
from opkit.graph.onnx.ops.table import aten, operator


def _cumprod(x: Tensor, axis: int) -> Any:
    if x.device == "meta" or not x.shape[axis]:
        return StandIn(x.shape, x.dtype) if x.device == "meta" else x
    slices = aten.unbind(wide(x), axis)
    return aten.stack(list(itertools.accumulate(slices, aten.mul)), axis)


def _running(name: str, since: int, total: Callable[[Tensor, int], Any], start: int) -> None:
    @operator(name, since)
    def run(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Any:
        require(x.ndim > 0, "'x' needs an axis, found a scalar.")
        (along,) = partial_elements(scalar(axis, "axis"), "axis")
        if not isinstance(along, int):
            return StandIn(x.shape, x.dtype)
        along = wrap_axis(along, x.ndim, "axis")
        y = aten.flip(x, [along]) if reverse else x
        if exclusive:
            later = aten.constant_pad_nd(y, [0, 0] * (x.ndim - 1 - along) + [1, 0], start)
            y = aten.narrow(later, along, 0, x.shape[along])
        y = total(y, along).to(x.dtype)
        return aten.flip(y, [along]) if reverse else y


_running("CumSum", 11, lambda x, axis: aten.cumsum(x, axis), start=0)
_running("CumProd", 26, _cumprod, start=1)


def _log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    top = aten.maximum(a, b)
    return aten.where(aten.isinf(top), top, top + aten.log1p(aten.exp(-aten.abs(a - b))))


@operator("LogCumSumExp", since=29)
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    """Each total takes in twice as many elements every turn, so few rounding errors pile up."""
    require(x.ndim > 0, "'X' needs an axis, found a scalar.")
    axis = wrap_axis(axis, x.ndim, "axis")
    if x.device == "meta":
        return StandIn(x.shape, x.dtype)
    totals, step = x.to(float64), 1
    while step < x.shape[axis]:
        moved = aten.constant_pad_nd(
            totals, [0, 0] * (x.ndim - 1 - axis) + [step, -step], -math.inf
        )
        totals, step = _log_add_exp(totals, moved), 2 * step
    return totals.to(x.dtype)


@operator("TopK")
def top_k(x: Tensor, *, k: Dim, axis: int = -1, largest: int = 1) -> Any:
    require(x.ndim > 0, "'X' needs an axis, found a scalar.")
    return aten.topk(x, k, wrap_axis(axis, x.ndim, "axis"), bool(largest))


@operator("TopK", since=10)
def top_k_by_input(
    x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> Any:
    return top_k(x, k=lengths(scalar(k, "K"), "K")[0], axis=axis, largest=largest)


def ascending(keys: Tensor) -> Any:
    """The order that sorts a vector. Equal keys stay as they were."""
    return aten.topk(keys, keys.shape[0], 0, False)[1]


@operator("Unique", since=11)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1, device: str) -> Any:
    if axis is None:
        x, axis = aten.reshape(x, [x.descriptor.numel]), 0
    require(x.ndim > 0, "'X' needs an axis, found a scalar.")
    axis = wrap_axis(axis, x.ndim, "axis")
    if device == "meta":
        count = fresh_dim("how many elements differ depends on the data.")
        firsts = counts = StandIn((count,), int64)
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        return StandIn(shape, x.dtype), firsts, StandIn((x.shape[axis],), int64), counts
    firsts, groups = _groups(aten.permute(x, [axis, *(a for a in range(x.ndim) if a != axis)]))
    if not sorted:
        order = ascending(firsts)
        firsts, groups = firsts[order], ascending(order)[groups]
    counts = aten.scatter_add(aten.full_like(firsts, 0), 0, groups, aten.full_like(groups, 1))
    return aten.index_select(x, axis, firsts), firsts, groups, counts


def _groups(x: Tensor) -> tuple[Any, Any]:
    """Where each distinct slice first is, in ascending order, and which of them each slice is."""
    order = aten.arange(x.shape[0], device=x.device)
    if not x.shape[0]:
        return order, order
    rows = aten.reshape(x.to(int64) if x.dtype == bool_ else x, [x.shape[0], -1])
    for column in reversed(aten.unbind(rows, 1)):  # the last sort decides first
        order = order[ascending(column[order])]
    this, before = rows[order[1:]], rows[order[:-1]]
    differs = (this != before) & ~(aten.isnan(this) & aten.isnan(before))
    starts = aten.constant_pad_nd(aten.any(differs, 1), [1, 0], True)
    return order[starts], (aten.cumsum(starts, 0) - 1)[ascending(order)]
