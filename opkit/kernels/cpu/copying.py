"""Fitting the operators that only move data: each says which regions are copied where."""

import itertools
from collections.abc import Sequence
from typing import Any

from opkit.core.dtypes import Array, int64
from opkit.kernels.cpu import moving
from opkit.kernels.cpu.programs import kernel
from opkit.kernels.cpu.regions import Launch, Steps

_FEW_PARTS, _LEAST_PART = 16, 1024  # each part is a launch, so many tiny ones are left to NumPy
_MOST_ROLLED_AXES = 4  # each doubles the number of blocks


def copy(source: Any, out: Any) -> Launch:
    steps = Steps(source, out)
    moving.copy(steps, *steps.arguments)
    return steps.finished()


def fill(value: Array, out: Any) -> Launch:
    steps = Steps(out)
    moving.copy(steps, steps.constant(value), *steps.arguments)
    return steps.finished()


def join(tensors: Sequence[Any], dim: int, out: Any) -> Launch | None:
    """`cat`, or `stack` if the result has one more axis."""
    if len(tensors) > max(_FEW_PARTS, out.numel // _LEAST_PART):
        return None
    steps, axis, start = Steps(*tensors, out), dim % len(out.lens), 0
    *parts, target = steps.arguments
    for part in (each for each in parts if each.size):
        if len(part.lens) < len(target.lens):
            lens, strides = part.lens, part.strides
            part = part.view((*lens[:axis], 1, *lens[axis:]), (*strides[:axis], 0, *strides[axis:]))
        moving.copy(steps, part, target.narrow(axis, start, part.lens[axis]))
        start += part.lens[axis]
    return steps.finished()


def pad(x: Any, pairs: Sequence[tuple[int, int]], value: Array, out: Any) -> Launch:
    steps = Steps(x, out)
    kept, target = steps.arguments
    for axis, (before, after) in enumerate(pairs):
        kept = kept.narrow(axis, max(-before, 0), x.lens[axis] + min(before, 0) + min(after, 0))
    befores = tuple(max(before, 0) for before, _ in pairs)
    moving.pad(steps, kept, target, befores, steps.constant(value))
    return steps.finished()


def flip(x: Any, dims: Sequence[int], out: Any) -> Launch:
    steps = Steps(x, out)
    source, target = steps.arguments
    for axis in dims if x.lens else ():
        strides = list(source.strides)
        strides[axis] *= -1
        source = source.view(x.lens, strides, (x.lens[axis] - 1) * source.strides[axis])
    moving.copy(steps, source, target)
    return steps.finished()


def repeat(x: Any, repeats: Sequence[int], out: Any) -> Launch:
    """Split each axis of the result into tiles and their elements: the input broadcasts to that."""
    steps = Steps(x, out)
    source, target = steps.arguments
    source = source.expand((1,) * (len(repeats) - len(x.lens)) + x.lens)
    for axis in reversed(range(len(repeats))):
        source, target = source.split(axis, 1), target.split(axis, repeats[axis])
    moving.copy(steps, source, target)
    return steps.finished()


def roll(x: Any, shifts: Sequence[int], dims: Sequence[int], out: Any) -> Launch | None:
    """A rolled axis is two blocks that change places."""
    steps = Steps(x, out)
    source, target = steps.arguments
    if not dims:
        rank = len(x.lens)
        source, dims = moving.reshaped(steps, "row", source, rank), [0]
        target = target.view([target.size], [1])
    totals: dict[int, int] = {}
    for shift, dim in zip(shifts, dims, strict=True):
        axis = dim % len(source.lens)
        totals[axis] = (totals.get(axis, 0) + shift) % source.lens[axis]
    if len(totals) > _MOST_ROLLED_AXES:
        return None
    for wraps in itertools.product((False, True), repeat=len(totals)):
        block, place = source, target
        for (axis, shift), wrapped in zip(totals.items(), wraps, strict=True):
            rest = source.lens[axis] - shift
            start, to, length = (rest, 0, shift) if wrapped else (0, shift, rest)
            block, place = block.narrow(axis, start, length), place.narrow(axis, to, length)
        moving.copy(steps, block, place)
    return steps.finished()


def take(x: Any, axis: int, index: Any, out: Any) -> Launch | None:
    """Slices of `x`, at indices that have been checked."""
    steps = Steps(x, index, out)
    source, places, target = steps.arguments
    table = source.joined(axis, 1, len(x.lens) - axis - 1) if x.lens else None
    if table is None:  # a copy of it all might cost far more than the slices
        return None
    if places.dtype != int64:
        narrow, places = places, steps.scratch("wide", int64, places.lens)
        moving.copy(steps, narrow, places)
    places = moving.reshaped(steps, "places", places, len(places.lens))
    outer, _, length = table.lens
    launch = kernel("aten/lookups.cpp", "take", moving.OF_SIZE[x.dtype.itemsize]).fit(
        outer * places.size,
        *(out, places.descriptor, out),  # as much is read as is written
        *(places.size, length, (*table.strides, *places.strides)),
        cost=2.0,
    )
    steps.add(launch, table, places, target)
    return steps.finished()
