"""Say which devices, compiler and oracles are usable, and how to get the others."""

import argparse
import os
import platform
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from opkit import __version__
from opkit.backends.cpu import cache

_ORACLE = "in the checkout, run: pip install '.[oracle]'"
_REINSTALL = "in the checkout, run: pip install ."
_IMPORT_SECONDS = 120
_TRY_DEVICE = """
import sys
sys.path.insert(0, sys.argv[2])
from opkit.cli.trial import main
sys.exit(main(sys.argv[1]))
"""


class Finding(NamedTuple):
    name: str
    usable: bool
    detail: str


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpu",
        nargs="?",
        const="cuda",
        choices=["cuda", "sim"],
        help="test and time the GPU instead, and print a report to send us; `sim` rehearses that",
    )


def run(options: argparse.Namespace) -> int:
    print(f"opkit {__version__} on Python {platform.python_version()}, {platform.platform()}")
    if options.gpu:
        from opkit.testing.gpu.report import print_report  # it loads every operator

        return 0 if print_report(options.gpu) else 1
    course = ("jupyterlab", "matplotlib", "onnx")
    _show("Devices", map(_device, ("cpu", "meta", "cuda", "sim")))
    _show("Compiler, for the optimized kernels", [_compiler()])
    _show("The course", [_package(name, _REINSTALL) for name in course])
    _show("For tests and compare", [_package(n, _ORACLE) for n in ("torch", "onnxruntime")])
    return 0


def _show(title: str, findings: Iterable[Finding]) -> None:
    print(f"\n{title}", flush=True)
    for name, usable, detail in findings:
        print(f"  {'yes' if usable else 'no':4}{name:13}{detail}", flush=True)


def _device(name: str) -> Finding:
    """Run a kernel on it, in another process, since a broken driver can take this one down."""
    done = _python(_TRY_DEVICE, name)
    if done is None:
        return Finding(name, False, "running a kernel on it does not finish")
    detail = done.stdout.strip() or f"running a kernel on it fails: {_last_words(done)}"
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
        return subprocess.run(
            command,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=os.environ | {"PYTHONIOENCODING": "utf-8:backslashreplace", "OPKIT_PROGRESS": "0"},
            timeout=_IMPORT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return None


def _last_words(done: subprocess.CompletedProcess[str]) -> str:
    return done.stderr.strip().rpartition("\n")[2] or f"it exits with status {done.returncode}"
