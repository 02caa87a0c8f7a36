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
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opkit.backends import sources
from opkit.backends.cpu.targets import HOST, Target
from opkit.core import progress
from opkit.core.errors import CompileError

FLAGS = (
    "-std=c++17",
    "-g0",
    "-w",  # warnings would crowd the errors out of a message
    "-fwrapv",  # integers wrap, as in NumPy and PyTorch
    "-fsigned-char",  # as on x86; on Arm Linux it would be unsigned
    "-ffp-contract=off",  # fuse only where the source says so, so all paths give the same bits
    # These two free the vectoriser and, unlike fast-math, change no value.
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-exceptions",
    "-ffreestanding",
    "-march=native" if HOST.processor == "x86_64" else "-mcpu=native",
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
_WINDOWS_SUPPORT = Path(__file__).with_name("windows.c")
OUTPUT = "kernel.so"  # what a step of a build must write, whatever is in it
_TIMEOUT_SECONDS = 300
_MOST_LINES = 4


class Built(NamedTuple):
    """What a step of a build wrote, and what it said."""

    output: bytes
    log: str

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace").replace("\r\n", "\n")


class Compiler(NamedTuple):
    name: str
    command: tuple[str, ...]
    flags: tuple[str, ...] = FLAGS
    target: Target | None = None  # for zig's Clang, which leaves the linking to us

    @property
    def identity(self) -> str:
        """Changes when the compiler does. Asking it for its version would take longer."""
        status = Path(shutil.which(self.command[0]) or self.command[0]).stat()
        support = sources.read(_WINDOWS_SUPPORT) if self.target and HOST.system == "win32" else ""
        return f"{self.command} {status.st_size} {status.st_mtime_ns} {support}"

    def with_flags(self, *flags: str) -> "Compiler":
        """The same compiler, with these flags after its own."""
        return self._replace(flags=(*self.flags, *flags))

    def translate(self, source: str, *flags: str, file: str = "kernel.cpp") -> Built:
        """What the flags ask for, such as assembly with -S. `file`'s suffix is the language."""
        arguments = [*self.command, *self.flags, *flags, file, "-o", OUTPUT]
        return self._step(arguments, {file: source.encode()})

    def compile(self, source: str, file: str = "kernel.cpp") -> Built:
        """A shared library."""
        if self.target is None:
            # On Linux the process has the C library already, and a laptop may lack its static part.
            bare = ["-nostdlib"] * (HOST.system == "linux")
            return self.translate(source, "-shared", "-fPIC", *bare, file=file)
        compiled = self.translate(source, "-c", file=file)
        objects = {"kernel.o": compiled.output}
        if self.target.system == "win32":
            objects["windows.o"] = _windows_support(self.command[0], self.target)
        arguments, files = self.target.link_step(objects, OUTPUT)
        return Built(self._step([self.command[0], *arguments], files).output, compiled.log)

    def _step(self, command: Sequence[str], files: Mapping[str, bytes]) -> Built:
        status, built = run(self.name, command, files)
        if status == 0:
            return built
        lines = built.log.splitlines()
        first = next((i for i, line in enumerate(lines) if "error:" in line), 0)
        headline = f"{self.name} failed with status {status}."
        raise CompileError("\n".join([headline, *lines[first : first + _MOST_LINES]]))


def zig_clang(zig: str, flags: tuple[str, ...] = FLAGS, target: Target = HOST) -> Compiler:
    """The Clang inside zig. At -O2 it vectorises all that it can, which GCC needs -O3 for."""
    options = *target.options, *target.header_options(zig), "-O2", "-DNDEBUG"
    return Compiler("zig's Clang", (zig, "clang", *options), flags, target)


@functools.cache
def _windows_support(zig: str, target: Target) -> bytes:
    compiler = zig_clang(zig, ("-w", "-ffreestanding"), target)
    return compiler.translate(sources.read(_WINDOWS_SUPPORT), "-c", file="windows.c").output


def run(
    name: str,
    command: Sequence[str],
    files: Mapping[str, bytes],
    unset: Sequence[str] = (),
    zig_cache: Path | None = None,
) -> tuple[int, Built]:
    """Run a step of a build among `files`, without the environment's variables in `unset`.

    A step for which zig builds libraries of its own keeps them in `zig_cache`, and may take long.
    """
    env = {key: value for key, value in os.environ.items() if key not in unset}
    try:
        with _scratch_folder() as folder:
            for file, data in files.items():
                Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, file).write_bytes(data)
            # zig would otherwise need a writable home for caches of its own.
            env |= {"ZIG_GLOBAL_CACHE_DIR": str(zig_cache or folder), "ZIG_LOCAL_CACHE_DIR": folder}
            status, log = _wait_for(
                command, folder, env, _TIMEOUT_SECONDS * (6 if zig_cache else 1)
            )
            output = b"" if status else Path(folder, OUTPUT).read_bytes()
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CompileError(f"{name} did not run: {error}") from None
    return status, Built(output, log.decode(errors="replace").replace("\r\n", "\n"))


def _wait_for(
    command: Sequence[str], folder: str, env: dict[str, str], seconds: int
) -> tuple[int, bytes]:
    """Its status and its log."""
    nothing = subprocess.DEVNULL
    with (
        subprocess.Popen(
            command, cwd=folder, env=env, stdin=nothing, stdout=nothing, stderr=subprocess.PIPE
        ) as process,
        progress.slow("compiling a kernel, once") as advance,
    ):
        try:
            for _ in range(seconds):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    log = process.communicate(timeout=1)[1]
                    return process.returncode, log
                advance(0)
            raise subprocess.TimeoutExpired(command[0], seconds)
        finally:
            process.kill()
            process.wait()  # on Windows, its folder cannot be deleted until it has gone


@contextlib.contextmanager
def _scratch_folder() -> Iterator[str]:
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
            words = shlex.split(setting.replace("\\", "\\\\") if os.name == "nt" else setting)
    found = shutil.which(words[0])
    program = str(Path(found).absolute()) if found else words[0]  # it runs in another folder
    return Compiler(f"OPKIT_CXX ({words[0]})", (program, *words[1:], "-O3"))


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
        yield zig_clang(zig)
    for name in ("clang++", "g++", "c++"):
        if path := shutil.which(name):
            yield Compiler(name, (path, "-O3"))


@functools.cache
def processor() -> str:
    """What `-march=native` depends on, so that machines can share a cache folder."""
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, encoding="utf-8").stdout
    try:
        first = Path("/proc/cpuinfo").read_text(encoding="utf-8").partition("\n\n")[0]
    except OSError:
        return f"{platform.processor()} {platform.node()}"
    wanted = ("model name", "flags", "Features", "CPU part")
    return "\n".join(line for line in first.splitlines() if line.startswith(wanted))
