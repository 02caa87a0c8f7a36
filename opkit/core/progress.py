"""A line on stderr for work that turns out to be slow. OPKIT_PROGRESS=0 silences it."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

PATIENCE = 2.0  # seconds before anything shows
_REDRAW, _REPEAT = 0.2, 10.0  # seconds between updates: of one line, or of a log that keeps them


class _Line:
    def __init__(self, label: str, total: int | None) -> None:
        self.label, self.total, self.done = label, total, 0
        self.start = time.monotonic()
        self.due = self.start + PATIENCE
        self.width = 0  # of what has to be wiped

    def advance(self, steps: int = 1) -> None:
        self.done += steps
        if (now := time.monotonic()) >= self.due:
            self._show(now)

    def _show(self, now: float) -> None:
        if os.environ.get("OPKIT_PROGRESS") == "0" or not sys.stderr or _is_watched() is False:
            self.due = float("inf")
            return
        count = f", {self.done:,} of {self.total:,}" if self.total else ""
        text = f"opkit: {self.label}{count} ({now - self.start:.0f} s)"
        if _is_watched() or sys.stderr.isatty():
            self.due, self.width = now + _REDRAW, max(self.width, len(text))
            print(f"\r{text:{self.width}}", end="", file=sys.stderr, flush=True)
        else:
            self.due = now + _REPEAT
            print(text, file=sys.stderr, flush=True)

    def wipe(self) -> None:
        if self.width:
            print(f"\r{'':{self.width}}\r", end="", file=sys.stderr, flush=True)


def _is_watched() -> bool | None:
    """Whether a person runs this notebook; None outside one. nbval would compare the line."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if (kernel := getattr(shell, "kernel", None)) is None:
        return None
    return bool(kernel.get_parent().get("content", {}).get("allow_stdin"))


class _Local(threading.local):
    line: _Line | None = None


_local = _Local()


@contextmanager
def slow(label: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Yields `advance(steps=1)`. A block inside another only keeps the outer one's line fresh."""
    if (outer := _local.line) is not None:
        yield lambda steps=1: outer.advance(0)
        return
    line = _local.line = _Line(label, total)
    try:
        yield line.advance
    finally:
        _local.line = None
        line.wipe()
