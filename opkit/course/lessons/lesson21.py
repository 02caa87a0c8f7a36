"""Compile a graph."""

import itertools

import numpy as np

from opkit.course.checking import Attempt
from opkit.course.exercises import exercise


def _check_fused_bytes(attempt: Attempt) -> None:
    chain = {"p": ["a"], "q": ["p"], "r": ["q"]}
    twice = {"p": ["a", "b"], "q": ["p", "a"], "r": ["q", "q"]}
    attempt.compare({"p": ["a", "b"]}, ["p"], note="Count reads and writes, at 4 bytes each.")
    attempt.compare(chain, ["r"], note="A value that only the loop needs stays in a register.")
    attempt.compare(twice, ["r"], note="An input is read once, however many steps use it.")
    attempt.compare(chain, ["p", "r"], note="A wanted value is written, but is not read back.")
    for _ in range(20):
        steps: dict[str, list[str]] = {}
        for name in "pqrst"[: attempt.rng.integers(2, 6)]:
            steps[name] = attempt.rng.choice([*"abcd", *steps], 2).tolist()
        read = {name for operands in steps.values() for name in operands}
        attempt.compare(steps, [s for s in steps if s not in read or attempt.rng.random() < 0.3])


@exercise(
    "What a fused loop moves",
    _check_fused_bytes,
    hints=[
        "The loop's inputs are the names that some step reads and no step makes.",
        "Collect the operands in a set, take away the steps' own names, and add the wanted ones.",
    ],
)
def fused_bytes(steps: dict[str, list[str]], wanted: list[str]) -> int:
    inputs = {name for operands in steps.values() for name in operands} - set(steps)
    return 4 * (len(inputs) + len(wanted))


def _lives(attempt: Attempt, count: int) -> list[tuple[int, int, int]]:
    sizes = attempt.rng.choice(np.arange(1, 40), count, replace=False).tolist()
    return [(n, step, step + int(attempt.rng.integers(1, 4))) for step, n in enumerate(sizes)]


def _arena(values: list[tuple[int, int, int]], offsets: list[int]) -> int:
    return max((at + value[0] for value, at in zip(values, offsets, strict=True)), default=0)


def _check_place(attempt: Attempt) -> None:
    cases = [
        [(8, 0, 1), (4, 1, 2)],  # one step reads the first and writes the second
        [(8, 0, 1), (4, 1, 2), (6, 2, 3)],
        [(2, 0, 1), (3, 1, 2), (9, 2, 3)],  # in order of time, 9 does not fit where 2 was
        [(9, 0, 1), (8, 1, 4), (5, 2, 3), (4, 3, 4)],  # the last two fill the first one's place
        [(9, 1, 2), (4, 0, 3)],  # one life within another
        [(4, 0, 1), (4, 1, 2), (4, 2, 3), (4, 3, 4)],
        [],
        *(_lives(attempt, count) for count in (4, 5, 5, 6, 6, 7, 7, 8, 8, 8)),
    ]
    for values in cases:
        offsets = attempt.call(list(values))
        attempt.require(
            isinstance(offsets, list | tuple)
            and len(offsets) == len(values)
            and all(isinstance(at, int | np.integer) and at >= 0 for at in offsets),
            "it should return a list with an offset, an int from 0 up, for each value.",
        )
        offsets = [int(at) for at in offsets]
        for (one, here), (other, there) in itertools.combinations(
            zip(values, offsets, strict=True), 2
        ):
            step = max(one[1], other[1])
            attempt.require(
                step > min(one[2], other[2]) or here + one[0] <= there or there + other[0] <= here,
                f"{one} at {here} and {other} at {there} share bytes, "
                f"and both are live in step {step}.",
            )
        found, enough = _arena(values, offsets), _arena(values, attempt.solution(values))
        attempt.require(
            found <= enough, f"the offsets {offsets} need {found} bytes, but {enough} are enough."
        )


@exercise(
    "Plan an arena",
    _check_place,
    hints=[
        "Two values clash if each one's first step is no later than the other's last.",
        "Start at offset 0. Go through the clashing values that are placed already, lowest first, "
        "and move to the end of each that is in the way.",
    ],
)
def place(values: list[tuple[int, int, int]]) -> list[int]:
    offsets: dict[int, int] = {}
    for index in sorted(range(len(values)), key=lambda index: -values[index][0]):
        nbytes, first, last = values[index]
        offset = 0
        for other in sorted(offsets, key=lambda other: offsets[other]):
            size, begins, ends = values[other]
            if begins <= last and first <= ends and offsets[other] < offset + nbytes:
                offset = max(offset, offsets[other] + size)
        offsets[index] = offset
    return [offsets[index] for index in range(len(values))]
