"""Say which devices, compiler and oracles are usable, and how to get the others."""

import argparse
import platform
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from opkit import __version__
from opkit.backends.cpu import cache
from opkit.backends.cpu.threads import get_num_threads

_ORACLE = "in the checkout, run: pip install '.[oracle]'"
_REINSTALL = "in the checkout, run: pip install ."
_IMPORT_SECONDS = 120
_TRY_DEVICE = """
import sys
sys.path.insert(0, sys.argv[2])
import opkit as ok
from opkit.backends.cuda.devices import driver
device = sys.argv[1]
try:
    if (found := ok.tensor([1.0], device=device).add(1).item()) != 2:
        raise ok.DeviceError(f"its kernel says that 1 + 1 is {found}")
except ok.OpkitError as error:
    print(error)
    sys.exit(1)
print(driver(device).name if device == "cuda" else "CUDA kernels on the CPU, with checks")
"""


class Finding(NamedTuple):
    name: str
    usable: bool
    detail: str


def describe(parser: argparse.ArgumentParser) -> None:
    """It has no options."""


def run(options: argparse.Namespace) -> int:
    print(f"opkit {__version__} on Python {platform.python_version()}, {platform.platform()}")
    course = ("jupyterlab", "matplotlib", "onnx", "sympy")
    _show("Devices", _devices())
    _show("Compiler, for the optimized kernels", [_compiler()])
    _show("The course", [_package(name, _REINSTALL) for name in course])
    _show("Oracles, for tests alone", [_package(n, _ORACLE) for n in ("torch", "onnxruntime")])
    return 0


def _show(title: str, findings: list[Finding]) -> None:
    print(f"\n{title}")
    for name, usable, detail in findings:
        print(f"  {'yes' if usable else 'no':4}{name:13}{detail}", flush=True)


def _devices() -> list[Finding]:
    return [
        Finding("cpu", True, f"{get_num_threads()} threads (set OPKIT_NUM_THREADS to change that)"),
        Finding("meta", True, "shapes and dtypes without data"),
        _cuda_device("cuda"),
        _cuda_device("sim"),
    ]


def _cuda_device(name: str) -> Finding:
    """Run a kernel on it, in another process, since a broken driver can take this one down."""
    done = _python(_TRY_DEVICE, name)
    if done is None:
        return Finding(name, False, "running a kernel on it does not finish")
    detail = done.stdout.strip() or _last_words(done)
    return Finding(name, done.returncode == 0, detail.replace("\n", f"\n{'':19}"))


def _compiler() -> Finding:
    found = cache.working_compiler()
    if isinstance(found, str):
        remedy = "Run `pip install ziglang`, or name a compiler in OPKIT_CXX"
        return Finding("C++", False, f"{found}\n{'':19}{remedy}. The portable kernels still work.")
    return Finding("C++", True, f"{found.name}; kernels are cached in {cache.folder()}")


def _package(name: str, remedy: str) -> Finding:
    """Import it in another process, since a broken package can take this one down."""
    done = _python("import sys; print(__import__(sys.argv[1]).__version__)", name)
    if done is None:
        return Finding(name, False, "importing it does not finish")
    if done.returncode == 0:
        return Finding(name, True, done.stdout.strip())
    last = _last_words(done)
    cause = "not installed" if f"No module named '{name}'" in last else last
    return Finding(name, False, f"{cause}; {remedy}")


def _python(script: str, name: str) -> subprocess.CompletedProcess[str] | None:
    """None if it takes too long. Its second argument says where this opkit is."""
    command = [sys.executable, "-P", "-c", script, name, str(Path(__file__).parents[2])]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=_IMPORT_SECONDS)
    except subprocess.TimeoutExpired:
        return None


def _last_words(done: subprocess.CompletedProcess[str]) -> str:
    return done.stderr.strip().rpartition("\n")[2] or f"it exits with status {done.returncode}"
