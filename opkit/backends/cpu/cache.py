"""Compiled libraries on disk. The folder is disposable: anything in it can be built again."""

import atexit
import contextlib
import ctypes
import functools
import hashlib
import os
import shutil
import tempfile
import uuid
from pathlib import Path

from opkit.backends.cpu import codegen, toolchain
from opkit.backends.cpu.toolchain import Compiler
from opkit.core.errors import CompileError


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


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child inherits the hook, but not the folder
        shutil.rmtree(path, ignore_errors=True)


def digest(data: bytes) -> str:
    """A file name that stands for `data`."""
    return hashlib.sha256(data).hexdigest()[:24]


def load(source: str, compiler: Compiler) -> ctypes.CDLL:
    """The library for `source`, compiled now unless the cache has it."""
    try:
        parts = (source, compiler.identity, *toolchain.FLAGS, toolchain.processor())
    except OSError as error:
        raise CompileError(f"{compiler.name} cannot be found: {error.strerror}") from None
    key = digest("\0".join(parts).encode())
    with contextlib.suppress(OSError):
        for path in (folder() / key).glob("*.so"):
            # A file is named by its contents, because loading a damaged one can kill the process.
            if path.stem == digest(path.read_bytes()):
                return ctypes.CDLL(str(path))
    binary = compiler.compile(source)
    with contextlib.suppress(OSError):
        return _store(folder() / key, binary)
    try:  # the cache is read-only, full, or mounted without the right to execute
        return _store(private_folder() / key, binary)
    except OSError as error:
        raise CompileError(f"what {compiler.name} built cannot be loaded: {error}") from None


def _store(entry: Path, binary: bytes) -> ctypes.CDLL:
    write(file := entry / f"{digest(binary)}.so", binary)
    return ctypes.CDLL(str(file))


def write(file: Path, data: bytes) -> None:
    """Write, then rename, so that another process sees the whole file or none."""
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def compiled(source: str) -> ctypes.CDLL:
    """`load`, with the compiler that works."""
    compiler = working_compiler()
    if isinstance(compiler, str):
        raise CompileError(f"there is no C++ compiler: {compiler}")
    return load(source, compiler)


def runtime_source() -> str:
    """What every kernel needs, so it is also what a compiler is tried on."""
    return codegen.headers() + codegen.own_file("pool.cpp") + codegen.own_file("walk.cpp")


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
