"""The lessons' stopwatch and roofs, on a clock that the tests move."""

import re
from importlib import resources
from types import SimpleNamespace

import numpy as np
import pytest

import opkit as ok
from opkit import course
from opkit.backends.cpu import speed


@pytest.fixture
def clock(monkeypatch):
    fake = SimpleNamespace(now=0.0, get_clock_info=lambda name: SimpleNamespace(resolution=1e-9))
    fake.perf_counter = lambda: fake.now
    monkeypatch.setattr(speed, "time", fake)
    return fake


def test_the_best_time_is_the_shortest_after_a_call_to_warm_up(clock):
    durations = [1.0, 5.0, 3.0, 4.0, 2.0]

    def call(scale, *, function):
        clock.now += durations.pop(0) * scale * function

    assert course.best_time(call, 2, function=10) == 60
    assert durations == [2.0]


def test_a_result_in_place_of_a_function_is_refused():
    with pytest.raises(ok.ArgumentError, match=r"not best_time\(f\(x\)\)"):
        course.best_time(np.ones(3))


def test_the_roofs_are_the_counted_work_over_the_time(monkeypatch):
    def once(function, *args, **kwargs):
        function(*args, **kwargs)
        return 2.0

    monkeypatch.setattr(speed, "best_time", once)
    for name, value in {"_ELEMENTS": 1000, "_ITEMS": 3, "_MULTIPLY_ADDS": 384}.items():
        monkeypatch.setattr(speed, name, value)
    roofs = course.measure_roofs()
    assert roofs == (12 * 1000 / 2, 2 * 3 * 384 / 2)
    assert re.fullmatch(r"memory \d+\.\d GB/s, arithmetic \d+\.\d GFLOP/s", repr(roofs))


def test_the_arithmetic_loop_does_every_multiply_add_that_is_counted():
    source = (resources.files("opkit.backends.cpu") / "roofs.cpp").read_text(encoding="utf-8")
    compute, totals = ok.cpu.Kernel(source, "compute"), ok.empty(1)
    compute.launch(1, totals, 0, 1.0)
    start = totals.item()  # 1 + 2 + ... + width, and the width depends on the processor
    width = int((2 * start) ** 0.5)
    compute.launch(1, totals, 192 * 2, 1.0)  # at this rate, each multiply-add doubles a number
    assert totals.item() == start * 2 ** (192 * 2 / width)
