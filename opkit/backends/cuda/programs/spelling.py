"""A file that nvcc takes and Clang does not, spelt again for Clang. Every line keeps its number."""

import re
from pathlib import Path

from opkit.backends.cuda import sources
from opkit.backends.cuda.host_code import code_only

# Visual Studio's formatter writes `kernel << <1, 32 >> > (x)`. But `operator<< <T>` is no launch.
_LAUNCH = re.compile(r"\boperator\s*<<|(<<[ \t]*<)[^;]*?(>>[ \t]*>)(?=[\s\\]*\()")


def for_clang(file: Path) -> bytes | None:
    """The file's contents, or None if it will do as it is."""
    saved = file.read_bytes()
    data = bytearray(sources.without_utf16(saved))
    for found in _LAUNCH.finditer(code_only(data.decode("latin-1"))):  # a character for each byte
        if found[1]:
            data[slice(*found.span(1))] = b"<<<".ljust(len(found[1]))
            data[slice(*found.span(2))] = b">>>".ljust(len(found[2]))
    return None if data == saved else bytes(data)
