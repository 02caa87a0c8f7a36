"""How answers are compared, and what a learner is told."""

import sys

import numpy as np
import pytest

import opkit as ok
from opkit import course
from opkit.course.checking import Attempt, Wrong


def complaint(found, wanted):
    try:
        Attempt("f", None, None, seed=0).expect(found, wanted)
    except Wrong as wrong:
        return str(wrong)
    return None


@pytest.mark.parametrize(
    ("found", "wanted", "words"),
    [
        (np.zeros(3, np.int32), ok.tensor([1.0, 2.0]), "of type Tensor"),
        (ok.tensor([0, 0, 0]), ok.tensor([1.0, 2.0]), "has shape (3,)"),
        (ok.tensor([0, 0]), ok.tensor([1.0, 2.0]), "has dtype int64"),
        (ok.empty(2, device="meta"), ok.tensor([1.0, 2.0]), "has device meta"),
        (ok.tensor([1.0, 3.0]), ok.tensor([1.0, 2.0]), "[1]: found 3.0, expected 2.0"),
        (ok.tensor([np.nan]), ok.tensor([1.0]), "found nan"),
        (ok.tensor(2**62), ok.tensor(2**62 + 1), "differs"),
        (None, 3, "`return` missing"),
        (1, True, "should be a bool"),
        (2.0, 2, "should be an int"),
        ((1, 2), (1, 2, 3), "is (1, 2), but should be (1, 2, 3)"),
        ([0] * 20, [0] * 19 + [1], "[19] is 0"),
        ({"a": 1}, {"a": 2}, "['a'] is 1"),
        ({"b": 1}, {"a": 1}, "has the keys ['b']"),
        (object(), "text", "<object object>"),
    ],
)
def test_the_first_difference_is_named(found, wanted, words):
    assert words in complaint(found, wanted)


@pytest.mark.parametrize(
    ("found", "wanted"),
    [
        ([np.int64(1), 2], (1, 2)),
        (np.True_, True),
        (1, 1.0),
        (0.1 + 0.2, 0.3),
        (ok.tensor([np.nan, np.inf], "bfloat16"), ok.tensor([np.nan, np.inf], "bfloat16")),
    ],
)
def test_harmless_differences_pass(found, wanted):
    assert complaint(found, wanted) is None


def test_an_expected_error_must_come():
    attempt = Attempt("f", None, None, seed=0)
    attempt.expect_error(ZeroDivisionError, lambda: 1 // 0, "it divides by 0.")
    with pytest.raises(Wrong, match="should raise ZeroDivisionError: it divides"):
        attempt.expect_error(ZeroDivisionError, lambda: 0, "it divides by 0.")


def test_an_exception_is_reported_with_the_call_and_the_learners_line():
    def flattens(shape, strides):
        return strides[7] == 1

    message = course.Lesson(1).check(flattens).message
    assert message.startswith("In flattens((2, 3), (3, 1)),\nit raised IndexError")
    assert message.endswith("at this line: return strides[7] == 1")


def raising(error):
    def flattens(*args):
        raise error

    return flattens


def test_only_a_stub_counts_as_unsolved_and_only_an_interrupt_escapes():
    lesson = course.Lesson(1)
    assert lesson.check(raising(NotImplementedError)).status == "not solved yet"
    assert lesson.check(raising(ok.UnsupportedError("no kernel"))).status == "not right yet"
    assert lesson.check(lambda *args: sys.exit(), "flattens").status == "not right yet"
    with pytest.raises(KeyboardInterrupt):
        lesson.check(raising(KeyboardInterrupt))


def test_a_hint_leads_to_the_next_and_then_to_the_solution(capsys):
    course.lesson(1).hint("gather")
    course.lesson(1).hint("gather", 2)
    assert capsys.readouterr().out.splitlines()[1::2] == [
        "For more: lesson.hint('gather', 2)",
        "For more: lesson.solution('gather')",
    ]


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (lambda: course.lesson(99), "no lesson 99"),
        (lambda: course.lesson("1"), "no lesson '1'"),
        (lambda: course.lesson(1).hint("gahter"), "Did you mean 'gather'"),
        (lambda: course.lesson(1).hint("gather", 0), "hints 1 to 2"),
        (lambda: course.lesson(1).check("gather"), "function itself"),
    ],
)
def test_bad_requests_are_explained(action, words):
    with pytest.raises(ok.OpkitError, match=words):
        action()


def test_refused_prints_only_the_kind_it_expects(capsys):
    with course.refused():
        ok.tensor([1, 2]).view(3)
    with course.refused():
        pass
    first, *_, last = capsys.readouterr().out.splitlines()
    assert first.startswith("ShapeError: aten::view")
    assert last == "Nothing was refused."
    with pytest.raises(KeyError), course.refused():
        raise KeyError
