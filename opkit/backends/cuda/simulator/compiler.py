"""Compiling for the simulator, with the Clang inside the ziglang package, and the cache for it."""

import contextlib
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opkit.backends import llvm_ir
from opkit.backends.cpu import cache, toolchain
from opkit.backends.cpu.targets import HOST, Target
from opkit.backends.cuda import sources
from opkit.backends.cuda.cards import DEFAULT_CARD, Card
from opkit.backends.cuda.simulator import diagnostics, ptx
from opkit.backends.cuda.simulator.builder import Array
from opkit.backends.cuda.simulator.translate import Facts, Static, translate
from opkit.core.errors import DeviceError, ErrorCode

HERE = Path(__file__).parent
# How device code is compiled, so that it can be instrumented.
DEVICE_CODE = (
    *("-O0", "-gline-tables-only", "-fno-discard-value-names"),  # every access, with line and name
    "-fdebug-compilation-dir=.",  # so that a header keeps its whole path
    *("-fwrapv", "-ffp-contract=off", "-fno-strict-float-cast-overflow"),
    "-ftrivial-auto-var-init=zero",  # it marks the declaration of each variable that has no value
)
# Clang's own CUDA front end, so the language is CUDA's and not an imitation made of macros.
_FRONT_END = (
    *("clang", "-x", "cuda", "--cuda-device-only", "-std=c++17", *DEVICE_CODE),
    *("-nocudainc", "-nocudalib", "--cuda-path=none", "--cuda-feature=+ptx87", "-nostdinc"),
    *("-fno-exceptions", "-fno-rtti", "-fsigned-char", "-fdeclspec", *diagnostics.STRICT_FLAGS),
    *("-I", str(HERE / "include"), "-include", str(HERE / "include/cuda.h")),
    "-fno-caret-diagnostics",
)
_BACK_END = ("-g0", "-w", "-fno-exceptions", "-fno-rtti")
_ENTRY = """extern "C" { __device__ void* opkit_entry = (void*)&OPKIT_KERNEL; }
#pragma clang attribute pop
"""
_KEEP_QUALIFIERS = "#undef __host__\n#undef __device__\n"
SEARCH_PATHS = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")  # NVRTC does not look there


class Library:
    """A shared library. The cache is disposable, so its file is written again if it goes."""

    def __init__(self, binary: bytes) -> None:
        self.binary = binary
        self.name = f"{cache.digest(binary)}.so"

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
    return cached(lambda: ["runtime"], lambda: (build_runtime(), None))[0]


def build_runtime(target: Target = HOST) -> bytes:
    compiler = toolchain.zig_clang(zig(), _BACK_END, target)
    flags = "-std=c++17", f"-I{HERE / 'runtime'}"
    return compiler.with_flags(*flags).compile('#include "runtime.cpp"').output


def build_kernel(code: str, target: Target = HOST) -> bytes:
    """A library of what `host_ir` gave."""
    compiler = toolchain.zig_clang(zig(), (*_BACK_END, "-O1"), target)
    return compiler.compile(code, "kernel.ll").output


def kernel(source: str, name: str, card: Card = DEFAULT_CARD) -> tuple[Library, Facts]:
    """One kernel of the source, instrumented."""
    return instrumented(
        lambda: [source, name, repr(card), sources.header_fingerprint(source)],
        lambda: host_ir(source, name, card),
    )


def instrumented(
    key: Callable[[], list[str]], translated: Callable[[], tuple[str, Facts]]
) -> tuple[Library, Facts]:
    """A library of what `translated` gives, unless the cache has one under `key`."""

    def build() -> tuple[bytes, Any]:
        code, facts = translated()
        return build_kernel(code), (facts.signature.hex(), *facts[1:])

    library, fields = cached(key, build)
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
    target = ["--target=x86_64-windows-gnu"] if HOST.system == "win32" else []
    search = (
        ["-iquote", str(Path.cwd())] if sources.header_fingerprint(source) else []
    )  # as NVRTC does

    def clang(card: Card, *options: str, prefix: str = "") -> tuple[int, toolchain.Built]:
        files = {"input.cu": (prefix + text).encode(errors="replace")}
        options += f"--cuda-gpu-arch=sm_{card.architecture}", *target, *search
        command = [zig(), *_FRONT_END, *options, "input.cu", "-o", toolchain.OUTPUT]
        return toolchain.run("zig's Clang", command, files, SEARCH_PATHS)

    def front_end(*options: str, prefix: str = "") -> str:
        def log_for(other: Card) -> str:
            return clang(other, *options, prefix=prefix)[1].log

        status, built = clang(card, *options, prefix=prefix)
        if status:
            raise diagnostics.compile_failure(source, name, card, built.log, log_for)
        return built.text

    code = front_end("-S", "-emit-llvm")
    diagnostics.check_source(source, name, lambda: front_end("-E", prefix=_KEEP_QUALIFIERS))
    return translate(ptx.lowered(code, source, name), source, name)


@functools.cache
def zig() -> str:
    """The program inside the ziglang package."""
    if found := toolchain.find_zig():
        return found
    raise DeviceError(
        "'sim' compiles kernels with the ziglang package, which is not installed.\n"
        "Run: pip install ziglang",
        ErrorCode.NotSupported,
    )


@functools.cache
def _version() -> str:
    """Changes with any file of opkit's that shapes what is built."""
    files = [*HERE.glob("*.py"), *filter(Path.is_file, HERE.glob("include/**/*"))]
    files += [*HERE.glob("runtime/*.h"), *HERE.glob("runtime/*.cpp")]
    files += [*HERE.parent.glob("*.cuh"), HERE.parent / "sources.py", Path(llvm_ir.__file__)]
    return cache.digest(b"".join(file.read_bytes() for file in sorted(files)))


@functools.cache
def _identity() -> str:
    """Changes with the compiler or the machine."""
    return toolchain.zig_clang(zig()).identity


def cached(
    key: Callable[[], list[str]], build: Callable[[], tuple[bytes, Any]], is_opkits: bool = True
) -> tuple[Library, Any]:
    """What `build` gives. Unless it `is_opkits`, it outlasts a change to opkit's own files.

    An entry is a digest, a line of JSON and the binary: loading a damaged one could crash.
    """
    parts, versions = key(), [_identity(), _version() * is_opkits]
    file = cache.folder() / "sim" / cache.digest(json.dumps([*versions, *parts]).encode())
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
