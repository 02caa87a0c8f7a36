"""A learner's copy of the course: making it, and bringing it up to date after an upgrade.

A lesson's cell has an id that is a hash of its text, and Jupyter keeps the id when the text is
edited. So a cell whose id still matches its text is the course's own and may be replaced. Every
other cell is the learner's, and is never changed or dropped.
"""

import difflib
import itertools
import json
from pathlib import Path
from typing import NotRequired, TypedDict

from opkit.course import notebooks

BACKUPS = "before-update"  # the subfolder that keeps each notebook as it was


class Cell(TypedDict):
    """The part of a notebook's cell that is read here."""

    id: NotRequired[str]
    source: str | list[str]


def copy_lessons(folder: Path) -> tuple[int, int]:
    """How many lessons were copied, and how many were kept because they were there already."""
    folder.mkdir(parents=True, exist_ok=True)
    lessons = notebooks.lessons()
    copied = sum(_copy_if_new(lesson, folder / lesson.name) for lesson in lessons)
    return copied, len(lessons) - copied


def outdated(folder: Path) -> list[Path]:
    """The copies that have an unedited cell which the lesson no longer has."""
    found = []
    for lesson in notebooks.lessons():
        try:
            cells = _cells(folder / lesson.name)
            unedited = {_text(cell) for cell in cells if _is_unedited(cell, cells)}
        except (OSError, ValueError, KeyError, TypeError):
            continue  # it is no notebook now, so it is not ours to change
        if unedited - set(map(_text, _cells(lesson))):
            found.append(folder / lesson.name)
    return found


def update(copy: Path) -> None:
    """Give a copy the lesson's current cells. The file is backed up, then replaced in one step."""
    notebook = json.loads(copy.read_bytes())
    notebook["cells"] = _merged(notebook["cells"], _cells(notebooks.folder() / copy.name))
    _back_up(copy)
    notebooks.save(copy, f"{json.dumps(notebook, indent=1)}\n".encode())


def _merged(old: list[Cell], new: list[Cell]) -> list[Cell]:
    """Where both have cells at one place, the learner's come last: an answer overrides a stub."""
    texts = set(map(_text, new))
    is_kept = [_text(cell) in texts or not _is_unedited(cell, old) for cell in old]
    kept_ids = {cell.get("id") for cell in itertools.compress(old, is_kept)}
    old_ids, new_ids = ([cell.get("id") for cell in cells] for cells in (old, new))
    matcher = difflib.SequenceMatcher(None, old_ids, new_ids, autojunk=False)
    merged: list[Cell] = []
    for tag, start, stop, new_start, new_stop in matcher.get_opcodes():
        if tag == "equal":
            shift = new_start - start
            merged += [old[n] if is_kept[n] else new[n + shift] for n in range(start, stop)]
        else:
            merged += [cell for cell in new[new_start:new_stop] if cell["id"] not in kept_ids]
            merged += itertools.compress(old[start:stop], is_kept[start:stop])
    return merged


def _is_unedited(cell: Cell, cells: list[Cell]) -> bool:
    text = _text(cell)
    repeats = sum(_text(other) == text for other in cells)
    return cell.get("id") in [notebooks.cell_id(text, n + 1) for n in range(repeats)]


def _text(cell: Cell) -> str:
    return "".join(cell["source"])


def _cells(file: Path) -> list[Cell]:
    return list(json.loads(file.read_bytes())["cells"])


def _back_up(file: Path) -> None:
    """An earlier backup is never overwritten."""
    folder = file.parent / BACKUPS
    folder.mkdir(exist_ok=True)
    for number in itertools.count(1):
        name = file.name if number == 1 else f"{file.stem}.{number}{file.suffix}"
        if _copy_if_new(file, folder / name):
            return


def _copy_if_new(source: Path, target: Path) -> bool:
    try:
        file = target.open("xb")
    except FileExistsError:
        return False
    try:
        with file:
            file.write(source.read_bytes())
    except OSError:
        target.unlink(missing_ok=True)  # or the next run would keep half a lesson
        raise
    return True
