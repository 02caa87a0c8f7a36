"""Reading a learner's notebook: whose each cell is, and which exercises it answers.

A lesson's cell has an id that is a hash of its text, and Jupyter keeps the id when the text is
edited. So a cell whose id still matches its text is the course's, and every other is the learner's.
"""

import json
import re
from collections import Counter
from pathlib import Path
from typing import NotRequired, TypedDict

from opkit.core.errors import InvalidValueError
from opkit.course import notebooks
from opkit.course.exercises import SOLVED, UNSOLVED, WRONG, Key, exercises_of, find, lessons_meant

_OPENS_LESSON = re.compile(r"\blesson\((\d{1,3})\)")
_VERDICT = re.compile(rf"^Exercise (\w+): ({SOLVED}|{WRONG}|{UNSOLVED})\.$", re.MULTILINE)
_DEFINES = re.compile(r"^(?:def +|class +)(\w+)|^(\w+) *=(?!=)", re.MULTILINE)
_CHECKS = re.compile(r"""\.check\(\s*(?:(\w+)\s*\)|.*,\s*(?:name=)?["'](\w+)["']\s*\))""")


class Output(TypedDict, total=False):
    text: str | list[str]
    data: dict[str, str | list[str]]


class Cell(TypedDict):
    """A cell as a notebook's JSON has it."""

    cell_type: str
    source: str | list[str]
    metadata: dict[str, object]
    id: NotRequired[str]
    outputs: NotRequired[list[Output]]
    execution_count: NotRequired[int | None]


class Notebook:
    """A saved notebook. Reading it raises InvalidValueError if the file is no such thing."""

    def __init__(self, file: Path) -> None:
        self.file = file
        try:
            self.json = json.loads(file.read_bytes())
            self.cells: list[Cell] = list(self.json["cells"])
            self._repeats = Counter(map(text_of, self.cells))
            self.code = [cell for cell in self.cells if cell["cell_type"] == "code"]
            self._printed = [_printed(cell) for cell in self.code]
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InvalidValueError(f"{file.name} is not a readable notebook: {error}") from None
        opened = (_OPENS_LESSON.search(text_of(cell)) for cell in self.code)
        found = next(filter(None, opened), None) or re.match(r"(\d\d)_", file.name)
        self.number = int(found[1]) if found else None

    def is_unedited(self, cell: Cell) -> bool:
        """Whether the cell is as some version of the course had it."""
        text = text_of(cell)
        occurrences = range(1, min(self._repeats[text], 20) + 1)  # no lesson repeats a cell more
        return any(cell.get("id") == notebooks.cell_id(text, n) for n in occurrences)

    def verdicts(self) -> list[tuple[Key, str]]:
        """The status that each check showed when the notebook was saved."""
        found, number = [], self.number
        for cell, printed in zip(self.code, self._printed, strict=True):
            if opened := _OPENS_LESSON.search(text_of(cell)):
                number = int(opened[1])
            for name, status in _VERDICT.findall(printed):
                if key := find(name, number):
                    found.append((key, status))
        return found

    def exercises_in(self, cell: Cell) -> list[Key]:
        """The exercises whose answer a code cell defines or checks. It need not be valid Python."""
        keys = [find(name, self.number) for name in checked_names(cell)]
        for name in map("".join, _DEFINES.findall("" if self.is_unedited(cell) else text_of(cell))):
            # Without a check, a function called `add` is an answer only in the lesson that sets it.
            keys += [Key(n, name) for n in lessons_meant(self.number) if name in exercises_of(n)]
        return list(dict.fromkeys(filter(None, keys)))


def text_of(cell: Cell) -> str:
    return "".join(cell["source"])


def checked_names(cell: Cell) -> list[str]:
    return list(map("".join, _CHECKS.findall(text_of(cell))))


def _printed(cell: Cell) -> str:
    outputs = cell.get("outputs", ())
    texts = [out.get("text") or out.get("data", {}).get("text/plain", "") for out in outputs]
    return "\n".join(map("".join, texts))
