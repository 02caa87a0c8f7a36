"""NVRTC, NVIDIA's compiler as a library. It needs no GPU, so the tests run what a GPU would.

CuPy could call it too, but it always adds -ftz=true, which makes every subnormal float32 a zero.
PyTorch's kernels keep them. The library is found as CuPy finds it, by cuda.pathfinder, and is
called through ctypes, so that the device needs no package beyond those that CuPy needs.
"""

import ctypes
import functools
import importlib.util
import re
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

from opkit.backends.cuda import installation, sources
from opkit.core.errors import CompileError, DeviceError, ErrorCode

# NVRTC does not know this pragma of C's, but it has an option that says the same.
_NO_CONTRACTION = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+STDC[ \t]+FP_CONTRACT[ \t]+OFF\b", re.M)
_LARGER_HEADER = re.compile(r"#\s*include\b(?!\s*<cuda_(fp|bf)16\.h>)")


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


@functools.cache
def _more_headers() -> list[str]:
    """The folders, if installed, of what <mma.h> and <cooperative_groups.h> include in turn."""
    from cuda.pathfinder import find_nvidia_header_directory

    folders = [find_nvidia_header_directory(package) for package in ("cccl", "nvcc")]
    if (cupy := importlib.util.find_spec("cupy")) and cupy.origin and not folders[0]:
        folders[0] = str(Path(cupy.origin).parent / "_core/include/cupy/_cccl/libcudacxx")
    return [folder for folder in folders if folder]


def _failure(source: str, name: str, log: str) -> CompileError:
    error = sources.compile_error(source, name, log)
    if not (missing := re.search(r'cannot open source file "(crt|cuda|nv)/', log)):
        return error
    major = version()[0]
    if major >= 13:
        package = f"nvidia-cuda-{'crt' if missing[1] == 'crt' else 'cccl'}~={major}.0"
    else:
        package = f"nvidia-cuda-{'nvcc' if missing[1] == 'crt' else 'cccl'}-cu{major}"
    advice = f"NVIDIA keeps such headers in a package of their own. Run: pip install {package}"
    return CompileError(f"{error}\n{advice}", ErrorCode.NotFound)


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
    folders = [headers, *(_more_headers() if _LARGER_HEADER.search(source) else ())]
    options = [
        f"--gpu-architecture={'compute' if ptx else 'sm'}_{target}",
        "--std=c++17",
        "--device-as-default-execution-space",
        f"--fmad={'false' if _NO_CONTRACTION.search(source) else 'true'}",
        *(f"--include-path={folder}" for folder in folders),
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
            raise _failure(source, name, log)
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
