"""The optimized CPU convolution: pack the filters, put the channels last, and run convolution.cpp.

An eager call does all three. In a compiled graph the filters are packed once, and the images stay
channels-last from one convolution to the next. A call with few filters goes to planar.py instead.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from opkit.backends import sources
from opkit.backends.cpu.kernel import BuiltinKernel
from opkit.backends.iterator import Ints
from opkit.backends.launch import Buffer, Declined, Schedule
from opkit.core import dtypes
from opkit.core.conditions import known
from opkit.core.dims import maximum, product
from opkit.core.dtypes import DType
from opkit.core.layouts import dense_strides, is_dense
from opkit.kernels import elementwise
from opkit.kernels.aten.conv import planar
from opkit.kernels.aten.conv.windows import Slide
from opkit.kernels.cpu.launch import KERNELS, kernel, launch

_DIRECT, _WINOGRAD, _WINDOWS = map(
    Path(__file__).with_name, ("convolution.cpp", "winograd.cpp", "windows.h")
)
_MOST_WINDOWS = sources.constant(_WINDOWS, "most_windows")
_STRIP_PANELS = sources.constant(_WINDOWS, "strip_panels")
_PANEL_BYTES = sources.constant(KERNELS / "cpu/tile.h", "panel_bytes")
_LEAST_ITEMS = 4  # so that a small image still has work for a few threads
_SHORT_RUN = 16  # channels
_MOST_TAPS = 1 << 20  # they are listed one by one
_MOST_PHASES = 1 << 10  # each is a launch
_MOST_REACH = 1 << 31  # so that no offset overflows


class Epilogue(NamedTuple):
    """What is applied to the sums: see cpu/epilogue.h. `activation` is the code of one."""

    bias: Buffer | None = None
    residual: Buffer | None = None
    activation: int = 0
    alpha: float = 0.0
    beta: float = 0.0


class _Phase(NamedTuple):
    """Along one axis: every `spacing`-th pixel of the result from `start` on, and their windows.

    The windows lie `stride` apart. `shifts` says how far each of their taps reaches, by its number.
    """

    start: int
    spacing: int
    stride: int
    shifts: dict[int, int]


def channels_last(rank: int) -> Ints:
    """The axes from outermost to innermost. PyTorch has this format only at ranks 4 and 5."""
    return (0, *range(2, rank), 1)


def packed_shape(weight: Ints, dtype: DType, transposed: bool, groups: int) -> Ints:
    """(groups, panels, *window, channels that a filter reads, filters in a panel)."""
    filters, depth = (weight[0] // groups, weight[1])[:: -1 if transposed else 1]
    if filters == depth == 1:  # depthwise: a panel holds the filters of many groups
        groups, filters = 1, groups
    width = _PANEL_BYTES // dtype.itemsize
    return (groups, -(-filters // width), *weight[2:], depth, width)


def has_few_filters(weight: Ints, groups: int) -> bool:
    """Whether most of a panel would be zeros. A depthwise convolution fills it with its groups."""
    is_depthwise = weight[0] == groups and weight[1] == 1
    return (groups if is_depthwise else weight[0] // groups) < planar.FEW_FILTERS


def pack(schedule: Schedule, weight: Buffer, transposed: bool, groups: int, out: Buffer) -> None:
    """Copy the weight into panels of filters. Zeros fill the last panel of each group."""
    filters, depth = (2, 1) if transposed else (1, 2)
    weight = weight.unflatten(0, groups)
    if out.lens[0] < groups:  # depthwise
        weight = weight.permute(filters, 0, *range(3, weight.ndim), depth)
    else:
        weight = weight.permute(0, filters, *range(3, weight.ndim), depth)
    out = out.permute(0, 1, out.ndim - 1, *range(2, out.ndim - 1))
    width = out.lens[2]
    whole, rest = divmod(weight.lens[1], width)
    if whole:
        panels = weight.narrow(1, 0, whole * width).unflatten(1, whole)
        elementwise.copy(schedule, panels, out.narrow(1, 0, whole))
    if rest:
        last, panel = weight.narrow(1, whole * width, rest), out.narrow(1, whole, 1)
        elementwise.fill(schedule, np.zeros(()), panel)
        elementwise.copy(schedule, last.unflatten(1, 1), panel.narrow(2, 0, rest))


def transform(schedule: Schedule, filters: Buffer, out: Buffer) -> None:
    """Make packed 3 x 3 filters into the 4 x 4 factors of winograd.cpp."""
    groups, panels, _, _, depth, width = filters.lens
    filters = _dense(schedule, filters, out.dtype, tuple(range(filters.ndim)))
    function = kernel(_WINOGRAD, "transform_filters")
    launch(schedule, function, groups * panels, filters, out, depth * width)


def specialize(
    schedule: Schedule,
    images: Buffer,
    weight: Buffer,
    bias: Buffer | None,
    out: Buffer,
    along: Sequence[Slide[int]],
    transposed: bool,
    groups: int,
) -> None:
    """An eager call. 16-bit floats are widened by the copies that it makes anyway."""
    _require_supported(out, along, transposed)
    wide = dtypes.widened(out.dtype)
    # A depthwise convolution has too little work to pay for putting the channels last and back.
    is_light = images.lens[1] == groups == out.lens[1] and not known(images.strides[1] == 1)
    is_narrow = is_light or has_few_filters(weight.lens, groups)
    if is_narrow and not transposed and planar.suits(images.lens, out.lens, along):
        weight = _dense(schedule, weight, wide, tuple(range(weight.ndim)))
        bias = bias and _dense(schedule, bias, wide, (0,))
        planar.convolve(schedule, images, weight, bias, out, along, groups)
        return
    filters = schedule.scratch(wide, packed_shape(weight.lens, wide, transposed, groups))
    pack(schedule, weight, transposed, groups, filters)
    convolve(schedule, images, filters, out, along, transposed, groups, Epilogue(bias))


def convolve(
    schedule: Schedule,
    images: Buffer,
    filters: Buffer,
    result: Buffer,
    along: Sequence[Slide[int]],
    transposed: bool,
    groups: int,
    epilogue: Epilogue,
    transformed: Buffer | None = None,
) -> None:
    """Convolve with packed filters, and by Winograd's method if they come `transformed` as well.

    Whatever is not channels-last is copied.
    """
    _require_supported(result, along, transposed)
    dtype, order = filters.dtype, channels_last(result.ndim)
    out = result
    if not _is_dense(result, dtype, order):
        out = schedule.scratch(dtype, result.lens, order)
    bias = epilogue.bias and _dense(schedule, epilogue.bias, dtype, (0,))
    residual = epilogue.residual and _dense(schedule, epilogue.residual, dtype, order)
    epilogue = epilogue._replace(bias=bias, residual=residual)
    filters = _dense(schedule, filters, dtype, tuple(range(filters.ndim)))
    images, filters, along = _as_runs(schedule, images, filters, along, transposed, groups)
    if transformed is None:
        direct = kernel(_DIRECT, "convolve", dtype, filters.lens[0] < groups)
        for phases in itertools.product(*(_phases(slide, transposed) for slide in along)):
            _launch(schedule, direct, images, filters, out, phases, epilogue)
    else:  # a window of 4 x 4 for every second pixel
        wide = [_Phase(0, 2, 2, {tap: tap - slide.padding for tap in range(4)}) for slide in along]
        further = _dense(schedule, transformed, dtype, tuple(range(6))), *out.lens[2:]
        winograd = kernel(_WINOGRAD, "winograd")
        _launch(schedule, winograd, images, filters, out, wide, epilogue, *further)
    if out is not result:
        elementwise.copy(schedule, out, result)


def _require_supported(out: Buffer, along: Sequence[Slide[int]], transposed: bool) -> None:
    if out.dtype not in dtypes.FLOATS:
        raise Declined("the optimized kernel takes only floats")
    if math.prod(slide.size for slide in along) > _MOST_TAPS:
        raise Declined("the window is too large for the optimized kernel")
    if any(max(slide.span, slide.padding) > _MOST_REACH for slide in along):
        raise Declined("the padding or the dilation is too large for the optimized kernel")
    if transposed and math.prod(slide.stride for slide in along) > _MOST_PHASES:
        raise Declined("the strides are too large for the optimized kernel")


def _is_dense(buffer: Buffer, dtype: DType, order: Ints) -> bool:
    return buffer.dtype == dtype and is_dense(buffer.lens, buffer.strides, order)


def _dense(schedule: Schedule, buffer: Buffer, dtype: DType, order: Ints) -> Buffer:
    if _is_dense(buffer, dtype, order):
        return buffer
    copy = schedule.scratch(dtype, buffer.lens, order)
    elementwise.copy(schedule, buffer, copy)
    return copy


def _as_runs(
    schedule: Schedule,
    images: Buffer,
    filters: Buffer,
    along: Sequence[Slide[int]],
    transposed: bool,
    groups: int,
) -> tuple[Buffer, Buffer, Sequence[Slide[int]]]:
    """The operands, copied if need be so that the kernel can read each tap as one run."""
    dtype, order, (depth, width) = filters.dtype, channels_last(images.ndim), filters.lens[-2:]
    is_plain = groups == along[-1].dilation == 1 and not transposed
    has_thin_border = all(slide.padding < slide.span for slide in along)
    if is_plain and has_thin_border and depth < _SHORT_RUN and along[-1].size > 1:
        return _with_joined_taps(schedule, images, filters, along)
    if filters.lens[0] < groups and groups % width:  # depthwise, and its last vector is not full
        roomy = schedule.scratch(dtype, (images.numel + width,))
        roomy = roomy.view(images.lens, cast(Ints, dense_strides(images.lens, order)))
        elementwise.copy(schedule, images, roomy)
        return roomy, filters, along
    is_ready = images.dtype == dtype and (known(images.strides[1] == 1) or depth * groups == 1)
    return images if is_ready else _dense(schedule, images, dtype, order), filters, along


def _with_joined_taps(
    schedule: Schedule, images: Buffer, filters: Buffer, along: Sequence[Slide[int]]
) -> tuple[Buffer, Buffer, list[Slide[int]]]:
    """A first layer has three channels, and finding so short a run costs more than multiplying it.

    In a padded copy of the image, all the taps in a row of the window are one run.
    """
    order, befores = channels_last(images.ndim), (0, 0, *(slide.padding for slide in along))
    if any(befores):
        lens = tuple(n + 2 * before for n, before in zip(images.lens, befores, strict=True))
        padded = schedule.scratch(filters.dtype, lens, order)
        elementwise.pad(schedule, images, padded, befores, np.zeros(()))
    else:
        padded = _dense(schedule, images, filters.dtype, order)
    *outer, size, depth, width = filters.lens
    lens = (*outer, 1, size * depth, width)
    along = [slide._replace(padding=0) for slide in (*along[:-1], along[-1]._replace(size=1))]
    return padded, filters.view(lens, cast(Ints, dense_strides(lens))), along


def _phases(slide: Slide[int], transposed: bool) -> Iterator[_Phase]:
    """A transposed convolution with stride 2 is two plain ones, for the even and the odd pixels.

    Each has only the taps that land on its pixels, so no zeros are put between those of the input.
    """
    reach = {tap: tap * slide.dilation - slide.padding for tap in range(slide.size)}
    if not transposed:
        yield _Phase(0, 1, slide.stride, reach)
    for start in range(slide.stride if transposed else 0):
        gaps = {tap: divmod(start - distance, slide.stride) for tap, distance in reach.items()}
        shifts = {tap: shift for tap, (shift, rest) in gaps.items() if not rest}
        yield _Phase(start, slide.stride, 1, shifts)


def _axes(images: Buffer, out: Buffer, phases: Sequence[_Phase]) -> list[Ints]:
    """Each `Axis` of the kernel. Those that the images lack have one pixel."""
    axes, pixels = [], 1
    for axis, (start, spacing, stride, shifts) in reversed(list(enumerate(phases, 2))):
        count = -((start - out.lens[axis]) // spacing)
        reach = min(shifts.values(), default=0), max(shifts.values(), default=0)
        steps = images.strides[axis], pixels * spacing
        axes.append((images.lens[axis], count, stride, *reach, *steps))
        pixels *= out.lens[axis]
    axes += [(1, 1, 1, 0, 0, 0, 0)] * (3 - len(axes))
    return [*axes, (out.lens[0], out.lens[0], 1, 0, 0, images.strides[0], pixels)]


def _taps(window: Ints, phases: Sequence[_Phase]) -> list[Ints]:
    """Each `Tap` of the kernel."""
    taps: list[Ints] = [(0, 0, 0, 0)]
    for size, phase in zip(window, phases, strict=True):
        pairs = itertools.product(taps, phase.shifts.items())
        taps = [(outer[0] * size + tap, shift, *outer[1:3]) for outer, (tap, shift) in pairs]
    return taps


def _launch(
    schedule: Schedule,
    function: BuiltinKernel,
    images: Buffer,
    filters: Buffer,
    out: Buffer,
    phases: Sequence[_Phase],
    epilogue: Epilogue,
    *further: object,
) -> None:
    """Both kernels take these arguments. Winograd's takes some `further` ones."""
    groups, panels, *window, depth, width = filters.lens
    axes, taps = _axes(images, out, phases), _taps(tuple(window), phases)
    windows, strips = product([axis[1] for axis in axes]), groups * -(-panels // _STRIP_PANELS)
    if known(windows == 0):
        return
    parts = maximum(-(-windows // _MOST_WINDOWS), -(-_LEAST_ITEMS // strips))
    start = sum(phase.start * step for phase, step in zip(phases, out.strides[2:], strict=True))
    residual = epilogue.residual and epilogue.residual.view(out.lens, out.strides, start)
    zeros = schedule.constant(np.zeros(max(depth, _STRIP_PANELS * width), filters.dtype))
    launch(
        schedule,
        function,
        cast(int, parts * strips),
        *(images, filters, epilogue.bias, residual, out.view(out.lens, out.strides, start), zeros),
        (groups, out.lens[1] // groups, depth, math.prod(window), len(taps), windows, parts),
        *(tuple(itertools.chain(*axes)), tuple(itertools.chain(*taps))),
        *(epilogue.activation, epilogue.alpha, epilogue.beta, *further),
        cost=1 + len(taps) * depth / 32,
    )
