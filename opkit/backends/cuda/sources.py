"""A kernel's source: the prelude around it, its names and headers, and compile errors in it."""

import codecs
import functools
import itertools
import os
import re
import uuid
from pathlib import Path

from opkit.backends import parameters
from opkit.backends.cpu import cache
from opkit.backends.faults import quote
from opkit.core.errors import CompileError, ErrorCode, did_you_mean

FILE = "kernel.cu"  # what compilers call the user's source
_AFTER = "opkit_signature.cuh"
_LIBRARY_HEADER = re.compile(
    r"""^[ \t]*\#[ \t]*include[ \t]*[<"](
        (math|float|limits|stdint|stddef|stdio|stdlib|string|assert|stdbool)\.h
        | c(math|float|limits|stdint|stddef|stdio|stdlib|string|assert)
        | (cuda|cuda_runtime|cuda_runtime_api|device_launch_parameters|math_constants)\.h
        | algorithm | cublas_v2\.h
    )[>"]""",
    re.MULTILINE | re.VERBOSE,
)
_PARTS_OF_STD = {  # each file, and the names in it
    "limits.cuh": "numeric_limits",
    "traits.cuh": "(is_same|conditional|enable_if)(_[tv])?|(bool|integral)_constant"
    "|(true|false)_type",
}
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_KERNEL = re.compile(r"\b__global__\b[^;{}]*?\b(?!__launch_bounds__)(\w+)\s*\((?=[^;]*\{)")
_BOUNDS = re.compile(r"__launch_bounds__\s*\((?:[^()]|\([^()]*\))*\)")
# Clang's "file:3:7: error: ..." and NVRTC's "file(3): error: ...".
_DIAGNOSTIC = re.compile(
    r"^(.*?)[:(](\d+)[:)]\d*: (?:fatal |catastrophic )?(error|note)[^:]*: (.*)"
)

_INCLUDE = re.compile(
    r'(?:#\s*include(?:_next)?\b|\b__has_include\s*\()\s*("[^"\n]*"|<[^>\n]*>|\w+)'
)
_SYSTEM_HEADER = re.compile(r"<[\w.]+>")  # such as <cuda_fp16.h>
_DEFINE = re.compile(r"#\s*define\s+(\w+)(.*)")


@functools.cache
def _packaged(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def complete(source: str, name: str) -> str:
    """What a compiler is given: the prelude, the source under its own line numbers, the probe."""
    prelude = _packaged("prelude.cuh")
    for file, names in _PARTS_OF_STD.items():
        has_its_own = re.search(rf"\b(struct|class)\s+({names})\b|cuda(::|/)std", source)
        if re.search(rf"\b({names})\b", source) and not has_its_own:
            prelude += _packaged(file)
    return (
        f'{prelude}#line 1 "{FILE}"\n{_LIBRARY_HEADER.sub("", source)}\n\n'
        f'#line 1 "{_AFTER}"\n#define OPKIT_KERNEL {name}\n{_hygienic(source)}'
    )


def _hygienic(source: str) -> str:
    """The probe, with names of its own wherever the source has a macro such as `N` or `T`."""
    probe = _packaged("signature.cuh")
    for macro in set(re.findall(r"#\s*define\s+(\w+)", source)) & set(re.findall(r"\w+", probe)):
        probe = re.sub(rf"(?<!')\b{macro}\b", f"opkit_{macro}", probe)
    return probe


def code_only(source: str) -> str:
    """The source with blanks for its comments and strings. Lines and columns stay."""
    return _COMMENT_OR_STRING.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), source)


def _without_comments(source: str) -> str:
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


def without_utf16(data: bytes) -> bytes:
    """As UTF-8 if Windows has saved it as "Unicode". Anything else stays as it is."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16", "replace").encode() if is_utf16 else data


def read(path: Path) -> str:
    """A source file's text. Only comments and strings are likely not to be UTF-8."""
    return re.sub(r"\r\n?", "\n", without_utf16(path.read_bytes()).decode("utf-8-sig", "replace"))


def file_text(source: str, file: str) -> str:
    """The text that a compiler's `file` stands for. Empty if it is one of opkit's, or is gone."""
    try:
        return source if file == FILE else read(Path(file))
    except OSError:
        return ""


def shown(file: str) -> str:
    """A file's name for a message: from the working directory, if it is in there."""
    if Path(file).is_relative_to(cache.folder()):  # a notebook's cell
        return Path(file).name
    return os.path.normpath(file).removeprefix(f"{Path.cwd()}{os.sep}")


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
    notes = itertools.takewhile(lambda match: match[3] == "note", found[first + 1 :])
    line = next((int(m[2]) for m in (found[first], *notes) if m[1].endswith(FILE)), None)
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
    elif bare(name) in names and re.search("undeclared identifier|is undefined", message):
        problem = (
            f"{name!r} is not in sight at the end of the source.\n"
            f"Name its namespace, as in 'ops::{bare(name)}', or see whether an #if leaves it out."
        )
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


@functools.lru_cache(maxsize=4096)
def _directives(text: str) -> tuple[list[str], list[tuple[str, str]]]:
    """What a text includes, as it is written, and the macros that it defines."""
    text = _without_comments(re.sub(r"\\\r?\n", "", text))
    names = [name for name in _INCLUDE.findall(text) if not _SYSTEM_HEADER.fullmatch(name)]
    return names, [(macro, value.strip()) for macro, value in _DEFINE.findall(text)]


def header_fingerprint(source: str) -> str:
    """A digest of the user's own headers that `source` includes at any depth. Empty for none.

    An edit to one must compile the kernel again. NVRTC cannot list the files that it read, so they
    are found from the text. Every `#include` counts, even one that an `#if` skips.
    """
    if not _directives(source)[0]:
        return ""
    here = Path.cwd()
    texts = [(here, source)]
    files: dict[Path, str | None] = {}  # a digest, or None if it is absent and might yet appear
    while (paths := _header_paths(texts, here)) is not None:
        if not (new := sorted(paths - files.keys())):
            return cache.digest(repr(sorted(files.items())).encode())
        for path in new:
            data = path.read_bytes() if os.access(path, os.R_OK) and path.is_file() else None
            files[path] = None if data is None else cache.digest(data)
            texts.append((path.parent, (data or b"").decode(errors="replace")))
    return uuid.uuid4().hex  # only the preprocessor knows what it reads, so nothing is reused


def _header_paths(texts: list[tuple[Path, str]], here: Path) -> set[Path] | None:
    """Where the headers of these texts may be. None if a macro puts a header's name together."""
    macros = [macro for _, text in texts for macro in _directives(text)[1]]
    paths = set()
    for folder, text in texts:
        for written in _directives(text)[0]:
            for name in [value for macro, value in macros if macro == written] or [written]:
                if not re.fullmatch(r'"[^"]*"|<[^>]*>', name):
                    return None
                paths |= {base / name[1:-1] for base in (folder, here)}
    return {path.parent.resolve() / path.name for path in paths}
