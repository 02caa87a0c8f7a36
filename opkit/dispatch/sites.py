"""Places in source code, so that errors and explanations can point at a line."""

import functools
import inspect
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

_PACKAGE = Path(__file__).parents[1]


class Site(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        path = Path(self.file)
        if path.is_relative_to(_PACKAGE):
            return f"{path.relative_to(_PACKAGE.parent).as_posix()}:{self.line}"
        if path.parent.name.startswith("ipykernel_"):  # a file name that no user has ever seen
            return f"line {self.line} of a notebook cell"
        return f"{self.file}:{self.line}"


def caller(package: str | None) -> Site:
    """The nearest frame that is outside `package` and outside the dispatcher."""
    inside = tuple(f"{name}." for name in (package, __package__))
    frame = inspect.currentframe()
    while frame and frame.f_back and frame.f_globals.get("__name__", "").startswith(inside):
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno) if frame else Site("<unknown>", 0)


def unwrapped(function: Any) -> Any:
    """The user's own function, inside any partial application and decorators."""
    function = inspect.unwrap(function)
    return unwrapped(function.func) if isinstance(function, functools.partial) else function


def site_of(function: Any) -> Site | None:
    """Where a function, or the `__call__` of an object, is written."""
    function = unwrapped(function)
    for candidate in (function, type(function).__call__):
        code = getattr(candidate, "__code__", None)
        if isinstance(code, CodeType):
            return Site(code.co_filename, code.co_firstlineno)
    return None
