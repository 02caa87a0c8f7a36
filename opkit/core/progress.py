"""Progress of work that turns out to be slow: a bar in a notebook, and elsewhere a line on stderr.

OPKIT_PROGRESS=0 silences it.
"""

import html
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

PATIENCE = 2.0  # seconds before anything shows
MARK = "opkit_progress"  # in the metadata of a bar's output, so that `opkit lab` does not save it


class _Log:
    """A line now and then, for a file or a pipe, where nothing can be taken back."""

    interval = 10.0  # seconds between updates

    def show(self, text: str, done: int, total: int | None) -> None:
        print(text, file=sys.stderr, flush=True)

    def wipe(self) -> None:
        """Take away all that can be."""


class _Line(_Log):
    """One line of a terminal, written over and over."""

    interval = 0.2
    width = 0

    def show(self, text: str, done: int, total: int | None) -> None:
        self.width = max(self.width, len(text))
        print(f"\r{text:{self.width}}", end="", file=sys.stderr, flush=True)

    def wipe(self) -> None:
        print(f"\r{'':{self.width}}\r", end="", file=sys.stderr, flush=True)


class _Bar(_Log):
    """An output of a notebook's cell. Jupyter can empty an output, but cannot remove it.

    So all the slow steps of one cell and thread share an output, and do not pile up empty ones.
    """

    interval = 0.2

    def __init__(self, publish: Callable[..., None], request: str) -> None:
        self._publish, self._name = publish, f"opkit-{request}-{threading.get_ident()}"

    def show(self, text: str, done: int, total: int | None) -> None:
        amount = f' value="{done}" max="{total}"' if total else ""
        self._send({"text/html": f"<progress{amount}></progress> {html.escape(text)}"})

    def wipe(self) -> None:
        self._send({"text/html": ""})  # the classic notebook ignores an update that has no data
        self._send({})  # which is what makes JupyterLab drop the output's row

    def _send(self, data: dict[str, str]) -> None:
        is_update, _local.bar = _local.bar == self._name, self._name
        self._publish(data, {MARK: True}, transient={"display_id": self._name}, update=is_update)


def _display() -> _Log | None:
    """Where progress goes, if anywhere."""
    if os.environ.get("OPKIT_PROGRESS") == "0" or not sys.stderr:
        return None
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython and hasattr(ipython, "get_ipython") else None
    if shell is None or getattr(shell, "kernel", None) is None:
        return _Line() if sys.stderr.isatty() else _Log()
    request = shell.kernel.get_parent()
    # Only a person can answer `input()`. nbval would compare the bar, and nbclient would save it.
    if not request.get("content", {}).get("allow_stdin"):
        return None
    return _Bar(shell.display_pub.publish, request["header"]["msg_id"])


class _Step:
    def __init__(self, label: str, total: int | None) -> None:
        self.label, self.total, self.done = label, total, 0
        self.start = time.monotonic()
        self.due = self.start + PATIENCE
        self.display: _Log | None = None

    def advance(self, steps: int = 1) -> None:
        self.done += steps
        if (now := time.monotonic()) >= self.due:
            self._show(now)

    def _show(self, now: float) -> None:
        self.display = self.display or _display()
        if self.display is None:
            self.due = math.inf
            return
        self.due = now + self.display.interval
        count = f", {self.done:,} of {self.total:,}" if self.total else ""
        text = f"opkit: {self.label}{count} ({now - self.start:.0f} s)"
        self.display.show(text, self.done, self.total)


class _Local(threading.local):
    step: _Step | None = None
    bar: str | None = None  # the name of the last output that this thread made for a bar


_local = _Local()


@contextmanager
def slow(label: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Yields `advance(steps=1)`. A block inside another only keeps the outer one's time fresh."""
    if (outer := _local.step) is not None:
        yield lambda steps=1: outer.advance(0)
        return
    step = _Step(label, total)
    try:
        _local.step = step
        yield step.advance
    finally:
        _local.step = None
        if step.display:
            step.display.wipe()
