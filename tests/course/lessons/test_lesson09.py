"""Lesson 09's checks accept other right answers, and say what is wrong with plausible ones."""

import numpy as np
import pytest

import opkit as ok
from opkit import course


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


def metering(is_new, size=lambda x: x.descriptor.nbytes, most=None):
    def answer(function):
        sizes = []

        class Mode(ok.DispatchMode):
            def dispatch(self, op, args, kwargs):
                result = op(*args, **kwargs)
                results = result if isinstance(result, tuple) else [result]
                sizes.extend(size(x) for x in results[:most] if is_new(op, args, x))
                return result

        with Mode():
            function()
        return sum(sizes)

    return answer


def own_storage(op, args, x):
    return all(x.storage is not getattr(value, "storage", None) for value in args)


RIGHT = [
    ("first_nan", watching(has_nan)),
    ("new_bytes", metering(own_storage)),
]

WRONG = [
    ("first_nan", watching(has_nan, pick=-1), "should be 'aten::log'"),
    ("first_nan", watching(lambda x: not np.isfinite(x.numpy()).all()), "not a NaN"),
    ("first_nan", watching(lambda x: np.isnan(x.numpy()).all()), "One NaN"),
    ("first_nan", watching(has_nan, name=lambda op: op.schema.name), "'aten::mul.Tensor'"),
    ("new_bytes", metering(lambda op, args, x: True), "A view shares"),
    ("new_bytes", metering(lambda op, args, x: op.name != "aten::t"), "in-place operator"),
    ("new_bytes", metering(own_storage, most=1), "two tensors"),
    ("new_bytes", metering(own_storage, lambda x: 4 * x.descriptor.numel), "int64 indices"),
    ("new_bytes", metering(own_storage, lambda x: x.numpy().nbytes), "on meta"),
]


@pytest.mark.parametrize(("name", "answer"), RIGHT)
def test_another_right_answer_is_accepted(name, answer):
    verdict = course.Lesson(9).check(answer, name)
    assert verdict, verdict


@pytest.mark.parametrize(("name", "answer", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, answer, complaint):
    verdict = course.Lesson(9).check(answer, name)
    assert verdict.status == "not right yet"
    assert complaint in verdict.message
    assert dir(ok.ops.exercise) == []  # a check that fails leaves nothing registered
