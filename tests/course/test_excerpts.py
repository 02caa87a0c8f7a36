"""`course.source` shows the right lines, also to a lesson copied before they moved."""

import ast

import pytest
from lesson_cells import syntax_trees

import opkit as ok
from opkit import course
from opkit.course import excerpts, notebooks
from opkit.course.exercises import numbers

TWICE = "def twice(x):\n    return 2 * x"


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Writes files into a folder that `source` takes for opkit's."""
    monkeypatch.setattr(excerpts, "_PACKAGE", tmp_path.resolve())

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text, encoding="utf-8")

    return write


def test_an_excerpt_is_the_lines_that_its_heading_names():
    for excerpt in (
        course.source(ok.TensorDescriptor.element_space, decorators=False),
        course.source(ok.TensorDescriptor.offset, "for ", "return"),
        course.source(ok.Tensor.shape),
        course.source("backends/cpu/loop.h"),
    ):
        name, line = excerpt.heading.split(":")
        file = excerpts._PACKAGE.parent / name
        written = file.read_text(encoding="utf-8").splitlines()[int(line) - 1 :]
        shown = excerpt.code.splitlines()
        assert list(map(str.strip, shown)) == list(map(str.strip, written[: len(shown)]))


@pytest.mark.parametrize(
    ("files", "shown"),
    [
        ({"old/a.py": TWICE, "new/a.py": TWICE}, "old/a.py:1"),
        ({"new/a.py": TWICE, "new/b.py": TWICE}, "new/a.py:1"),
        ({"new/a.py": "", "new/b.py": "\n" + TWICE, "new/c.h": TWICE}, "new/b.py:2"),
        ({"old/a.py": "def twice(x): ...", "new/b.py": TWICE}, "new/b.py:1"),
    ],
)
def test_lines_that_have_moved_are_found(package, files, shown):
    package(files)
    excerpt = course.source("old/a.py", "def twice(", "return")
    assert (excerpt.heading, excerpt.code) == (f"opkit/{shown}", TWICE)


@pytest.mark.parametrize(
    "files",
    [{}, {"old/a.py": "return\ndef twice(x): ..."}, {"new/b.py": TWICE, "new/c.py": TWICE}],
)
def test_lines_that_are_gone_or_ambiguous_give_a_note_and_no_error(package, files):
    package(files)
    excerpt = course.source("old/a.py", "def twice(", "return")
    assert "no excerpt that starts at 'def twice('" in excerpt.code
    assert excerpt._repr_markdown_().startswith("```text\n# old/a.py\n")


@pytest.mark.parametrize("number", numbers())
def test_a_lesson_names_the_files_where_its_excerpts_are_now(number):
    trees = syntax_trees(notebooks.find(str(number)))
    for call in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(call, ast.Call) and ast.unparse(call).startswith("course.source('"):
            excerpt = eval(ast.unparse(call), {"course": course})
            assert excerpt.heading.startswith(f"opkit/{call.args[0].value}:")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["../pyproject.toml"], "has no file"),
        (["../pyproject.toml", "[project]"], "has no file"),
        (["core/nothing.py"], "has no file"),
        ([len], "no Python source"),
        ([ok.tensor, "no such text"], "no line"),
    ],
)
def test_bad_requests_are_explained(arguments, words):
    with pytest.raises(ok.OpkitError, match=words):
        course.source(*arguments)
