"""A kernel's text: what is put around it, what is read off it, and errors that point into it."""

import functools
import re
from pathlib import Path

from opkit.backends import parameters
from opkit.backends.faults import quote
from opkit.core.errors import CompileError, ErrorCode, did_you_mean

FILE = "kernel.cu"  # what compilers call the user's source
_AFTER = "opkit_signature.cuh"
_LIBRARY_HEADER = re.compile(
    r"""^[ \t]*\#[ \t]*include[ \t]*[<"](
        (math|float|limits|stdint|stddef|stdio|stdlib|string|assert|stdbool)\.h
        | c(math|float|limits|stdint|stddef|stdio|stdlib|string|assert)
        | (cuda|cuda_runtime|cuda_runtime_api|device_launch_parameters|math_constants)\.h
    )[>"]""",
    re.MULTILINE | re.VERBOSE,
)
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_KERNEL = re.compile(r"\b__global__\b[^;{}]*?\b(?!__launch_bounds__)(\w+)\s*\((?=[^;]*\{)")
_BOUNDS = re.compile(r"__launch_bounds__\s*\((?:[^()]|\([^()]*\))*\)")
# Clang's "file:3:7: error: ..." and NVRTC's "file(3): error: ...".
_DIAGNOSTIC = re.compile(
    r"^(.*?)[:(](\d+)[:)]\d*: (?:fatal |catastrophic )?(error|note)[^:]*: (.*)"
)


@functools.cache
def _own(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def complete(source: str, name: str) -> str:
    """What a compiler is given: the prelude, the source under its own line numbers, the probe."""
    return (
        f'{_own("prelude.cuh")}#line 1 "{FILE}"\n{_LIBRARY_HEADER.sub("", source)}\n\n'
        f'#line 1 "{_AFTER}"\n#define OPKIT_KERNEL {name}\n{_hygienic(source)}'
    )


def _hygienic(source: str) -> str:
    """The probe, with names of its own wherever the source has a macro such as `N` or `T`."""
    probe = _own("signature.cuh")
    for macro in set(re.findall(r"#\s*define\s+(\w+)", source)) & set(re.findall(r"\w+", probe)):
        probe = re.sub(rf"(?<!')\b{macro}\b", f"opkit_{macro}", probe)
    return probe


def code_only(source: str) -> str:
    """The source with blanks for its comments and strings. Lines and columns stay."""
    return _COMMENT_OR_STRING.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), source)


def without_comments(source: str) -> str:
    """The source with a blank for each comment."""
    return _COMMENT_OR_STRING.sub(lambda found: found[0] if found[0][0] == '"' else " ", source)


def kernel_names(source: str) -> list[str]:
    """The `__global__` functions that are written out; a macro can make more."""
    return list(dict.fromkeys(_KERNEL.findall(_BOUNDS.sub("", code_only(source)))))


def bare(name: str) -> str:
    """`scale` for `ops::scale<float, 4>`."""
    return name.partition("<")[0].rpartition("::")[2].strip()


def parameter_names(source: str, name: str, count: int) -> list[str]:
    """For messages only. Where a macro hides them, parameters are numbered."""
    code = _BOUNDS.sub("", code_only(source))
    for found in _KERNEL.finditer(code):
        if found[1] == bare(name):
            text = code[found.end() : code.index("{", found.end())].rpartition(")")[0]
            return parameters.parameter_names(text, count)
    return parameters.parameter_names("", count)


def file_text(source: str, file: str) -> str:
    """The text that a compiler's `file` stands for. Empty if it is one of opkit's, or is gone."""
    try:
        return source if file == FILE else Path(file).read_text("utf-8-sig", errors="replace")
    except OSError:
        return ""


def compile_error(source: str, name: str, log: str) -> CompileError:
    """The first error in a compiler's log, at the user's line."""
    found = [match for line in log.splitlines() if (match := _DIAGNOSTIC.match(line))]
    first = next((i for i, match in enumerate(found) if match[3] == "error"), None)
    if first is None:
        lines = [line for line in log.splitlines() if "error" in line] or log.splitlines()
        return CompileError("\n".join([f"{name} did not compile.", *lines[:4]]))
    message = found[first][4]
    if found[first][1].endswith(_AFTER):
        return _no_such_kernel(source, name, message)
    # An error inside a header's template is followed by notes that lead back to the caller.
    line = next((int(match[2]) for match in found[first:] if match[1].endswith(FILE)), None)
    if line is None:
        file, line = found[first][1], int(found[first][2])
        return CompileError(
            f"{name} did not compile, line {line} of {Path(file).name}: {message}\n"
            f"{quote(file_text(source, file), line)}",
            ErrorCode.InvalidProgram,
        )
    return CompileError(
        f"{name} did not compile, line {line}: {message}\n{quote(source, line)}",
        ErrorCode.InvalidProgram,
    )


def _no_such_kernel(source: str, name: str, message: str) -> CompileError:
    names, code = kernel_names(source), code_only(source)
    if code.count("{") > code.count("}"):
        problem = f"{name} did not compile: the source ends before its last '}}'."
    elif bare(name) in names:
        problem = (
            f"{name!r} does not pick one kernel: {message}\n"
            f"Give a template all its arguments, as in '{bare(name)}<float, 16>', "
            "and overloads different names."
        )
    else:
        problem = (
            f"the source has no __global__ function {name!r}; it has "
            f"{', '.join(map(repr, names)) or 'none'}.{did_you_mean(bare(name), names)}"
        )
    return CompileError(problem, ErrorCode.NotFound)
