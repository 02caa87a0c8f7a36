"""Running jobs in another process, which is replaced after each failure.

After an illegal access, CUDA refuses every later call of the process, and a kernel that never ends
cannot be stopped from inside it. So one bad case would otherwise take all the later ones with it.
"""

import faulthandler
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Self, TypeVar

_Result = TypeVar("_Result")


class Failure(Exception):
    """A job raised an error, crashed or took too long. The message says which."""


class Isolated:
    """Use it in a `with` block, at whose end its process is gone."""

    def __init__(self, seconds: float = 300) -> None:
        self._seconds = seconds  # for one job
        self._pool: ProcessPoolExecutor | None = None

    def run(self, job: Callable[..., _Result], *arguments: object) -> _Result:
        """What `job(*arguments)` returns there. Raises a Failure if it does not return."""
        # Not a fork, since CUDA does not survive one.
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        start = time.monotonic()
        future = self._pool.submit(_watched, self._seconds, job, *arguments)
        if (error := future.exception()) is None:
            return future.result()
        self._close()
        if not isinstance(error, BrokenExecutor):
            raise Failure(f"{type(error).__name__}: {error}")
        if time.monotonic() - start >= self._seconds:
            raise Failure(f"it did not finish in {self._seconds:g} seconds")
        raise Failure("its process crashed")

    def _close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
            self._pool = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()


def _watched(seconds: float, job: Callable[..., _Result], *arguments: object) -> _Result:
    os.environ["OPKIT_PROGRESS"] = "0"  # the parent shows it
    # This timer needs no GIL. It is left running, so it also ends a process that is orphaned.
    faulthandler.dump_traceback_later(seconds, exit=True)
    return job(*arguments)
