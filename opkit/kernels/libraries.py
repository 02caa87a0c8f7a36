"""Which kernel library a CPU kernel uses. It is a choice inside the kernel, not a dispatch key."""

import functools
import threading
import warnings
from collections.abc import Iterator

from opkit.backends.cpu import cache
from opkit.core.blocks import block
from opkit.core.errors import InvalidValueError

PORTABLE, OPTIMIZED, CUDA, CPU_FALLBACK = "portable", "optimized", "CUDA", "CPU fallback"
LIBRARIES = (PORTABLE, OPTIMIZED, "auto")  # what a user can ask for
WORTH_COMPILING = 1 << 15  # elements; smaller calls never wait for a compiler


class _Local(threading.local):
    library = "auto"


local = _Local()


@block
def kernel_library(name: str) -> Iterator[None]:
    """Choose the CPU kernels for this thread, inside the block.

    "portable" is NumPy. "optimized" is generated C++ at any size, for the operators that have it.
    "auto", the default, is optimized from 32,768 elements up.
    """
    if name not in LIBRARIES:
        raise InvalidValueError(f"the kernel library must be one of {LIBRARIES}, found {name!r}.")
    outer, local.library = local.library, name
    try:
        yield
    finally:
        local.library = outer


def current_library() -> str:
    """What this thread has asked for."""
    return local.library


def choose(numel: int) -> tuple[str, str]:
    """The library for an operator that has both kernels, and the reason."""
    asked = local.library
    if asked == PORTABLE:
        return PORTABLE, "chosen with ok.kernel_library"
    if asked == "auto" and numel < WORTH_COMPILING:
        return PORTABLE, "too few elements to be worth waiting for a compiler"
    if reason := _why_no_compiler():
        return PORTABLE, reason
    if asked == "auto":
        return OPTIMIZED, "enough elements for compiled code to pay"
    return OPTIMIZED, "chosen with ok.kernel_library"


@functools.cache
def _why_no_compiler() -> str | None:
    found = cache.working_compiler()
    if not isinstance(found, str):
        return None
    reason = f"there is no working C++ compiler: {found}"
    note = f"opkit uses its portable kernels, because {reason}. `opkit doctor` says how to get one."
    warnings.warn(note, RuntimeWarning, stacklevel=2)
    return reason
