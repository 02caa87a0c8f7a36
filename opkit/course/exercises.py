"""Exercises: declaring them, checking an answer, and a learner's progress through the course.

Nothing here lets an error stop Run All. The saved notebooks are the only record of progress.
"""

import importlib
import json
import linecache
import os
import pkgutil
import re
import traceback
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from opkit.backends.cpu.checked import checked_kernels
from opkit.core.errors import ArgumentError, InvalidValueError, OpkitError, did_you_mean
from opkit.course import lessons
from opkit.course.checking import Attempt, Wrong
from opkit.course.excerpts import Excerpt, pasteable, source

SOLVED, WRONG, UNSOLVED = "solved", "not right yet", "not solved yet"
_MARKS = {SOLVED: "[x]", WRONG: "[?]", UNSOLVED: "[ ]"}
_VERDICT = re.compile(rf"^Exercise (\w+): ({SOLVED}|{WRONG}|{UNSOLVED})\.$", re.MULTILINE)
_LOOP_SECONDS = 2.0  # the checks are small, so C++ that takes longer is in an endless loop

_Solution = TypeVar("_Solution", bound=Callable[..., object])


@dataclass(frozen=True)
class Exercise:
    """It is named after its solution, as is the learner's function."""

    title: str
    check: Callable[[Attempt], None]
    hints: tuple[str, ...]
    solution: Callable[..., object]


def exercise(
    title: str, check: Callable[[Attempt], None], *, hints: Sequence[str]
) -> Callable[[_Solution], _Solution]:
    """Mark a function or class in a lesson's module as the solution of an exercise."""

    def mark(solution: _Solution) -> _Solution:
        solution.exercise = Exercise(title, check, tuple(hints), solution)  # type: ignore[attr-defined]
        return solution

    return mark


@dataclass(frozen=True, repr=False)
class Verdict:
    """What a check found. It is true if the exercise is solved."""

    name: str
    status: str
    message: str = ""

    def __bool__(self) -> bool:
        return self.status == SOLVED

    def __repr__(self) -> str:
        return "\n  ".join([f"Exercise {self.name}: {self.status}.", *self.message.splitlines()])


class Lesson:
    """The exercises of one lesson. Show it to see which have been solved since Python started."""

    def __init__(self, number: int) -> None:
        module = importlib.import_module(f"{lessons.__name__}.lesson{number:02}")
        self.number = number
        self.exercises: dict[str, Exercise] = {
            name: value.exercise
            for name, value in vars(module).items()
            if getattr(value, "__module__", None) == module.__name__ and hasattr(value, "exercise")
        }
        self._statuses: dict[str, str] = {}

    def check(self, answer: object, name: str | None = None) -> Verdict:
        """Try `answer` on the exercise of the same name, or on the one called `name`."""
        if isinstance(answer, str) and name is None:
            raise ArgumentError(f"check needs your function itself, found the string {answer!r}.")
        name = self._named(answer if name is None else name)
        task = self.exercises[name]
        attempt = Attempt(name, answer, task.solution, seed=zlib.crc32(name.encode()))
        verdict = Verdict(name, *_run(task, attempt))
        self._statuses[name] = verdict.status
        return verdict

    def hint(self, name: object, number: int = 1) -> None:
        """Print an exercise's first hint, or a later one that gives more away."""
        name = self._named(name)
        hints = self.exercises[name].hints
        if number not in range(1, len(hints) + 1):
            raise InvalidValueError(f"{name} has hints 1 to {len(hints)}; found {number!r}.")
        further = f"hint({name!r}, {number + 1})" if number < len(hints) else f"solution({name!r})"
        print(f"Hint {number} of {len(hints)}: {hints[number - 1]}\nFor more: lesson.{further}")

    def solution(self, name: object) -> Excerpt:
        """One way to solve an exercise."""
        name = self._named(name)
        code = source(self.exercises[name].solution, decorators=False).code
        return Excerpt(f"One solution of {name}", pasteable(code))

    def summary(self, statuses: dict[str, str]) -> str:
        """A line for each exercise, given the status of those that were tried."""
        found = {name: statuses.get(name, UNSOLVED) for name in self.exercises}
        solved, width = list(found.values()).count(SOLVED), max(map(len, found), default=0)
        lines = [f"Lesson {self.number:02}: {solved} of {len(found)} solved"]
        for name, status in found.items():
            lines.append(f"  {_MARKS[status]} {name:{width}}  {self.exercises[name].title}")
        return "\n".join(lines)

    def _named(self, name: object) -> str:
        name = name if isinstance(name, str) else getattr(name, "__name__", type(name).__name__)
        if name not in self.exercises:
            raise InvalidValueError(
                f"lesson {self.number:02} has no exercise {name!r}."
                f"{did_you_mean(name, self.exercises)}\nIt has {', '.join(self.exercises)}."
            )
        return str(name)

    def __repr__(self) -> str:
        return self.summary(self._statuses)


_opened: dict[int, Lesson] = {}  # so that running a lesson's first cell again forgets nothing


def numbers() -> list[int]:
    """The lessons that have exercises."""
    names = (
        module.name.removeprefix("lesson") for module in pkgutil.iter_modules(lessons.__path__)
    )
    return sorted(int(name) for name in names if name.isdecimal())


def lesson(number: int) -> Lesson:
    """The exercises of a lesson."""
    if type(number) is not int or number not in numbers():
        raise InvalidValueError(f"there is no lesson {number!r}; there are {numbers()}.")
    if number not in _opened:
        _opened[number] = Lesson(number)
    return _opened[number]


def _run(task: Exercise, attempt: Attempt) -> tuple[str, str]:
    """The status and the message. Only an interrupt gets out, so Run All always finishes."""
    try:
        if attempt.answer is ...:
            raise NotImplementedError
        with checked_kernels(timeout=_LOOP_SECONDS):
            task.check(attempt)
    except Wrong as wrong:
        problem = str(wrong)
    except (Exception, SystemExit) as error:
        if type(error) is NotImplementedError:  # opkit's own subclass of it is a real failure
            return UNSOLVED, f"Stuck? Try lesson.hint({task.solution.__name__!r})."
        problem = f"it raised {type(error).__name__}: {error}{_place(error, attempt.answer)}"
    else:
        return SOLVED, ""
    return WRONG, f"In {attempt.case},\n{problem}" if attempt.case else problem


def _place(error: BaseException, answer: object) -> str:
    """The last of the learner's own lines that ran, if there is one."""
    theirs = [
        linecache.getline(frame.f_code.co_filename, number).strip()
        for frame, number in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == getattr(answer, "__module__", "")
    ]
    return f"\nat this line: {theirs[-1]}" if theirs and theirs[-1] else ""


@dataclass(frozen=True, repr=False)
class Progress:
    """The status of every exercise, by lesson number and name."""

    statuses: dict[int, dict[str, str]]

    def __repr__(self) -> str:
        every = [status for found in self.statuses.values() for status in found.values()]
        parts = [lesson(number).summary(found) for number, found in self.statuses.items()]
        return "\n".join([*parts, f"In all: {every.count(SOLVED)} of {len(every)} solved"])


def progress(folder: str | os.PathLike[str] = ".") -> Progress:
    """Which exercises are solved, according to the notebooks as last saved in `folder`."""
    if not any(Path(folder).glob("[0-9][0-9]_*.ipynb")):
        raise InvalidValueError(
            f"{os.fspath(folder)!r} holds no lessons; name the folder that `opkit lab` made."
        )
    statuses = {}
    for number in numbers():
        saved: dict[str, str] = {}
        for file in sorted(Path(folder).glob(f"{number:02}_*.ipynb"), key=os.path.getmtime):
            saved |= dict(_VERDICT.findall(_output_text(file)))
        statuses[number] = {name: saved.get(name, UNSOLVED) for name in lesson(number).exercises}
    return Progress(statuses)


def _output_text(file: Path) -> str:
    try:
        cells = json.loads(file.read_bytes())["cells"]
        outputs = [output for cell in cells for output in cell.get("outputs", ())]
        texts = [out.get("text") or out.get("data", {}).get("text/plain", "") for out in outputs]
        return "\n".join(map("".join, texts))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InvalidValueError(f"{file.name} is not a readable notebook: {error}") from None


@contextmanager
def refused(kind: type[Exception] = OpkitError) -> Iterator[None]:
    """Print the error of this kind that the block raises, or say that it raised none."""
    try:
        yield
    except kind as error:
        print(f"{type(error).__name__}: {error}")
    else:
        print("Nothing was refused.")
