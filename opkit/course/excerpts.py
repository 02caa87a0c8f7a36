"""A few lines of source, read from the file, so that a lesson cannot drift from the code."""

import ast
import builtins
import inspect
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from opkit.core.errors import ArgumentError, InvalidValueError

_PACKAGE = Path(__file__).resolve().parent.parent
_LANGUAGES = {".py": "python", ".h": "cpp", ".cpp": "cpp", ".cu": "cpp", ".cuh": "cpp"}
_NOT_FOUND = (
    "This version of opkit has no excerpt that starts at {first!r} and ends as asked.\n"
    "If your lesson comes from an earlier version, the code has been rewritten since.\n"
    "`opkit lab --update` renews your lessons, and keeps your answers and notes."
)


@dataclass(frozen=True, repr=False)
class Excerpt:
    """Code under a heading. A notebook colours it."""

    heading: str
    code: str
    language: str = "python"

    def _repr_markdown_(self) -> str:
        block = f"{'//' if self.language == 'cpp' else '#'} {self.heading}\n{self.code}"
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block))])
        return f"{fence}{self.language}\n{block}\n{fence}"

    def __repr__(self) -> str:
        return f"{self.heading}\n{self.code}"


def source(
    subject: object, first: str | None = None, last: str | None = None, *, decorators: bool = True
) -> Excerpt:
    """The source of a function, class, property or module, or of a file such as "core/keys.py".

    `first` and `last` narrow it to the lines from the one that holds `first` to the next that
    holds `last`. They are pieces of text, since line numbers would change with every edit.

    A learner's copy of a lesson outlives the version of opkit that it was written for. So lines
    that have left the named file are looked for in the others, and if they are in none, the
    excerpt is a note that says so: an error here would stop Run All before the exercises.
    """
    if not isinstance(subject, str):
        file, lines, number = _definition(subject)
    elif first is None:
        file = _path(subject, must_exist=True)
        lines, number = _lines(file), 1
    elif found := _locate(_path(subject, must_exist=False), first, last):
        file, lines, number = found, _lines(found), 1
    else:
        return Excerpt(subject, _NOT_FOUND.format(first=first), "text")
    name = f"opkit/{file.relative_to(_PACKAGE).as_posix()}" if _is_ours(file) else file.name
    start = 0 if decorators or file.suffix != ".py" else _after_decorators(lines)
    if first is not None:
        start = _find(first, lines, start, name)
    stop = len(lines) if last is None else _find(last, lines, start, name) + 1
    if lines[stop : stop + 1] == [")\n"]:  # a call shown without its closing line looks cut off
        stop += 1
    code = textwrap.dedent("".join(lines[start:stop])).rstrip()
    return Excerpt(f"{name}:{number + start}", code, _LANGUAGES.get(file.suffix, "python"))


def pasteable(code: str) -> str:
    """`code` with plain signatures wherever an annotation uses a name that a notebook lacks."""
    lines = code.splitlines()
    functions = [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.FunctionDef)]
    for function in sorted(functions, key=lambda node: -node.lineno):
        arguments = [node for node in ast.walk(function.args) if isinstance(node, ast.arg)]
        hints = filter(None, [function.returns, *(argument.annotation for argument in arguments)])
        names = {node.id for hint in hints for node in ast.walk(hint) if isinstance(node, ast.Name)}
        if names <= {"ok", "np", *dir(builtins)}:
            continue
        for argument in arguments:
            argument.annotation = None
        start = function.lineno - 1
        end = next(n for n in range(start, len(lines)) if re.search(r":\s*(#.*)?$", lines[n]))
        header = f"def {function.name}({ast.unparse(function.args)}):"
        lines[start : end + 1] = [" " * function.col_offset + header]
    return "\n".join(lines)


def _is_ours(file: Path) -> bool:
    return file.is_relative_to(_PACKAGE)


def _path(name: str, *, must_exist: bool) -> Path:
    file = (_PACKAGE / name.removeprefix("opkit/")).resolve()
    if not _is_ours(file) or (must_exist and not file.is_file()):
        raise InvalidValueError(f"opkit has no file {name!r}; name one like 'core/keys.py'.")
    return file


def _lines(file: Path) -> list[str]:
    return file.read_text(encoding="utf-8").splitlines(keepends=True)


def _locate(named: Path, first: str, last: str | None) -> Path | None:
    """The file that holds the excerpt: the named one, or else its only namesake that does, or
    else the only file in that language that does. Between two that match, it does not guess."""

    def holds_excerpt(file: Path) -> bool:
        lines = _lines(file)
        start = next((n for n, line in enumerate(lines) if first in line), None)
        return start is not None and any((last or "") in line for line in lines[start:])

    if named.is_file() and holds_excerpt(named):
        return named
    suffixes = [each for each in _LANGUAGES if _LANGUAGES[each] == _LANGUAGES.get(named.suffix)]
    files = [file for suffix in suffixes for file in _PACKAGE.rglob(f"*{suffix}")]
    matches = [file for file in files if holds_excerpt(file)]
    matches = [file for file in matches if file.name == named.name] or matches
    return matches[0] if len(matches) == 1 else None


def _definition(subject: object) -> tuple[Path, list[str], int]:
    """The file that defines `subject`, the definition's lines, and the number of the first."""
    for wrapper in ("fget", "func"):  # a property, a cached one, a partial
        subject = getattr(subject, wrapper, subject) if not inspect.isclass(subject) else subject
    try:
        defined = inspect.unwrap(cast("Callable[..., object]", subject))  # or inspect refuses it
        lines, number = inspect.getsourcelines(defined)
        return Path(inspect.getfile(defined)).resolve(), lines, max(number, 1)
    except (TypeError, OSError):
        raise ArgumentError(
            f"found no Python source for this {type(subject).__name__}.\n"
            "Pass a function, class, property or module, or a file such as 'core/keys.py'."
        ) from None


def _after_decorators(lines: list[str]) -> int:
    if not lines or not lines[0].lstrip().startswith("@"):
        return 0
    return ast.parse(textwrap.dedent("".join(lines))).body[0].lineno - 1


def _find(text: str, lines: list[str], start: int, name: str) -> int:
    for place in range(start, len(lines)):
        if text in lines[place]:
            return place
    raise InvalidValueError(f"no line in that part of {name} holds {text!r}.")
