"""Compiled libraries on disk. The folder is disposable: anything in it can be built again."""

import atexit
import codecs
import contextlib
import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path
from typing import NamedTuple

from opkit.backends.cpu import codegen, toolchain
from opkit.backends.cpu.toolchain import Built, Compiler
from opkit.core.errors import CompileError

_READS_FILES = re.compile(r"#\s*(include|import|embed)|__has_include")
# The preprocessor's mark for entering a file. A system header's has a 3 after the 1.
_ENTERED_FILE = re.compile(rb'^# \d+ "(.*)" 1\r?$', re.MULTILINE)
_REMOVE_LATER = """
import os, shutil, sys, time
for _ in range(600):
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    if not os.path.exists(sys.argv[1]):
        break
    time.sleep(0.1)
"""


def folder() -> Path:
    """OPKIT_CACHE_DIR, else the user's cache folder."""
    if chosen := os.environ.get("OPKIT_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    try:
        import platformdirs
    except ImportError:  # a bare checkout
        return private_folder()
    return platformdirs.user_cache_path("opkit")


@functools.cache
def private_folder() -> Path:
    """A temporary one, for when `folder` cannot be used."""
    path = tempfile.mkdtemp(prefix="opkit-")
    atexit.register(_remove, path, os.getpid())
    return Path(path)


def writable(name: str) -> Path:
    """A folder of this name in the cache, or in the temporary one if the cache is read-only."""
    with contextlib.suppress(OSError):
        (path := folder() / name).mkdir(parents=True, exist_ok=True)
        if os.access(path, os.W_OK):
            return path
    (path := private_folder() / name).mkdir(exist_ok=True)
    return path


def _remove(path: str, owner: int) -> None:
    if os.getpid() != owner:  # a forked child inherits the hook, but not the folder
        return
    shutil.rmtree(path, ignore_errors=True)
    if sys.platform == "win32" and Path(path).exists():  # a loaded library cannot be deleted there
        child = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _REMOVE_LATER, path],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            creationflags=subprocess.CREATE_NO_WINDOW,
        )
        child.returncode = 0  # it is meant to outlive this process


def digest(data: bytes) -> str:
    """A file name that stands for `data`."""
    return hashlib.sha256(data).hexdigest()[:24]


class Library(ctypes.CDLL):
    """A loaded library, and what the compiler said when it built it."""

    def __init__(self, file: Path) -> None:
        super().__init__(str(file))
        self.path, log = str(file), file.with_suffix(".log")
        self.warnings = log.read_text("utf-8", "replace") if log.exists() else ""


class Includes(NamedTuple):
    """What the compiler reads for a source, besides the source."""

    key: str = ""  # a digest of the preprocessed text
    files: tuple[tuple[Path, bytes], ...] = ()  # those that are not the system's, as they were

    @property
    def is_current(self) -> bool:
        try:
            return all(path.read_bytes() == data for path, data in self.files)
        except OSError:
            return False


def includes(source: str, compiler: Compiler) -> Includes:
    """Asks the preprocessor, if the source has any directive that reads a file."""
    if not _READS_FILES.search(source):
        return Includes()
    text = compiler.translate(source, "-E").output
    return Includes(digest(text), tuple((path, path.read_bytes()) for path in entered_files(text)))


def entered_files(preprocessed: bytes) -> list[Path]:
    """The headers that the preprocessor read, apart from the system's."""
    marked = _ENTERED_FILE.findall(preprocessed)
    names = {os.fsdecode(codecs.escape_decode(name)[0]) for name in marked}
    return [path for path in map(Path, sorted(names)) if path.is_absolute()]


def load(source: str, compiler: Compiler, included: str = "", file: str = "kernel.cpp") -> Library:
    """The library for `source`, compiled now unless the cache has it.

    `included` is the key of its `includes`, and `file` the name under which it is compiled.
    """
    try:
        parts = (source + included, compiler.identity, *compiler.flags, toolchain.processor())
    except OSError as error:
        raise CompileError(f"{compiler.name} cannot be found: {error.strerror}") from None
    key = digest("\0".join(parts).encode())
    with contextlib.suppress(OSError):
        for path in (folder() / key).glob("*.so"):
            # A file is named by its contents, because loading a damaged one can kill the process.
            if path.stem == digest(path.read_bytes()):
                return Library(path)
    built = compiler.compile(source, file)
    with contextlib.suppress(OSError):
        return _store(folder() / key, built)
    try:  # the cache is read-only, full, or mounted without the right to execute
        return _store(private_folder() / key, built)
    except OSError as error:
        raise CompileError(f"what {compiler.name} built cannot be loaded: {error}") from None


def _store(entry: Path, built: Built) -> Library:
    file = entry / f"{digest(built.output)}.so"
    if built.log:
        write(file.with_suffix(".log"), built.log.encode())
    write(file, built.output)
    return Library(file)


def write(file: Path, data: bytes) -> None:
    """Write, then rename, so that another process sees the whole file or none."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(file)
    except PermissionError:  # Windows replaces no file that is open, as another process's may be
        if not (file.exists() and file.read_bytes() == data):
            raise
    finally:
        partial.unlink(missing_ok=True)


def compiled(source: str) -> Library:
    """`load`, with the compiler that works."""
    return load(source, required_compiler())


def required_compiler() -> Compiler:
    """`working_compiler`, for a caller that cannot do without."""
    compiler = working_compiler()
    if isinstance(compiler, str):
        raise CompileError(f"there is no C++ compiler: {compiler}")
    return compiler


def runtime_source() -> str:
    """What every kernel needs, so it is also what a compiler is tried on."""
    files = ("signals.h", "signals_posix.cpp", "signals_windows.cpp", "pool.cpp", "loop.cpp")
    return codegen.headers() + "".join(map(codegen.own_file, files))


@functools.cache
def working_compiler() -> Compiler | str:
    """The first compiler whose output loads, or else the reason why there is none."""
    reasons = []
    for compiler in toolchain.candidates():
        try:
            load(runtime_source(), compiler)  # one too old for the headers is no use
        except CompileError as error:
            reasons.append(" ".join(str(error).splitlines()[:2]))
        else:
            return compiler
    return "; ".join(reasons) or "neither the ziglang package nor a system compiler is installed"
