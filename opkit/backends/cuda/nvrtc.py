"""NVRTC, NVIDIA's compiler as a library. It needs no GPU, so the tests run what a GPU would.

CuPy could call it too, but it always adds -ftz=true, which makes every subnormal float32 a zero.
PyTorch's kernels keep them.
"""

import functools
import re
import sys
from types import ModuleType
from typing import Any, NamedTuple

from opkit.backends.cuda import sources
from opkit.core.errors import CompileError, DeviceError, ErrorCode

INSTALL = "In the checkout, run `pip install '.[cuda13]'`, or '.[cuda12]' for an older driver."

# NVRTC does not know this pragma of C's, but it has an option that says the same.
_NO_CONTRACTION = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+STDC[ \t]+FP_CONTRACT[ \t]+OFF\b", re.M)


class Binary(NamedTuple):
    code: bytes  # a cubin; or PTX, which the driver finishes, for a GPU newer than NVRTC
    symbol: str  # the kernel's mangled name
    log: str  # with each kernel's registers, shared memory and spills


@functools.cache
def _toolkit() -> tuple[ModuleType, list[int], str]:
    """The bindings, the architectures that they know, and the folder of cuda_fp16.h."""
    try:
        from cuda import pathfinder
        from cuda.bindings import nvrtc

        architectures = nvrtc.nvrtcGetSupportedArchs()[1]
        if (headers := pathfinder.find_nvidia_header_directory("cudart")) is None:
            raise RuntimeError("the CUDA runtime's headers are missing")
    except (ImportError, RuntimeError, OSError) as error:
        cause = str(error).partition("\n")[0][:200]
        raise DeviceError(
            f"device 'cuda' needs NVRTC, which does not load: {cause}\n{INSTALL}",
            ErrorCode.NotFound,
        ) from None
    return nvrtc, architectures, headers


def architectures() -> list[int]:
    """Those that it compiles for, such as 80 for sm_80."""
    return _toolkit()[1]


def compile_kernel(source: str, name: str, architecture: int, *, ptx: bool = False) -> Binary:
    """The kernel `name` of a user's source, with nvcc's defaults for arithmetic."""
    nvrtc, known, headers = _toolkit()
    if architecture < min(known):
        raise CompileError(
            f"this GPU is sm_{architecture}, and the installed NVRTC starts at sm_{min(known)}.\n"
            "Install the 'cuda12' extra in place of 'cuda13'."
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
    (program,) = _checked(nvrtc.nvrtcCreateProgram(text, b"opkit_prelude.cuh", 0, [], []))
    try:
        _checked(nvrtc.nvrtcAddNameExpression(program, name.encode()))
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise sources.compile_error(source, name, log)
        (symbol,) = _checked(nvrtc.nvrtcGetLoweredName(program, name.encode()))
        return Binary(_output(program, "PTX" if ptx else "CUBIN"), symbol.decode(), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _output(program: Any, what: str) -> bytes:
    nvrtc = _toolkit()[0]
    (size,) = _checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program))
    buffer = bytearray(size)
    _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
    return bytes(buffer)


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0]:
        raise CompileError(f"NVRTC failed with {returned[0].name}.")
    return returned[1:]
