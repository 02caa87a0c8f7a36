"""One function of a C++ source, compiled so that the thread pool can call it."""

import ctypes
import re
from typing import NamedTuple

from opkit.backends.cpu import cache, codegen, toolchain
from opkit.backends.parameters import (
    Parameter,
    parameter_count,
    parameter_names,
    read_parameters,
    signature_size,
)
from opkit.core.errors import CompileError

# The three parts of what is compiled, as the compiler's messages name them.
PRELUDE_FILE, SOURCE_FILE, ENTRY_FILE = "opkit_prelude.h", "kernel.cpp", "opkit_entry.h"
_SIGNATURE_BYTES = signature_size(128)  # `Signature` in kernel.h


class Program(NamedTuple):
    source: str
    name: str
    includes: cache.Includes
    library: cache.Library
    parameters: tuple[Parameter, ...]


_programs: dict[tuple[str, str, bool], Program] = {}


def whole_text(source: str, name: str) -> str:
    """The source, between the prelude and the entry point.

    The 3 in a line marker makes those system headers, of which the compiler gives no warnings.
    """
    return (
        f'# 1 "{PRELUDE_FILE}" 3\n{codegen.headers()}\n# 1 "{SOURCE_FILE}"\n{source}\n\n'
        f'# 1 "{ENTRY_FILE}" 3\n#define OK_KERNEL {name}\n{codegen.own_file("kernel.h")}'
    )


def compile_kernel(source: str, name: str, is_users: bool) -> Program:
    """It is compiled again only if a header that it includes has changed."""
    program = _programs.get((source, name, is_users))
    if program is None or not program.includes.is_current:
        program = _programs[source, name, is_users] = _compile(source, name, is_users)
    return program


def _compile(source: str, name: str, is_users: bool) -> Program:
    text, compiler = whole_text(source, name), cache.required_compiler()
    if is_users:
        compiler = compiler._replace(flags=toolchain.USER_FLAGS)
    try:
        includes = cache.includes(text, compiler)
        library = cache.load(text, compiler, includes.key)
    except CompileError as error:
        if f"\n{ENTRY_FILE}" not in str(error):
            raise error.within(name) from None
        raise CompileError(
            f"the source has no one function `void {name}(ok::Range items, ...)`.\n"
            "Give a template all its arguments, as in 'scale<float>', and close every brace."
        ) from None
    return Program(source, name, includes, library, _parameters(source, name, library))


def _parameters(source: str, name: str, library: cache.Library) -> tuple[Parameter, ...]:
    """Their types come from the compiler, and their names from the text."""
    library.opkit_signature.restype = ctypes.c_void_p
    signature = ctypes.string_at(library.opkit_signature(), _SIGNATURE_BYTES)
    bare = re.sub(r".*::", "", name.partition("<")[0]).strip()
    declared = re.search(rf"\bvoid\s+{bare}\s*\(([^{{;]*)\)\s*\{{", source)
    count = parameter_count(signature)
    names = parameter_names(declared[1].partition(",")[2] if declared else "", count)
    return tuple(read_parameters(signature, names))
