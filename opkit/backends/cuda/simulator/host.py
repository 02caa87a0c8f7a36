"""All that the simulator's Python knows about operating systems."""

import mmap
import os
import sys
import tempfile
from typing import IO, Any

SUFFIX = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
# On Linux the worker's own C library serves, which saves zig the seconds of building one.
NEEDS_C_LIBRARY = sys.platform in ("darwin", "win32")


def shared_file() -> IO[bytes]:
    """An empty file that vanishes with its last user, in memory if the system has such files."""
    if sys.platform == "win32":
        return tempfile.NamedTemporaryFile(prefix="opkit-")
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("opkit"), "r+b")
    return tempfile.TemporaryFile(prefix="opkit-")


def map_file(file: IO[bytes], size: int) -> mmap.mmap:
    """Lengthen the file, and map all of it."""
    if sys.platform != "win32":  # there, mapping is the only way to lengthen a mapped file
        file.truncate(size)
    return mmap.mmap(file.fileno(), size)


def release(memory: mmap.mmap, start: int, size: int) -> bool:
    """Give pages back to the system, after which they read as zeros. False if it cannot."""
    try:
        memory.madvise(getattr(mmap, "MADV_REMOVE"), start, size)  # noqa: B009
    except (AttributeError, OSError):
        return False
    return True


def physical_bytes() -> int:
    """A mapped file promises any size, and kills the process that takes it at its word."""
    if sys.platform == "win32":
        return sys.maxsize  # it refuses in good time
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def worker_options(file: IO[bytes]) -> tuple[str, dict[str, Any]]:
    """How the worker finds the file, and what keeps a terminal's Ctrl-C away from it."""
    if sys.platform == "win32":
        return file.name, {"creationflags": 0x200}  # CREATE_NEW_PROCESS_GROUP
    return str(file.fileno()), {"pass_fds": [file.fileno()], "start_new_session": True}
