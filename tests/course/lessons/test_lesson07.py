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


def policy(cast, onward=lambda keys: keys.below("AutocastCPU"), kinds=("float16", "bfloat16")):
    def kernel(op, keys, stack):
        stack = [cast(x) if str(getattr(x, "dtype", "")) in kinds else x for x in stack]
        return op.redispatch(onward(keys), stack)

    return kernel


def widen(x):
    return ok.ops.aten._to_copy(x, dtype="float32")


def watching(is_bad, pick=0, name=lambda op: op.name):
    def answer(function):
        names = []

        class Mode(ok.DispatchMode):
            def dispatch(self, op, args, kwargs):
                result = super().dispatch(op, args, kwargs)
                names.extend([name(op)] * bool(is_bad(result)))
                return result

        with Mode():
            function()
        return names[pick] if names else None

    return answer


def has_nan(x):
    return x.isnan().sum().item()


RIGHT = [
    ("sum_to", in_one_sum),
    ("hypot_gradient", formulas(x=along_x, y=lambda grad, x, y: along_x(grad, y, x))),
    ("in_float32", policy(widen)),
    ("first_nan", watching(has_nan)),
]

WRONG = [
    ("sum_to", lambda grad, shape: grad.sum(axis=1), "summed, and kept"),
    ("sum_to", lambda grad, shape: grad.sum(axis=1).reshape(shape), "at the front"),
    ("sum_to", only_longer_axes, "broadcasts to 0"),
    ("hypot_gradient", formulas(x=along_x), "no gradient formula for 'y'"),
    ("hypot_gradient", formulas(x=along_x, y=along_x), "gradient for y"),
    ("hypot_gradient", formulas(x=lambda x, result: x / result, y=along_x), "not always 1"),
    ("in_float32", policy(widen, kinds=("bfloat16",)), "each 16-bit float"),
    ("in_float32", policy(widen, kinds=("bfloat16", "float16", "float64")), "nothing else"),
    ("in_float32", policy(widen, lambda keys: keys), "called itself again"),
    ("in_float32", policy(widen, lambda keys: ok.KeySet.of("CPU")), "not recorded"),
    ("in_float32", policy(lambda x: widen(x.detach())), "not recorded"),
    ("in_float32", policy(lambda x: widen(x.detach()).requires_grad_()), "x.grad"),
    ("first_nan", watching(has_nan, pick=-1), "should be 'aten::log'"),
    ("first_nan", watching(lambda x: not np.isfinite(x.numpy()).all()), "not a NaN"),
    ("first_nan", watching(lambda x: np.isnan(x.numpy()).all()), "One NaN"),
    ("first_nan", watching(has_nan, name=lambda op: op.schema.name), "'aten::mul.Tensor'"),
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
