"""Running one compiled loop on several threads. ctypes releases the GIL for the call."""

import contextlib
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from opkit.core.errors import InvalidValueError


def thread_count() -> int:
    """OPKIT_NUM_THREADS, else the number of cores that this process may run on."""
    if chosen := os.environ.get("OPKIT_NUM_THREADS"):
        if not (chosen.isdecimal() and int(chosen) > 0):
            raise InvalidValueError(f"OPKIT_NUM_THREADS must be 1 or more, found {chosen!r}.")
        return int(chosen)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool(workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, thread_name_prefix="opkit")


if hasattr(os, "register_at_fork"):  # a child has the pool, but none of its threads
    os.register_at_fork(after_in_child=_pool.cache_clear)


def run_together(work: Callable[[], object], most: int) -> None:
    """Call `work` here and on up to `most - 1` other threads. Any one call can finish the job."""
    count = thread_count()
    helpers: list[Future[object]] = []
    with contextlib.suppress(RuntimeError):  # no new threads while Python shuts down
        helpers.extend(_pool(count - 1).submit(work) for _ in range(min(most, count) - 1))
    try:
        work()
    finally:
        for helper in helpers:
            if not helper.cancel():  # one that has not started yet has nothing left to do
                helper.result()
