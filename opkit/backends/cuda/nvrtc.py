"""NVRTC, NVIDIA's compiler as a library. It needs no GPU, so the tests run what a GPU would.

CuPy could call it too, but it always adds -ftz=true, which makes every subnormal float32 a zero.
PyTorch's kernels keep them. The library is found as CuPy finds it, by cuda.pathfinder, and is
called through ctypes, so that the device needs no package beyond those that CuPy needs.
"""

import ctypes
import functools
import re
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import NamedTuple

from opkit.backends.cuda import installation, sources
from opkit.core.errors import CompileError, DeviceError, ErrorCode

# NVRTC does not know this pragma of C's, but it has an option that says the same.
_NO_CONTRACTION = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+STDC[ \t]+FP_CONTRACT[ \t]+OFF\b", re.M)


class Binary(NamedTuple):
    code: bytes  # a cubin; or PTX, which the driver finishes, for a GPU newer than NVRTC
    symbol: str  # the kernel's mangled name
    log: str  # with each kernel's registers, shared memory and spills


@functools.cache
def _toolkit() -> tuple[ctypes.CDLL, str]:
    """The library, and the folder of cuda_fp16.h."""
    try:
        from cuda.pathfinder import find_nvidia_header_directory, load_nvidia_dynamic_lib

        library = ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
        if (headers := find_nvidia_header_directory("cudart")) is None:
            raise RuntimeError("the CUDA runtime's headers are missing")
    except (ImportError, RuntimeError, OSError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise DeviceError(
            f"device 'cuda' needs NVRTC, which does not load: {cause}\n"
            f"{installation.nvrtc_advice()}",
            ErrorCode.NotFound,
        ) from None
    library.nvrtcGetErrorString.restype = c_char_p
    return library, headers


def version() -> tuple[int, int]:
    """Such as (12, 8)."""
    major, minor = c_int(), c_int()
    _call("Version", byref(major), byref(minor))
    return major.value, minor.value


def architectures() -> list[int]:
    """Those that it compiles for, such as 80 for sm_80."""
    count = c_int()
    _call("GetNumSupportedArchs", byref(count))
    numbers = (c_int * count.value)()
    _call("GetSupportedArchs", numbers)
    return list(numbers)


def compile_kernel(source: str, name: str, architecture: int, *, ptx: bool = False) -> Binary:
    """The kernel `name` of a user's source, with nvcc's defaults for arithmetic."""
    (library, headers), known = _toolkit(), architectures()
    if architecture < min(known):
        raise CompileError(
            f"this GPU is sm_{architecture}, and the installed NVRTC starts at sm_{min(known)}.\n"
            f"{installation.cuda12_advice()}"
        )
    ptx = ptx or architecture not in known
    target = max(each for each in known if each <= architecture)
    options = [
        f"--gpu-architecture={'compute' if ptx else 'sm'}_{target}",
        "--std=c++17",
        "--device-as-default-execution-space",
        f"--fmad={'false' if _NO_CONTRACTION.search(source) else 'true'}",
        f"--include-path={headers}",
        "--ptxas-options=-v",
        *(["--device-int128"] if sys.platform == "linux" else []),
    ]
    text = sources.complete(_NO_CONTRACTION.sub("", source), name).encode()
    program, symbol = c_void_p(), c_char_p()
    _call("CreateProgram", byref(program), text, b"opkit_prelude.cuh", 0, None, None)
    try:
        _call("AddNameExpression", program, name.encode())
        words = (c_char_p * len(options))(*(option.encode() for option in options))
        status = library.nvrtcCompileProgram(program, len(words), words)
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise sources.compile_error(source, name, log)
        _call("GetLoweredName", program, name.encode(), byref(symbol))
        code = _output(program, "PTX" if ptx else "CUBIN")
        return Binary(code, ctypes.string_at(symbol).decode(), log)
    finally:
        _call("DestroyProgram", byref(program))


def _output(program: c_void_p, what: str) -> bytes:
    size = c_size_t()
    _call(f"Get{what}Size", program, byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    _call(f"Get{what}", program, buffer)
    return buffer.raw


def _call(name: str, *arguments: object) -> None:
    library = _toolkit()[0]
    if status := library[f"nvrtc{name}"](*arguments):
        raise CompileError(f"NVRTC failed with {library.nvrtcGetErrorString(status).decode()}.")
