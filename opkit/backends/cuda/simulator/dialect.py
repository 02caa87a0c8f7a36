"""What Clang takes and NVRTC does not. It is refused here too, so that it fails before a GPU."""

import re
from collections.abc import Callable, Collection

from opkit.backends import llvm_ir as ir
from opkit.backends.cuda import sources
from opkit.backends.faults import quote
from opkit.core.errors import CompileError, ErrorCode

# NVRTC is strict C++17.
FLAGS = (
    "-Wno-c++11-narrowing",
    *("-Werror=gnu-statement-expression", "-Werror=gnu-conditional-omitted-operand"),
    *("-Werror=gnu-case-range", "-Werror=zero-length-array", "-Werror=register"),
    *("-Werror=c99-designator", "-Werror=c++20-designator", "-Werror=c99-extensions"),
    "-Werror=c++20-extensions",
)
_BUILTINS = "bit_cast|expect|assume|assume_aligned|unreachable|align__|addressof|offsetof|launder"
_IN_SOURCE = {
    r"__host__(?![^;{}()]*__device__)": "a function that is __host__ and not __device__",
    r"\]\s*(?:__host__\s+)?__device__\s*[({]": "__device__ on a lambda, which needs none",
    rf"\b__builtin_(?!(?:{_BUILTINS}|is_constant_evaluated)\b)\w+": "this builtin of GCC's",
    r"\b(?:_Float16|__fp16|__bf16|__typeof__|thread_local|ext_vector_type)\b": "this keyword",
}
_LINE_MARK = re.compile(r'^# (\d+) "(.*)".*\n', re.MULTILINE)
_MOST_SHARED_BYTES, _MOST_CONSTANT_BYTES, _MOST_PARAMETER_BYTES = 48 * 1024, 64 * 1024, 32764


def _find(code: str) -> tuple[int, str] | None:
    """The first offence, and how many lines come before it."""
    code = re.sub(r"__device__([^;{}()]*)__host__", r"\1", sources.code_only(code))
    for pattern, what in _IN_SOURCE.items():
        if found := re.search(pattern, code):
            return code.count("\n", 0, found.start()), what
    return None


def check_source(source: str, name: str, preprocessed: Callable[[], str]) -> None:
    """Only a source that looks wrong is preprocessed, to see past `#if` and macros."""
    if not _find(source):
        return
    _, *pieces = _LINE_MARK.split(preprocessed())
    for line, file, code in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        if file == sources.FILE and (found := _find(code)):
            raise _error(source, name, int(line) + found[0], f"NVRTC does not take {found[1]}.")


def _error(source: str, name: str, line: int, message: str) -> CompileError:
    return CompileError(
        f"{name} did not compile, line {line}: {message}\n{quote(source, line)}",
        ErrorCode.InvalidProgram,
    )


def _packed_size(module: ir.Module, items: list[tuple[str, int]]) -> int:
    """Of values with these types and alignments, laid end to end."""
    end = 0
    for kind, align in items:
        end = -(-end // align) * align + module.size(kind)
    return end


def shared_bytes(module: ir.Module, symbols: Collection[str]) -> int:
    """What a GPU sets aside for the `__shared__` variables among these."""
    shared = [v for name, v in module.variables.items() if v.space == "shared" and name in symbols]
    fixed = [(each.type, each.align) for each in shared if each.value]
    dynamic = [("[0 x i8]", max(each.align, 16)) for each in shared if not each.value]
    return _packed_size(module, fixed + dynamic)


def check_limits(module: ir.Module, name: str) -> None:
    """CUDA's limits on sizes. One kernel that is over them spoils the whole source."""
    constants = [(v.type, v.align) for v in module.variables.values() if v.is_declared_constant]
    _check(name, "__constant__ variables", _packed_size(module, constants), _MOST_CONSTANT_BYTES)
    may_be_over = shared_bytes(module, module.variables) > _MOST_SHARED_BYTES
    for kernel in module.kernels:
        own = ir.source_name(kernel)
        parameters = [
            (each.copied, each.align) if each.copied else (each.type, module.size(each.type))
            for each in map(ir.operand, module.functions[kernel].parameters)
        ]
        _check(
            name, f"parameters in {own}", _packed_size(module, parameters), _MOST_PARAMETER_BYTES
        )
        if may_be_over:
            size = shared_bytes(module, module.reachable(kernel))
            _check(name, f"__shared__ variables in {own}", size, _MOST_SHARED_BYTES)


def _check(name: str, what: str, size: int, most: int) -> None:
    if size > most:
        raise CompileError(
            f"{name} did not compile: the {what} take {size:,} bytes, and CUDA allows {most:,}.\n"
            "Make them smaller, or pass the large arrays in as tensors.",
            ErrorCode.OutOfResources,
        )
