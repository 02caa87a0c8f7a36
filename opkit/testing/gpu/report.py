"""The report on a GPU: versions, the card, how many checks pass, and the benchmark's table."""

import textwrap
from collections.abc import Callable, Collection
from typing import TypeVar, cast

from opkit.backends.cuda import installation, nvrtc
from opkit.backends.cuda.cupy_driver import CuPyDriver
from opkit.backends.cuda.devices import driver
from opkit.core.errors import DeviceError
from opkit.core.progress import slow
from opkit.testing.gpu import benchmark, library, user_kernels
from opkit.testing.gpu.isolation import Failure, Isolated

_Result = TypeVar("_Result")

_PACKAGES = r"numpy|ml-dtypes|ziglang|cupy.*|cuda-pathfinder|google-colab"
_FAILURES_SHOWN, _LINES_SHOWN = 3, 4  # in each part; of each failure


class Report:
    """Each method prints one part. `failed` and `missed` name the cases so far, and the targets."""

    def __init__(self, device: str, process: Isolated) -> None:
        self.device, self._process = device, process
        self.failed: list[str] = []
        self.missed: list[str] = []

    def machine(self) -> None:
        """Raises a DeviceError if the device cannot be used at all."""
        packages = installation.installed(_PACKAGES).items()
        print(", ".join(f"{name} {version}" for name, version in packages), flush=True)
        try:
            print(self._process.run(_card, self.device), flush=True)
        except Failure as failure:
            raise DeviceError(str(failure).removeprefix("DeviceError: ")) from None

    def checks(self) -> None:
        self._part("Library kernels against the CPU's", library.check, library.CASES)
        self._part("Users' kernels against sim", user_kernels.check, user_kernels.CASES)

    def speed(self) -> None:
        try:
            shape = self._process.run(benchmark.matrix_shape, self.device)
            bandwidth = self._process.run(benchmark.copy_bandwidth, self.device, shape)
        except Failure as failure:
            self.failed.append("benchmark")
            print(f"\nThe benchmark could not start: {failure}")
            return
        names = [case.name for case in benchmark.CASES]
        timings = self._part("Benchmark's results", benchmark.measure, names, shape)
        rival = "CuPy" if self.device == "cuda" else "NumPy"
        rows = [["", "opkit, ms", "of a copy", f"{rival}, ms", "speed-up", "target"]]
        rows += [self._row(case, timings.get(case.name), bandwidth) for case in benchmark.CASES]
        print(f"\nA matrix is {shape[0]} by {shape[1]}; a copy moves {bandwidth / 1e9:.0f} GB/s")
        for name, *cells in rows:
            print(f"{name:19}{''.join(f'{cell:>11}' for cell in cells)}")

    def _row(self, case: benchmark.Case, timing: benchmark.Timing | None, copy: float) -> list[str]:
        if timing is None:
            return [case.name, "FAILED"]
        moved, ours, theirs = timing
        share = moved / ours / copy
        cells = [case.name, f"{ours * 1e3:.3f}", f"{share:.1%}"]
        if theirs is None:
            return [*cells, "no cuBLAS", "-", "none"]
        verdict = benchmark.verdict(case, share, theirs / ours) if self.device == "cuda" else "-"
        if verdict == "MISSED":
            self.missed.append(case.name)
        return [*cells, f"{theirs * 1e3:.3f}", f"{theirs / ours:.3f}", verdict]

    def _part(
        self, title: str, job: Callable[..., _Result], names: Collection[str], *arguments: object
    ) -> dict[str, _Result]:
        """Run `job(name, device, *arguments)` for each name, and return the results that came."""
        results, failures = {}, {}
        with slow(title, len(names)) as advance:
            for name in names:
                try:
                    results[name] = self._process.run(job, name, self.device, *arguments)
                except Failure as failure:
                    failures[name] = str(failure)
                advance()
        self.failed += failures
        print(f"\n{title}: {len(results)} passed, {len(failures)} failed", flush=True)
        for name in list(failures)[:_FAILURES_SHOWN]:
            lines = f"{name}: {failures[name]}".splitlines()[:_LINES_SHOWN]
            print("  " + "\n    ".join(line[:200] for line in lines), flush=True)
        if others := list(failures)[_FAILURES_SHOWN:]:
            print(f"  also: {textwrap.shorten('; '.join(others), 400)}", flush=True)
        return results


def print_report(device: str) -> bool:
    """Print all of it, and return whether every result was right."""
    with Isolated() as process:
        report = Report(device, process)
        report.machine()
        report.checks()
        report.speed()
    return not report.failed


def _card(device: str) -> str:
    if device == "sim":
        return "A rehearsal on the simulator, which says nothing about a GPU"
    cuda = cast(CuPyDriver, driver(device))
    free, total = (each / 2**30 for each in cuda.gpu.mem_info)
    loads, (major, minor) = cuda.cupy.cuda.runtime.driverGetVersion(), nvrtc.version()
    return (
        f"{cuda.name} (sm_{cuda.gpu.compute_capability}), {free:.1f} of {total:.1f} GiB free; "
        f"driver for CUDA {loads // 1000}.{loads % 1000 // 10}; NVRTC {major}.{minor}"
    )
