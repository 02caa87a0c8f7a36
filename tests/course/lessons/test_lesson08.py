"""Lesson 08's checks accept other right answers, and say what is wrong with plausible ones."""

import numpy as np
import pytest

import opkit as ok
from opkit import course


def policy(cast, onward=lambda keys: keys.below("AutocastCPU"), kinds=("float16", "bfloat16")):
    def kernel(op, keys, stack):
        stack = [cast(x) if str(getattr(x, "dtype", "")) in kinds else x for x in stack]
        return op.redispatch(onward(keys), stack)

    return kernel


def widen(x):
    return ok.ops.aten._to_copy(x, dtype="float32")


def variance(y):
    return (y.t() @ y).sum() / y.shape[0] - y.mean() * y.mean()


def centred(x, w):
    y = widen(x @ w)
    return ((y - y.mean()) ** 2).mean()


def switched_off(y):
    with ok.autocast(enabled=False):
        return widen(variance(y))


def all_in_float32(x, w):
    with ok.autocast(enabled=False):
        return variance(x @ w)


def scaling(scales, is_good=lambda g: np.isfinite(g).all(), undo=True):
    def answer(loss_of, w):
        for scale in scales:
            w.grad = None
            (loss_of(w) * scale).backward()
            if is_good(w.grad.numpy()):
                break
        return w.grad / scale if undo else w.grad

    return answer


SCALES = [2.0**power for power in range(40, -1, -1)]


RIGHT = [
    ("in_float32", policy(widen)),
    ("output_variance", centred),
    ("output_variance", lambda x, w: switched_off(widen(x @ w))),
    ("scaled_gradient", scaling(SCALES)),
]

WRONG = [
    ("in_float32", policy(widen, kinds=("bfloat16",)), "each 16-bit float"),
    ("in_float32", policy(widen, kinds=("bfloat16", "float16", "float64")), "nothing else"),
    ("in_float32", policy(widen, lambda keys: keys), "called itself again"),
    ("in_float32", policy(widen, lambda keys: ok.KeySet.of("CPU")), "not recorded"),
    ("in_float32", policy(lambda x: widen(x.detach())), "not recorded"),
    ("in_float32", policy(lambda x: widen(x.detach()).requires_grad_()), "x.grad"),
    ("output_variance", lambda x, w: variance(x @ w), "has dtype bfloat16"),
    ("output_variance", lambda x, w: variance(widen(x @ w)), "does not switch autocast off"),
    ("output_variance", lambda x, w: switched_off(x @ w), "does not cast a tensor up"),
    ("output_variance", all_in_float32, "should stay under autocast"),
    ("scaled_gradient", scaling(SCALES, undo=False), "divide the gradient"),
    ("scaled_gradient", scaling(SCALES[::-1]), "Scale the loss"),
    ("scaled_gradient", scaling([2.0**16]), "halve the scale"),
    ("scaled_gradient", scaling(SCALES[24:]), "start from the largest"),
    ("scaled_gradient", scaling(SCALES, lambda g: np.isfinite(g).any()), "found inf"),
]


@pytest.mark.parametrize(("name", "answer"), RIGHT)
def test_another_right_answer_is_accepted(name, answer):
    verdict = course.Lesson(8).check(answer, name)
    assert verdict, verdict


@pytest.mark.parametrize(("name", "answer", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, answer, complaint):
    verdict = course.Lesson(8).check(answer, name)
    assert verdict.status == "not right yet"
    assert complaint in verdict.message
    assert dir(ok.ops.exercise) == []  # a check that fails leaves nothing registered
