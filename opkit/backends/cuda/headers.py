"""The user's own headers that a source includes, so that an edit to one compiles it again.

NVRTC cannot list the files that it read, so they are found from the text. Every `#include` counts,
even one that an `#if` skips.
"""

import functools
import os
import re
import uuid
from pathlib import Path

from opkit.backends.cpu import cache
from opkit.backends.cuda import sources

_INCLUDE = re.compile(
    r'(?:#\s*include(?:_next)?\b|\b__has_include\s*\()\s*("[^"\n]*"|<[^>\n]*>|\w+)'
)
_COMPILERS_OWN = re.compile(r"<[\w.]+>")  # such as <cuda_fp16.h>
_DEFINE = re.compile(r"#\s*define\s+(\w+)(.*)")


@functools.lru_cache(maxsize=4096)
def _directives(text: str) -> tuple[list[str], list[tuple[str, str]]]:
    """What a text includes, as it is written, and the macros that it defines."""
    text = sources.without_comments(re.sub(r"\\\r?\n", "", text))
    names = [name for name in _INCLUDE.findall(text) if not _COMPILERS_OWN.fullmatch(name)]
    return names, [(macro, value.strip()) for macro, value in _DEFINE.findall(text)]


def fingerprint(source: str) -> str:
    """Changes with the contents of any header, however deeply it is included. Empty for none."""
    if not _directives(source)[0]:
        return ""
    here = Path.cwd()
    texts = [(here, source)]
    files: dict[Path, str | None] = {}  # a digest, or None if it is absent and might yet appear
    while (paths := _paths(texts, here)) is not None:
        if not (new := sorted(paths - files.keys())):
            return cache.digest(repr(sorted(files.items())).encode())
        for path in new:
            data = path.read_bytes() if os.access(path, os.R_OK) and path.is_file() else None
            files[path] = None if data is None else cache.digest(data)
            texts.append((path.parent, (data or b"").decode(errors="replace")))
    return uuid.uuid4().hex  # only the preprocessor knows what it reads, so nothing is reused


def _paths(texts: list[tuple[Path, str]], here: Path) -> set[Path] | None:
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
