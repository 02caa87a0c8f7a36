"""`opkit doctor --gpu`, as far as it goes without a GPU. Nothing here looks at a time."""

import os
import runpy
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from optional_packages import oracle

from opkit.cli import main
from opkit.testing.gpu import benchmark, library, user_kernels
from opkit.testing.gpu.isolation import Failure, Isolated

pytestmark = pytest.mark.slow

STUB = Path(__file__).parents[2] / "support" / "stub_gpu"


@pytest.fixture
def stub_gpu(monkeypatch):
    oracle("cuda"), oracle("cuda.pathfinder")
    monkeypatch.syspath_prepend(STUB)


@pytest.fixture
def only(monkeypatch):
    """Leave out the other cases, since each takes a compilation."""

    def keep(of_library, of_users, timed):
        monkeypatch.setattr(library, "CASES", of_library)
        monkeypatch.setattr(user_kernels, "CASES", of_users)
        monkeypatch.setattr(benchmark, "CASES", [c for c in benchmark.CASES if c.name in timed])

    return keep


def test_a_small_t4_without_cublas_goes_on_after_an_illegal_access(
    stub_gpu, only, monkeypatch, capsys
):
    only(["mm", "negative strides"], ["indices", "lanes"], ["sum", "matmul"])
    monkeypatch.setenv("STUB_GPU_BREAKS", "indices")
    assert main(["doctor", "--gpu"]) == 1
    out = capsys.readouterr().out
    assert "Stub T4 (sm_75), 0.0 of 1.0 GiB free; driver for CUDA 13.0; NVRTC 1" in out
    assert "the CPU's: 2 passed, 0 failed" in out
    assert "sim: 1 passed, 1 failed\n  indices: DeviceError: CUDA says: cudaErrorIllegal" in out
    assert "results: 2 passed, 0 failed" in out and "A matrix is 4 by 4096" in out
    total, product = (line.split() for line in out.splitlines()[-2:])
    assert (total[0], total[-1], product[-4:]) == ("sum", "MISSED", ["no", "cuBLAS", "-", "none"])


def test_a_driver_that_is_older_than_nvrtc_is_named(stub_gpu, monkeypatch, capsys):
    monkeypatch.setenv("STUB_GPU_DRIVER", "11")
    assert main(["doctor", "--gpu"]) == 1
    out, err = capsys.readouterr()
    assert "driver loads code of CUDA 11 at most" in err and "passed" not in out


def test_a_rehearsal_checks_every_timed_case_and_gives_no_verdict(only, capsys):
    names = [case.name for case in benchmark.CASES]
    only(["mm"], ["maths"], names)
    assert main(["doctor", "--gpu", "sim"]) == 0
    out = capsys.readouterr().out
    rows = out.splitlines()[-len(names) :]
    assert "says nothing about a GPU" in out and out.count(" 0 failed") == 3
    assert [(row[:19].strip(), row[-1]) for row in rows] == [(name, "-") for name in names]


@pytest.mark.parametrize("name", user_kernels.CASES)
def test_a_users_kernel_gives_what_it_does_on_sim(name, cuda_device):
    user_kernels.check(name, cuda_device)


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(benchmark, "CASES", [benchmark.CASES[0]._replace(theirs=lambda xp, x: -x)])
    with pytest.raises(AssertionError, match="differs"):
        benchmark.measure("exp", "sim", (96, 64))


def test_the_targets():
    cases = {case.name: case for case in benchmark.CASES}
    figures = [(0.9, 1), (0.89, 3), (1, 0.99)]
    assert [benchmark.verdict(cases["sum"], *f) for f in figures] == ["met", "MISSED", "MISSED"]
    assert [benchmark.verdict(cases["softmax"], *f) for f in figures] == ["MISSED", "met", "MISSED"]


def test_a_job_that_crashes_or_hangs_costs_only_itself():
    with Isolated(seconds=1) as process:
        first = process.run(os.getpid)
        with pytest.raises(Failure, match="did not finish in 1 seconds"):
            process.run(time.sleep, 60)
    with Isolated() as process:
        with pytest.raises(Failure, match="crashed"):
            process.run(os._exit, 3)
        assert process.run(os.getpid) == process.run(os.getpid) != first


def test_the_stub_has_only_what_cupy_has():
    cupy, stub = pytest.importorskip("cupy"), runpy.run_path(str(STUB / "cupy.py"))

    def missing(ours, theirs):
        members = vars(ours).items() if isinstance(ours, SimpleNamespace | type) else ()
        for name, value in members:
            if not hasattr(theirs, name) and not name.startswith("_"):
                yield name
            elif not name.startswith("_"):
                yield from missing(value, getattr(theirs, name))

    names = ("cuda", "ndarray", "empty", "zeros", "from_dlpack", "get_default_memory_pool")
    assert list(missing(SimpleNamespace(**{name: stub[name] for name in names}), cupy)) == []
