"""Lengths, strides and views."""

import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

import opkit as ok
from opkit.course.checking import Attempt
from opkit.course.exercises import exercise

Ints: TypeAlias = Sequence[int]


def _ints(rng: np.random.Generator, low: int, high: int, count: int) -> tuple[int, ...]:
    return tuple(rng.integers(low, high + 1, count).tolist())


def _check_gather(attempt: Attempt) -> None:
    rng = attempt.rng
    cases: list[tuple[Ints, Ints, int, str]] = [
        ((2, 3), (3, 1), 0, ""),
        ((3, 2), (1, 3), 0, "This is a transpose. The last index must change fastest."),
        ((2, 2), (4, 1), 5, "The first element is not at the start of the storage."),
        ((2, 3), (0, 1), 1, "A stride of 0 reads the same slots again."),
        ((4,), (-2,), 7, "A negative stride walks backwards from the offset."),
        ((), (), 3, "A tensor with no axes has one element."),
        ((2, 0), (1, 1), 0, "A length of 0 leaves no elements."),
    ]
    for rank in (1, 2, 3, 4) * 4:
        shape, strides = _ints(rng, 1, 3, rank), _ints(rng, -3, 6, rank)
        back = sum((n - 1) * -s for n, s in zip(shape, strides, strict=True) if s < 0)
        cases.append((shape, strides, back + int(rng.integers(4)), ""))
    for lens, steps, offset, note in cases:
        size = offset + 1 + sum(n * max(s, 0) for n, s in zip(lens, steps, strict=True))
        storage = (rng.permutation(90)[:size] + 10).tolist()
        attempt.compare(storage, lens, steps, offset, note=note)


@exercise(
    "Read a view as a kernel must",
    _check_gather,
    hints=[
        "itertools.product(*map(range, shape)) gives every index, the last entry changing fastest.",
        "The slot of an index is offset + sum(i * s for i, s in zip(index, strides)).",
    ],
)
def gather(storage: list[int], shape: Ints, strides: Ints, offset: int) -> list[int]:
    return [
        storage[offset + sum(i * s for i, s in zip(index, strides, strict=True))]
        for index in itertools.product(*map(range, shape))
    ]


def _check_windows(attempt: Attempt) -> None:
    rng = attempt.rng
    cases: list[Ints] = [(6, 3, 1, 1), (8, 2, 2, 1), (8, 3, 2, 1), (4, 4, 3, 1), (6, 3, 1, 2)]
    cases += [(*_ints(rng, 6, 14, 1), *_ints(rng, 1, 4, 3)) for _ in range(12)]
    for length, size, step, stride in cases:
        base = ok.tensor(rng.permutation(90)[: 2 + length * stride])
        x = base[2::stride]
        note = "x is a view too: its neighbours are not adjacent in memory." if stride > 1 else ""
        result = attempt.compare(x, size, step, note=note)
        attempt.require(result.storage is x.storage, "the values are right, but they are a copy.")


@exercise(
    "Sliding windows without a copy",
    _check_windows,
    hints=[
        "The result has two axes: which window, and where in it. How far does one step along each "
        "move, counted in elements of x?",
        "There are (len(x) - size) // step + 1 windows. One element of x is x.strides[0] slots.",
    ],
)
def windows(x: ok.Tensor, size: int, step: int) -> ok.Tensor:
    (length,), (stride,) = x.shape, x.strides
    return x.as_strided(((length - size) // step + 1, size), (step * stride, stride))


def _check_flattens(attempt: Attempt) -> None:
    rng = attempt.rng
    cases: list[tuple[Ints, Ints, str]] = [
        ((2, 3), (3, 1), ""),
        ((3, 2), (1, 3), "There are no gaps, but reading order is not memory order."),
        ((2, 3), (4, 1), "A gap after each row makes the steps uneven."),
        ((2, 3), (6, 2), "It is not contiguous, yet every step in reading order is 2."),
        ((2, 1, 3), (3, 50, 1), "An axis of length 1 is never stepped along."),
        ((2, 3), (0, 0), "A stride of 0 is a stride like any other."),
        ((2, 4, 3), (13, 3, 1), "Every pair of neighbouring axes has to merge."),
        ((), (), "One element can always be viewed as shape (1,)."),
    ]
    for rank in (1, 2, 3, 4) * 8:
        shape, step = _ints(rng, 1, 4, rank), int(rng.integers(1, 4))
        strides = [step * math.prod(shape[axis + 1 :]) for axis in range(rank)]
        strides[rng.integers(rank)] += int(rng.integers(3))
        cases.append((shape, tuple(strides), ""))
    for lens, steps, note in cases:
        attempt.compare(lens, steps, note=note)


@exercise(
    "Predict whether view(-1) works",
    _check_flattens,
    hints=[
        "Two neighbouring axes merge when outer stride == inner stride * inner length.",
        "Drop the axes of length 1 first. Then every neighbouring pair must merge; the innermost "
        "stride can be anything.",
    ],
)
def flattens(shape: Ints, strides: Ints) -> bool:
    axes = [(n, s) for n, s in zip(shape, strides, strict=True) if n != 1]
    return all(outer == n * inner for (_, outer), (n, inner) in itertools.pairwise(axes))


def _check_needs_int64(attempt: Attempt) -> None:
    rng, most = attempt.rng, 2**31 - 1
    cases: list[tuple[Ints, Ints, int, str]] = [
        ((3, 4), (4, 1), 0, ""),
        ((3, 2), (2**30, 1), 0, "Few elements can lie far apart."),
        ((2, 2), (2**30, 1), 0, "The last index along an axis is its length minus 1."),
        ((2,), (1,), most - 1, "The highest slot is 2**31 - 1 exactly, which fits."),
        ((2,), (1,), most, "The offset counts too."),
        ((2**20, 2**20), (0, 1), 0, "Many elements can share few slots."),
        ((2, 2), (-8, 8), most - 4, "With a negative stride, index 0 is the highest on its axis."),
        ((2,), (-8,), most - 4, "A negative stride only ever moves down from the offset."),
        ((0, 9), (1, 2**30), 0, "An empty tensor reaches no slot at all."),
    ]
    for rank in (1, 2, 3) * 8:
        shape = _ints(rng, 1, 5, rank)
        cases.append((shape, _ints(rng, 0, 2**30 // rank, rank), int(rng.integers(2**30)), ""))
    for lens, steps, offset, note in cases:
        attempt.compare(lens, steps, offset, note=note)


@exercise(
    "When is a 32-bit index too small?",
    _check_needs_int64,
    hints=[
        "Find the highest slot without visiting every element: each axis can be chosen by itself.",
        "An axis adds (length - 1) * stride at most, or nothing if its stride is negative.",
    ],
)
def needs_int64(shape: Ints, strides: Ints, offset: int) -> bool:
    highest = offset + sum((n - 1) * max(s, 0) for n, s in zip(shape, strides, strict=True))
    return 0 not in shape and highest > 2**31 - 1
