"""Lesson 21's checks accept other right answers, and say what is wrong with plausible ones."""

import itertools

import pytest

from opkit import course


def operands(steps):
    return [name for names in steps.values() for name in names]


def inputs(steps):
    return [name for name in operands(steps) if name not in steps]


def planner(order=lambda value: -value[0], inclusive=True, gaps=True):
    def place(values):
        offsets = {}
        for index in sorted(range(len(values)), key=lambda index: order(values[index])):
            nbytes, first, last = values[index]
            taken = [
                (at, at + values[other][0])
                for other, at in offsets.items()
                if max(first, values[other][1]) < min(last, values[other][2]) + inclusive
            ]
            starts = [0, *(end for _, end in taken)]
            free = [at for at in starts if all(at + nbytes <= a or b <= at for a, b in taken)]
            offsets[index] = min(free) if gaps else max(starts)
        return [offsets[index] for index in range(len(values))]

    return place


def end_to_end(values):
    return [0, *itertools.accumulate(nbytes for nbytes, _, _ in values)][:-1]


RIGHT = [
    ("fused_bytes", lambda steps, wanted: 4 * len({*inputs(steps), *wanted})),
    ("place", planner()),
    ("place", planner(order=lambda value: (-value[0], -value[1]))),
]

WRONG = [
    ("fused_bytes", lambda s, wanted: 4 * len(set(inputs(s))), "reads and writes"),
    ("fused_bytes", lambda s, wanted: len({*inputs(s), *wanted}), "4 bytes each"),
    ("fused_bytes", lambda s, wanted: 4 * (len(operands(s)) + len(s)), "stays in a register"),
    ("fused_bytes", lambda s, wanted: 4 * (len(inputs(s)) + len(wanted)), "read once"),
    ("fused_bytes", lambda s, wanted: 4 * (len(set(inputs(s))) + 1), "wanted value is written"),
    ("place", end_to_end, "are enough"),
    ("place", planner(inclusive=False), "both are live in step 1"),
    ("place", planner(order=lambda value: value[1]), "are enough"),
    ("place", planner(order=lambda value: value[0]), "are enough"),
    ("place", planner(gaps=False), "are enough"),
    ("place", lambda values: planner()(sorted(values, reverse=True)), "share bytes"),
    ("place", lambda values: [-value[0] for value in values], "from 0 up"),
]


@pytest.mark.parametrize(("name", "answer"), RIGHT)
def test_another_right_answer_is_accepted(name, answer):
    verdict = course.Lesson(21).check(answer, name)
    assert verdict, verdict


@pytest.mark.parametrize(("name", "answer", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, answer, complaint):
    verdict = course.Lesson(21).check(answer, name)
    assert verdict.status == "not right yet"
    assert complaint in verdict.message
