"""Putting the runtime's record of a fault into words."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opkit.backends.cuda import sources
from opkit.backends.cuda.devices import Launch
from opkit.backends.cuda.simulator.fault_texts import TEXTS
from opkit.backends.cuda.simulator.regions import Layout, ProgramLaunch, Region
from opkit.backends.cuda.simulator.translate import Facts
from opkit.backends.faults import KernelFault, Thread, index_text, quote, unravel

ACCESSES = ("read", "write", "atomic")  # Access in runtime/interface.h
_DOES = ("reads", "writes", "atomically updates", "reads", "atomically updates")
_BLOCK_ATOMIC = 4
_OF_LOCALS = ("local", "local misaligned", "unwritten")
FILE_MARK = "\0"  # before "file:7", where a whole program's message drops the word "line"
_COPY_IT = "Allocate it with cudaMalloc and copy it there, or allocate it with cudaMallocManaged."
# What a whole program is told, where that differs.
_IN_PROGRAMS = {
    "null": (
        "out-of-bounds",
        "{who} {does} through a null pointer.",
        "Check what cudaMalloc gave.",
    ),
    "wild": (
        "out-of-bounds",
        "{who} {does} an address that is in no allocation: a host pointer, or a stray one.",
        f"A kernel cannot reach the host's memory, even by way of a struct. {_COPY_IT}",
    ),
    "host pointer": (
        "out-of-bounds",
        "{who} {does} the host's memory: the launch gives a host pointer for {host_pointers}.",
        _COPY_IT,
    ),
    "freed": (
        "use after free",
        "{who} {does} {element}, which has been freed.",
        "Free it after the last launch that uses it.",
    ),
    "timeout": (*TEXTS["timeout"][:2], TEXTS["timeout"][2].replace("timeout=", "--timeout")),
}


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
        kind, story, remedy = self._texts()
        parties = [self.party, self.other] if "{other}" in story else [self.party]
        sites = [self.party.site]
        sites += [self.detail] if "{detail_line}" in story else []
        sites += [self.other.site] if "{other_line}" in story else []
        places = list(dict.fromkeys(self._place(site) for site in sites if site))
        lines, words = tuple(line for _, line in places), self._words()
        message = [
            f"{kind}{f' at line {self._where(sites[0])}' * bool(lines)}: {story.format_map(words)}",
            *(quote(sources.file_text(self.source, f), n) for f, n in sorted(places)),
            *self._history(),
            remedy.format_map(words),
        ]
        grid, block = self.launch.grid, self.launch.block
        threads = tuple(Thread(unravel(p.block, grid), unravel(p.thread, block)) for p in parties)
        place = (self.region.array.name, self.index) if "{element}" in story else (None, None)
        return KernelFault("\n".join(message).strip(), kind, lines, threads, *place)

    def _texts(self) -> tuple[str, str, str]:
        reason, allocation = self.reason, self.region.allocation
        if not isinstance(self.launch, ProgramLaunch):
            return TEXTS[reason]
        # The runtime takes an address under 4 GiB for an offset from null. Windows has heaps there.
        kinds = {"wild" if at >> 32 else "null" for at in self.launch.host_pointers.values()}
        if reason in kinds:
            reason = "host pointer"
        if reason == "out-of-bounds" and allocation and allocation.freed:
            reason = "freed"
        return _IN_PROGRAMS.get(reason) or TEXTS[reason]

    def _history(self) -> list[str]:
        """Which allocation it is, if the kernel's name for it does not say."""
        allocation, name = self.region.allocation, self.region.array.name
        if allocation is None or (allocation.is_variable and name == allocation.name):
            return []
        if name == allocation.name:
            return [f"{name} is {str(allocation).removeprefix(f'{name}, ')}."]
        return [f"{name} points into {allocation}."]

    @property
    def _is_untyped(self) -> bool:
        """Whether it is an allocation with elements of no known size."""
        array, allocation = self.region.array, self.region.allocation
        return bool(allocation and not (allocation.is_variable or array.shape or self.region.first))

    def _words(self) -> dict[str, object]:
        is_shared = self.region.space == "shared"
        maker = self.region.allocation.maker if self.region.allocation else "ok.empty"
        return {
            "who": self._name(self.party),
            "other": self._name(self.other),
            "does": _DOES[self.party.access],
            "other_does": _DOES[self.other.access],
            "other_line": self._where(self.other.site),
            "other_lane": self.other.thread % 32,
            "element": f"byte {self.offset} of {self.region.array.name}"
            if self._is_untyped
            else element_text(self.region, self.index),
            "host_pointers": " and ".join(getattr(self.launch, "host_pointers", ())),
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
            else f"{maker} leaves memory unwritten: fill it first, or start from zeros.",
        }

    def _place(self, site: int) -> tuple[str, int]:
        return self.facts.headers.get(site, sources.FILE), self.facts.lines[site]

    def _where(self, site: int) -> str:
        file, line = self._place(site)
        if isinstance(self.launch, ProgramLaunch):
            return f"{FILE_MARK}{sources.shown(file)}:{line}"
        return str(line) if file == sources.FILE else f"{line} of {Path(file).name}"

    def _name(self, party: Party) -> str:
        thread = index_text(party.thread, self.launch.block)
        return f"thread {thread} of block {index_text(party.block, self.launch.grid)}"

    def _extent(self) -> str:
        region, array = self.region, self.region.array
        if region.space == "shared" and region.origin == self.facts.dynamic_origin:
            size = self.launch.shared_bytes
            if isinstance(self.launch, ProgramLaunch):
                return (
                    f"the launch's {size} bytes of shared memory give it {region.length} elements"
                )
            return f"shared_bytes={size} gives it {region.length} elements"
        if self._is_untyped:
            return f"{array.name} has {region.high} bytes"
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
