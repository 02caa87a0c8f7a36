"""Rerunning the checks in learners' notebooks. Saved outputs are not trusted.

Each notebook runs in a process of its own, in an empty folder, so one that crashes or hangs costs
only its own row. That is no sandbox: the code has the rights of whoever runs it.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from IPython.core.interactiveshell import InteractiveShell

from opkit.core.errors import InvalidValueError
from opkit.course import notebooks, verdicts
from opkit.course.cells import Notebook, text_of
from opkit.course.exercises import UNSOLVED, Key, exercises_of, numbers
from opkit.course.records import BACKUPS

_RUN = """
import sys
sys.path.insert(0, sys.argv[1])
from opkit.course.grading import run_cells
run_cells(*sys.argv[2:])
"""


class Row(NamedTuple):
    file: Path
    statuses: dict[Key, str]
    problem: str = ""


def notebooks_in(folder: Path) -> Iterator[Path]:
    """Those in subfolders too, apart from Jupyter's checkpoints and an update's backups."""
    for file in sorted(folder.rglob("*.ipynb")):
        parts = file.relative_to(folder).parts
        if not any(part.startswith(".") or part in (BACKUPS, "__MACOSX") for part in parts):
            yield file


def grade(file: Path, seconds: float) -> Row:
    try:
        notebook = Notebook(file)
    except InvalidValueError:
        return Row(file, {}, "not a readable notebook")
    statuses = dict.fromkeys(_exercises(notebook), UNSOLVED)
    if not statuses:
        return Row(file, {}, "no exercises")
    if all(map(notebook.is_unedited, notebook.code)):
        return Row(file, statuses, "not started")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        report, folder = Path(scratch, "report.json"), Path(scratch, "work")
        folder.mkdir()
        _report(report, 0, "")
        has_ended = _run_apart([file.absolute(), report], folder, seconds)
        cell, problem, found = json.loads(report.read_bytes())
    statuses |= {Key(number, name): status for number, name, status in found}
    if cell is not None:
        how = "Python died" if has_ended else f"it was stopped after {seconds:g} s"
        problem = f"{how} in code cell {cell}" if cell else f"{how} before the first cell"
    return Row(file, statuses, problem)


def _exercises(notebook: Notebook) -> list[Key]:
    """All of its lesson's, unless the notebook is from before a renumbering."""
    keys = [key for cell in notebook.code for key in notebook.exercises_in(cell)]
    if notebook.number in numbers() and all(key.lesson == notebook.number for key in keys):
        return [Key(notebook.number, name) for name in exercises_of(notebook.number)]
    return keys


def _run_apart(arguments: list[Path], folder: Path, seconds: float) -> bool:
    """Whether it ended in time. Whatever it has started is killed either way."""
    command = [sys.executable, "-P", "-c", _RUN, Path(__file__).parents[2], *arguments]
    env = os.environ | {"MPLBACKEND": "Agg", "IPYTHONDIR": str(folder.parent / "ipython")}
    nowhere = subprocess.DEVNULL
    child = subprocess.Popen(
        list(map(str, command)),
        cwd=folder,
        env=env,
        stdin=nowhere,
        stdout=nowhere,
        stderr=nowhere,
        start_new_session=True,
    )
    try:
        child.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    finally:
        if sys.platform != "win32":
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
        child.kill()
        child.wait()
    return True


class _Shell(InteractiveShell):
    def enable_gui(self, gui: str | None = None) -> None:
        """`%matplotlib inline` asks for an event loop, and there is no use for one here."""


def run_cells(file: str, report: str) -> None:
    """In the child: run every cell, whatever earlier ones raised, and report as it goes."""
    notebook, shell, problem = Notebook(Path(file)), _Shell.instance(), ""
    sys.path.append(str(Path(file).parent))  # for a module of the learner's own
    sys.dont_write_bytecode = True
    for count, cell in enumerate(notebook.code, 1):
        _report(Path(report), count, problem)
        result = shell.run_cell(text_of(cell))  # type: ignore[no-untyped-call]
        if not result.success and not problem:
            error = result.error_before_exec or result.error_in_exec
            problem = f"code cell {count} raised {type(error).__name__}"
    checked = _latest()
    for key in _exercises(notebook):  # the learner may have deleted the line that checks it
        if key not in checked and key.name in shell.user_ns:
            verdicts.lesson(key.lesson).check(shell.user_ns[key.name], key.name)
    _report(Path(report), None, problem)


def _latest() -> dict[Key, str]:
    return {key: s for lesson in verdicts.opened.values() for key, s in lesson._latest.items()}


def _report(file: Path, running: int | None, problem: str) -> None:
    found = [(*key, status) for key, status in _latest().items()]
    notebooks.save(file, json.dumps([running, problem, found]).encode())
