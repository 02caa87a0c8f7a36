"""Lessons stand on the public API, and `opkit.course` gives them what they need of it."""

import ast
import importlib
import subprocess
import sys

import pytest
from lesson_cells import syntax_trees

from opkit import course
from opkit.course import notebooks
from opkit.course.exercises import numbers

PUBLIC = ("", ".kernels", ".cpu", ".cuda", ".graph", ".graph.passes", ".testing", ".viz", ".course")
MODULES = {f"opkit{name}" for name in PUBLIC}


def imported(file):
    for tree in syntax_trees(file):
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from (prefix + alias.name for alias in node.names)


def is_public(path):
    module, _, name = path.rpartition(".")
    return path in MODULES or (
        module in MODULES and name in importlib.import_module(module).__all__
    )


@pytest.mark.parametrize("number", numbers())
def test_a_lesson_imports_only_public_names(number):
    ours = [path for path in imported(notebooks.find(str(number))) if path.startswith("opkit")]
    assert ours
    assert [path for path in ours if not is_public(path)] == []


def test_pictures_and_models_load_only_on_first_use():
    code = (
        "import sys; from opkit import course\n"
        "assert not {'opkit.viz', 'onnx'} & set(sys.modules)\n"
        "assert course.draw_banks({'a': [0]}).text.startswith('a: 1 turn')"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_misspelt_name_is_an_attribute_error():
    assert "draw_banks" in dir(course)
    with pytest.raises(AttributeError, match="draw_bank"):
        course.draw_bank  # noqa: B018
