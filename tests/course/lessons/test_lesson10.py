"""Lesson 10's checks accept other right answers, and say what is wrong with plausible ones."""

import numpy as np
import pytest

import opkit as ok
from opkit import course


def to_host(value):
    if isinstance(value, ok.Tensor):
        return value.to("cpu")
    return "cpu" if value == "npu" else value


def fallback(written, returns_it=True):
    def kernel(op, keys, stack):
        result = op.redispatch(ok.KeySet.of("CPU"), [to_host(value) for value in stack])
        for place in written(op.schema.arguments):
            stack[place].copy_(result)
            if returns_it:
                return stack[place]
        return result.to("npu")

    return kernel


def marked(arguments):
    return [place for place, argument in enumerate(arguments) if argument.type.is_written]


def new(shape):
    return ok.tensor(np.zeros(shape, np.float32), device="npu")


def in_order(x):
    return x if x.is_contiguous() and x.offset == 0 else new(x.shape).copy_(x)


def porting(left=in_order, right=in_order, checks=True):
    def kernel(a, b, chip_mm):
        if checks and a.shape[1] != b.shape[0]:
            raise ValueError
        result = new((a.shape[0], b.shape[1]))
        chip_mm(*(x.storage.buffer for x in (left(a), right(b), result)), *a.shape, b.shape[1])
        return result

    return kernel


RIGHT = [
    ("npu_fallback", fallback(marked)),
    ("npu_fallback", ok.cpu_fallback),
    ("mm_on_npu", porting()),
    ("mm_on_npu", porting(*[lambda x: x.clone(memory_format="contiguous")] * 2)),
]

WRONG = [
    ("npu_fallback", fallback(lambda arguments: []), "a.sub_(b),\na, afterwards,"),
    ("npu_fallback", fallback(lambda arguments: marked(arguments[:1])), "wherever it is"),
    ("npu_fallback", fallback(marked, returns_it=False), "the written argument itself"),
    ("npu_fallback", lambda op, keys, stack: op(*stack[:2]), "called itself again"),
    ("mm_on_npu", porting(left=lambda x: x), "transposed view"),
    ("mm_on_npu", porting(right=lambda x: x), "transposed view"),
    ("mm_on_npu", porting(left=lambda x: x.contiguous()), "have an offset"),
    ("mm_on_npu", porting(checks=False), "should raise ValueError"),
    ("mm_on_npu", lambda a, b, chip_mm: a @ b, "leave the arithmetic to chip_mm"),
    ("mm_on_npu", lambda a, b, chip_mm: chip_mm(a, b, a, 2, 3, 4), "x.storage.buffer"),
]


@pytest.mark.parametrize(("name", "answer"), RIGHT)
def test_another_right_answer_is_accepted(name, answer):
    verdict = course.Lesson(10).check(answer, name)
    assert verdict, verdict


@pytest.mark.parametrize(("name", "answer", "complaint"), WRONG)
def test_a_plausible_wrong_answer_is_rejected(name, answer, complaint):
    verdict = course.Lesson(10).check(answer, name)
    assert verdict.status == "not right yet"
    assert complaint in verdict.message
    assert dir(ok.ops.exercise) == []  # a check that fails leaves nothing registered
