"""What nbval cannot see in the saved lessons. It passes an unexecuted cell, for one."""

import builtins
import dis
import inspect
import re

import nbformat
import pytest

from opkit import course
from opkit.course import notebooks
from opkit.course.exercises import numbers

FILES = sorted(notebooks.folder().glob("*.ipynb"))
every_lesson = pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
EXEMPT = re.compile(r"(nbval|pytest.validate).(ignore.output|skip)", re.IGNORECASE)


def cells(file, kind):
    return [cell for cell in nbformat.read(file, as_version=4).cells if cell.cell_type == kind]


def globals_read(code):
    steps = list(dis.get_instructions(code))
    own = {step.argval for step in steps if step.opname == "STORE_NAME"}
    yield from {step.argval for step in steps if step.opname in ("LOAD_NAME", "LOAD_GLOBAL")} - own
    for inner in filter(inspect.iscode, code.co_consts):
        yield from globals_read(inner)


def test_each_set_of_exercises_has_one_notebook():
    assert all(re.fullmatch(r"\d\d_[a-z0-9_]+", file.stem) for file in FILES)
    assert [int(file.name[:2]) for file in FILES] == numbers()


@every_lesson
def test_every_code_cell_is_saved_executed_in_order(file):
    counts = [cell.execution_count for cell in cells(file, "code")]
    assert counts == list(range(1, len(counts) + 1))


def test_at_most_one_cell_in_twenty_is_exempt():
    code = [cell for file in FILES for cell in cells(file, "code")]
    exempt = [cell for cell in code if EXEMPT.search(f"{cell.source} {cell.metadata}")]
    assert len(exempt) * 20 <= len(code)


@every_lesson
def test_nothing_of_one_machine_or_run_is_saved(file):
    notebook = nbformat.read(file, as_version=4)
    nbformat.validate(notebook)
    assert set(notebook.metadata) == {"kernelspec", "language_info"}
    for cell in notebook.cells:
        assert set(cell.metadata) <= {"tags"}
        for output in cell.get("outputs", ()):
            assert output.get("name") != "stderr"
            text = output.get("text", "") + output.get("data", {}).get("text/plain", "")
            assert not re.search(r" at 0x|/(home|tmp|Users)/|site-packages", text)
            assert str(notebooks.folder().parent) not in text


@every_lesson
def test_every_exercise_is_set_and_saved_unsolved(file):
    outputs = str([cell.outputs for cell in cells(file, "code")])
    for name in course.Lesson(int(file.name[:2])).exercises:
        assert f"Exercise {name}: not solved yet." in outputs


@every_lesson
def test_a_solution_uses_only_names_that_its_notebook_has(file):
    lesson = course.Lesson(int(file.name[:2]))
    known = set(re.findall(r"\w+", " ".join(cell.source for cell in cells(file, "code"))))
    for name in lesson.exercises:
        code = compile(lesson.solution(name).code, name, "exec")
        assert set(globals_read(code)) <= {*known, *dir(builtins), "__name__"}


@every_lesson
def test_it_has_a_picture_and_stays_small(file):
    assert "image/png" in file.read_text(encoding="utf-8")
    assert file.stat().st_size < 1_000_000
