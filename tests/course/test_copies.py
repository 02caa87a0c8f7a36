"""`opkit lab --update`, on course folders in format version 1."""

import itertools
import json
import os
import re
import shutil
from pathlib import Path

import learners
import nbformat
import pytest
from learners import lesson_file, read, solution, stub_of, verdict, version_1_folder
from nbformat.v4 import new_code_cell, new_markdown_cell

from opkit import course
from opkit.cli import main
from opkit.course import copies, grading, notebooks
from opkit.course.exercises import find
from opkit.course.records import BACKUPS

STRIDES = "01_lengths_strides_and_views.ipynb"


def lab(folder, *options):
    return main(["lab", str(folder), "--copy-only", *options])


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.ipynb")}


def sources(file):
    notebook = read(file)
    nbformat.validate(notebook)
    return [cell.source for cell in notebook.cells]


def edit(file, name, *cells, status="solved"):
    """Write the last of `cells` over an exercise's stub, and add the others above it."""
    notebook = read(file)
    stub = stub_of(notebook, name)
    stub.source, stub.outputs = cells[-1], [verdict(name, status)]
    place = notebook.cells.index(stub)
    notebook.cells[place:place] = [new_code_cell(text) for text in cells[:-1]]
    nbformat.write(notebook, file)


@pytest.fixture
def strides(tmp_path):
    return version_1_folder(tmp_path, STRIDES) / STRIDES


def test_every_answer_and_note_reaches_its_new_lesson(tmp_path, capsys):
    answers, notes = {}, []
    for file in version_1_folder(tmp_path).iterdir():
        notebook, number = read(file), int(file.name[:2])
        for name in re.findall(r"Exercise (\w+): not solved", file.read_text(encoding="utf-8")):
            stub = stub_of(notebook, name)
            stub.source, stub.outputs = f"# mine, {number}\n{stub.source}", [verdict(name)]
            note = new_markdown_cell(f"é, a note on {name} in {number}")
            notebook.cells.insert(notebook.cells.index(stub) + 1, note)
            answers[find(name, number)] = stub.source, note.source
        notes += [f"a thought in {number}", f"scratch({number})"]
        notebook.cells[5:5] = [new_markdown_cell(notes[-2]), new_code_cell(notes[-1])]
        nbformat.write(notebook, file)
    before = contents(tmp_path)
    assert len(answers) == 58

    assert lab(tmp_path) == 0
    assert "15 of the lessons" in capsys.readouterr().out and contents(tmp_path) == before
    assert lab(tmp_path, "--update") == 0
    assert "58 of your answers" in capsys.readouterr().out
    assert contents(tmp_path / BACKUPS) == before
    after = contents(tmp_path)
    assert sorted(after) == [lesson.name for lesson in notebooks.lessons()]
    texts = {name: sources(tmp_path / name) for name in after}
    statuses = course.progress(tmp_path).statuses
    for (number, name), (answer, note) in answers.items():
        found = texts[lesson_file(number).name]
        assert found[found.index(answer) + 1] == note
        assert stub_of(read(lesson_file(number)), name).source not in found
        assert statuses[number][name] == "solved"
    assert set(notes) <= set(itertools.chain(*texts.values()))

    assert lab(tmp_path, "--update") == 0
    assert "out of date" not in capsys.readouterr().out
    assert contents(tmp_path) == after and contents(tmp_path / BACKUPS) == before


def test_an_answer_takes_along_what_it_needs_and_still_passes(strides):
    notebook = read(strides)
    notebook.cells[1].source += "\nimport functools"
    notebook.cells.append(new_code_cell("a_name_that_nothing_has + 1"))
    nbformat.write(notebook, strides)
    helper = solution(1, "flattens").replace("def flattens", "def helper").rpartition("\n")[0]
    edit(strides, "flattens", helper, "flattens = functools.partial(helper)")
    lab(strides.parent, "--update")
    row = grading.grade(strides, 120)
    assert row.statuses[1, "flattens"] == "solved" and row.problem == ""


def test_of_two_answers_the_solved_one_prevails(strides):
    copy = shutil.copy(strides, strides.with_name("my copy.ipynb"))
    edit(copy, "flattens", "def flattens(): 'right'")
    edit(copy, "gather", "def gather(): 'wrong'", status="not right yet")
    edit(strides, "flattens", "def flattens(: 'wrong'", status="not right yet")
    edit(strides, "gather", "def gather(): 'right'")
    lab(strides.parent, "--update")
    for name in ("flattens", "gather"):
        first, last = [text for text in sources(strides) if text.startswith(f"def {name}(")]
        assert "wrong" in first and "right" in last


class Interrupted(BaseException):
    pass


def test_an_update_that_is_interrupted_is_finished_by_the_next(tmp_path, monkeypatch, capsys):
    lessons = [lesson_file(number) for number in (0, 1, 19)]
    monkeypatch.setattr(notebooks, "lessons", lambda: lessons)
    start = version_1_folder(version_1_folder(tmp_path / "start", STRIDES), "12_*")
    edit(start / STRIDES, "gather", "helper = 1", "def gather(): helper")
    edit(next(start.glob("12_*")), "visits", "scratch", "def visits(): ...")
    whole = shutil.copytree(start, tmp_path / "whole")
    lab(whole, "--update")

    def failing(step, left):
        def run(*args):
            if next(left) == 0:
                raise Interrupted
            return step(*args)

        return run

    for steps in itertools.count():
        folder, left = shutil.copytree(start, tmp_path / str(steps)), itertools.count(steps, -1)
        with monkeypatch.context() as patch:
            for name in ("rename", "replace"):
                patch.setattr(Path, name, failing(getattr(Path, name), left))
            try:
                copies.update(folder)
                break
            except Interrupted:
                capsys.readouterr()
        assert lab(folder) == 0 and "--update" in capsys.readouterr().out
        assert lab(folder, "--update") == 0
        assert contents(folder) == contents(whole) and contents(folder / BACKUPS) == contents(start)
    assert steps >= 7


def test_a_second_update_keeps_the_first_backup(tmp_path):
    versions = set()
    for answer in ("def gather(): 1", "def gather(): 2"):
        edit(version_1_folder(tmp_path, STRIDES) / STRIDES, "gather", answer)
        versions.add((tmp_path / STRIDES).read_bytes())
        lab(tmp_path, "--update")
    assert set(contents(tmp_path / BACKUPS).values()) == versions


def test_without_a_backup_nothing_is_changed(strides, capsys):
    before = contents(strides.parent)
    (strides.parent / BACKUPS).touch()
    assert lab(strides.parent, "--update") == 1
    assert "cannot update" in capsys.readouterr().err and contents(strides.parent) == before


@pytest.mark.parametrize("keeps_ids", [True, False])
def test_a_lesson_as_other_editors_save_it_is_updated(strides, keeps_ids):
    edit(strides, "gather", "def gather(): 'é'")
    notebook = json.loads(strides.read_bytes())
    for place, cell in enumerate(notebook["cells"]):
        cell["id"] = cell["id"] if keeps_ids else f"cell-{place}"
    text = json.dumps(notebook, indent=2, ensure_ascii=False)
    renamed = strides.rename(strides.with_name("01_mine.ipynb"))
    renamed.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert lab(strides.parent, "--update") == 0
    assert "def gather(): 'é'" in sources(strides) and not copies.outdated(strides.parent)


@pytest.mark.skipif(os.name != "nt", reason="only Windows locks a file that is open")
def test_a_lesson_that_another_program_holds_stays(strides, capsys):
    with strides.open("rb") as held:
        assert lab(strides.parent, "--update") == 1 and "close it there" in capsys.readouterr().err
        assert held.read() == strides.read_bytes()


def test_files_that_are_no_lessons_are_left_alone(strides):
    folder = strides.parent
    for number, text in enumerate(["", "{", "[]", '{"cells": [1]}', '{"cells": []}']):
        (folder / f"0{number}_other.ipynb").write_text(text, encoding="utf-8")
    learners.write(folder / "01_my_ideas.ipynb", "lesson = course.lesson(1)", "def gather(): ...")
    others = {name: data for name, data in contents(folder).items() if name != STRIDES}
    assert lab(folder, "--update") == 0
    assert others.items() <= contents(folder).items()
