"""Lesson 07's checks accept other right answers, and say what is wrong with plausible ones."""

import numpy as np
import pytest

import opkit as ok
from opkit import course


def in_one_sum(grad, shape):
    padded = (1,) * (grad.ndim - len(shape)) + shape
    axes = tuple(axis for axis, length in enumerate(padded) if length != grad.shape[axis])
    return np.sum(grad, axis=axes).reshape(shape)


def only_longer_axes(grad, shape):
    return grad[:1] if 0 in grad.shape else in_one_sum(grad, shape)


def formulas(**grad):
    return lambda lib: ok.register_gradient(lib, "hypot", grad)


def along_x(grad, x, y):
    return grad * x / (x * x + y * y).sqrt()


def forwards(record, leaf):
    slopes = {leaf: 1}
    for name, edges in record:
        slopes[name] = sum(slopes.get(source, 0) * slope for source, slope in edges)
    return slopes[name]


def every_path(record, leaf):
    def slope_of(name):
        edges = dict(record).get(name, ())
        return 1.0 if name == leaf else sum(slope_of(source) * slope for source, slope in edges)

    return slope_of(record[-1][0])


def playing(order=reversed, kept=1, unreached=0.0):
    def answer(record, leaf):
        grads = {record[-1][0]: 1.0}
        for name, edges in order(record):
            for source, slope in edges:
                grads[source] = kept * grads.get(source, 0.0) + grads.get(name, unreached) * slope
        return grads.get(leaf, 0.0)

    return answer


RIGHT = [
    ("sum_to", in_one_sum),
    ("hypot_gradient", formulas(x=along_x, y=lambda grad, x, y: along_x(grad, y, x))),
    ("play_back", forwards),
]

WRONG = [
    ("sum_to", lambda grad, shape: grad.sum(axis=1), "summed, and kept"),
    ("sum_to", lambda grad, shape: grad.sum(axis=1).reshape(shape), "at the front"),
    ("sum_to", only_longer_axes, "broadcasts to 0"),
    ("hypot_gradient", formulas(x=along_x), "no gradient formula for 'y'"),
    ("hypot_gradient", formulas(x=along_x, y=along_x), "gradient for y"),
    ("hypot_gradient", formulas(x=lambda x, result: x / result, y=along_x), "not always 1"),
    ("play_back", playing(order=list), "slopes multiply"),
    ("play_back", playing(kept=0), "are added"),
    ("play_back", playing(unreached=1.0), "does not lead to the last"),
    ("play_back", every_path, "only once"),
]


@pytest.mark.parametrize(("name", "answer"), RIGHT)
def test_another_right_answer_is_accepted(name, answer):
    verdict = course.Lesson(7).check(answer, name)
    assert verdict, verdict


@pytest.mark.parametrize(("name", "answer", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, answer, complaint):
    verdict = course.Lesson(7).check(answer, name)
    assert verdict.status == "not right yet"
    assert complaint in verdict.message
    assert dir(ok.ops.exercise) == []  # a check that fails leaves nothing registered
