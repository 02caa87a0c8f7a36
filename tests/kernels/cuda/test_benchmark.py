"""The GPU benchmark, as far as it goes without a GPU. Nothing here looks at a time."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    return importlib.import_module("gpu")


def test_a_rehearsal_checks_every_case_and_gives_no_verdict(gpu, capsys):
    assert gpu.main(["--device", "sim"]) == 0
    rows = capsys.readouterr().out.splitlines()[4:]
    assert [row.split(" | ")[0][2:] for row in rows] == [case.name for case in gpu.CASES]
    assert all(row.endswith("| - |") for row in rows)


def test_a_wrong_result_is_not_timed(gpu):
    with pytest.raises(SystemExit, match="differs"):
        gpu.measure(gpu.Rehearsal(), gpu.CASES[0]._replace(theirs=lambda xp, x: -x))


def test_the_targets(gpu):
    cases = {case.name: case for case in gpu.CASES}
    figures = [(0.9, 1), (0.89, 3), (1, 0.99)]
    assert [gpu.verdict(cases["sum"], *each) for each in figures] == ["met", "MISSED", "MISSED"]
    assert [gpu.verdict(cases["softmax"], *each) for each in figures] == ["MISSED", "met", "MISSED"]
