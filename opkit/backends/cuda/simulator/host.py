"""All that the simulator's Python knows about operating systems."""

import contextlib
import ctypes
import mmap
import os
import select
import subprocess
import sys
import tempfile
import time
from typing import IO, Any

if sys.platform == "win32":
    import _winapi
    import msvcrt


def shared_file() -> IO[bytes]:
    """An empty file that vanishes with its last user, in memory if the system has such files."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("opkit"), "r+b")
    file = tempfile.TemporaryFile(prefix="opkit-")  # noqa: SIM115
    if sys.platform == "win32":  # NTFS would otherwise reserve the whole length, and fill it
        handle, set_sparse = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), 0x900C4
        count = ctypes.byref(ctypes.c_uint32())
        ctypes.windll.kernel32.DeviceIoControl(handle, set_sparse, None, 0, None, 0, count, None)
    return file


def map_file(file: IO[bytes], size: int) -> mmap.mmap:
    """Lengthen the file, and map all of it."""
    if sys.platform != "win32":  # there, mapping is the only way to lengthen a mapped file
        file.truncate(size)
    return mmap.mmap(file.fileno(), size)


def release(memory: mmap.mmap, start: int, size: int) -> bool:
    """Give pages back to the system, after which they read as zeros. False if it cannot."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_REMOVE, start, size)
            return True
    return False


def physical_bytes() -> int:
    """A mapped file promises any size, and kills the process that takes it at its word."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def worker_options(file: IO[bytes]) -> tuple[str, dict[str, Any]]:
    """How the worker finds the file, and what keeps a terminal's Ctrl-C away from it."""
    if sys.platform == "win32":
        return file.name, {"creationflags": subprocess.CREATE_NO_WINDOW}
    return str(file.fileno()), {"pass_fds": [file.fileno()], "start_new_session": True}


def wait_for(pipe: IO[bytes], seconds: float) -> bool:
    """Whether it can be read, or is closed, by then. On Windows a read would not end on Stop."""
    if sys.platform == "win32":  # which cannot wait for such a pipe with a time limit
        handle, start = msvcrt.get_osfhandle(pipe.fileno()), time.perf_counter()
        while not _winapi.PeekNamedPipe(handle)[0]:
            if (waited := time.perf_counter() - start) > seconds:
                return False
            time.sleep(min(waited / 16, 0.02) if waited > 0.002 else 0)
        return True
    poller = select.poll()
    poller.register(pipe, select.POLLIN)
    return bool(poller.poll(1000 * seconds))
