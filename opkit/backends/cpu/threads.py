"""The Python side of pool.cpp: how many threads there are, and the jobs that they run."""

import array
import ctypes
import functools
import math
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from opkit.backends import sources
from opkit.backends.cpu import cache, codegen
from opkit.backends.faults import KernelFault
from opkit.backends.launch import Buffer, Launch, Runner
from opkit.core.dims import Dim
from opkit.core.errors import ArgumentError, InvalidValueError
from opkit.core.locks import new_lock

MOST_THREADS = sources.constant(codegen.FOLDER / "pool.cpp", "max_threads")

_PYTHON_FUNCTIONS = (
    *("PyThread_start_new_thread", "PyThread_get_thread_ident"),
    *("PyThread_allocate_lock", "PyThread_acquire_lock", "PyThread_release_lock"),
    *("PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_CheckSignals", "PyErr_SetString"),
)

_chosen: int | None = None
_pool: ctypes.CDLL | None = None
_loading = new_lock()


def get_num_threads() -> int:
    """How many threads an optimized kernel may use.

    Until it is set, that is OPKIT_NUM_THREADS, or else the cores that this process can use.
    """
    global _chosen
    if _chosen is None:
        setting = os.environ.get("OPKIT_NUM_THREADS", "").strip()
        if setting and not (setting.isdecimal() and int(setting) > 0):
            raise InvalidValueError(f"OPKIT_NUM_THREADS must be 1 or more, found {setting!r}.")
        _chosen = min(int(setting or usable_cores()), MOST_THREADS)
    return _chosen


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that it may run on, or fewer if a container rations its time on them."""
    affinity = getattr(os, "sched_getaffinity", None)
    allowed = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, min([allowed, *map(math.ceil, _quotas(root))]))


def _quotas(root: Path) -> Iterator[float]:
    """In cores, from the process's control group and each one above it."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 names no controller. In a container the path may be one that only the host has.
        top, group = root / "sys/fs/cgroup" / ("cpu" if controllers else ""), Path(path.strip("/"))
        for folder in (group, *group.parents):
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            quota, _, period = " ".join(_read(top / folder / name) for name in names).partition(" ")
            if quota.isdecimal() and period.isdecimal() and int(period):
                yield int(quota) / int(period)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8").strip()
    except (OSError, ValueError):
        return ""


def set_num_threads(count: int) -> None:
    """Set it for the whole process. NumPy's BLAS keeps its own threads and their count."""
    global _chosen
    if isinstance(count, bool) or not hasattr(count, "__index__"):
        raise ArgumentError(f"the thread count must be an int, found {type(count).__name__}.")
    if count < 1:
        raise InvalidValueError(f"the thread count must be 1 or more, found {count}.")
    with _loading:
        _chosen = min(int(count), MOST_THREADS)
        if _pool is not None:
            _pool.set_limit(_chosen)


class Job(NamedTuple):
    """`Job` in job.h: a task over `count` items. A compiled graph's has symbolic numbers."""

    task: int  # the function's address
    count: Dim  # type: ignore[assignment]
    work: Dim
    fields: Sequence[Dim]

    @property
    def record(self) -> list[Dim]:
        return [self.task, self.count, self.work, *self.fields]

    def packed(self) -> "array.array[int]":
        return array.array("q", map(int, self.record))

    def runner(self) -> Runner:
        """What runs it on the slots' words, without the GIL."""
        return functools.partial(runtime().run, self.packed().tobytes())


@dataclass(frozen=True, repr=False)
class NativeLaunch(Launch):
    """A launch that is one job for the pool, so that no Python need run for it."""

    takes_words = True

    def job(self) -> Job:
        """Compile the kernel if need be."""
        raise NotImplementedError

    def load(self, slots: Sequence[Buffer]) -> Runner:
        return self.job().runner()


def runtime() -> ctypes.CDLL:
    """The pool, its signal handlers and loop.cpp, of which a process loads one copy."""
    global _pool
    if _pool is None:
        # As a PyDLL, so that an exception which `run` sets is raised.
        library = ctypes.PyDLL(cache.compiled(cache.runtime_source()).path)
        with _loading:
            if _pool is None:
                library.run.restype = library.run_all.restype = None
                library.reset(_python())
                library.set_limit(get_num_threads())
                _pool = library
    return _pool


def address(function: object) -> int:
    """Of a compiled function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _python() -> bytes:
    """`Python` in signals.h."""
    functions = [address(getattr(ctypes.pythonapi, name)) for name in _PYTHON_FUNCTIONS]
    main = threading.main_thread().ident or 0
    return array.array("Q", [*functions, id(KernelFault), main]).tobytes()


def _after_fork() -> None:
    if _pool is not None:
        _pool.reset(_python())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
