"""Operators that cut tensors into slices or extend them: Slice, Split, Concat and Pad."""

import functools
import itertools
import operator as python
from collections.abc import Sequence

from opkit.core.conditions import fresh_dim, known, require, require_equal, wrap_axes
from opkit.core.dims import (
    Dim,
    Shape,
    Truth,
    maximum,
    minimum,
    negated,
    product,
    replaced,
    select,
    total,
)
from opkit.core.errors import InvalidValueError, ShapeError
from opkit.core.shape_env import has_hints
from opkit.core.tensor import Tensor
from opkit.graph.ir.fake_tensor import FakeTensor, numbers, partial_elements, unknown_length
from opkit.graph.onnx.ops.common import (
    axis_of,
    known_ints,
    require_list,
    shape_operand,
    unknown_shape,
)
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten

_BEYOND = 2**62  # exporters write "to the end" as a number near the limits of int64
_MAX_CHOICES = 8  # inputs of a Concat among which an expression chooses a length
_TO_THE_END = (2**31 - 1, 2**63 - 1)  # ONNX Runtime reads these so for a negative step too

_MODES = ("constant", "edge", "reflect", "wrap")

Operand = Sequence[Dim | None]  # its elements, with None for each that is unknown
Widths = list[tuple[Dim | None, Dim | None]]  # before and after, for every axis


@operator("Slice")
def slice_(
    data: Tensor, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] = ()
) -> Tensor:
    return _sliced(data, starts, ends, axes, ())


@operator("Slice", since=10)
def slice_by_inputs(
    data: Tensor,
    starts: Tensor,
    ends: Tensor,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    found: dict[str, Operand] = {}
    for name, tensor in {"starts": starts, "ends": ends, "axes": axes, "steps": steps}.items():
        if tensor is not None and not isinstance(require_list(tensor, name).shape[0], int):
            return unknown_shape(data.ndim, data, name)
        found[name] = () if tensor is None else partial_elements(tensor, name)
    chosen = [axis for axis in found["axes"] if isinstance(axis, int)]
    if len(chosen) < len(found["axes"]):
        return unknown_shape(data.ndim, data, "axes")
    return _sliced(data, found["starts"], found["ends"], chosen, found["steps"])


def _sliced(
    data: Tensor, starts: Operand, ends: Operand, axes: Sequence[int], steps: Operand
) -> Tensor:
    require(data.ndim > 0, "a 0-dim tensor cannot be sliced.")
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    counts = [len(each) for each in (starts, ends, axes, steps)]
    require(len(set(counts)) == 1, f"starts, ends, axes and steps differ in length: {counts}.")
    for axis, *span in zip(wrap_axes(axes, data.ndim, "axes"), starts, ends, steps, strict=True):
        data = _slice_axis(data, axis, *span)
    return data


def _slice_axis(
    data: Tensor, axis: int, start: Dim | None, end: Dim | None, step: Dim | None
) -> Tensor:
    length = data.shape[axis]
    require(step is None or step != 0, "a step cannot be 0.")
    if start is None or end is None or step is None or not isinstance(step > 0, bool):
        count = unknown_length("starts" if start is None else "ends" if end is None else "steps")
        require(count <= length, "a slice cannot grow.")
        return FakeTensor(replaced(data.shape, axis, count), data.dtype)
    if isinstance(end, int) and end in _TO_THE_END:
        end = _BEYOND if step > 0 else -_BEYOND
    if step > 0:
        first, last = (_clamped(place, length, 0, length) for place in (start, end))
    else:  # aten steps forwards only, so the slice is taken from the mirror image
        data, step = aten.flip(data, [axis]), -step
        first = length - 1 - _clamped(start, length, 0, length - 1)
        last = length - 1 - _clamped(end, length, -1, length - 1)
    part = aten.slice(aten.slice(data, axis, None, last), axis, first)
    return aten.slice(part, axis, step=length + 1 if known(step >= _BEYOND) else step)


def _clamped(place: Dim, length: Dim, least: int, most: Dim) -> Dim:
    if known(place >= _BEYOND):
        return most
    from_the_end = least if known(place <= -_BEYOND) else maximum(place + length, least)
    return select(place < 0, minimum(from_the_end, most), minimum(place, most))


@operator("Split", since=2)
def split(x: Tensor, *, outputs: int, axis: int = 0, split: Sequence[Dim] = ()) -> list[Tensor]:
    axis = axis_of(x, axis)
    length = x.shape[axis]
    if not split:
        problem = f"axis {axis} of {x.shape} does not split into {outputs} equal parts."
        require(length % outputs == 0, problem)
        split = [length // outputs] * outputs
    require_equal(len(split), outputs, "the numbers of lengths in 'split' and of outputs")
    return aten.split_with_sizes(x, split, axis)


@operator("Split", since=13)
def split_by_input(
    x: Tensor,
    sizes: Tensor | None = None,
    *,
    outputs: int,
    axis: int = 0,
    num_outputs: int | None = None,
) -> list[Tensor]:
    lens: Sequence[Dim] = () if sizes is None else shape_operand(sizes, "split")
    if num_outputs is not None:
        require(not lens, "it takes 'split' or 'num_outputs', not both.")
        require_equal(num_outputs, outputs, "'num_outputs' and the number of outputs")
        length = x.shape[axis_of(x, axis)]
        size = (length + outputs - 1) // outputs
        lens = [size] * (outputs - 1) + [length - size * (outputs - 1)]
    return split(x, outputs=outputs, axis=axis, split=lens)


@operator("Concat", since=4)
def concat(*inputs: Tensor, axis: int) -> Tensor:
    """ONNX Runtime lets an input's other lengths differ if it adds no element to the result."""
    shapes = [tensor.shape for tensor in inputs]
    for shape in shapes:
        if len(shape) != len(shapes[0]):
            raise ShapeError(f"shapes {shapes[0]} and {shape} must have the same rank.")
    axis = axis_of(inputs[0], axis)
    if not _agree(shapes, axis):
        _require_all_joinable(shapes, axis)
    if _agree(shapes, axis):
        return aten.cat(list(inputs), axis)
    lens = replaced(_first_nonempty(shapes, axis), axis, total([shape[axis] for shape in shapes]))
    filled = [tensor for tensor in inputs if not known(tensor.descriptor.numel == 0)]
    if filled and all(known(tensor.descriptor.numel > 0) for tensor in filled):
        return aten.reshape(aten.cat(filled, axis), lens)
    return aten.empty(lens, dtype=inputs[0].dtype, device=inputs[0].device)


def _require_all_joinable(shapes: list[Shape], axis: int) -> None:
    """Each condition is on two inputs, so that the work is linear in their number."""
    counted = [shape for shape in shapes if not known(shape[axis] == 0)]
    anchor = next((shape for shape in counted if known(shape[axis] > 0)), None)
    pairs = [(anchor, shape) for shape in counted] if anchor else itertools.pairwise(counted)
    may_be_empty = not any(known(product(shape) != 0) for shape in shapes)
    for a, b in pairs:
        is_excused = (a[axis] == 0) | (b[axis] == 0)
        if may_be_empty and len(a) > 2:  # with one other axis, empty inputs agree on it anyway
            is_excused |= _are_empty(a, b, replaced(shapes[0], axis))  # the last is the result
        _require_joinable(a, b, axis, is_excused)


def _are_empty(*shapes: Shape) -> Truth:
    return functools.reduce(python.and_, (product(shape) == 0 for shape in shapes))


def _first_nonempty(shapes: list[Shape], axis: int) -> Shape:
    """The shape of the first input that has elements, or of the very first if none has any."""
    # If an input is empty although its length on the axis is not 0, then all the others are too.
    last = next((i for i, shape in enumerate(shapes) if known(shape[axis] > 0)), len(shapes))
    choices = shapes[: last + 1]
    lens = list(shapes[0])
    for other in (other for other in range(len(lens)) if other != axis):
        if all(known(shape[other] == lens[other]) for shape in choices):
            continue
        if len(choices) > _MAX_CHOICES:
            lens[other] = fresh_dim(
                "a length is that of the first of many inputs to have elements."
            )
            continue
        for shape in reversed(choices):
            lens[other] = select(product(shape) != 0, shape[other], lens[other])
    return tuple(lens)


def _agree(shapes: list[Shape], axis: int) -> bool:
    first, *rest = (replaced(shape, axis) for shape in shapes)
    return all(known(a == b) for shape in rest for a, b in zip(first, shape, strict=True))


def _require_joinable(a: Shape, b: Shape, axis: int, is_excused: Truth) -> None:
    for other in (other for other in range(len(a)) if other != axis):
        what = f"to join {a} and {b} on axis {axis}, their lengths on axis {other}"
        if known(negated(is_excused)) or (known(a[other] != b[other]) and not known(is_excused)):
            require_equal(a[other], b[other], what)
        require((a[other] == b[other]) | is_excused, f"{what} must be equal.")


@operator("Pad", since=2)
def pad(data: Tensor, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0) -> Tensor:
    return _padded(data, _widths(data, pads, range(data.ndim)), mode, value)


@operator("Pad", since=11)
def pad_by_inputs(
    data: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    for name, operand in (("pads", pads), ("axes", axes)):
        if operand is not None and not isinstance(operand.descriptor.numel, int):
            return unknown_shape(data.ndim, data, name)
    chosen = range(data.ndim) if axes is None else known_ints(axes, "axes")
    if chosen is None:
        return unknown_shape(data.ndim, data, "axes")
    fill: float | None = 0
    if value is not None and mode == "constant":
        require(value.descriptor.numel == 1, f"'constant_value' is one number, not {value.shape}.")
        fill = numbers(aten.reshape(value, []), "constant_value")[0]
    return _padded(data, _widths(data, partial_elements(pads, "pads"), chosen), mode, fill)


def _widths(data: Tensor, pads: Sequence[Dim | None], axes: Sequence[int]) -> Widths:
    require(data.ndim > 0, "a 0-dim tensor has no axis to pad.")
    require_equal(len(pads), 2 * len(axes), "the length of 'pads' and twice the number of axes")
    widths: Widths = [(0, 0)] * data.ndim
    for place, axis in enumerate(wrap_axes(axes, data.ndim, "axes")):
        widths[axis] = pads[place], pads[place + len(axes)]
    return widths


def _padded(data: Tensor, widths: Widths, mode: str, fill: float | None) -> Tensor:
    """A negative width crops first, and what is left is padded."""
    if mode not in _MODES:
        raise InvalidValueError(f"'mode' must be one of {list(_MODES)}, found {mode!r}.")
    lens = tuple(_length(data, axis, *pair, mode) for axis, pair in enumerate(widths))
    pairs = [(a, b) for a, b in widths if a is not None and b is not None]
    flat = [width for pair in reversed(pairs) for width in pair]
    signs = [bool(n >= 0) if has_hints() else n >= 0 for n in flat]
    are_signs_known = len(pairs) == len(widths) and all(isinstance(sign, bool) for sign in signs)
    if fill is None or not are_signs_known:
        return FakeTensor(lens, data.dtype)
    if mode != "constant":
        return _padded_from_data(data, pairs, mode, lens)
    # In two steps, since a cut may reach into the padding at the other end.
    for step in ([maximum(n, 0) for n in flat], [minimum(n, 0) for n in flat]):
        if not all(known(width == 0) for width in step):
            data = aten.constant_pad_nd(data, step, fill)
    return data


def _length(data: Tensor, axis: int, before: Dim | None, after: Dim | None, mode: str) -> Dim:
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


def _padded_from_data(
    data: Tensor, widths: list[tuple[Dim, Dim]], mode: str, lens: Shape
) -> Tensor:
    """The modes "edge", "reflect" and "wrap", which gather the padding from the input."""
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
