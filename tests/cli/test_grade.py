"""`opkit grade` on a class's folder."""

import csv
import shutil

import learners
import pytest
from learners import lesson_file, solution, verdict
from nbformat.v4 import new_code_cell

from opkit.cli import main
from opkit.course import grading

START = "import itertools\nfrom opkit import course\nlesson = course.lesson(1)"
RIGHT = solution(1, "flattens")


@pytest.mark.slow
def test_each_notebook_gets_its_row_from_a_fresh_run(tmp_path):
    folder = tmp_path / "class"
    forged = new_code_cell("print('Exercise windows: solved.')", outputs=[verdict("windows")])
    unchecked = RIGHT.rpartition("\n")[0]
    wrong = "def gather(x): ...\nlesson.check(gather)"
    magic = f"%matplotlib inline\n{START}\nopen('litter', 'w').close()"
    learners.write(folder / "a/01.ipynb", magic, "input()", unchecked, wrong, forged)
    learners.write(folder / "=crash é.ipynb", START, RIGHT, "import os\nos._exit(0)")
    learners.write(folder / "a/.ipynb_checkpoints/01.ipynb", START)
    (folder / "broken.ipynb").write_text("{", encoding="utf-8")
    shutil.copy(lesson_file(1), folder / "clean.ipynb")
    before = sorted(folder.rglob("*"))
    assert main(["grade", str(folder), "--out", str(tmp_path / "table.csv")]) == 0
    with (tmp_path / "table.csv").open(encoding="utf-8-sig", newline="") as table:
        columns = ("notebook", "solved", "out of", "right", "not right", "problem")
        rows = [[row[name] for name in columns] for row in csv.DictReader(table)]
    assert rows == [
        ["./=crash é.ipynb", "1", "4", "flattens", "", "Python died in code cell 3"],
        ["./a/01.ipynb", "1", "4", "flattens", "gather", "code cell 2 raised EOFError"],
        ["./broken.ipynb", "0", "0", "", "", "not a readable notebook"],
        ["./clean.ipynb", "0", "4", "", "", "not started"],
    ]
    assert sorted(folder.rglob("*")) == before


def test_a_notebook_that_hangs_is_stopped(tmp_path):
    file = learners.write(tmp_path / "01_hangs.ipynb", "import time\ntime.sleep(1000)")
    assert "stopped after 2 s" in grading.grade(file, 2).problem


def test_a_table_is_never_overwritten(tmp_path, capsys):
    assert main(["grade", str(tmp_path)]) == 1
    assert "not a folder with notebooks" in capsys.readouterr().err
    file = learners.write(tmp_path / "empty.ipynb")
    before = file.read_bytes()
    assert main(["grade", str(tmp_path), "--out", str(file)]) == 1
    assert file.read_bytes() == before
