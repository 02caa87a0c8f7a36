"""Finding a C++ compiler and running it."""

import contextlib
import functools
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from opkit.core import progress
from opkit.core.errors import CompileError

FLAGS = (
    "-std=c++17",
    "-O3",
    "-g0",
    "-w",  # warnings would crowd the errors out of a message
    "-shared",
    "-fPIC",
    "-fwrapv",  # integers wrap, as in NumPy and PyTorch
    "-ffp-contract=off",  # fuse only where the source says so, so all paths give the same bits
    # These two free the vectoriser and, unlike fast-math, change no value.
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-exceptions",
    "-ffreestanding",
    # No C or C++ library is needed, which saves zig the seconds that it takes to build one.
    *(() if sys.platform in ("darwin", "win32") else ("-nostdlib",)),
    "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native",
)
# For a user's own kernel. C++ lets a compiler assume that every loop ends, and so delete one that
# does not. Warnings are for likely mistakes, and not for style.
USER_FLAGS = (
    *(flag for flag in FLAGS if flag != "-w"),
    "-fno-finite-loops",
    *("-Wall", "-Wno-unused", "-Wunused-value", "-Wno-sign-compare", "-Wno-unknown-pragmas"),
    *("-Wno-bitwise-conditional-parentheses", "-Wno-bitwise-instead-of-logical"),
    *("-Wno-bitwise-op-parentheses", "-Wno-logical-op-parentheses", "-Wno-missing-braces"),
    *("-Wno-vla-extension", "-Wno-psabi", "-Wno-unknown-warning-option"),
)
_TIMEOUT_SECONDS = 300
_MOST_LINES = 4


class Built(NamedTuple):
    """What a compiler wrote: a shared library, unless its flags ask for something else."""

    output: bytes
    warnings: str


class Compiler(NamedTuple):
    name: str
    command: tuple[str, ...]
    flags: tuple[str, ...] = FLAGS

    @property
    def identity(self) -> str:
        """Changes when the compiler does. Asking it for its version would take longer."""
        status = Path(shutil.which(self.command[0]) or self.command[0]).stat()
        return f"{self.command} {status.st_size} {status.st_mtime_ns}"

    def compile(self, source: str, file: str = "kernel.cpp") -> Built:
        """`file` is the name that the source gets, whose suffix gives its language."""
        try:
            with scratch_folder() as folder:
                Path(folder, file).write_text(source, encoding="utf-8")
                done = self._run(folder, file)
                log = done.stderr.decode(errors="replace")
                if done.returncode == 0:
                    return Built(Path(folder, "kernel.so").read_bytes(), log)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise CompileError(f"{self.name} did not run: {error}") from None
        lines = log.splitlines()
        first = next((i for i, line in enumerate(lines) if "error:" in line), 0)
        headline = f"{self.name} failed with status {done.returncode}."
        raise CompileError("\n".join([headline, *lines[first : first + _MOST_LINES]]))

    def with_flags(self, *flags: str) -> "Compiler":
        """The same compiler, with these flags after its own."""
        return self._replace(flags=(*self.flags, *flags))

    def _run(self, folder: str, file: str) -> "subprocess.CompletedProcess[bytes]":
        # zig would otherwise need a writable home for caches of its own.
        env = os.environ | {"ZIG_GLOBAL_CACHE_DIR": folder, "ZIG_LOCAL_CACHE_DIR": folder}
        command = [*self.command, *self.flags, file, "-o", "kernel.so"]
        with (
            subprocess.Popen(
                command, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
            ) as process,
            progress.slow("compiling a kernel, once") as advance,
        ):
            try:
                for _ in range(_TIMEOUT_SECONDS):
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        log = process.communicate(timeout=1)[1]
                        return subprocess.CompletedProcess(command, process.returncode, b"", log)
                    advance(0)
                raise subprocess.TimeoutExpired(self.name, _TIMEOUT_SECONDS)
            finally:
                process.kill()


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    """Not a TemporaryDirectory, which a forked child would delete on exit, under the compiler."""
    folder = tempfile.mkdtemp(prefix="opkit-")
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _chosen(setting: str) -> Compiler:
    """From a program's name or path, which may hold spaces, or else from a command line."""
    words = [setting]
    if not shutil.which(setting):
        with contextlib.suppress(ValueError):  # an open quote: it is then reported as not found
            words = shlex.split(setting, posix=os.name == "posix")
    found = shutil.which(words[0])
    program = str(Path(found).absolute()) if found else words[0]  # it runs in another folder
    return Compiler(f"OPKIT_CXX ({words[0]})", (program, *words[1:]))


def find_zig() -> str | None:
    """The program inside the ziglang package."""
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        return None
    return shutil.which("zig", path=Path(package.origin).parent)


def candidates() -> Iterator[Compiler]:
    """The compilers to try, best first. OPKIT_CXX names the only one to try."""
    if setting := os.environ.get("OPKIT_CXX", "").strip():
        yield _chosen(setting)
        return
    if zig := find_zig():
        yield Compiler("zig cc", (zig, "cc"))
    for name in ("clang++", "g++", "c++"):
        if path := shutil.which(name):
            yield Compiler(name, (path,))


@functools.cache
def processor() -> str:
    """What `-march=native` depends on, so that machines can share a cache folder."""
    try:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return f"{platform.machine()} {platform.processor()} {platform.node()}"
    wanted = ("model name", "flags", "Features", "CPU part")
    return "\n".join(line for line in first.splitlines() if line.startswith(wanted))
