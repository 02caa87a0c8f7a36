"""A verdict is always shown, and what was solved stays solved."""

import shutil

import learners
import pytest
from learners import lesson_file, verdict
from nbformat.v4 import new_code_cell

import opkit as ok
from opkit import course
from opkit.course import notebooks
from opkit.course.exercises import exercises_of, numbers

FLATTENS = exercises_of(1)["flattens"].solution


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copy(lesson_file(1), tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def saved(file, *verdicts, code=""):
    return learners.write(file, new_code_cell(code, outputs=[verdict(*each) for each in verdicts]))


@pytest.mark.filterwarnings("ignore:Proactor event loop")  # pyzmq says so on Windows
def test_a_notebook_shows_a_verdict_once_wherever_the_check_stands(tmp_path):
    start = "from opkit import course\nlesson = course.lesson(1)\ndef gather(x): ..."
    cells = ["lesson.check(gather)", "lesson.check(gather)\nx = 1", "v = lesson.check(gather)", "v"]
    file = learners.write(tmp_path / "mine.ipynb", start, *cells)
    notebooks.refresh(file)
    for cell in learners.read(file).cells[1:]:
        (output,) = cell.outputs
        assert output.data["text/plain"].startswith("Exercise gather: not right yet.")


def test_solved_outlasts_a_restart_and_a_wrong_answer(folder):
    course.Lesson(1).check(FLATTENS)
    restarted = course.Lesson(1)
    assert "1 of 4 solved" in repr(restarted) and "[x] flattens" in repr(restarted)
    restarted.check(lambda shape, strides: None, "flattens")
    restarted.check(lambda x: None, "gather")
    assert "[x] flattens" in repr(restarted) and "latest answer is not right" in repr(restarted)
    assert "[?] gather" in repr(restarted)
    assert course.progress().statuses[1]["flattens"] == "solved"


def test_a_notebook_in_a_subfolder_counts(folder, monkeypatch):
    (folder / "scratch").mkdir()
    monkeypatch.chdir(folder / "scratch")
    course.Lesson(1).check(FLATTENS)
    assert course.progress(folder).statuses[1]["flattens"] == "solved"


def test_outside_a_course_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lesson = course.Lesson(1)
    assert lesson.check(FLATTENS) and "1 of 4 solved" in repr(lesson)
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(ok.InvalidValueError, match="holds no lessons"):
        course.progress()


def test_clean_copies_and_stray_notebooks_take_nothing_away(folder):
    saved(folder / "Untitled.ipynb", ("gather",), ("flattens", "not right yet"))
    shutil.copy(lesson_file(1), folder / "01_z_clean_copy.ipynb")
    (folder / "02_empty.ipynb").touch()
    (folder / "solved.txt").write_bytes(b"\xff\x00 99 nothing\r\n01 windows\r\n")
    found = course.progress()
    assert found.statuses[1]["flattens"] == "not right yet"
    assert "In all: 2 of " in repr(found) and "'02_empty.ipynb' is not a readable" in repr(found)
    assert "2 of 4 solved" in repr(course.Lesson(1))


def test_an_exercise_is_found_under_its_old_number(folder):
    old = course.Lesson(12)
    assert old.check(exercises_of(19)["visits"].solution)
    assert "(in lesson 19)" in repr(old) and course.progress().statuses[19]["visits"] == "solved"


@pytest.mark.parametrize(("old", "new", "other"), [(9, 13, 16), (11, 16, 13)])
def test_the_old_number_decides_between_namesakes(folder, old, new, other):
    assert course.Lesson(old).solution("row_sums") == course.Lesson(new).solution("row_sums")
    saved(folder / "mine.ipynb", ("row_sums",), code=f"lesson = course.lesson({old})")
    statuses = course.progress().statuses
    assert (statuses[new]["row_sums"], statuses[other]["row_sums"]) == ("solved", "not solved yet")


def test_no_further_name_is_used_twice():
    names = [name for number in numbers() for name in exercises_of(number)]
    assert {name for name in names if names.count(name) > 1} == {"row_sums", "pack"}
