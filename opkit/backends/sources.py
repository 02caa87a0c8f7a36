"""Reading the C++ and CUDA files that ship with opkit."""

import functools
import re
from pathlib import Path

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


@functools.cache
def read(file: Path) -> str:
    """The text of a file."""
    return file.read_text(encoding="utf-8")


def with_includes(text: str, *folders: Path) -> str:
    """One text, with each file of `folders` where it is first included in quotes.

    A CUDA driver compiles no other files, and the compile cache is keyed by the text.
    """
    seen: set[Path] = set()

    def contents(found: re.Match[str]) -> str:
        file = next(path for folder in folders if (path := folder / found[1]).exists())
        if file in seen:
            return ""
        seen.add(file)
        return _INCLUDE.sub(contents, read(file))

    return _INCLUDE.sub(contents, text)


def constant(file: Path, name: str) -> int:
    """The value of a `constexpr` integer. What Python and C++ must agree on is stated in C++."""
    (value,) = re.findall(rf"^constexpr .*\b{name} = (\d+)[,;]", read(file), re.MULTILINE)
    return int(value)


def enumerators(file: Path, name: str) -> list[str]:
    """The names in an `enum`, in the order of their values."""
    (names,) = re.findall(
        rf"^enum (?:class )?{name}\b[^{{]*\{{([^}}]*)\}}", read(file), re.MULTILINE
    )
    return re.findall(r"\w+", names)
