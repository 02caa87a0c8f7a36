"""Reductions, scans and sorting. In aten NaN is the greatest number, and ONNX does not say."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from onnx import helper

from opkit.core.conditions import known, wrap_axis
from opkit.core.dims import Dim, product, replaced
from opkit.core.dtypes import FLOATS, bool_, float64, int32, int64, widened
from opkit.core.tensor import Tensor
from opkit.graph.export.aten.functions import logaddexp
from opkit.graph.export.aten.shapes import arange, reshaped
from opkit.graph.export.builder import builder, value_info
from opkit.graph.export.table import translates
from opkit.graph.export.terms import Term, emit, node, term, traced, vector, where
from opkit.kernels.typed import aten

Axes: TypeAlias = int | Sequence[int] | None


def _axes(x: Tensor, dim: Axes) -> list[int]:
    given = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return [wrap_axis(axis, x.ndim) for axis in given] if x.ndim else []


def _reduced(op_type: str, value: Term, axes: Sequence[int], keepdim: bool) -> Term:
    return node(op_type, value, axes, keepdims=int(keepdim)) if axes else value


def _count(x: Tensor, dim: Axes) -> Dim:
    return product([x.shape[axis] for axis in _axes(x, dim)])


@translates("sum")
def sum_(x: Tensor, result: Tensor, dim: Axes = None, keepdim: bool = False) -> Term:
    """ONNX Runtime reduces integers in float64, which is exact only for those of small dtypes."""
    if result.dtype in FLOATS:
        return _reduced("ReduceSum", term(x, result.dtype), _axes(x, dim), keepdim)
    if x.dtype.itemsize <= 2:
        return _reduced("ReduceSum", term(x, result.dtype).to(int64), _axes(x, dim), keepdim)
    return _by_scans(aten.cumsum, 0, x.to(result.dtype), dim, result)


@translates("prod")
def prod(x: Tensor, result: Tensor, dim: Axes = None, keepdim: bool = False) -> Term:
    if result.dtype in FLOATS:
        return _reduced("ReduceProd", term(x, result.dtype), _axes(x, dim), keepdim)
    return _by_scans(aten.cumprod, 1, x.to(result.dtype), dim, result)


def _by_scans(
    scan: Callable[..., Tensor], first: int, x: Tensor, dim: Axes, result: Tensor
) -> Term:
    for axis in _axes(x, dim):
        padded = aten.constant_pad_nd(x, [*[0, 0] * (x.ndim - axis - 1), 1, 0], first)
        x = aten.slice(scan(padded, axis), axis, -1)
    return reshaped(x, result.shape)


@translates("mean")
def mean(x: Tensor, result: Tensor, dim: Axes = None, keepdim: bool = False) -> Term:
    """ONNX Runtime's mean of nothing is 0, and aten's is NaN."""
    value, count = term(x, widened(result.dtype)), _count(x, dim)
    if known(count > 0):
        return _reduced("ReduceMean", value, _axes(x, dim), keepdim)
    return _reduced("ReduceSum", value, _axes(x, dim), keepdim) / count


@translates("any")
def any_(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Term:
    axes = [] if isinstance(dim, Sequence) and not dim else _axes(x, dim)
    return _reduced("ReduceMax", term(x, bool_).to(int32), axes, keepdim) > 0


def _extreme(name: str, x: Tensor, dim: Axes = None, keepdim: bool = False) -> Term:
    found = _reduced(f"Reduce{name}", term(x), _axes(x, dim), keepdim)
    if x.dtype not in FLOATS:
        return found
    return where(any_(aten.isnan(x), _axes(x, dim), keepdim), math.nan, found)


def _place(name: str, x: Tensor, dim: int | None, keepdim: bool) -> Term:
    if dim is None or not x.ndim:
        return reshaped(_place(name, aten.flatten(x), 0, False), (1,) * (x.ndim * keepdim))
    options = {"gives": int64, "axis": wrap_axis(dim, x.ndim), "keepdims": int(keepdim)}
    found = node(f"Arg{name}", x, **options)
    if x.dtype not in FLOATS:
        return found
    is_nan = aten.isnan(x)
    return where(any_(is_nan, dim, keepdim), node("ArgMax", is_nan, **options), found)


def _both(name: str, x: Tensor, dim: int, keepdim: bool) -> tuple[Term, Term]:
    return _extreme(name, x, dim, keepdim), _place(name, x, dim, keepdim)


for _name in ("Max", "Min"):
    _own = _name.lower()
    translates(f"a{_own} {_own}")(functools.partial(_extreme, _name))
    translates(f"arg{_own}")(functools.partial(_place, _name))
    translates(f"{_own}.dim")(functools.partial(_both, _name))


@translates("var_mean.correction", widens=True)
def var_mean(
    x: Tensor, dim: Axes, keepdim: bool, correction: float | None = None, unbiased: bool = True
) -> tuple[Term, Tensor]:
    centred = term(x - aten.mean(x, dim, True))
    total = _reduced("ReduceSum", centred * centred, _axes(x, dim), keepdim)
    freedom = term(_count(x, dim), x.dtype) - (int(unbiased) if correction is None else correction)
    return total / node("Relu", freedom), aten.mean(x, dim, keepdim)


@translates("var.correction var.dim", widens=True)
def var(
    x: Tensor, dim: Axes, keepdim: bool, correction: float | None = None, unbiased: bool = True
) -> Term:
    return var_mean(x, dim, keepdim, correction, unbiased)[0]


@translates("logsumexp")
def logsumexp(x: Tensor, dim: Axes, keepdim: bool, result: Tensor) -> Tensor:
    x, axes = x.to(widened(result.dtype)), _axes(x, dim)
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    most = _reduced("ReduceMax", term(x), axes, True)
    shift = traced(where(node("IsInf", most), 0, most), shape)
    return aten.log(aten.sum(aten.exp(x - shift), axes, keepdim)) + aten.view(shift, result.shape)


@translates("linalg_vector_norm")
def vector_norm(x: Tensor, ord: float, dim: Axes, keepdim: bool, result: Tensor) -> Tensor:
    """In float64, where the powers of a float32 neither overflow nor vanish."""
    size = abs(x.to(widened(result.dtype)))
    if abs(ord) == math.inf:
        return (aten.amax if ord > 0 else aten.amin)(size, _axes(x, dim), keepdim)
    if ord in (0, 1):
        return aten.sum(size if ord else size != 0, dim, keepdim)
    return aten.sum(size.to(float64) ** ord, dim, keepdim) ** (1 / ord)


@translates("cumsum")
def cumsum(x: Tensor, dim: int, result: Tensor) -> Term:
    value = term(x, result.dtype)
    return node("CumSum", value, term(wrap_axis(dim, x.ndim))) if x.ndim else value


def _scan(x: Tensor, dim: int, step: Callable[[Term, Term], Term], first: float) -> Tensor:
    """ONNX Runtime cannot scan an empty axis, so the axis gets `first` in front of it."""
    if not x.ndim:
        return x
    axis, model = wrap_axis(dim, x.ndim), builder()
    start = aten.full(replaced(x.shape, axis, 1), first, dtype=x.dtype, device="meta")
    inputs = [term(aten.select(start, axis, 0)), term(aten.cat([start, x], axis))]
    with model.subgraph() as nodes:
        so_far, item = (Term(model.unused(name), x.dtype) for name in ("so_far", "item"))
        combined = step(so_far, item)
        outputs = combined, node("Identity", combined)
    infos = [
        [value_info(each.name, x.dtype) for each in part] for part in ((so_far, item), outputs)
    ]
    options = {"num_scan_inputs": 1, "scan_input_axes": [axis], "scan_output_axes": [axis]}
    body = helper.make_graph(nodes, "step", infos[0], infos[1])
    _, found = emit("Scan", inputs, [x.dtype] * 2, body=body, **options)
    return traced(node("Slice", found, [1], [x.shape[axis] + 1], [axis]), x.shape)


@translates("cumprod")
def cumprod(x: Tensor, dim: int, result: Tensor) -> Tensor:
    return _scan(x.to(result.dtype).to(widened(result.dtype)), dim, Term.__mul__, 1)


translates("logcumsumexp", widens=True)(lambda x, dim: _scan(x, dim, logaddexp, -math.inf))


def _running_extreme(name: str, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    x = x if x.dtype in FLOATS else x.to(int64)
    low, high = (-math.inf, math.inf) if x.dtype in FLOATS else (-(2**63), 2**63 - 1)
    values = _scan(x, dim, functools.partial(node, name), low if name == "Max" else high)
    later = x.ndim - wrap_axis(dim, x.ndim) - 1
    places = aten.view(arange(x.shape[dim]), [x.shape[dim], *[1] * later]) if x.ndim else 0
    reached = aten.where((x == values) | aten.isnan(x), places, 0)
    return values, _scan(reached, dim, functools.partial(node, "Max"), 0)


translates("cummax", widens=True)(functools.partial(_running_extreme, "Max"))
translates("cummin", widens=True)(functools.partial(_running_extreme, "Min"))


def sort_key(x: Tensor) -> Term:
    """Numbers in the same order, in which NaN lies above infinity."""
    if x.dtype not in FLOATS:
        return term(x, int64)
    key, most = term(x, float64), float(np.finfo(float64).max)
    return where(node("IsNaN", key), math.inf, node("Min", key, most))


@translates("topk")
def topk(x: Tensor, k: Dim, dim: int, largest: bool) -> tuple[Tensor | Term, Term]:
    """ONNX's is stable: of equal elements, the earlier comes first."""
    if not x.ndim:
        return x, term(0)
    if known(k == 0):  # which ONNX refuses
        nothing = aten.zeros(replaced(x.shape, wrap_axis(dim, x.ndim), 0), device="meta")
        return nothing, term(nothing)
    axis, key = wrap_axis(dim, x.ndim), sort_key(x)
    options = {"axis": axis, "largest": int(largest)}
    _, places = emit("TopK", [key, vector([k])], [key.dtype, int64], **options)
    return node("GatherElements", x, places, axis=axis), places


@translates("sort")
def sort(x: Tensor, dim: int, descending: bool) -> tuple[Tensor | Term, Term]:
    return topk(x, x.shape[dim] if x.ndim else 1, dim, descending)


@translates("kthvalue")
def kthvalue(x: Tensor, k: Dim, dim: int, result: Sequence[Tensor]) -> list[Term]:
    found = aten.sort(aten.atleast_1d(x), dim)
    return [reshaped(aten.select(each, dim, k - 1), result[0].shape) for each in found]


@translates("median.dim")
def median_along(x: Tensor, dim: int, keepdim: bool, result: Sequence[Tensor]) -> list[Term]:
    middle = kthvalue(x, (_count(x, dim) + 1) // 2, dim, result)
    if x.dtype not in FLOATS:
        return middle
    has_nan = any_(aten.isnan(x), dim, keepdim)
    return [
        where(has_nan, *pair) for pair in zip(_both("Max", x, dim, keepdim), middle, strict=True)
    ]


@translates("median")
def median(x: Tensor, result: Tensor) -> Term:
    if known(x.descriptor.numel == 0):
        return term(math.nan if x.dtype in FLOATS else np.iinfo(x.dtype).min, x.dtype)
    return median_along(aten.flatten(x), 0, False, [result])[0]
