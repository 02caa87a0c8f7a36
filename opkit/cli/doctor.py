"""Say which devices, compiler and oracles are usable, and how to get the others."""

import argparse
import platform
import subprocess
import sys
from typing import NamedTuple

from opkit import __version__

_ORACLE = "in the checkout, run: pip install '.[oracle]'"
_REINSTALL = "in the checkout, run: pip install ."
_IMPORT_SECONDS = 120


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
    from opkit.backends.cpu.threads import thread_count

    no_kernels = "this version of opkit has no CUDA kernels; no lesson needs them"
    return [
        Finding("cpu", True, f"{thread_count()} threads (set OPKIT_NUM_THREADS to change that)"),
        Finding("meta", True, "shapes and dtypes without data"),
        Finding("cuda", False, no_kernels),
        Finding("sim", False, no_kernels),
    ]


def _compiler() -> Finding:
    from opkit.backends.cpu import cache

    found = cache.working_compiler()
    if isinstance(found, str):
        remedy = "Run `pip install ziglang`, or name a compiler in OPKIT_CXX"
        return Finding("C++", False, f"{found}\n{'':19}{remedy}. The portable kernels still work.")
    return Finding("C++", True, f"{found.name}; kernels are cached in {cache.folder()}")


def _package(name: str, remedy: str) -> Finding:
    """Import it in another process, since a broken package can take this one down."""
    script = "import sys; print(__import__(sys.argv[1]).__version__)"
    command = [sys.executable, "-P", "-c", script, name]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_IMPORT_SECONDS)
    except subprocess.TimeoutExpired:
        return Finding(name, False, "importing it does not finish")
    if done.returncode == 0:
        return Finding(name, True, done.stdout.strip())
    last = done.stderr.strip().rpartition("\n")[2] or f"it exits with status {done.returncode}"
    cause = "not installed" if f"No module named '{name}'" in last else last
    return Finding(name, False, f"{cause}; {remedy}")
