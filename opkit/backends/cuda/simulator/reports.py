"""Putting the runtime's record of a fault into words."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opkit.backends.cuda import sources
from opkit.backends.cuda.devices import Launch
from opkit.backends.cuda.simulator.fault_texts import TEXTS
from opkit.backends.cuda.simulator.regions import Layout, Region
from opkit.backends.cuda.simulator.translate import Facts
from opkit.backends.faults import KernelFault, Thread, index_text, quote, unravel

ACCESSES = ("read", "write", "atomic")  # Access in runtime/interface.h
_DOES = ("reads", "writes", "atomically updates", "reads", "atomically updates")
_BLOCK_ATOMIC = 4
_OF_LOCALS = ("local", "local misaligned", "unwritten")


class Party(NamedTuple):
    site: int
    block: int
    thread: int
    access: int


class Report:
    """`record` is the runtime's reason, and the fields of Fault in runtime/interface.h."""

    def __init__(
        self,
        source: str,
        facts: Facts,
        launch: Launch,
        layout: Layout,
        record: tuple[str, list[int]],
    ) -> None:
        self.source, self.facts, self.launch = source, facts, launch
        self.reason, fields = record
        self.party, self.other = Party(*fields[:4]), Party(*fields[4:8])
        number, self.offset, self.size, self.detail = fields[8:]
        self.region = layout.regions[number]
        if self.reason in _OF_LOCALS:
            array = facts.locals[self.other.site]
            size = math.prod(array.shape) * array.itemsize
            self.region = Region(array, "local", 0, 0, 0, 0, size)
        self.index = (self.offset - self.region.first) // self.region.array.itemsize
        if self.reason == "race" and _DOES[self.other.access] == "reads":
            # The reader is named first, whichever of the two the simulator happened to run first.
            self.party, self.other = self.other, self.party

    def fault(self) -> KernelFault:
        """The error to raise."""
        kind, story, remedy = TEXTS[self.reason]
        parties = [self.party, self.other] if "{other}" in story else [self.party]
        sites = [self.party.site]
        sites += [self.detail] if "{detail_line}" in story else []
        sites += [self.other.site] if "{other_line}" in story else []
        places = list(dict.fromkeys(self._place(site) for site in sites if site))
        lines, words = tuple(line for _, line in places), self._words()
        message = [
            f"{kind}{f' at line {self._where(sites[0])}' * bool(lines)}: {story.format_map(words)}",
            *(quote(sources.file_text(self.source, f), n) for f, n in sorted(places)),
            remedy.format_map(words),
        ]
        grid, block = self.launch.grid, self.launch.block
        threads = tuple(Thread(unravel(p.block, grid), unravel(p.thread, block)) for p in parties)
        place = (self.region.array.name, self.index) if "{element}" in story else (None, None)
        return KernelFault("\n".join(message).strip(), kind, lines, threads, *place)

    def _words(self) -> dict[str, object]:
        is_shared = self.region.space == "shared"
        return {
            "who": self._name(self.party),
            "other": self._name(self.other),
            "does": _DOES[self.party.access],
            "other_does": _DOES[self.other.access],
            "other_line": self._where(self.other.site),
            "other_lane": self.other.thread % 32,
            "element": element_text(self.region, self.index),
            "extent": self._extent(),
            "size": self.size,
            "detail": self.detail,
            "detail_line": self._where(
                self.detail if "{detail_line}" in TEXTS[self.reason][1] else 0
            ),
            "timeout": self.launch.timeout,
            "ordering": self._ordering(),
            "unwritten": "Shared memory starts with no value in each block: write it first."
            if is_shared
            else "ok.empty leaves memory unwritten: fill it first, or start from zeros.",
        }

    def _place(self, site: int) -> tuple[str, int]:
        return self.facts.headers.get(site, sources.FILE), self.facts.lines[site]

    def _where(self, site: int) -> str:
        file, line = self._place(site)
        return str(line) if file == sources.FILE else f"{line} of {Path(file).name}"

    def _name(self, party: Party) -> str:
        thread = index_text(party.thread, self.launch.block)
        return f"thread {thread} of block {index_text(party.block, self.launch.grid)}"

    def _extent(self) -> str:
        region, array = self.region, self.region.array
        if region.space == "shared" and region.origin == self.facts.dynamic_origin:
            return f"shared_bytes={self.launch.shared_bytes} gives it {region.length} elements"
        if len(array.shape) > 1:
            return f"{array.name} has {region.length} elements, of shape {tuple(array.shape)}"
        if array.shape or region.length == 1:
            return f"{array.name} has {region.length} element{'s' * (region.length != 1)}"
        low = (region.low - region.first) // array.itemsize
        return f"{array.name} spans elements {low} to {low + region.length - 1}"

    def _ordering(self) -> str:
        if self.party.block != self.other.block:
            if _BLOCK_ATOMIC in (self.party.access, self.other.access):
                return "An atomic that ends in _block is atomic only within its block: drop that."
            return "No barrier orders blocks: use an atomic, or a second launch."
        is_one_line = self.facts.lines[self.party.site] == self.facts.lines[self.other.site]
        if is_one_line or self.party.access == self.other.access:
            return "Put __syncthreads() between them, let one thread write it, or use an atomic."
        if self.party.thread // 32 == self.other.thread // 32:
            return "Put __syncthreads() between them: even the lanes of a warp need not keep step."
        return "Put __syncthreads() between them."


def element_text(region: Region, index: int) -> str:
    """As the kernel would write it. An argument is a flat pointer, whatever its tensor's shape."""
    name, shape, _ = region.array
    if region.space != "global" and len(shape) > 1 and index >= 0:
        row, rest = divmod(index, math.prod(shape[1:]))
        return name + "".join(f"[{i}]" for i in (row, *np.unravel_index(rest, shape[1:])))
    return name if region.space != "global" and not shape and index == 0 else f"{name}[{index}]"


def death(name: str, cause: str) -> KernelFault:
    """For a crash that no check saw coming."""
    return KernelFault(
        f"{name}: crash: the simulator's process was ended by {cause}.\n"
        "Look for a bad function pointer."
    )
