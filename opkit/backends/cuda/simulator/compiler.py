"""Compiling for the simulator, with the Clang inside the ziglang package, and the cache for it."""

import contextlib
import functools
import json
import os
import platform
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opkit.backends import llvm_ir
from opkit.backends.cpu import cache
from opkit.backends.cpu.toolchain import Compiler, find_zig, scratch_folder
from opkit.backends.cuda import sources
from opkit.backends.cuda.cards import DEFAULT_CARD, Card
from opkit.backends.cuda.simulator import diagnostics, host
from opkit.backends.cuda.simulator.builder import Array
from opkit.backends.cuda.simulator.translate import Facts, Static, translate
from opkit.core.errors import CompileError, DeviceError, ErrorCode

HERE = Path(__file__).parent
# Clang's own CUDA front end, so the language is CUDA's and not an imitation made of macros.
_FRONT_END = (
    *("clang", "-x", "cuda", "--cuda-device-only", "-std=c++17"),
    *(
        "-nocudainc",
        "-nocudalib",
        "--cuda-path=none",
        "--cuda-feature=+ptx87",
        "-nostdinc",
    ),
    *("-O0", "-gline-tables-only", "-fno-discard-value-names"),  # every access, with line and name
    "-fdebug-compilation-dir=.",  # so that a header keeps its whole path
    *("-fwrapv", "-ffp-contract=off", "-fno-exceptions", "-fno-rtti"),
    "-ftrivial-auto-var-init=zero",  # it marks the declaration of each variable that has no value
    "-fno-strict-float-cast-overflow",
    *("-fsigned-char", "-fdeclspec", *diagnostics.STRICT_FLAGS),
    *(
        "-I",
        str(HERE / "include"),
        "-include",
        str(HERE / "include/cuda.h"),
        "-fno-caret-diagnostics",
    ),
)
BACK_END = ("cc", "-g0", "-fPIC", "-mcpu=baseline", "-w")
RUNTIME = ("-O2", "-std=c++17", "-fno-exceptions", "-fno-rtti", str(HERE / "runtime/runtime.cpp"))
_ENTRY = """extern "C" { __device__ void* opkit_entry = (void*)&OPKIT_KERNEL; }
#pragma clang attribute pop
"""
_KEEP_QUALIFIERS = "#undef __host__\n#undef __device__\n"
_SEARCH_PATHS = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")  # NVRTC does not look there
_TIMEOUT_SECONDS = 300


class Library:
    """A shared library. The cache is disposable, so its file is written again if it goes."""

    def __init__(self, binary: bytes) -> None:
        self.binary = binary
        self.name = cache.digest(binary) + host.SUFFIX

    def path(self) -> str:
        """Where the worker can load it from."""
        for folder in (cache.folder, cache.private_folder):
            file = folder() / "sim" / self.name
            with contextlib.suppress(OSError):
                if not (file.exists() and file.read_bytes() == self.binary):
                    cache.write(file, self.binary)
                return str(file)
        raise DeviceError("the simulator cannot write its kernels anywhere.\nSet OPKIT_CACHE_DIR.")


def runtime() -> Library:
    """The scheduler and the checks."""
    return _cached(lambda: ["runtime"], lambda: (_link(*RUNTIME), None))[0]


def kernel(source: str, name: str, card: Card = DEFAULT_CARD) -> tuple[Library, Facts]:
    """One kernel of the source, instrumented."""

    def build() -> tuple[bytes, Any]:
        code, facts = host_ir(source, name, card)
        return _link("-O1", "kernel.ll", code=code), (facts.signature.hex(), *facts[1:])

    library, fields = _cached(
        lambda: [source, name, repr(card), sources.header_fingerprint(source)], build
    )
    facts = Facts(*fields)
    return library, facts._replace(
        signature=bytes.fromhex(fields[0]),
        statics=[Static(Array(*array), *rest) for array, *rest in fields[4]],
        locals={int(site): Array(*array) for site, array in facts.locals.items()},
        headers={int(site): file for site, file in facts.headers.items()},
    )


def host_ir(source: str, name: str, card: Card = DEFAULT_CARD) -> tuple[str, Facts]:
    """The instrumented kernel as LLVM IR, which is the same for every processor."""
    text = sources.complete(source, name) + _ENTRY
    # The host decides how wide `long` is.
    target = ["--target=x86_64-windows-gnu"] if sys.platform == "win32" else []
    search = (
        ["-iquote", str(Path.cwd())] if sources.header_fingerprint(source) else []
    )  # as NVRTC does

    def clang(card: Card, *options: str, prefix: str = "") -> tuple[bytes | None, str]:
        files = {"input.cu": (prefix + text).encode(errors="replace")}
        architecture = f"--cuda-gpu-arch=sm_{card.architecture}"
        return run([*_FRONT_END, architecture, *target, *search, *options, "input.cu"], files)

    def front_end(*options: str, prefix: str = "") -> str:
        output, log = clang(card, *options, prefix=prefix)
        if output is None:
            raise diagnostics.compile_failure(
                source, name, card, log, lambda other: clang(other, *options, prefix=prefix)[1]
            )
        return output.decode(errors="replace").replace("\r\n", "\n")

    code = front_end("-S", "-emit-llvm")
    diagnostics.check_source(source, name, lambda: front_end("-E", prefix=_KEEP_QUALIFIERS))
    return translate(code, source, name)


def _link(*inputs: str, code: str = "") -> bytes:
    files = {"kernel.ll": code.encode()}
    if host.NEEDS_C_LIBRARY:
        output, log = run([*BACK_END, "-shared", *inputs], files)
    else:  # Clang and its linker alone: zig's own driver may first build libraries for a minute
        output, log = run(["clang", "-c", "-fPIC", "-w", *inputs], files)
        if output is not None:
            output, log = run(["ld.lld", "-shared", "kernel.o"], {"kernel.o": output})
    if output is None:
        raise CompileError(
            "\n".join(["the simulator could not build this.", *log.splitlines()[:4]])
        )
    return output


def run(arguments: list[str], files: dict[str, bytes]) -> tuple[bytes | None, str]:
    """Run zig among `files`. Returns what it made, if it succeeded, and its log."""
    try:
        with scratch_folder() as folder:
            for name, data in files.items():
                Path(folder, name).write_bytes(data)
            env = {key: value for key, value in os.environ.items() if key not in _SEARCH_PATHS}
            env["ZIG_LOCAL_CACHE_DIR"] = folder
            if not host.NEEDS_C_LIBRARY:  # it then builds nothing that is worth keeping
                env["ZIG_GLOBAL_CACHE_DIR"] = folder
            done = subprocess.run(
                [_zig(), *arguments, "-o", f"made{host.SUFFIX}"],
                cwd=folder,
                env=env,
                capture_output=True,
                timeout=_TIMEOUT_SECONDS,
            )
            made = None if done.returncode else Path(folder, f"made{host.SUFFIX}").read_bytes()
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CompileError(f"zig did not run: {error}") from None
    return made, done.stderr.decode(errors="replace")


@functools.cache
def _zig() -> str:
    if zig := find_zig():
        return zig
    raise DeviceError(
        "'sim' compiles kernels with the ziglang package, which is not installed.\n"
        "Run: pip install ziglang",
        ErrorCode.NotSupported,
    )


@functools.cache
def _version() -> str:
    """Changes with the compiler, the machine, or any file that shapes what is built."""
    files = [*HERE.glob("*.py"), *HERE.glob("*/*.h"), *HERE.glob("*/*.cpp")]
    files += [*HERE.parent.glob("*.cuh"), HERE.parent / "sources.py", Path(llvm_ir.__file__)]
    contents = b"".join(file.read_bytes() for file in sorted(files))
    return f"{Compiler('zig', (_zig(),)).identity} {platform.machine()} {cache.digest(contents)}"


def _cached(
    key: Callable[[], list[str]], build: Callable[[], tuple[bytes, Any]]
) -> tuple[Library, Any]:
    """An entry is a digest, a line of JSON and the binary: loading a damaged one could crash."""
    parts = key()
    file = cache.folder() / "sim" / cache.digest(json.dumps([_version(), *parts]).encode())
    digest = entry = b""
    with contextlib.suppress(OSError):
        digest, _, entry = file.read_bytes().partition(b"\n")
    if digest != cache.digest(entry).encode():
        binary, facts = build()
        entry = json.dumps(facts).encode() + b"\n" + binary
        with contextlib.suppress(OSError):
            if key() == parts:  # else a header was edited meanwhile
                cache.write(file, cache.digest(entry).encode() + b"\n" + entry)
    line, _, binary = entry.partition(b"\n")
    return Library(binary), json.loads(line)
