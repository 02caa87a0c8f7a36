"""Building a program. As with nvcc, a .cu file is compiled for the device and for the host.

The host's code becomes an executable. The device's stays LLVM IR until a kernel is launched.
"""

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from opkit.backends.cpu import cache, toolchain
from opkit.backends.cpu.targets import HOST, Target
from opkit.backends.cuda import sources
from opkit.backends.cuda.cards import Card
from opkit.backends.cuda.programs import host_checks, messages, spelling, standard_library
from opkit.backends.cuda.simulator import compiler, diagnostics
from opkit.backends.faults import line_text
from opkit.core import progress
from opkit.core.errors import (
    CompileError,
    ErrorCode,
    InvalidValueError,
    OpkitError,
    UnsupportedError,
)

HERE = Path(__file__).parent
KEY_LENGTH = len(cache.digest(b""))
_LANGUAGES = {".cu": "cuda", ".cpp": "c++", ".cc": "c++", ".cxx": "c++", ".c": "c"}
_CUDA = "-nocudainc", "-nocudalib", "--cuda-path=none", "--cuda-feature=+ptx87", "-fdeclspec"
_LAUNCHES = "-Xclang", "-target-sdk-version=12.0"  # for <<<>>> to become cudaLaunchKernel
# nvcc does not optimise host code unless it is asked to, and programs lean on that.
_HOST = (
    *("-O1", "-fwrapv", "-fno-strict-aliasing", "-fno-delete-null-pointer-checks"),
    *("-fno-strict-return", "-fno-finite-loops", "-ffp-contract=off", "-gline-tables-only"),
    *("-fdebug-compilation-dir=.", "-Xclang", "-disable-llvm-passes"),
)
_LENIENT = (  # what nvcc and GCC take, and Clang does not
    *("-w", "-Wno-c++11-narrowing", "-Wno-register", "-Wno-reserved-user-defined-literal"),
    *("-Wno-non-pod-varargs", "-D_LIBCPP_ENABLE_CXX17_REMOVED_RANDOM_SHUFFLE"),
)
_SAME_AS_RUNTIME = (
    *("cuda", "cuda_runtime_api", "cuda_profiler_api", "device_launch_parameters", "vector_types"),
    *("vector_functions", "device_functions", "builtin_types", "device_atomic_functions"),
    *("sm_20_intrinsics", "sm_30_intrinsics", "sm_61_intrinsics", "sm_60_atomic_functions"),
)
_SAME_AS_NVTX = (
    *("nvToolsExtCuda", "nvToolsExtCudaRt"),
    *("nvtx3/nvToolsExt", "nvtx3/nvToolsExtCuda", "nvtx3/nvToolsExtCudaRt"),
)
# Many files include these and use nothing of them. So they are empty, and a use is refused.
_EMPTY = "cublas_v2", "cublas", "cublasLt", "curand", "curand_kernel", "cufft", "cusparse"
_HALVES = "#ifdef __CUDACC__\n#include <cuda_bf16.h>\n#endif\n"  # which cuBLAS's headers bring in
# The simulator's headers take every function for a device's, and ask which card it is.
_DEVICE_HEADER = """#ifndef __CUDACC__
#error "on the simulator, only a .cu file can include this header"
#endif
#pragma push_macro("__CUDA_ARCH__")
#undef __CUDA_ARCH__
#define __CUDA_ARCH__ OPKIT_ARCH
#pragma clang force_cuda_host_device begin
#include "{}"
#pragma clang force_cuda_host_device end
#pragma pop_macro("__CUDA_ARCH__")
"""
_NOT_MODELLED = {  # by what Clang's first error says
    r"'(cublas|cufft|curand|cusparse|cusolver|cudnn|nccl|npp|nvrtc|nvtx3/|thrust/|cub/"
    r"|cuda/|cutlass/|cute/|cuda_\w+\.h).*' file not found": "NVIDIA's libraries",
    r"(identifier|type name) '(?i:cublas|curand|cufft|cusparse)": "NVIDIA's libraries",
    r"'(torch|ATen|c10)/.*' file not found": "PyTorch's C++ library",
    r"variable-sized object may not": "initial values for an array whose length is a variable",
    r"(identifier|type name) 'nvtx": "this part of NVTX",
    r"identifier 'omp_": "OpenMP",
    r"'cuda(Graph|Stream\w+Capture)": "CUDA graphs",
    r"'(cuda(Texture|Surface|Array|Channel|Resource)|tex[123]D|texture')": "textures and surfaces",
    r"'(CU[a-z]|cu[A-Z])\w+'": "CUDA's driver API",
    r"(__global__ function .* in|launch from) __(global|device)__": "launches from a kernel",
}


class Options(NamedTuple):
    """How every file is compiled."""

    card: Card
    includes: Sequence[Path] = ()
    defines: Sequence[str] = ()
    standard: str = "c++17"
    target: Target = HOST


class Executable(NamedTuple):
    path: str
    device_code: dict[str, str]  # the IR of each .cu file, by the key that the program gives it


def build(files: Sequence[Path], options: Options) -> Executable:
    """Only what has changed since an earlier build is compiled."""
    objects = {f"{name}.o": _own_object(name, options.target) for name in ("client", "narrow")}
    device_code = {}
    for i, file in enumerate(files):
        with progress.slow(f"compiling {file.name}"):
            unit = _Unit(file, options)
            library, (key, code) = compiler.cached(unit.key, unit.compile)
        objects[f"{i}.o"] = library.binary
        if code:
            device_code[key] = code
    with progress.slow("linking; the first time, that builds libraries and can take minutes"):
        linked, _ = compiler.cached(
            lambda: [repr(options.target), *map(cache.digest, objects.values())],
            lambda: (standard_library.link(objects, options.target), None),
        )
    path = cache.writable("programs") / f"{cache.digest(linked.binary)}.exe"
    if not (path.exists() and path.read_bytes() == linked.binary):
        cache.write(path, linked.binary)
    path.chmod(0o755)
    return Executable(str(path), device_code)


class _Unit:
    """A source file, with all that it includes."""

    def __init__(self, file: Path, options: Options) -> None:
        if not file.is_file():
            raise InvalidValueError(f"there is no file {str(file)!r}.", ErrorCode.NotFound)
        if file.suffix not in _LANGUAGES:
            raise InvalidValueError(
                f"{file.name} does not end in {', '.join(_LANGUAGES)}.\n"
                "Name only source files: a header comes in by #include."
            )
        self.file, self.options, self.is_cuda = file.absolute(), options, file.suffix == ".cu"
        self.flags = [
            *("-x", _LANGUAGES[file.suffix], *_LENIENT, "-ferror-limit=5"),
            *[f"-std={options.standard}"] * (file.suffix != ".c"),
            *(f"-I{folder.absolute()}" for folder in options.includes),
            *(f"-D{define}" for define in options.defines),
            *("-isystem", "include", f"-isystem{HERE / 'include'}"),
            *standard_library.options(options.target),
            "-D_USE_MATH_DEFINES",  # Windows has M_PI only with this
            f"-fmacro-prefix-map={Path.cwd()}{os.sep}=",
        ]
        if self.is_cuda:
            architecture = options.card.architecture
            self.flags += [*_CUDA, *_LAUNCHES, f"--cuda-gpu-arch=sm_{architecture}"]
            self.flags += [f"-DOPKIT_ARCH={architecture}0", "-include", "nvcc.h"]
        self._passes = [["--cuda-device-only"], ["--cuda-host-only"]] if self.is_cuda else [[]]
        self._read: list[Path] = []

    def key(self) -> list[str]:
        """The preprocessor says which files are read."""
        if not self._read:
            text = b"".join(self._clang(*flags, "-E").output for flags in self._passes)
            self._read = [self.file, *cache.entered_files(text)]
        contents = [f"{path} {cache.digest(path.read_bytes())}" for path in self._read]
        return [_version(), *self.flags, *contents]

    def compile(self) -> tuple[bytes, tuple[str, str]]:
        """The host's object file, then the key and the IR of the device's code."""
        key, device_code, flags = cache.digest(repr(self.key()).encode()), "", [*_HOST]
        if self.is_cuda:
            emit = "--cuda-device-only", *compiler.DEVICE_CODE, "-S", "-emit-llvm"
            device_code = self._clang(*emit).text
            flags += ["--cuda-host-only", "-Xclang", "-fcuda-include-gpubinary", "-Xclang", "key"]
        code = self._clang(*flags, "-S", "-emit-llvm", key=key).text
        command = compiler.zig(), "clang", *self.options.target.options
        back_end = toolchain.Compiler("zig's Clang", command, ("-w", "-O1", "-c"))
        built = back_end.translate(host_checks.checked(code, _is_users), file="host.ll")
        return built.output, (key, device_code)

    def _clang(self, *flags: str, key: str = "") -> toolchain.Built:
        command = [compiler.zig(), "clang", *self.flags, *flags, str(self.file)]
        files = {**_headers(), "key": key.encode()}
        for i, path in enumerate(self._read or [self.file]):
            if _is_users(str(path)) and (data := spelling.for_clang(path)):
                files[f"respelt{i}"] = data
                command += ["-Xclang", "-remap-file", "-Xclang", f"{path};respelt{i}"]
        status, built = toolchain.run(
            "zig's Clang", [*command, "-o", toolchain.OUTPUT], files, compiler.SEARCH_PATHS
        )
        if status:
            raise _failure(self.file, self.options.card, built.log)
        return built


def _failure(file: Path, card: Card, log: str) -> OpkitError:
    log = re.sub(r"^\d+ errors? generated.*", "", log, flags=re.MULTILINE).strip()
    log = log.replace(str(file), sources.shown(str(file))).replace(f"{Path.cwd()}{os.sep}", "")
    if first := re.search(r"^(.*:\d+):\d+: (?:fatal )?error: (.*)(\n.*)?", log, re.MULTILINE):
        for pattern, feature in _NOT_MODELLED.items():
            if re.search(pattern, first[2]):
                return UnsupportedError(
                    f"{first[1]}: the simulator does not model {feature}: {first[2]}."
                    f"{first[3] or ''}"
                )
        where, _, line = first[1].rpartition(":")
        text = sources.file_text("", str(file) if where == sources.shown(str(file)) else where)
        if not re.search(r"<<<|\bcuda[A-Z]", line_text(text, int(line))):  # the host may do these
            alone = f"{sources.FILE}:{line}:1: error: {first[2]}"
            error = diagnostics.compile_failure(text, file.name, card, alone, lambda _: alone)
            if isinstance(error, UnsupportedError) and "file not found" not in first[2]:
                return messages.refusal(error, where)
    return CompileError(f"{file.name} did not compile.\n{log}", ErrorCode.InvalidProgram)


def _is_users(file: str) -> bool:
    path, others = Path(file), (HERE.parent, standard_library.folder())
    return path.is_absolute() and not any(map(path.is_relative_to, others))


@functools.cache
def _headers() -> dict[str, bytes]:
    """CUDA's headers that only stand for another."""
    headers = {f"{name}.h": '#include "cuda_runtime.h"\n' for name in _SAME_AS_RUNTIME}
    headers |= {f"{name}.h": "" for name in _EMPTY}
    headers |= {f"{name}.h": _HALVES for name in _EMPTY if name.startswith("cublas")}
    headers |= {f"{name}.h": "#include <nvToolsExt.h>\n" for name in _SAME_AS_NVTX}
    folder = compiler.HERE / "include"
    for path in filter(Path.is_file, folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        headers.setdefault(name, _DEVICE_HEADER.format(path.as_posix()))
    headers["cuda_bf16.h"] += "#include <cuda_fp16.h>\n"  # as NVIDIA's does
    return {f"include/{name}": text.encode() for name, text in headers.items()}


@functools.cache
def _version() -> str:
    files = [*HERE.glob("*.py"), *HERE.glob("*.cpp"), *HERE.glob("include/*.h")]
    return cache.digest(b"".join(file.read_bytes() for file in sorted(files)))


def _own_object(name: str, target: Target) -> bytes:
    def build() -> tuple[bytes, None]:
        command = compiler.zig(), "clang", *standard_library.options(target)
        flags = "-std=c++17", "-w", "-O1", "-fno-exceptions", f"-I{HERE}", "-c"
        clang = toolchain.Compiler("zig's Clang", command, flags)
        return clang.translate(f'#include "{name}.cpp"').output, None

    return compiler.cached(lambda: [name, _version(), repr(target)], build)[0].binary
