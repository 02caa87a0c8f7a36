"""A learner's copy of the course: making it, and bringing it up to date after an upgrade.

An update first moves the old notebooks into a waiting folder, then writes the new lessons, and
last moves the old ones on to where they stay. No old notebook is ever written to, and each step is
a rename. So an update that was interrupted is finished by running it again.
"""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from opkit.core.errors import InvalidValueError
from opkit.course import notebooks
from opkit.course.cells import Notebook, text_of
from opkit.course.exercises import Key
from opkit.course.records import BACKUPS

_WAITING = Path(BACKUPS, "not-yet-carried-over")


class Update(NamedTuple):
    moved: int  # old notebooks
    answers: set[Key]


def copy_lessons(folder: Path) -> tuple[int, int]:
    """How many lessons were copied, and how many were kept because they were there already."""
    folder.mkdir(parents=True, exist_ok=True)
    lessons = notebooks.lessons()
    missing = [lesson for lesson in lessons if not (folder / lesson.name).exists()]
    for lesson in missing:
        notebooks.save(folder / lesson.name, lesson.read_bytes())
    return len(missing), len(lessons) - len(missing)


def outdated(folder: Path) -> list[Path]:
    """The lessons from another version of opkit, under whatever names they have been saved."""
    lessons = _current()
    return [each.file for each in _notebooks(folder) if _is_outdated(each, lessons)]


def is_unfinished(folder: Path) -> bool:
    """Whether an update was interrupted."""
    return any((folder / _WAITING).glob("*.ipynb"))


def update(folder: Path) -> Update:
    """Replace the outdated lessons by today's, with the learner's answers and notes in them."""
    from opkit.course import answers  # it loads IPython

    for file in outdated(folder):
        _move(file, folder / _WAITING)
    old = sorted(_notebooks(folder / _WAITING), key=lambda each: -each.file.stat().st_mtime)
    answered: set[Key] = set()
    if old:
        lessons = {number: _copy_of(lesson, folder) for number, lesson in _current().items()}
        answered = answers.carry(old, lessons)
        for lesson in lessons.values():
            if lesson.cells != lesson.json["cells"]:
                text = json.dumps(lesson.json | {"cells": lesson.cells}, indent=1)
                notebooks.save(folder / lesson.file.name, f"{text}\n".encode())
    copy_lessons(folder)
    for each in old:
        _move(each.file, folder / BACKUPS)
    with contextlib.suppress(OSError):
        (folder / _WAITING).rmdir()
    return Update(len(old), answered)


def _current() -> dict[int, Notebook]:
    return {int(file.name[:2]): Notebook(file) for file in notebooks.lessons()}


def _notebooks(folder: Path) -> Iterator[Notebook]:
    for file in sorted(folder.glob("*.ipynb")):
        with contextlib.suppress(InvalidValueError):  # it is no notebook, so not ours to change
            yield Notebook(file)


def _is_outdated(copy: Notebook, lessons: dict[int, Notebook]) -> bool:
    """Whether it has a cell of the course that its lesson no longer has."""
    lesson = lessons.get(-1 if copy.number is None else copy.number)
    wanted = lesson.cells if lesson else []
    if unedited := {text_of(cell) for cell in copy.cells if copy.is_unedited(cell)}:
        return not unedited <= set(map(text_of, wanted))
    # Some editors replace the cells' ids. Learners seldom edit much of the prose, so go by that.
    texts = set(map(text_of, copy.cells))
    prose = [text_of(cell) in texts for cell in wanted if cell["cell_type"] == "markdown"]
    return any(re.match(r"# \d\d · ", text) for text in texts) and sum(prose) < 0.8 * len(prose)


def _copy_of(lesson: Notebook, folder: Path) -> Notebook:
    """The learner's copy of a current lesson if there is one, and otherwise the lesson itself."""
    file = folder / lesson.file.name
    with contextlib.suppress(InvalidValueError):
        if (copy := Notebook(file)).number == lesson.number and copy.code:
            return copy
    if file.exists():  # something else has the lesson's name
        _move(file, folder / BACKUPS)
    return lesson


def _move(file: Path, folder: Path) -> None:
    """Nothing is overwritten: a second file of one name gets a number."""
    folder.mkdir(parents=True, exist_ok=True)
    numbered = (folder / f"{file.stem}.{number}{file.suffix}" for number in itertools.count(2))
    targets = itertools.chain([folder / file.name], numbered)
    file.rename(next(target for target in targets if not target.exists()))
