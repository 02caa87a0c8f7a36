"""Finding a C++ compiler and running it."""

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

from opkit.core.errors import CompileError

FLAGS = (
    "-std=c++17",
    "-O3",
    "-g0",
    "-shared",
    "-fPIC",
    "-fwrapv",  # integers wrap, as in NumPy and PyTorch
    "-ffp-contract=off",  # fuse only where the source says so, so all paths give the same bits
    "-fno-math-errno",  # with the next: frees the vectoriser and, unlike fast-math, changes no value
    "-fno-trapping-math",
    "-fno-exceptions",
    "-ffreestanding",
    # No C or C++ library is needed, which saves zig the seconds that it takes to build one.
    *(() if sys.platform in ("darwin", "win32") else ("-nostdlib",)),
    "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native",
)
_TIMEOUT_SECONDS = 300
_MOST_LINES = 12


class Compiler(NamedTuple):
    name: str
    command: tuple[str, ...]

    @property
    def identity(self) -> str:
        """Changes when the compiler does. Asking it for its version would take longer."""
        status = Path(shutil.which(self.command[0]) or self.command[0]).stat()
        return f"{self.command} {status.st_size} {status.st_mtime_ns}"

    def compile(self, source: str) -> bytes:
        """A shared library."""
        with tempfile.TemporaryDirectory(prefix="opkit-") as folder:
            Path(folder, "kernel.cpp").write_text(source, encoding="utf-8")
            # zig would otherwise need a writable home for caches of its own.
            env = os.environ | {"ZIG_GLOBAL_CACHE_DIR": folder, "ZIG_LOCAL_CACHE_DIR": folder}
            command = [*self.command, *FLAGS, "kernel.cpp", "-o", "kernel.so"]
            try:
                done = subprocess.run(
                    command, cwd=folder, env=env, capture_output=True, timeout=_TIMEOUT_SECONDS
                )
                if done.returncode == 0:
                    return Path(folder, "kernel.so").read_bytes()
            except (OSError, subprocess.TimeoutExpired) as error:
                raise CompileError(f"{self.name} did not run: {error}") from None
        log = done.stderr.decode(errors="replace").splitlines()[:_MOST_LINES]
        raise CompileError("\n".join([f"{self.name} failed with status {done.returncode}.", *log]))


def candidates() -> Iterator[Compiler]:
    """The compilers to try, best first. OPKIT_CXX names the only one to try."""
    if words := shlex.split(os.environ.get("OPKIT_CXX", ""), posix=os.name == "posix"):
        yield Compiler(f"OPKIT_CXX ({words[0]})", (shutil.which(words[0]) or words[0], *words[1:]))
        return
    package = importlib.util.find_spec("ziglang")
    if (
        package
        and package.origin
        and (zig := shutil.which("zig", path=Path(package.origin).parent))
    ):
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
