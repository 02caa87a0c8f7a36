"""Pad. A negative width cuts, and what is left is padded."""

from collections.abc import Sequence
from typing import Any

from opkit.core.conditions import known, require, require_equal, wrap_axes
from opkit.core.dims import Dim, Shape, maximum, minimum
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.graph.contents import StandIn, numbers, partial_elements, unknown_length
from opkit.graph.onnx.ops.shaping import of_rank
from opkit.graph.onnx.ops.table import aten, operator

_MODES = ("constant", "edge", "reflect", "wrap")

Widths = list[tuple[Any, Any]]  # before and after, for every axis


@operator("Pad", since=2)
def pad(data: Tensor, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0) -> Any:
    return _padded(data, _widths(data, pads, range(data.ndim)), mode, value)


@operator("Pad", since=11)
def pad_by_inputs(
    data: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Any:
    for name, operand in (("pads", pads), ("axes", axes)):
        if operand is not None and not isinstance(operand.descriptor.numel, int):
            return of_rank(data.ndim, data, name)
    chosen: Any = range(data.ndim) if axes is None else numbers(axes, "axes")
    if None in chosen:
        return of_rank(data.ndim, data, "axes")
    filler: float | None = 0
    if value is not None and mode == "constant":
        require(value.descriptor.numel == 1, f"'constant_value' is one number, not {value.shape}.")
        filler = numbers(aten.reshape(value, []), "constant_value")[0]
    return _padded(data, _widths(data, partial_elements(pads, "pads"), chosen), mode, filler)


def _widths(data: Tensor, pads: Sequence[Dim | None], axes: Sequence[int]) -> Widths:
    require(data.ndim > 0, "a 0-dim tensor has no axis to pad.")
    require_equal(len(pads), 2 * len(axes), "the length of 'pads' and twice the number of axes")
    widths: Widths = [(0, 0)] * data.ndim
    for place, axis in enumerate(wrap_axes(axes, data.ndim, "axes")):
        widths[axis] = pads[place], pads[place + len(axes)]
    return widths


def _padded(data: Tensor, widths: Widths, mode: str, filler: float | None) -> Any:
    if mode not in _MODES:
        raise InvalidValueError(f"'mode' must be one of {list(_MODES)}, found {mode!r}.")
    lens = tuple(_length(data, axis, *pair, mode) for axis, pair in enumerate(widths))
    flat = [width for pair in reversed(widths) for width in pair]
    if filler is None or not all(n is not None and isinstance(n >= 0, bool) for n in flat):
        return StandIn(lens, data.dtype)
    if mode != "constant":
        return _repeating(data, widths, mode, lens)
    # In two steps, since a cut may reach into the padding at the other end.
    for step in ([maximum(n, 0) for n in flat], [minimum(n, 0) for n in flat]):
        if not all(known(width == 0) for width in step):
            data = aten.constant_pad_nd(data, step, filler)
    return data


def _length(data: Tensor, axis: int, before: Any, after: Any, mode: str) -> Dim:
    if before is None or after is None:
        return unknown_length("pads")
    length, where = data.shape[axis], f"axis {axis} of {data.shape}"
    padded: Dim = length + before + after
    require(padded >= 0, f"'pads' {before} and {after} cut more than {where} has.")
    if mode != "constant":
        left, is_empty = length + minimum(before, 0) + minimum(after, 0), data.descriptor.numel == 0
        require((length > 0) | (padded == 0), f"{where} is empty, so {mode!r} has nothing to copy.")
        require((left > 0) | is_empty, f"'pads' {before} and {after} leave nothing of {where}.")
        if mode == "reflect":
            problem = f"one reflection of {where} does not reach as far as {before} and {after}."
            require((maximum(before, after) < left) | is_empty, problem)
    return padded


def _repeating(data: Tensor, widths: Widths, mode: str, lens: Shape) -> Any:
    if not known(data.descriptor.numel > 0):
        return aten.empty(lens, dtype=data.dtype, device=data.device)
    for axis, (before, after) in enumerate(widths):
        if known((before == 0) & (after == 0)):
            continue
        left = data.shape[axis] + minimum(before, 0) + minimum(after, 0)
        places = aten.arange(lens[axis], device=data.device) - maximum(before, 0)
        if mode == "edge":
            places = aten.clamp(places, 0, left - 1)
        elif mode == "reflect":
            places = aten.rsub(abs(abs(places) - (left - 1)), left - 1)
        else:
            places = aten.remainder(places, left)
        data = aten.index_select(data, axis, places + maximum(-before, 0))
    return data
