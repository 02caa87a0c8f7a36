"""What a learner sees of the exercises: verdicts, hints, and progress in a lesson or the course."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from opkit.core.errors import ArgumentError, InvalidValueError, did_you_mean
from opkit.course import notebooks, records
from opkit.course.excerpts import Excerpt, pasteable, source
from opkit.course.exercises import (
    SOLVED,
    UNSOLVED,
    WRONG,
    Key,
    check_answer,
    exercises_of,
    find,
    numbers,
)

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

_MARKS = {SOLVED: "[x]", WRONG: "[?]", UNSOLVED: "[ ]"}


@dataclass(frozen=True, repr=False)
class Verdict:
    """What a check found. It is true if the exercise is solved."""

    name: str
    status: str
    message: str = ""
    _shown_by: list[object] = field(default_factory=list, init=False, compare=False)

    def __bool__(self) -> bool:
        return self.status == SOLVED

    def __repr__(self) -> str:
        return "\n  ".join([f"Exercise {self.name}: {self.status}.", *self.message.splitlines()])

    def _ipython_display_(self) -> None:
        """Show it once in a cell: the check does that, and so does IPython for a last line."""
        shell = _shell()
        if shell is not None and self._shown_by != [shell.execution_count]:
            self._shown_by[:] = [shell.execution_count]
            shell.display_pub.publish({"text/plain": repr(self)})


def _shell() -> "InteractiveShell | None":
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


class Lesson:
    """The exercises of one lesson. Show it to see which of them you have solved."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.exercises = exercises_of(number)
        self._folder = records.course_folder(Path.cwd())
        self._latest: dict[Key, str] = {}
        self._solved: set[Key] = set()

    def check(self, answer: object, name: str | None = None) -> Verdict:
        """Try `answer` on the exercise of the same name, or on the one called `name`.

        A notebook shows the verdict wherever the call stands. The exercise may be any lesson's.
        """
        if isinstance(answer, str) and name is None:
            raise ArgumentError(f"check needs your function itself, found the string {answer!r}.")
        key = self._find(answer if name is None else name)
        verdict = Verdict(key.name, *check_answer(key, answer))
        self._latest[key] = verdict.status
        if verdict:
            self._solved.add(key)
            if self._folder is not None:
                records.record(self._folder, key)
        verdict._ipython_display_()
        return verdict

    def hint(self, name: object, number: int = 1) -> None:
        """Print an exercise's first hint, or a later one that gives more away."""
        home, name = self._find(name)
        hints = exercises_of(home)[name].hints
        if number not in range(1, len(hints) + 1):
            raise InvalidValueError(f"{name} has hints 1 to {len(hints)}; found {number!r}.")
        further = f"hint({name!r}, {number + 1})" if number < len(hints) else f"solution({name!r})"
        print(f"Hint {number} of {len(hints)}: {hints[number - 1]}\nFor more: lesson.{further}")

    def solution(self, name: object) -> Excerpt:
        """One way to solve an exercise."""
        home, name = self._find(name)
        code = source(exercises_of(home)[name].solution, decorators=False).code
        return Excerpt(f"One solution of {name}", pasteable(code))

    def _find(self, name: object) -> Key:
        text = name if isinstance(name, str) else getattr(name, "__name__", type(name).__name__)
        if (key := find(text, self.number)) is None:
            raise InvalidValueError(
                f"lesson {self.number:02} has no exercise {text!r}."
                f"{did_you_mean(text, self.exercises)}\nIt has {', '.join(self.exercises)}."
            )
        return key

    def __repr__(self) -> str:
        saved = records.read(self._folder)[0] if self._folder else {}
        solved = self._solved | {key for key, status in saved.items() if status == SOLVED}
        # A notebook from before a renumbering checks exercises that are now in other lessons.
        own = [Key(self.number, name) for name in self.exercises]
        keys = list(dict.fromkeys([*own, *self._latest]))
        width = max(len(key.name) for key in keys)
        lines = [f"Lesson {self.number:02}: {len(solved.intersection(own))} of {len(own)} solved"]
        for key in keys:
            latest = self._latest.get(key, saved.get(key, UNSOLVED))
            title = exercises_of(key.lesson)[key.name].title
            if key not in own:
                title += f" (in lesson {key.lesson:02})"
            if key in solved and latest == WRONG:
                title += " (solved before, but the latest answer is not right)"
            lines.append(
                f"  {_MARKS[SOLVED if key in solved else latest]} {key.name:{width}}  {title}"
            )
        return "\n".join(lines)


opened: dict[int, Lesson] = {}  # so that running a lesson's first cell again forgets nothing


def lesson(number: int) -> Lesson:
    """The exercises of a lesson."""
    if type(number) is not int or number not in numbers():
        raise InvalidValueError(f"there is no lesson {number!r}; there are {numbers()}.")
    if number not in opened:
        opened[number] = Lesson(number)
    return opened[number]


@dataclass(frozen=True, repr=False)
class Progress:
    """The status of every exercise, by lesson number and name."""

    statuses: dict[int, dict[str, str]]
    _unreadable: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        names = {int(file.name[:2]): file.stem for file in notebooks.lessons()}
        width = max(map(len, names.values()))
        lines = [
            f"{names[number]:{width}}  {' '.join(_MARKS[status] for status in found.values())}"
            for number, found in self.statuses.items()
        ]
        every = [status for found in self.statuses.values() for status in found.values()]
        lines.append(f"In all: {every.count(SOLVED)} of {len(every)} solved")
        lines += [f"{name!r} is not a readable notebook." for name in self._unreadable]
        return "\n".join(lines)


def progress(folder: str | os.PathLike[str] = ".") -> Progress:
    """Which exercises have been solved in a course folder, in any of its notebooks."""
    if not any(Path(folder).glob("[0-9][0-9]_*.ipynb")):
        raise InvalidValueError(
            f"{os.fspath(folder)!r} holds no lessons; name the folder that `opkit lab` made."
        )
    saved, unreadable = records.read(Path(folder))
    statuses = {
        number: {name: saved.get(Key(number, name), UNSOLVED) for name in exercises_of(number)}
        for number in numbers()
    }
    return Progress(statuses, unreadable)
