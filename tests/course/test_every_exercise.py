"""What holds for every exercise of every lesson. Wrong answers are in `test_lessonNN.py`."""

from pathlib import Path

import pytest

from opkit import course
from opkit.course.exercises import numbers

EXERCISES = [(number, name) for number in numbers() for name in course.Lesson(number).exercises]
every_exercise = pytest.mark.parametrize(("number", "name"), EXERCISES)


@pytest.mark.parametrize("number", numbers())
def test_a_lesson_has_a_few_exercises_and_tests_each(number):
    names = course.Lesson(number).exercises
    assert 2 <= len(names) <= 5
    tests = (Path(__file__).parent / f"lessons/test_lesson{number:02}.py").read_text(
        encoding="utf-8"
    )
    assert [name for name in names if name not in tests] == []


@every_exercise
def test_the_solution_is_accepted_twice_over(number, name):
    lesson = course.Lesson(number)
    for _ in range(2):
        verdict = lesson.check(lesson.exercises[name].solution)
        assert verdict, verdict


@every_exercise
def test_no_answer_is_not_solved_yet(number, name):
    assert course.Lesson(number).check(..., name).status == "not solved yet"


@every_exercise
def test_nonsense_is_rejected_with_a_reason(number, name):
    for answer in (lambda *args, **kwargs: None, lambda *args, **kwargs: 1 // 0, 42):
        verdict = course.Lesson(number).check(answer, name)
        assert verdict.status == "not right yet"
        assert verdict.message


@every_exercise
def test_there_are_hints_and_a_solution_that_does_not_show_them(number, name):
    lesson = course.Lesson(number)
    assert lesson.exercises[name].hints
    assert lesson.solution(name).code.startswith((f"def {name}(", f"class {name}"))
