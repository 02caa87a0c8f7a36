"""What the simulator refuses to compile, and the error that says why.

It refuses CUDA that it does not model, rather than guess. It also refuses what Clang takes and
NVRTC does not, and what is over CUDA's limits, so that such a kernel fails before it meets a GPU.
"""

import re
from collections.abc import Callable, Collection

from opkit.backends import llvm_ir as ir
from opkit.backends.cuda import sources
from opkit.backends.cuda.cards import CARDS, Card
from opkit.backends.cuda.simulator import ptx
from opkit.backends.faults import line_text, quote
from opkit.core.errors import CompileError, ErrorCode, OpkitError, UnsupportedError

_MOST_LOCAL_BYTES = 512 * 1024  # CUDA's limit for a thread
_MOST_SITES = 2**16  # Seen in runtime/ordering.h

# Looked for only in a line that did not compile, so a comment or a dead branch does no harm.
_UNSUPPORTED_SOURCE = {
    r"\bexperimental\s*::\s*(precision|bmma)|\bbmma_sync\b": "wmma on 4-bit and 1-bit integers",
    r"\b(reduce_\w+_async|..clusive_scan_update)\b": "reductions and scans into a cuda::atomic",
    r"\bcuda\s*::\s*(atomic|std|ptx|device|\w*semaphore|latch)": "this part of libcu++",
    r"\b(barrier|pipeline\w*)\s*<[^;]*thread_scope_(device|system)": "barriers beyond one block",
    r"\bbarrier\s*<[\w:\s]*thread_scope_\w+\s*,": "a barrier's completion function",
    r"\b__nv_\w*(e8m0|fp8x2_to|2_to_fp8x2)|\b__nv_fp[46]": "this narrow type or conversion",
    r"\b__mbarrier_|\b__pipeline_arrive_on\b|\bawbarrier\b": "the __mbarrier primitives",
    r"\b(try_wait\w*|consumer_wait_(for|until))\s*\(": "waits that may give up",
    r"\.\s*quit\s*\(": "leaving a block's pipeline",
    r"<<<|\bcuda(LaunchDevice|DeviceSynchronize)\b": "launches from CUDA C++ (dynamic parallelism)",
    r"\b(tex|surf)[123]D|\bcuda(Texture|Surface)Object_t\b|\btexture\s*<": "textures and surfaces",
    r"__cluster|this_cluster|_cluster\s*\(|\bcluster_group\b": "thread block clusters",
    r"\b__((f|d|fmaf?_)\w*|\w+2(float|double)_)r[zud]\b": "arithmetic with directed rounding",
    r"\b(__fns|__dp2a_\w+|__is(Global|(Cta|Cluster)?Shared|(Grid)?Constant|Local)|__v[a-z]+[24]"
    r"|__vi(add|b)?m(in|ax)\w+|__cvta_\w*(constant|local)\w*|__nv_bswap\d+|__barrier_sync\w*"
    r"|__hcmadd|__fmaf_ieee_rn|__brkpt|__prof_trigger|remquof?|scalblnf?|rnorm4df?"
    r"|r?normf?|[jy][01n]f?|cyl_bessel_i[01]f?|erfcxf?)\s*\(": "this built-in function",
}
_UNSUPPORTED_ERRORS = {
    "not supported for __shared__": "a __shared__ variable whose constructor sets its members",
    "invalid % escape": "a PTX register written with one `%` (both devices take `%%laneid`)",
    "cannot be 'extern'": "`extern __shared__` without empty brackets",
}
_UNSUPPORTED_IR = {
    r"\bcall .*\basm\b": "inline PTX",
    r"@opkit_refused_grid_sync\(": "a grid's split barrier, or a grid as a thread_group",
    r"@llvm\.nvvm\.": "NVVM builtins",
    r"^\s*(%\S+ = )?(atomicrmw|cmpxchg|fence|load atomic|store atomic) ": "the compiler's atomics",
    r"@(malloc|free|_Zn[wa]\w|_Zd[la]Pv\w*)\(": "memory allocated inside a kernel",
    r"@_Z\d+atomicAdd\w*P6float[24]": "atomicAdd of a float2 or a float4",
    r"@clock(64)?\(": "a GPU's clock",
    r"= alloca [^,]*, i\d+ %": "arrays whose length is a variable",
}

# NVRTC is strict C++17.
STRICT_FLAGS = (
    "-Wno-c++11-narrowing",
    *("-Werror=gnu-statement-expression", "-Werror=gnu-conditional-omitted-operand"),
    *("-Werror=gnu-case-range", "-Werror=zero-length-array", "-Werror=register"),
    *("-Werror=c99-designator", "-Werror=c++20-designator", "-Werror=c99-extensions"),
    "-Werror=c++20-extensions",
)
_BUILTINS = "bit_cast|expect|assume|assume_aligned|unreachable|align__|addressof|offsetof|launder"
_NOT_IN_NVRTC = {
    r"__host__(?![^;{}()]*__device__)": "a function that is __host__ and not __device__",
    r"\]\s*(?:__host__\s+)?__device__\s*[({]": "__device__ on a lambda, which needs none",
    rf"\b__builtin_(?!(?:{_BUILTINS}|is_constant_evaluated)\b)\w+": "this builtin of GCC's",
    r"\b(?:_Float16|__fp16|__bf16|__typeof__|thread_local|ext_vector_type)\b": "this keyword",
}
_LINE_MARK = re.compile(r'^# (\d+) "(.*)".*\n', re.MULTILINE)
_MOST_SHARED_BYTES, _MOST_CONSTANT_BYTES, _MOST_PARAMETER_BYTES = 48 * 1024, 64 * 1024, 32764


def _unsupported(feature: str, source: str, name: str, line: int) -> UnsupportedError:
    return UnsupportedError(
        f"{name}: the simulator does not model {feature}, found at line {line}.\n"
        f"{quote(source, line)}\nWrite it another way, or run this kernel on 'cuda'."
    )


def compile_failure(
    source: str, name: str, card: Card, log: str, log_for: Callable[[Card], str]
) -> OpkitError:
    """A refusal of CUDA that the simulator or its card lacks, or else the user's own mistake."""
    if found := re.search(rf"{sources.FILE}:(\d+):\d+: (?:fatal )?error: (.*)", log):
        line = int(found[1])
        text = line_text(sources.code_only(source), line)
        for pattern, feature in _UNSUPPORTED_SOURCE.items():
            if re.search(pattern, text):
                return _unsupported(feature, source, name, line)
        for words, feature in _UNSUPPORTED_ERRORS.items():
            if words in found[2] and not re.search(r"__shared__[^;]*=", text):
                return _unsupported(feature, source, name, line)
        if "<" in text and (missing := re.match(r"'(.*)' file not found", found[2])):
            return _unsupported(f"what is in <{missing[1]}>", source, name, line)
    error = sources.compile_error(source, name, log)
    if newer := _oldest_without_error(card, log, log_for):
        return _needs_newer(error, card, newer)
    return error


def _needs_newer(error: CompileError, card: Card, newer: Card) -> CompileError:
    return CompileError(
        f"{error}\nThis needs sm_{newer.architecture} or later, and the simulated card is "
        f"{card}.\nWrite it another way where `__CUDA_ARCH__ < {newer.architecture}0`, or "
        f"call ok.cuda.set_simulated_card({newer.name!r}).",
        ErrorCode.NotSupported,
    )


def _oldest_without_error(card: Card, log: str, log_for: Callable[[Card], str]) -> Card | None:
    """The oldest card for which the log's first error is gone, if the newest is such a card.

    So a header needs only `#if __CUDA_ARCH__ >= 800`, as NVIDIA's have, and no list is kept here.
    """
    newer = [each for each in CARDS if each.architecture > card.architecture]
    place = re.search(r"^.*:\d+:\d+: (?:fatal )?error: ", log, re.MULTILINE)
    if not (place and newer) or place[0] in log_for(newer[-1]):
        return None
    return next((each for each in newer if place[0] not in log_for(each)), None)


def check_module(module: ir.Module, symbols: list[str], source: str, name: str) -> None:
    """`symbols` are those that the kernel, the last of them, can reach."""
    if symbols[-1] not in module.kernels:
        raise CompileError(
            f"{name} is not a __global__ function with a body, so it cannot be launched.",
            ErrorCode.NotFound,
        )
    undefined = [re.escape(each) for each in symbols if not _is_defined(module, each)]
    suspect = re.compile(
        "|".join([*_UNSUPPORTED_IR, *(rf"{each}(?![\w.$])" for each in undefined)])
    )
    for symbol in symbols:
        for row in module.functions[symbol].body.split("\n") if symbol in module.functions else ():
            if found := suspect.search(row):
                line = place.line if (place := module.place_of(row)) else 0
                if refusal := ptx.refusal(row, ptx.architecture_of(module.text)):
                    raise _ptx_error(refusal, ptx.architecture_of(module.text), source, name, line)
                for pattern, feature in _UNSUPPORTED_IR.items():
                    if re.search(pattern, row):
                        raise _unsupported(feature, source, name, line)
                raise CompileError(
                    f"{name} did not compile, line {line}: {ir.source_name(found[0])!r} is "
                    f"declared but never defined.\n{quote(source, line)}",
                    ErrorCode.InvalidProgram,
                )


def _ptx_error(
    refusal: ptx.Refusal, architecture: int, source: str, name: str, line: int
) -> OpkitError:
    if refusal.mistake:
        return _error(source, name, line, f"{refusal.instruction} {refusal.mistake}.")
    if not refusal.architecture:
        return _unsupported(f"the inline PTX `{refusal.instruction}`", source, name, line)
    cards = {card.architecture: card for card in CARDS}
    error = _error(source, name, line, f"this card has no {refusal.instruction}.")
    return _needs_newer(error, cards[architecture], cards[refusal.architecture])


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


def _first_not_in_nvrtc(code: str) -> tuple[int, str] | None:
    """How many lines come before the first such construct, and its description."""
    code = re.sub(r"__device__([^;{}()]*)__host__", r"\1", sources.code_only(code))
    for pattern, what in _NOT_IN_NVRTC.items():
        if found := re.search(pattern, code):
            return code.count("\n", 0, found.start()), what
    return None


def check_source(source: str, name: str, preprocessed: Callable[[], str]) -> None:
    """Refuse what NVRTC would. Only a suspect source is preprocessed, to see past `#if`."""
    if not _first_not_in_nvrtc(source):
        return
    _, *pieces = _LINE_MARK.split(preprocessed())
    for line, file, code in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        if file == sources.FILE and (found := _first_not_in_nvrtc(code)):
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
    _check_limit(
        name, "__constant__ variables", _packed_size(module, constants), _MOST_CONSTANT_BYTES
    )
    may_be_over = shared_bytes(module, module.variables) > _MOST_SHARED_BYTES
    for kernel in module.kernels:
        own = ir.source_name(kernel)
        parameters = [
            (each.copied, each.align) if each.copied else (each.type, module.size(each.type))
            for each in map(ir.operand, module.functions[kernel].parameters)
        ]
        _check_limit(
            name, f"parameters in {own}", _packed_size(module, parameters), _MOST_PARAMETER_BYTES
        )
        if may_be_over:
            size = shared_bytes(module, module.reachable(kernel))
            _check_limit(name, f"__shared__ variables in {own}", size, _MOST_SHARED_BYTES)


def _check_limit(name: str, what: str, size: int, most: int) -> None:
    if size > most:
        raise CompileError(
            f"{name} did not compile: the {what} take {size:,} bytes, and CUDA allows {most:,}.\n"
            "Make them smaller, or pass the large arrays in as tensors.",
            ErrorCode.OutOfResources,
        )
