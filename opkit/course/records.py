"""What a course folder remembers of a learner's progress.

There are two records, and an exercise is solved if either says so. The file `solved.txt` gains a
line at the moment that a check passes, so it outlasts a restart or a cleared output. The verdicts
in saved notebooks go wherever a notebook is copied, and are all that an older folder has.
"""

import contextlib
import re
from pathlib import Path

from opkit.core.errors import InvalidValueError
from opkit.course import notebooks
from opkit.course.cells import Notebook
from opkit.course.exercises import SOLVED, UNSOLVED, WRONG, Key, find

BACKUPS = "before-update"  # the subfolder that keeps each old notebook as it was
RECORD = "solved.txt"
_LINE = re.compile(rb"(\d{1,3}) (\w+)")


def best(*statuses: str) -> str:
    return max(statuses, key=[UNSOLVED, WRONG, SOLVED].index)


def course_folder(start: Path) -> Path | None:
    """The folder of lessons that `start` is, or lies in."""
    names = [lesson.name for lesson in notebooks.lessons()]
    for folder in (start, *start.parents):
        with contextlib.suppress(OSError):
            if folder.name != BACKUPS and any((folder / name).exists() for name in names):
                return folder
    return None


def record(folder: Path, key: Key) -> None:
    """Appending a line is one step, so several kernels may do it at once."""
    if key not in _recorded(folder):
        # In a folder that is read-only, the verdict in the notebook is the only record.
        with contextlib.suppress(OSError), (folder / RECORD).open("ab") as file:
            file.write(f"\n{key.lesson:02} {key.name}".encode())


def read(folder: Path) -> tuple[dict[Key, str], list[str]]:
    """The best status that each exercise has had, and the names of the unreadable notebooks."""
    statuses, unreadable = dict.fromkeys(_recorded(folder), SOLVED), []
    for file in sorted([*folder.glob("*.ipynb"), *(folder / BACKUPS).rglob("*.ipynb")]):
        try:
            verdicts = Notebook(file).verdicts()
        except InvalidValueError:
            unreadable.append(file.name)
            continue
        for key, status in verdicts:
            statuses[key] = best(status, statuses.get(key, UNSOLVED))
    return statuses, unreadable


def _recorded(folder: Path) -> set[Key]:
    try:
        lines = _LINE.findall((folder / RECORD).read_bytes())
    except OSError:
        return set()
    return {key for number, name in lines if (key := find(name.decode(), int(number)))}
