"""Measuring this machine: how long a call takes, and the two roofs."""

import time
from collections.abc import Callable
from importlib import resources
from typing import NamedTuple

import numpy as np

from opkit.backends.cpu.kernel import Kernel
from opkit.core.creation import from_numpy
from opkit.core.errors import ArgumentError

_LEAST_CALLS, _SECONDS = 3, 0.15
_ELEMENTS = 1 << 25  # two arrays of 128 MiB, which few caches can hold
_ITEMS, _MULTIPLY_ADDS = 2048, 192 << 10


def best_time(function: Callable[..., object], /, *args: object, **kwargs: object) -> float:
    """The seconds that `function(*args, **kwargs)` takes: the shortest of three calls or more.

    Other programs can only slow a call down, so the shortest says most about the code itself.
    """
    if not callable(function):
        raise ArgumentError(
            f"best_time needs a function, found {type(function).__name__}.\n"
            "Write best_time(f, x), not best_time(f(x))."
        )
    function(*args, **kwargs)  # the first call may compile, and finds the caches cold
    times: list[float] = []
    end = time.perf_counter() + _SECONDS
    while len(times) < _LEAST_CALLS or time.perf_counter() < end:
        start = time.perf_counter()
        function(*args, **kwargs)
        times.append(time.perf_counter() - start)
    return max(min(times), time.get_clock_info("perf_counter").resolution)


class Roofs(NamedTuple):
    """Bytes a second to and from memory, and float32 operations a second."""

    bandwidth: float
    arithmetic: float

    def __repr__(self) -> str:
        bandwidth, arithmetic = self.bandwidth / 1e9, self.arithmetic / 1e9
        return f"memory {bandwidth:.1f} GB/s, arithmetic {arithmetic:.1f} GFLOP/s"


def measure_roofs() -> Roofs:
    """What this machine reaches now, on `ok.cpu.get_num_threads()` threads. It takes a second."""
    source = (resources.files(__package__) / "roofs.cpp").read_text(encoding="utf-8")
    move, compute = Kernel(source, "move"), Kernel(source, "compute")
    # Not zeros, which the operating system would map to one shared page.
    x, y = (from_numpy(np.ones(_ELEMENTS, np.float32)) for _ in range(2))
    totals = from_numpy(np.empty(_ITEMS, np.float32))
    moving = computing = float("inf")
    for _ in range(2):  # in turns, so that one busy spell cannot spoil a roof
        moving = min(moving, best_time(move.launch, _ELEMENTS, x, y))
        arguments = _ITEMS, totals, _MULTIPLY_ADDS, 1e-6
        computing = min(computing, best_time(compute.launch, *arguments, cost=_MULTIPLY_ADDS / 8))
    return Roofs(12 * _ELEMENTS / moving, 2 * _ITEMS * _MULTIPLY_ADDS / computing)
