"""The process in which kernels run, so that a crash or a hang cannot take the notebook with it.

It is a script of its own that imports nothing of opkit's, and so starts in a few milliseconds.
It reads a pickled launch from its input and answers on its output, until the input ends.
"""

import contextlib
import ctypes
import mmap
import os
import pickle
import sys
import threading
import time
from ctypes import addressof, c_char, c_char_p, c_double, c_int64, c_void_p
from typing import Any, NotRequired, TypeAlias, TypedDict

if sys.platform == "win32":
    import _winapi
    import msvcrt

# These and the structures mirror runtime/interface.h.
COUNTER_BYTES, TOUCH_BYTES, TARGET_BYTES = 48, 40, 32

Record: TypeAlias = tuple[str, list[int]]  # a fault's reason, and the other fields of Fault


class Settings(TypedDict):
    """The fields of `Launch` that the driver chooses."""

    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    region_count: int
    site_count: int
    stack_bytes: int
    timeout: float
    touch_room: int
    most_blocks: int
    keep_going: bool
    is_cooperative: bool


class Job(TypedDict):
    """A launch, as the driver sends it."""

    kernel: str
    load: NotRequired[tuple[str, list[str]]]  # the library's path and hooks, on its first launch
    arguments: list[bytes]
    regions: bytes
    heap_bytes: int
    blocks_done: int  # where in the heap the worker counts them
    shared_bytes: int
    statics: list[tuple[int, int, bool]]  # size, space, and whether it is watched for races
    buffers: list[tuple[int, int, int, bool]]  # start, room, size, and whether it may be written
    settings: Settings


class Reply(TypedDict):
    """What the worker sends back."""

    fault: Record | None  # what ended the launch
    survived: list[Record]  # the faults that it kept going after
    printed: bytes
    counters: bytes
    touches: bytes
    touch_count: int
    blocks_run: int
    flops: int  # outside the tensor cores
    tensor_core_flops: int
    targets: bytes


class Fault(ctypes.Structure):
    _fields_ = (("reason", c_char_p), ("fields", c_int64 * 12))

    def record(self) -> Record:
        return self.reason.decode(), list(self.fields)


class Launch(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("kernel", "arguments", "position", "shadow")),
        *((name, c_int64 * 3) for name in ("grid", "block")),
        *((name, c_void_p) for name in ("stores", "regions")),
        *((name, c_int64) for name in ("store_count", "region_count", "site_count", "stack_bytes")),
        ("timeout", c_double),
        *((name, c_void_p) for name in ("counters", "touches")),
        *((name, c_int64) for name in ("touch_room", "touch_count", "most_blocks", "blocks_run")),
        ("printed", c_void_p),
        ("printed_size", c_int64),
        ("fault", Fault),
        ("keep_going", c_int64),
        ("faults", ctypes.POINTER(Fault)),
        ("fault_count", c_int64),
        ("blocks_done", c_void_p),
        *((name, c_int64) for name in ("is_cooperative", "flops", "tensor_core_flops")),
        ("targets", c_void_p),
        ("target_count", c_int64),
    )


def symbol(library: ctypes.CDLL, name: str) -> int:
    return addressof(c_char.in_dll(library, name))


class Worker:
    def __init__(self, runtime: str, heap: str) -> None:
        self.runtime = ctypes.CDLL(runtime)
        # A number is an open file; Windows passes the name of one that is deleted on closing.
        flags = os.O_RDWR | getattr(os, "O_TEMPORARY", 0)
        self.file = int(heap) if heap.isdigit() else os.open(heap, flags)
        self.heap: Any = b""
        self.kernels: dict[str, ctypes.CDLL] = {}

    def load(self, name: str, path: str, hooks: list[str]) -> None:
        library = self.kernels[name] = ctypes.CDLL(path)
        table = (c_void_p * len(hooks)).in_dll(library, "opkit_hooks")
        table[:] = [symbol(self.runtime, f"opkit_{hook}") for hook in hooks]

    def stores(
        self, library: ctypes.CDLL, job: Job, shared: ctypes.Array[c_char]
    ) -> ctypes.Array[c_int64]:
        """Shared memory, then each variable, then each tensor's storage."""
        if len(self.heap) < job["heap_bytes"]:
            self.heap = mmap.mmap(self.file, job["heap_bytes"])
        base = addressof(c_char.from_buffer(self.heap))
        statics = (c_int64 * len(job["statics"])).in_dll(library, "opkit_statics")
        size = job["shared_bytes"]
        fields = [addressof(shared), addressof(shared) + size, size, 1, 1, 0]
        for data, (size, space, is_watched) in zip(statics, job["statics"], strict=True):
            fields += [data, 0, size, space, is_watched, 0]
        for start, room, size, is_watched in job["buffers"]:
            fields += [base + start, base + start + room, size, 0, is_watched, 0]
        return (c_int64 * len(fields))(*fields)

    def run(self, job: Job) -> Reply:
        if "load" in job:
            self.load(job["kernel"], *job["load"])
        library, buffer = self.kernels[job["kernel"]], ctypes.create_string_buffer
        values = [buffer(value, len(value) + 16) for value in job["arguments"]]
        arguments = (c_void_p * len(values))(*map(addressof, values))
        shared, regions = buffer(2 * job["shared_bytes"] + 1), buffer(job["regions"])
        stores = self.stores(library, job, shared)
        launch = Launch(
            kernel=symbol(library, "opkit_run"),
            position=symbol(library, "opkit_position"),
            shadow=symbol(library, "opkit_shadow"),
            arguments=addressof(arguments),
            stores=addressof(stores),
            store_count=len(stores) // 6,
            regions=addressof(regions),
            blocks_done=addressof(c_char.from_buffer(self.heap, job["blocks_done"])),
            **job["settings"],
        )
        counters = buffer(2 * launch.site_count * COUNTER_BYTES if launch.touch_room else 0)
        touches = mmap.mmap(-1, launch.touch_room * TOUCH_BYTES) if launch.touch_room else b""
        if launch.touch_room:
            launch.counters = addressof(counters)
            launch.touches = addressof(c_char.from_buffer(touches))
        self.runtime.opkit_launch(ctypes.byref(launch))
        return {
            "fault": launch.fault.record() if launch.fault.reason else None,
            "survived": [launch.faults[i].record() for i in range(launch.fault_count)],
            "printed": ctypes.string_at(launch.printed, launch.printed_size),
            "counters": counters.raw,
            "touches": touches[: launch.touch_count * TOUCH_BYTES],
            "touch_count": launch.touch_count,
            "blocks_run": launch.blocks_run,
            "flops": launch.flops,
            "tensor_core_flops": launch.tensor_core_flops,
            "targets": ctypes.string_at(launch.targets, launch.target_count * TARGET_BYTES),
        }


def exit_with_parent(parent: int) -> None:
    """Wait for the parent's death: while a kernel runs, the end of the input goes unnoticed."""
    if sys.platform == "win32":  # there, a process keeps its parent's number for ever
        with contextlib.suppress(OSError):
            handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, parent)
            _winapi.WaitForSingleObject(handle, _winapi.INFINITE)
    else:
        while os.getppid() == parent:
            time.sleep(0.2)
    os._exit(0)


def main() -> None:
    parent, runtime, heap = sys.argv[1:]  # the parent may be gone before this script has started
    threading.Thread(target=exit_with_parent, args=(int(parent),), daemon=True).start()
    if sys.platform == "win32":  # a crash would otherwise wait for a click in a dialog
        msvcrt.SetErrorMode(msvcrt.SEM_NOGPFAULTERRORBOX | msvcrt.SEM_FAILCRITICALERRORS)
    if sys.platform == "linux":  # kernels are linked against nothing, and find their maths here
        ctypes.CDLL("libm.so.6", ctypes.RTLD_GLOBAL)
    worker = Worker(runtime, heap)
    with contextlib.suppress(EOFError):
        while True:
            pickle.dump(worker.run(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
