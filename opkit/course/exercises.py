"""Exercises: declaring them, finding one by its name, and checking an answer.

Nothing here lets an error stop Run All.
"""

import functools
import importlib
import linecache
import pkgutil
import traceback
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from opkit.backends.cpu.checked import checked_kernels
from opkit.core.errors import OpkitError
from opkit.course import lessons
from opkit.course.checking import Attempt, Wrong

SOLVED, WRONG, UNSOLVED = "solved", "not right yet", "not solved yet"
_LOOP_SECONDS = 2.0  # the checks are small, so C++ that takes longer is in an endless loop

# Notebooks in version 1 of the course folder have these numbers for what are now these lessons.
_VERSION_1 = {
    5: (5, 6),
    6: (7, 8, 9, 10),
    7: (11,),
    8: (12,),
    9: (13, 21),
    10: (15,),
    11: (16, 17),
    12: (19,),
    13: (20,),
    14: (26,),
}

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


class Key(NamedTuple):
    """Which exercise is meant. Two lessons may each have one of the same name."""

    lesson: int
    name: str


@functools.cache
def numbers() -> list[int]:
    """The lessons that have exercises."""
    names = (
        module.name.removeprefix("lesson") for module in pkgutil.iter_modules(lessons.__path__)
    )
    return sorted(int(name) for name in names if name.isdecimal())


@functools.cache
def exercises_of(number: int) -> dict[str, Exercise]:
    module = importlib.import_module(f"{lessons.__name__}.lesson{number:02}")
    return {
        name: value.exercise
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__ and hasattr(value, "exercise")
    }


def lessons_meant(number: int | None) -> list[int]:
    """The lessons that a notebook may mean by this number, as it may predate a renumbering."""
    return [each for each in (number, *_VERSION_1.get(number or 0, ())) if each in numbers()]


def find(name: str, number: int | None) -> Key | None:
    """The exercise of this name, in whichever lesson. `number` only decides between namesakes."""
    searched = (*lessons_meant(number), *numbers())
    return next((Key(each, name) for each in searched if name in exercises_of(each)), None)


def check_answer(key: Key, answer: object) -> tuple[str, str]:
    """The status and the message. Only an interrupt gets out, so Run All always finishes."""
    task = exercises_of(key.lesson)[key.name]
    attempt = Attempt(key.name, answer, task.solution, seed=zlib.crc32(key.name.encode()))
    try:
        if attempt.answer is ...:
            raise NotImplementedError
        with checked_kernels(timeout=_LOOP_SECONDS):
            task.check(attempt)
    except Wrong as wrong:
        problem = str(wrong)
    except (Exception, SystemExit) as error:
        if type(error) is NotImplementedError:  # opkit's own subclass of it is a real failure
            return UNSOLVED, f"Stuck? Try lesson.hint({key.name!r})."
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


@contextmanager
def refused(kind: type[Exception] = OpkitError) -> Iterator[None]:
    """Print the error of this kind that the block raises, or say that it raised none."""
    try:
        yield
    except kind as error:
        print(f"{type(error).__name__}: {error}")
    else:
        print("Nothing was refused.")
