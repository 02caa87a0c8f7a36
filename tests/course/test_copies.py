"""`opkit lab --update` replaces the course's own cells, and never a learner's."""

import json
import os

import nbformat
import pytest

from opkit.cli import main
from opkit.course import copies, notebooks

NAME = "01_lesson.ipynb"


def cell(text, *, was=None, id=None):
    """A cell of the course; one that the learner has edited from `was`; or one of their own."""
    return nbformat.v4.new_code_cell(text, id=id or notebooks.cell_id(was or text, 1))


def write(file, cells):
    file.parent.mkdir(exist_ok=True)
    nbformat.write(nbformat.v4.new_notebook(cells=cells), file)


@pytest.fixture
def copy(tmp_path, monkeypatch):
    write(
        tmp_path / "course" / NAME, [*map(cell, ["setup", "new demo", "stub", "new stub", "end"])]
    )
    monkeypatch.setattr(notebooks, "folder", lambda: tmp_path / "course")
    return tmp_path / "mine" / NAME


def lab(copy, *options):
    return main(["lab", str(copy.parent), "--copy-only", *options])


def test_answers_and_notes_stay_where_they_were(copy, capsys):
    theirs = [cell("é note", id="a"), cell("answer", was="stub"), cell("another", was="old stub")]
    theirs[1].outputs = [nbformat.v4.new_output("stream", text="Exercise stub: solved.")]
    write(copy, [cell("setup"), cell("old demo"), *theirs, cell("end")])
    before = copy.read_bytes()
    assert lab(copy) == 0
    assert "--update" in capsys.readouterr().out
    assert copy.read_bytes() == before

    assert lab(copy, "--update") == 0
    updated = nbformat.read(copy, as_version=4)
    nbformat.validate(updated)
    wanted = ["setup", "new demo", "é note", "answer", "new stub", "another", "end"]
    assert [each.source for each in updated.cells] == wanted
    assert [each for each in updated.cells if each in theirs] == theirs
    assert (copy.parent / copies.BACKUPS / NAME).read_bytes() == before

    after = copy.read_bytes()
    assert lab(copy, "--update") == 0
    assert copy.read_bytes() == after
    assert len(list(copy.parent.rglob("*.ipynb*"))) == 2


def test_a_cell_that_the_learner_moved_is_not_doubled(copy):
    write(copy, [cell("answer", was="stub"), *map(cell, ["setup", "old demo", "new stub", "end"])])
    lab(copy, "--update")
    found = [each.source for each in nbformat.read(copy, as_version=4).cells]
    assert sorted(found) == ["answer", "end", "new demo", "new stub", "setup"]


def test_a_second_update_keeps_the_first_backup(copy):
    versions = set()
    for demo in ("old demo", "older demo"):
        write(copy, [cell(demo)])
        versions.add(copy.read_bytes())
        lab(copy, "--update")
    assert {file.read_bytes() for file in (copy.parent / copies.BACKUPS).iterdir()} == versions


def test_without_a_backup_nothing_is_changed(copy, capsys):
    write(copy, [cell("old demo")])
    before = copy.read_bytes()
    (copy.parent / copies.BACKUPS).touch()
    assert lab(copy, "--update") == 1
    assert f"cannot update {copy}" in capsys.readouterr().err
    assert copy.read_bytes() == before


def test_a_lesson_as_windows_saves_it_is_updated(copy):
    write(copy, [cell("old demo"), cell("é note", id="a")])
    copy.write_text(copy.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert lab(copy, "--update") == 0
    found = [each.source for each in nbformat.read(copy, as_version=4).cells]
    assert "é note" in found and "new demo" in found and "old demo" not in found


@pytest.mark.skipif(os.name != "nt", reason="only Windows locks a file that is open")
def test_a_lesson_that_another_program_holds_stays(copy, capsys):
    write(copy, [cell("old demo")])
    with copy.open("rb") as held:
        assert lab(copy, "--update") == 1 and "close it there" in capsys.readouterr().err
        assert held.read() == copy.read_bytes()
    assert {file.name for file in copy.parent.iterdir()} == {NAME, copies.BACKUPS}


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"cells": [1]}', json.dumps({"cells": [{"source": "old demo"}]})]
)
def test_a_file_with_no_cell_of_the_course_is_left_alone(copy, text):
    copy.parent.mkdir()
    copy.write_text(text, encoding="utf-8")
    assert lab(copy, "--update") == 0
    assert copy.read_text(encoding="utf-8") == text
