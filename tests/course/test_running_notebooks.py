"""Saving lessons, and how strict nbval is under the project's configuration."""

import re
import subprocess
import sys

import nbformat
import pytest
from nbval.plugin import get_sanitize_patterns

from opkit.course import notebooks

pytestmark = pytest.mark.slow


def write(file, *sources):
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), file)
    return file


def python(*arguments, cwd=None):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd)


def test_saving_is_repeatable_and_a_failure_loses_nothing(tmp_path):
    sources = ("print(6 * 7)", "print(6 * 7)", "import ipywidgets\nipywidgets.IntSlider(3)")
    first, second = (write(tmp_path / name, *sources) for name in ("a.ipynb", "b.ipynb"))
    failing = write(tmp_path / "c.ipynb", "1 / 0")
    before = failing.read_bytes()
    done = python("opkit.course", first, failing, second)
    assert done.returncode == 1
    assert "c.ipynb failed" in done.stderr
    assert failing.read_bytes() == before
    assert first.read_bytes() == second.read_bytes()
    saved = nbformat.read(first, as_version=4)
    assert saved.cells[1].outputs[0].text == "42\n"
    assert len({cell.id for cell in saved.cells}) == 3
    assert "model_id" not in first.read_text(encoding="utf-8")
    assert len(list(tmp_path.iterdir())) == 3


def test_lessons_are_found_by_number():
    assert notebooks.find("2") == notebooks.find("02") == notebooks.folder() / "02_layouts.ipynb"
    assert python("opkit.course", "99").returncode == 2


def test_a_changed_value_fails_nbval_in_text_and_in_a_picture(tmp_path, pytestconfig):
    text = notebooks.find("1").read_text(encoding="utf-8")
    for old, new in [("slot 9 holds 90,", "slot 9 holds 91,"), ("40@4 60@6", "40@4 60@7")]:
        assert old in text
        text = text.replace(old, new, 1)
    changed = tmp_path / "changed.ipynb"
    changed.write_text(text, encoding="utf-8")
    options = ("-c", pytestconfig.inipath, "-p", "no:cacheprovider", "--nbval-current-env")
    done = python("pytest", "--nbval", *options, changed, cwd=pytestconfig.rootpath)
    assert re.search(r"\b2 failed, \d+ passed", done.stdout), done.stdout


@pytest.mark.parametrize(
    ("one", "other", "masked"),
    [
        ("exp    1.5 ms", "exp  120.25 µs", True),
        ("at 11.0 GB/s, 2.0 times as fast", "at 9.5 GB/s, 13.1 times as fast", True),
        ("opkit/core/keys.py:12", "opkit/core/keys.py:345", True),
        ("(/a/b/mine.py:1)", r"(C:\c\mine.py:2)", True),
        ("opkit/core/keys.py:12", "opkit/dispatch/keys.py:12", False),
        ("/a/one.py", "/a/other.py", False),
        ("ok\nNot checked: larger sizes in it: (a call took a\n  second)", "ok", True),
        ("ok\nNot checked: the gradient", "ok", False),
        ("loss 0.25", "loss 0.26", False),
        ("1.5 slots", "2.5 slots", False),
        ("strides (4, 1)", "strides (1, 4)", False),
        ("fault on line 3", "fault on line 4", False),
    ],
)
def test_only_timings_paths_and_line_numbers_are_masked(one, other, masked, pytestconfig):
    masks = (pytestconfig.rootpath / "tests/nbval.cfg").read_text(encoding="utf-8")
    for pattern, replacement in get_sanitize_patterns(masks):
        one, other = (re.sub(pattern, replacement, text) for text in (one, other))
    assert (one == other) is masked
