"""What the simulator cannot model. It says so, and never guesses."""

import re

from opkit.backends import llvm_ir as ir
from opkit.backends.cuda import sources
from opkit.backends.faults import line_text, quote
from opkit.core.errors import CompileError, ErrorCode, OpkitError, UnsupportedError

_MOST_LOCAL_BYTES = 512 * 1024  # CUDA's limit for a thread
_MOST_SITES = 2**16  # Seen in runtime/ordering.h

# Looked for only in a line that did not compile, so a comment or a dead branch does no harm.
_IN_SOURCE = {
    r"cooperative_groups|\b(this_thread_block|this_grid|tiled_partition)\b": "cooperative groups",
    r"\bw?mma\b|\bnvcuda\b": "tensor cores (wmma)",
    r"<<<|\bcuda(LaunchDevice|DeviceSynchronize)\b": "launches from CUDA C++ (dynamic parallelism)",
    r"\b(tex|surf)[123]D|\bcuda(Texture|Surface)Object_t\b|\btexture\s*<": "textures and surfaces",
    r"__pipeline_|memcpy_async|cuda_pipeline": "asynchronous copies",
    r"__cluster_|this_cluster": "thread block clusters",
    r"\b__((f|d|fmaf?_)\w*|\w+2(float|double)_)r[zud]\b": "arithmetic with directed rounding",
    r"\b(__fns|__dp2a_\w+|__is(Global|Shared|Constant|Local)|__v[a-z]+[24]|remquof?|scalblnf?"
    r"|r?normf?|[jy][01n]f?|cyl_bessel_i[01]f?|erfcxf?)\s*\(": "this built-in function",
    r"\b(__)?asm(__)?\b": "inline PTX",
}
_IN_ERROR = {
    "not supported for __shared__": "a __shared__ variable whose constructor sets its members",
    "cannot be 'extern'": "`extern __shared__` without empty brackets",
}
_IN_IR = {
    r"\bcall .*\basm\b": "inline PTX",
    r"@llvm\.nvvm\.": "NVVM builtins",
    r"^\s*(%\S+ = )?(atomicrmw|cmpxchg|fence|load atomic|store atomic) ": "the compiler's atomics",
    r"@(malloc|free|_Zn[wa]\w|_Zd[la]Pv\w*)\(": "memory allocated inside a kernel",
    r"@clock(64)?\(": "a GPU's clock",
    r"= alloca [^,]*, i\d+ %": "arrays whose length is a variable",
}


def _refusal(feature: str, source: str, name: str, line: int) -> UnsupportedError:
    return UnsupportedError(
        f"{name}: the simulator does not model {feature}, found at line {line}.\n"
        f"{quote(source, line)}\nWrite it another way, or run this kernel on 'cuda'."
    )


def compile_failure(source: str, name: str, log: str) -> OpkitError:
    """A refusal if Clang stumbled on CUDA that the simulator lacks, else the user's own mistake."""
    if found := re.search(rf"{sources.FILE}:(\d+):\d+: (?:fatal )?error: (.*)", log):
        line = int(found[1])
        text = line_text(sources.code_only(source), line)
        for pattern, feature in _IN_SOURCE.items():
            if re.search(pattern, text):
                return _refusal(feature, source, name, line)
        for words, feature in _IN_ERROR.items():
            if words in found[2] and not re.search(r"__shared__[^;]*=", text):
                return _refusal(feature, source, name, line)
        if "<" in text and (missing := re.match(r"'(.*)' file not found", found[2])):
            return _refusal(f"what is in <{missing[1]}>", source, name, line)
    return sources.compile_error(source, name, log)


def check_module(module: ir.Module, symbols: list[str], source: str, name: str) -> None:
    """`symbols` are those that the kernel, the last of them, can reach."""
    if symbols[-1] not in module.kernels:
        raise CompileError(
            f"{name} is not a __global__ function with a body, so it cannot be launched.",
            ErrorCode.NotFound,
        )
    undefined = [re.escape(each) for each in symbols if not _is_defined(module, each)]
    suspect = re.compile("|".join([*_IN_IR, *(rf"{each}(?![\w.$])" for each in undefined)]))
    for symbol in symbols:
        for row in module.functions[symbol].body.split("\n") if symbol in module.functions else ():
            if found := suspect.search(row):
                line = place.line if (place := module.place_of(row)) else 0
                for pattern, feature in _IN_IR.items():
                    if re.search(pattern, row):
                        raise _refusal(feature, source, name, line)
                raise CompileError(
                    f"{name} did not compile, line {line}: {ir.source_name(found[0])!r} is "
                    f"declared but never defined.\n{quote(source, line)}",
                    ErrorCode.InvalidProgram,
                )


def _is_defined(module: ir.Module, symbol: str) -> bool:
    if variable := module.variables.get(symbol):
        is_builtin = symbol in ("@threadIdx", "@blockIdx", "@blockDim", "@gridDim", "@warpSize")
        return bool(variable.value) or variable.space == "shared" or is_builtin
    return symbol in module.functions or symbol.startswith(("@llvm.", "@opkit_", "@vprintf"))


def check_size(name: str, local_bytes: int, sites: int) -> None:
    """Refuse a kernel that is too large."""
    if local_bytes > _MOST_LOCAL_BYTES:
        raise CompileError(
            f"{name} has {local_bytes:,} bytes of local variables, and a thread may have "
            f"{_MOST_LOCAL_BYTES:,}.\nPass the large arrays in as tensors.",
            ErrorCode.OutOfResources,
        )
    if sites > _MOST_SITES:
        raise UnsupportedError(
            f"{name}: the simulator follows {_MOST_SITES:,} accesses and calls in a kernel's code, "
            f"found {sites:,}.\nUse loops in place of repeated code."
        )
