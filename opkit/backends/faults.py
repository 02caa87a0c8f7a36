"""The error that a wrong kernel raises, on the CUDA simulator or in a checked C++ build."""

from typing import NamedTuple, TypeAlias

from opkit.core.errors import ErrorCode, OpkitError

Dim3: TypeAlias = tuple[int, int, int]

_MOST_COLUMNS = 120  # of a line of source in a message


class Thread(NamedTuple):
    """A thread's blockIdx and threadIdx."""

    block: Dim3
    thread: Dim3


class KernelFault(OpkitError, RuntimeError):
    """A kernel did something that is an error, or undefined, on a GPU or in C++.

    `kind` is "out-of-bounds", "misaligned", "uninitialised", "race", "divergence", "timeout" or
    "crash". `line` counts from 1 in the kernel's source; `lines` also has the other line of a race
    or a divergence. `element` counts elements from the start of the argument or variable `array`.
    """

    code = ErrorCode.InvalidProgram

    def __init__(
        self,
        message: str,
        kind: str = "crash",
        lines: tuple[int, ...] = (),
        threads: tuple[Thread, ...] = (),
        array: str | None = None,
        element: int | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.line = lines[0] if lines else None
        self.lines = lines
        self.threads = threads
        self.array = array
        self.element = element


def unravel(number: int, size: Dim3) -> Dim3:
    """From the number of a thread or a block to its index. x varies fastest."""
    return number % size[0], number // size[0] % size[1], number // (size[0] * size[1])


def index_text(number: int, size: Dim3) -> str:
    """An index, with only the axes that the launch uses: "7" or "(7, 2)"."""
    index = unravel(number, size)[: 3 if size[2] > 1 else 2 if size[1] > 1 else 1]
    return str(index if len(index) > 1 else index[0])


def line_text(source: str, line: int) -> str:
    """One line, without its indentation."""
    lines = source.split("\n")
    text = lines[line - 1].strip() if 0 < line <= len(lines) else ""
    return text if len(text) <= _MOST_COLUMNS else text[: _MOST_COLUMNS - 3] + "..."


def quote(source: str, line: int) -> str:
    """One line with its number, to go under a message."""
    return f"{line:5} | {line_text(source, line)}"
