"""The driver of "sim", and the worker process to which it sends each launch."""

import contextlib
import math
import os
import pickle
import signal
import subprocess
import sys
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from opkit.backends.cuda.cards import MULTIPROCESSORS, Card, get_simulated_card
from opkit.backends.cuda.devices import Launch, Pointer, Variables
from opkit.backends.cuda.simulator import compiler, host, reports
from opkit.backends.cuda.simulator.builder import Array as Declared
from opkit.backends.cuda.simulator.heap import Buffer, Heap
from opkit.backends.cuda.simulator.regions import SPACES, Layout, Region
from opkit.backends.cuda.simulator.worker import Job, Record, Reply
from opkit.backends.faults import KernelFault
from opkit.core import progress
from opkit.core.dtypes import Array
from opkit.core.errors import DeviceError, ErrorCode, InvalidValueError, UnsupportedError
from opkit.core.locks import new_lock

FIRST_VARIABLE = 256  # the region of a module's first; a kernel's own regions come before it
_COUNTER_ROOM = 8
_GLANCE = 0.1  # seconds between looks at a running launch, when Python also handles signals


class Program:
    """A kernel, instrumented and compiled for this machine."""

    def __init__(self, source: str, name: str, card: Card) -> None:
        self.source, self.name, self.card = source, name, card
        self.library, self.facts = compiler.kernel(source, name, card)
        self.signature = self.facts.signature
        self.most_threads = self.facts.most_threads
        self.static_shared_bytes = self.facts.static_shared_bytes


class Outcome(NamedTuple):
    """What one launch gave."""

    regions: list[Region]
    reply: Reply
    fault: KernelFault | None  # what ended it
    survived: list[KernelFault]  # what it kept going after, once for each kind and line


class Simulator:
    """Allocating needs no worker. One starts at the first launch, and again after a fault."""

    def __init__(self) -> None:
        self._heap = Heap()
        self._worker: WorkerProcess | None = None
        self._lock = new_lock()

    def _own_heap(self) -> Heap:
        if self._heap.owner != os.getpid():  # after a fork, the heap and worker are the parent's
            self._heap.close()
            self._heap, self._worker = Heap(), None
        return self._heap

    def allocate(self, nbytes: int) -> Buffer:
        return Buffer(self._own_heap(), nbytes)

    def read(self, buffer: Buffer) -> Array:
        return buffer.read()

    def write(self, buffer: Buffer, data: Array) -> None:
        buffer.write(data)

    @property
    def most_shared_bytes(self) -> int:
        return get_simulated_card().most_shared_bytes

    def compile(self, source: str, name: str) -> Program:
        return Program(source, name, get_simulated_card())

    def new_variables(self) -> Variables:
        from opkit.backends.cuda.simulator.variables import SimulatedVariables  # it needs Program

        return SimulatedVariables()

    def launch(self, program: Program, launch: Launch) -> list[KernelFault]:
        outcome = self.run(program, launch)
        for fault in outcome.survived:  # so that none goes unseen by a caller who drops the list
            print(fault, file=sys.stderr)
        if outcome.fault:
            raise outcome.fault
        return outcome.survived

    def run(
        self, program: Program, launch: Launch, touches: int = 0, most_blocks: int = 0
    ) -> Outcome:
        """Launch, and return any fault instead of raising it.

        With `touches`, it also counts requests, and records up to that many accesses. With
        `most_blocks` too, it starts at most that many blocks, and none once the record is full.
        """
        if launch.cooperative:
            _check_resident(program, launch)
        heap, layout = self._own_heap(), Layout(program.facts, launch)
        constants = _place_variables(program, launch, layout)
        before = [each.buffer.read().tobytes() for each in constants]
        with self._lock:
            if self._worker is None or not self._worker.is_alive:
                self._worker = WorkerProcess(compiler.runtime().path(), heap)
            worker = self._worker
            job = _job(program, launch, layout, worker, touches, most_blocks)
            if program.library.name not in worker.loaded:
                job["load"] = program.library.path(), program.facts.hooks
            try:
                reply = worker.ask(job, program.name)
            except WorkerDied as death:
                raise reports.death(program.name, str(death)) from None
            worker.loaded.add(program.library.name)
            if reply["fault"]:
                worker.stop()  # as a GPU loses its context: `__device__` variables start afresh
        if reply["printed"]:
            sys.stdout.write(reply["printed"].decode(errors="replace"))

        def worded(record: Record) -> KernelFault:
            report = reports.Report(program.source, program.facts, launch, layout, record)
            return report.fault().within(program.name)

        distinct: dict[str, KernelFault] = {}
        for fault in map(worded, reply["survived"]):
            distinct.setdefault(_heading(fault), fault)
        last = worded(reply["fault"]) if reply["fault"] else None
        for each, data in zip(constants, before, strict=True):
            if not last and each.buffer.read().tobytes() != data:
                last = KernelFault(
                    f"{program.name}: crash: it writes to {each.name}, which is constant memory.\n"
                    "Only the host may write to it."
                )
        return Outcome(layout.regions, reply, last, list(distinct.values()))

    def close(self) -> None:
        """End the worker and give up the heap's file, when nothing more will be launched."""
        if self._worker is not None:
            self._worker.stop()
        self._heap.close()


def _place_variables(program: Program, launch: Launch, layout: Layout) -> list[Pointer]:
    """Move a module's variables to the regions where its kernels look. Gives the constant ones."""
    if not (count := launch.variable_count):
        return []
    variables = [each for each in launch.arguments[-count:] if isinstance(each, Pointer)]
    own, regions = layout.regions[:-count], layout.regions[-count:]
    if len(own) > FIRST_VARIABLE:
        raise UnsupportedError(
            f"{program.name}: in a module with variables, a kernel may have {FIRST_VARIABLE - 1} "
            f"tensors, strings and __shared__ variables, found {len(own) - 1}."
        )
    layout.regions = own + own[:1] * (FIRST_VARIABLE - len(own))
    for each, region in zip(variables, regions, strict=True):
        array = Declared(*each.array or region.array)
        space = "constant" if each.is_const else "global"
        layout.regions.append(region._replace(array=array, space=space))
    return [each for each in variables if each.is_const]


def _check_resident(program: Program, launch: Launch) -> None:
    each, shared = MULTIPROCESSORS[program.card.architecture], program.static_shared_bytes
    most = each.number * each.resident_blocks(math.prod(launch.block), shared + launch.shared_bytes)
    if (blocks := math.prod(launch.grid)) > most:
        raise InvalidValueError(
            f"{program.name}: a cooperative launch needs all its blocks on the card at once, and "
            f"{program.card.name} holds {most} of these; found {blocks}.\n"
            "Launch fewer, and let each loop over the data."
        )


def _heading(fault: KernelFault) -> str:
    """The words that name its kind and its line, and the header if the line is in one."""
    return str(fault).partition(f"{fault.kind} at line ")[2].partition(": ")[0] + fault.kind


def _job(
    program: Program,
    launch: Launch,
    layout: Layout,
    worker: "WorkerProcess",
    touches: int,
    most_blocks: int,
) -> Job:
    facts = program.facts
    return {
        "kernel": program.library.name,
        "arguments": launch.with_members(layout.arguments),
        "regions": b"".join(region.packed() for region in layout.regions),
        "heap_bytes": worker.heap.size,
        "blocks_done": worker.blocks_done,
        "shared_bytes": facts.dynamic_origin + launch.shared_bytes,
        "statics": [(s.size, SPACES.index(s.space), s.space == "global") for s in facts.statics],
        "buffers": [(b.start, b.room, b.nbytes, writes) for b, writes in layout.buffers.items()],
        "settings": {
            "grid": launch.grid,
            "block": launch.block,
            "region_count": len(layout.regions),
            "site_count": len(facts.lines),
            "stack_bytes": facts.stack_bytes,
            "timeout": float(launch.timeout),
            "touch_room": touches,
            "most_blocks": most_blocks,
            "keep_going": launch.keep_going,
            "is_cooperative": launch.cooperative,
        },
    }


class WorkerDied(Exception):
    """The worker was killed. The message names the signal."""


class WorkerProcess:
    """The worker. It ends on `stop()`, when this object is collected, or when Python exits."""

    def __init__(self, runtime: str, heap: Heap) -> None:
        self.heap, self.blocks_done = heap, heap.take(_COUNTER_ROOM)  # where the worker counts
        name, options = host.worker_options(heap.file)
        script = str(Path(__file__).with_name("worker.py"))
        pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-I", "-S", "-Xutf8", script, str(os.getpid()), runtime, name]
        self._child: Any = subprocess.Popen(command, **pipes, **options)
        self.loaded: set[str] = set()
        self.stop = weakref.finalize(self, _stop, self._child, os.getpid())
        weakref.finalize(self, heap.give_back, self.blocks_done, _COUNTER_ROOM, 0)

    @property
    def is_alive(self) -> bool:
        return self.stop.alive and self._child.poll() is None

    def ask(self, job: Job, name: str) -> Reply:
        """Send a job and wait for the reply. An error or an interrupt ends the worker."""
        try:
            pickle.dump(job, self._child.stdin)
            self._child.stdin.flush()
            if not host.wait_for(self._child.stdout, _GLANCE):
                self._watch(name, math.prod(job["settings"]["grid"]))
            reply: Reply = pickle.load(self._child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):  # a closed pipe is EINVAL on Windows
            log, status = self._child.stderr.read().decode(errors="replace"), self._child.wait()
            self.stop()
            if status == 1:  # Python's own exit, so no kernel's doing
                cause = log.strip().rpartition("\n")[2]
                raise DeviceError(f"the simulator failed: {cause}", ErrorCode.Internal) from None
            raise WorkerDied(_describe(status)) from None
        except BaseException:
            self.stop()
            raise
        return reply

    def _watch(self, name: str, blocks: int) -> None:
        """Show the progress of a launch that takes its time, until its reply comes."""
        count, shown = self.heap.bytes[self.blocks_done :][:8].view("int64"), 0
        with progress.slow(f"simulating the blocks of {name}", blocks) as advance:
            while not host.wait_for(self._child.stdout, _GLANCE):
                done = int(count[0])
                advance(done - shown)
                shown = done


def _describe(status: int) -> str:
    with contextlib.suppress(ValueError):
        return signal.Signals(-status).name
    return f"status {status:#x}"


def _stop(child: Any, owner: int) -> None:
    if os.getpid() != owner:  # a forked child inherits this object, but not the worker
        child.returncode = 0
        for pipe in (child.stdin, child.stdout, child.stderr):
            pipe.raw.close()  # one of the parent's threads may have held the buffer's lock
        return
    child.kill()
    child.wait()
    for pipe in (child.stdin, child.stdout, child.stderr):
        with contextlib.suppress(OSError):
            pipe.close()
