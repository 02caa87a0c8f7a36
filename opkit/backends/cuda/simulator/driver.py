"""The driver of "sim"."""

import os
import sys
from typing import Any

from opkit.backends.cuda.driver import Launch
from opkit.backends.cuda.simulator import compiler, reports
from opkit.backends.cuda.simulator.heap import Buffer, Heap
from opkit.backends.cuda.simulator.process import WorkerDied, WorkerProcess
from opkit.backends.cuda.simulator.regions import SPACES, Layout
from opkit.core.dtypes import Array
from opkit.core.locks import new_lock


class Program:
    """A kernel, instrumented and compiled for this machine."""

    def __init__(self, source: str, name: str) -> None:
        self.source, self.name = source, name
        self.library, self.facts = compiler.kernel(source, name)
        self.signature = self.facts.signature
        self.most_threads = self.facts.most_threads
        self.static_shared_bytes = self.facts.static_shared_bytes


class Simulator:
    """Memory is at hand at once. The worker starts with the first launch, and after a fault."""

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

    def compile(self, source: str, name: str) -> Program:
        return Program(source, name)

    def launch(self, program: Program, launch: Launch) -> None:
        if fault := self.run(program, launch)[1]["fault"]:
            raise fault

    def run(
        self, program: Program, launch: Launch, touches: int = 0, most_blocks: int = 0
    ) -> tuple[Layout, dict[str, Any]]:
        """With `touches`, it also counts requests, and records that many accesses.

        With `most_blocks` too, it starts no more than those, and none once the record is full.
        A fault is not raised, but left in the answer, beside what was recorded up to it.
        """
        heap, layout = self._own_heap(), Layout(program.facts, launch)
        job = _job(program, launch, layout, touches)
        job["heap_bytes"] = heap.size
        job["settings"]["most_blocks"] = most_blocks
        with self._lock:
            if self._worker is None or not self._worker.is_alive:
                self._worker = WorkerProcess(compiler.runtime().path(), heap.file)
            worker = self._worker
            if program.library.name not in worker.loaded:
                job["load"] = program.library.path(), program.facts.hooks
            try:
                answer = worker.ask(job)
            except WorkerDied as death:
                raise reports.death(program.name, str(death)) from None
            worker.loaded.add(program.library.name)
            if answer["fault"]:
                worker.stop()  # as a GPU loses its context: `__device__` variables start afresh
        if answer["printed"]:
            sys.stdout.write(answer["printed"].decode(errors="replace"))
        if answer["fault"]:
            report = reports.Report(program.source, program.facts, launch, layout, answer["fault"])
            answer["fault"] = report.fault().within(program.name)
        return layout, answer

    def close(self) -> None:
        """End the worker and give up the heap's file, when nothing more will be launched."""
        if self._worker is not None:
            self._worker.stop()
        self._heap.close()


def _job(program: Program, launch: Launch, layout: Layout, touches: int) -> dict[str, Any]:
    facts = program.facts
    return {
        "kernel": program.library.name,
        "arguments": layout.arguments,
        "regions": b"".join(region.packed() for region in layout.regions),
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
        },
    }
