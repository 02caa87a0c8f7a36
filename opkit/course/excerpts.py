"""A few lines of source, read from the file, so that a lesson cannot drift from the code."""

import ast
import builtins
import inspect
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opkit.core.errors import ArgumentError, InvalidValueError

_PACKAGE = Path(__file__).resolve().parent.parent


@dataclass(frozen=True, repr=False)
class Excerpt:
    """Code under a heading. A notebook colours it."""

    heading: str
    code: str
    language: str = "python"

    def _repr_markdown_(self) -> str:
        block = f"{'#' if self.language == 'python' else '//'} {self.heading}\n{self.code}"
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block))])
        return f"{fence}{self.language}\n{block}\n{fence}"

    def __repr__(self) -> str:
        return f"{self.heading}\n{self.code}"


def source(
    subject: Any, first: str | None = None, last: str | None = None, *, decorators: bool = True
) -> Excerpt:
    """The source of a function, class, property or module, or of a file such as "core/keys.py".

    `first` and `last` narrow it to the lines from the one that holds `first` to the next that
    holds `last`. They are pieces of text, since line numbers would change with every edit.
    """
    file, lines, number = _read(subject)
    name = f"opkit/{file.relative_to(_PACKAGE).as_posix()}" if _is_ours(file) else file.name
    start = 0 if decorators or file.suffix != ".py" else _after_decorators(lines)
    if first is not None:
        start = _find(first, lines, start, name)
    stop = len(lines) if last is None else _find(last, lines, start, name) + 1
    if lines[stop : stop + 1] == [")\n"]:  # a call shown without its closing line looks cut off
        stop += 1
    code = textwrap.dedent("".join(lines[start:stop])).rstrip()
    language = "cpp" if file.suffix in (".h", ".cpp", ".cu", ".cuh") else "python"
    return Excerpt(f"{name}:{number + start}", code, language)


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


def _read(subject: Any) -> tuple[Path, list[str], int]:
    """The file, the subject's lines, and the number of the first."""
    if isinstance(subject, str):
        file = (_PACKAGE / subject.removeprefix("opkit/")).resolve()
        if not (_is_ours(file) and file.is_file()):
            raise InvalidValueError(f"opkit has no file {subject!r}; name one like 'core/keys.py'.")
        return file, file.read_text(encoding="utf-8").splitlines(keepends=True), 1
    for wrapper in ("fget", "func"):  # a property, a cached one, a partial
        subject = getattr(subject, wrapper, subject) if not inspect.isclass(subject) else subject
    try:
        subject = inspect.unwrap(subject)
        lines, number = inspect.getsourcelines(subject)
        return Path(inspect.getfile(subject)).resolve(), lines, max(number, 1)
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
