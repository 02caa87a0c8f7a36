"""The host's C and C++ libraries, out of the ziglang package, and linking a program with them.

zig ships libc++ as source, and takes minutes to build all of it. So on Linux a program is linked
with as little as will do: none of it, or the part that programs commonly use, or else all.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from opkit.backends.cpu import cache, toolchain
from opkit.backends.cpu.targets import HOST, Target
from opkit.backends.cuda.simulator import compiler
from opkit.core.errors import CompileError, ErrorCode

_SYSTEMS = {"linux": "linux-gnu.2.28", "darwin": "macos.13.0", "win32": "windows-gnu"}
_SETTINGS = (  # those with which zig builds libc++
    *("ABI_VERSION=1", "ABI_NAMESPACE=__1", "HAS_THREADS=1", "HAS_MONOTONIC_CLOCK", "HAS_TERMINAL"),
    *("HAS_MUSL_LIBC=0", "DISABLE_VISIBILITY_ANNOTATIONS", "HAS_VENDOR_AVAILABILITY_ANNOTATIONS=0"),
    *("HAS_FILESYSTEM=1", "HAS_RANDOM_DEVICE", "HAS_LOCALIZATION", "HAS_UNICODE"),
    *("HAS_WIDE_CHARACTERS", "HAS_NO_STD_MODULES", "PSTL_BACKEND_SERIAL"),
    "HARDENING_MODE=_LIBCPP_HARDENING_MODE_NONE",
    "ASSERTION_SEMANTIC_DEFAULT=_LIBCPP_ASSERTION_SEMANTIC_IGNORE",
)
# The common part. Each group is compiled as one file, so that the headers are read only once.
_COMMON = (
    "memory algorithm any call_once chrono condition_variable exception fstream functional future "
    "hash ios ios.instantiations iostream locale mutex new_handler new_helpers optional ostream "
    "random stdexcept string system_error thread typeinfo variant vector verbose_abort",
    "error_category",
    "mutex_destructor condition_variable_destructor",
    "abort_message cxa_aux_runtime cxa_default_handlers cxa_exception cxa_exception_storage "
    "cxa_guard cxa_handlers cxa_personality cxa_thread_atexit cxa_virtual fallback_malloc "
    "private_typeinfo stdlib_exception stdlib_new_delete stdlib_stdexcept stdlib_typeinfo",
)
_BUILDING = (
    *("-std=c++23", "-w", "-O0", "-DNDEBUG", "-ffunction-sections", "-D_LIBCPP_BUILDING_LIBRARY"),
    *("-DLIBCXX_BUILDING_LIBCXXABI", "-D_LIBCXXABI_BUILDING_LIBRARY"),
    *("-DLIBCXXABI_NON_DEMANGLING_TERMINATE", "-DHAVE___CXA_THREAD_ATEXIT_IMPL"),
)
_LACKS_LIBRARY = re.compile(r"undefined symbol: (?:[^(\n]*\bstd::|operator |(?:\w+ for )?_[_U])")


def folder() -> Path:
    """Where zig keeps the libraries' headers and sources."""
    return Path(compiler.zig()).parent / "lib"


def options(target: Target = HOST) -> list[str]:
    """Clang's, for code that is to be linked with these libraries."""
    return [
        *target.options,
        *(f"-isystem{folder() / name / 'include'}" for name in ("libcxx", "libcxxabi")),
        *target.header_options(compiler.zig(), installed=False),
        f"-isystem{folder() / 'libunwind/include'}",
        *(f"-D_LIBCPP_{setting}" for setting in _SETTINGS),
        "-D_LIBCXXABI_DISABLE_VISIBILITY_ANNOTATIONS",
    ]


def link(objects: Mapping[str, bytes], target: Target = HOST) -> bytes:
    """An executable."""
    if target.system == "linux":
        least = "-fPIE", "-fno-compiler-rt"
        status, built = _link(objects, target, *least)
        if status and _LACKS_LIBRARY.search(built.log):
            common = {f"library{i}.o": _common(names, target) for i, names in enumerate(_COMMON)}
            status, built = _link({**objects, **common}, target, *least, "-lunwind")
    if target.system != "linux" or (status and _LACKS_LIBRARY.search(built.log)):
        status, built = _link(objects, target, "-lc++", *["-fPIE"] * (target.system == "linux"))
    if status:
        raise CompileError(_link_failure(built.log), ErrorCode.InvalidProgram)
    return built.output


def _link(objects: Mapping[str, bytes], target: Target, *more: str) -> tuple[int, toolchain.Built]:
    command = [
        *(compiler.zig(), "build-exe", *objects, "-lc", *more, "-OReleaseFast", "-fstrip"),
        *("-fno-ubsan-rt", "-target", f"{target.processor}-{_SYSTEMS[target.system]}"),
        f"-femit-bin={toolchain.OUTPUT}",
    ]
    return toolchain.run("zig's linker", command, objects, zig_cache=cache.writable("zig"))


def _common(names: str, target: Target) -> bytes:
    def build() -> tuple[bytes, None]:
        flags = [f"-I{folder() / name}" for name in ("libcxxabi/src", "libcxx/src", "libcxx/libc")]
        clang = toolchain.Compiler("zig's Clang", (compiler.zig(), "clang", *options(target)))
        source = "".join(f"#include <{name}.cpp>\n" for name in names.split())
        return clang._replace(flags=_BUILDING).translate(source, *flags, "-c").output, None

    key = [names, *options(target), *_BUILDING]
    return compiler.cached(lambda: key, build, is_opkits=False)[0].binary


def _link_failure(log: str) -> str:
    missing = list(dict.fromkeys(re.findall(r"undefined symbol: (.*)", log)))
    if {"main", "_main", "WinMain", "wWinMain"} & set(missing):
        return "the program has no `main`.\nName all its files, or launch with ok.cuda.Kernel."
    if missing:
        names = "".join(f"\n  {name.replace('__device_stub__', '')}" for name in missing[:8])
        return f"the program uses what none of its files defines:{names}\nName all its files."
    return "\n".join(["the program did not link.", *log.splitlines()[:8]])
