"""A whole file as its author saved it, with its headers, made into a source of device code."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from opkit.backends.cpu import cache
from opkit.backends.cuda import sources
from opkit.backends.cuda.host_code import HOST_ONLY, code_only, without_host_code
from opkit.core.errors import CompileError, InvalidValueError, UnsupportedError

T = TypeVar("T")

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\n]+)[>"]', re.MULTILINE)
_HOST_HEADER = re.compile(
    r"""[a-z_]+ | (torch|ATen|c10|THC?|pybind11|sys|bits|GL)/.*
    | (Python|[wW]indows|unistd|time|ctype|errno|fcntl|getopt|inttypes|malloc|memory|stdarg|signal
       |math|float|limits|stdint|stddef|stdio|stdlib|string|assert|stdbool|math_constants
       |cuda|cuda_runtime|cuda_runtime_api|device_launch_parameters
       |omp|pthread|dirent|[a-z]+intrin|cublas\w*|cudnn\w*|cufft\w*|cusparse\w*|curand|nccl|nvrtc
       |cuda_profiler_api|driver_types|device_functions|vector_types|(nvtx3/)?nvToolsExt
       |helper_(?!math)\w+)\.h""",
    re.VERBOSE,
)
_MAY_BE_FOR_KERNELS = re.compile(r"(cu(?!solver)|nv(?!tx|ml)|cooperative|mma|sm_|helper_).*")
# A file that includes one of these has half and bfloat16 without their own headers.
_BRINGS_HALVES = re.compile(r"(torch|ATen|c10)/.*|(cublas\w*|cuda_bf16)\.h")
_OF_HALVES = re.compile(r"(__)?half2?|__\w*2half\w*|(__)?nv_bfloat162?")
_LIBRARY_HEADER = re.compile(r"(cub|thrust|cute|cutlass)/.*")  # for the host or for kernels


class Header(NamedTuple):
    path: Path
    text: str


class Files(NamedTuple):
    """A source and the headers of its own, as they were at one moment."""

    source: str
    folder: Path | None  # of the source's file, if it has one
    headers: tuple[Header, ...]


def read(path: Path) -> str:
    try:
        return sources.read(path)
    except OSError as error:
        raise InvalidValueError(f"cannot read {path}: {error.strerror}.") from None


@functools.lru_cache(maxsize=4096)
def _included(text: str) -> list[str]:
    return _INCLUDE.findall(text)


def _find(name: str, *folders: Path | None) -> Path | None:
    paths = [folder / name for folder in (*folders, Path()) if folder]
    is_standard = "." not in name  # <vector> is not the program called vector that lies here
    return next((path.resolve() for path in paths if not is_standard and path.is_file()), None)


def gather(source: str, folder: Path | None) -> Files:
    """Every `#include` counts, even one that an `#if` skips."""
    headers: dict[Path, Header] = {}
    waiting = [(folder, source)]
    for beside, text in waiting:
        for name in _included(text):
            if (path := _find(name, beside, folder)) and path not in headers:
                headers[path] = Header(path, read(path))
                waiting.append((path.parent, headers[path].text))
    return Files(source, folder, tuple(headers.values()))


@functools.lru_cache(maxsize=4096)
def _has_host_code(text: str) -> bool:
    return bool(HOST_ONLY.search(text) and HOST_ONLY.search(code_only(text)))


def compiled(files: Files, build: Callable[[str], T]) -> T:
    """What `build` makes of the device code.

    A source that shows no sign of the host is tried as it is, so it costs nothing more.
    """
    texts = files.source, *(header.text for header in files.headers)
    if files.folder or any(map(_has_host_code, texts)):
        return build(device_code(files))
    try:
        return build(files.source)
    except (CompileError, UnsupportedError) as error:
        if (code := device_code(files)) == files.source:
            raise
        first = error
    try:
        return build(code)
    except CompileError as error:
        # What was taken out may have been the mistake, unless it was a header for the host alone.
        is_hosts = isinstance(first, UnsupportedError) and "std::" not in str(error)
        raise (error if is_hosts else first) from None


def _serves_host_code(header: str, is_bracketed: bool, used: set[str]) -> bool:
    """In a file with host code, a `<header>` that is not CUDA's does, such as OpenCV's."""
    if library := _LIBRARY_HEADER.fullmatch(header):
        return library[1] not in used
    return is_bracketed and not _MAY_BE_FOR_KERNELS.fullmatch(header)


def device_code(files: Files) -> str:
    """The source, which includes copies of its headers. Each copy bears its original's name."""
    originals = [files.source, *(header.text for header in files.headers)]
    texts, used = without_host_code(originals)
    key = cache.digest(repr((texts, files)).encode())
    copies = {
        header.path: cache.writable("headers") / key / f"{i}.cuh"
        for i, header in enumerate(files.headers)
    }

    halves = cache.writable("headers") / "halves.cuh"
    if uses_halves := any(map(_OF_HALVES.fullmatch, used)):
        cache.write(halves, b"#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n")

    def redirected(text: str, beside: Path | None) -> str:
        def include(found: re.Match[str]) -> str:
            if (path := _find(found[1], beside, files.folder)) and path in copies:
                return f'#include "{copies[path].as_posix()}"'
            if uses_halves and _BRINGS_HALVES.fullmatch(found[1]):
                return f'#include "{halves.as_posix()}"'
            is_idle = texts != originals and _serves_host_code(found[1], found[0][-1] == ">", used)
            return "" if is_idle or _HOST_HEADER.fullmatch(found[1]) else found[0]

        return _INCLUDE.sub(include, text)

    for (path, _), text in zip(files.headers, texts[1:], strict=True):
        name = path.as_posix().replace("\\", "\\\\").replace('"', '\\"')
        copy = f'#line 1 "{name}"\n{redirected(text, path.parent)}\n'
        cache.write(copies[path], copy.encode(errors="replace"))
    return redirected(texts[0], files.folder)
