"""What a launch does, line by line. These are counts, so every machine gives the same."""

import contextlib
import dataclasses
import math
from typing import NamedTuple, cast

import numpy as np

from opkit.backends.cuda import devices, sources
from opkit.backends.cuda.cards import Card, find_card
from opkit.backends.cuda.devices import Driver, Launch, Pointer, driver
from opkit.backends.cuda.resources import Resources, resources
from opkit.backends.cuda.simulator.driver import Outcome, Program, Simulator
from opkit.backends.cuda.simulator.regions import SPACES, Region
from opkit.backends.cuda.simulator.reports import ACCESSES
from opkit.backends.cuda.simulator.translate import Facts
from opkit.backends.cuda.simulator.worker import Reply
from opkit.backends.cuda.totals import Comparison, Totals
from opkit.backends.faults import Dim3, line_text
from opkit.core.dtypes import Array
from opkit.core.errors import ArgumentError, InvalidValueError, OpkitError

_MOST_TOUCHES = 1 << 20
_SECTOR_BYTES = 32
_DRY_RUN_THREADS = 1 << 18  # and 1,024 blocks at most
_TOUCH = np.dtype(  # Touch in runtime/interface.h
    [
        *((name, "i4") for name in ("site", "block", "thread", "region")),
        ("at", "i8"),
        ("size", "i8"),
        *((name, "u4") for name in ("barriers", "time")),
    ]
)


class Usage(NamedTuple):
    """One line's reads, writes or atomics in "global" or "shared" memory.

    A request is one instruction of one warp. Its `cost` is in 32-byte sectors for global memory
    and in turns of the banks for shared memory; `ideal` is the least that its bytes could cost.
    """

    line: int
    space: str
    access: str
    requests: int
    cost: int
    ideal: int

    @property
    def sectors_per_request(self) -> float | None:
        """4 when a warp reads 32 adjacent floats. None for shared memory."""
        return self.cost / self.requests if self.space == "global" else None

    @property
    def conflict_ways(self) -> float | None:
        """1 when no two lanes want different words of a bank. None for global memory."""
        return self.cost / self.ideal if self.space == "shared" else None


class Contention(NamedTuple):
    """One line's atomics in "global" or "shared" memory. Those on one address take turns."""

    line: int
    space: str
    atomics: int  # one for each lane that makes one
    addresses: int  # each block's shared memory counts apart
    busiest_address: int  # the most atomics that one of them gets
    lanes_per_address: float  # the most lanes of a request that name one address, on average


class Touch(NamedTuple):
    """One access to one element. Blocks and threads are numbered with x varying fastest."""

    line: int
    access: str
    block: int
    thread: int
    element: int


class Record(NamedTuple):
    """The accesses as the simulator made them, with an item in each array for each of them."""

    source: str
    regions: list[Region]
    touches: Array
    lines: Array
    accesses: Array
    blocks: int  # how many were started
    fault: OpkitError | None  # what ended a dry run
    totals: Totals
    contention: tuple[Contention, ...]
    files: tuple[str, ...]  # that of each row's line
    card: Card
    dynamic_shared_bytes: int


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Profile:
    """What `Kernel.profile` found. It prints as a table, and `viz.draw` draws it."""

    name: str
    grid: Dim3
    block: Dim3
    rows: tuple[Usage, ...]
    is_complete: bool  # whether `touches` has every access; the rows always count them all
    _record: Record

    @property
    def totals(self) -> Totals:
        """FLOPs, requests, bytes, active lanes and atomics, over the whole launch."""
        return self._record.totals

    @property
    def contention(self) -> tuple[Contention, ...]:
        """For each line with atomics, how many of them meet at one address."""
        return self._record.contention

    def beside(self, *others: "Profile") -> Comparison:
        """A table of the totals, with a column for this profile and for each of the others."""
        for other in others:
            if not isinstance(other, Profile):
                raise ArgumentError(
                    f"beside takes what Kernel.profile returns, found {type(other).__name__}."
                )
        profiles = self, *others
        return Comparison(tuple(p.name for p in profiles), tuple(p.totals for p in profiles))

    def resources(self, card: str | Card | None = None) -> Resources:
        """Registers, spills, PTX and occupancy on a card: by default, the one that was simulated.

        It needs NVRTC, but no GPU.
        """
        record, threads = self._record, math.prod(self.block)
        if not threads:
            raise InvalidValueError(f"{self.name} has no occupancy: its block has no threads.")
        chosen = record.card if card is None else find_card(card)
        return resources(record.source, self.name, chosen, threads, record.dynamic_shared_bytes)

    @property
    def arrays(self) -> dict[str, tuple[int, ...]]:
        """The shape of each argument and variable that was touched; a strided view's is flat."""
        record = self._record
        touched = [record.regions[number] for number in np.unique(record.touches["region"])]
        touched.sort(key=lambda region: region.space)
        return {r.array.name: tuple(r.array.shape) or (r.length,) for r in touched}

    def touches(self, array: str, *, block: int | None = None) -> list[Touch]:
        """The accesses to an argument or variable, by block, then thread, then in program order."""
        _, regions, touches, lines, accesses, *_ = self._record
        names = [region.array.name for region in regions[1:]]
        if array not in names:
            raise InvalidValueError(
                f"{self.name} has no array {array!r}; it touches "
                f"{', '.join(map(repr, self.arrays))}."
            )
        found = []
        for number, region in enumerate(regions):
            if region.array.name == array:
                chosen, size = touches["region"] == number, region.array.itemsize
                chosen &= block is None or touches["block"] == block
                columns = (column[chosen].tolist() for column in (touches, lines, accesses))
                for (_, owner, thread, _, at, width, *_), line, access in zip(
                    *columns, strict=True
                ):
                    start = at - region.first
                    for element in range(start // size, -(-(start + width) // size)):
                        found.append(Touch(line, ACCESSES[access], owner, thread, element))
        return sorted(found, key=lambda touch: (touch.block, touch.thread))

    def __repr__(self) -> str:
        lines = [
            f"{self.name} on 'sim', grid {self.grid}, block {self.block}",
            "line  memory  access  requests  per request",
        ]
        record, heading = self._record, sources.FILE
        contention = iter(self.contention)  # one for each row of atomics, in the same order
        for row, file in zip(self.rows, record.files, strict=True):
            if file != heading:
                lines.append(f"in {sources.shown(heading := file)}:")
            cost, text = cost_text(row), sources.file_text(record.source, file)
            counts = f"{row.line:4}  {row.space}  {row.access:6}  {row.requests:8}  {cost:24}"
            lines.append(f"{counts}  {line_text(text, row.line)}")
            if row.access == "atomic":
                lines.append(_contention_text(next(contention)))
        return "\n".join(lines)


def _contention_text(row: Contention) -> str:
    return (
        f"      {row.atomics:,} atomic{'s' * (row.atomics != 1)} on "
        f"{row.addresses:,} address{'es' * (row.addresses != 1)}; the busiest gets "
        f"{row.busiest_address:,}, and within a request {_short(row.lanes_per_address)}"
    )


def cost_text(row: Usage) -> str:
    """What one request of this row costs, on average."""
    if row.space == "global":
        cost = f"{_short(row.cost / row.requests)} sector{'s' * (row.cost != row.requests)}"
        return cost + f" (ideal {_short(row.ideal / row.requests)})" * (row.cost > row.ideal)
    ways = _short(row.cost / row.ideal)
    return f"{ways}-way conflict" if row.cost > row.ideal else "no conflict"


def _short(number: float) -> str:
    return f"{round(number, 2):g}"


def profile(compiled: devices.Program, launch: Launch, owner: Driver) -> Profile:
    """Run on the simulator. `owner` is the driver that the arguments' buffers belong to."""
    simulator, program = cast(Simulator, driver("sim")), cast(Program, compiled)
    if owner is not simulator:
        launch = _copied(launch, owner, simulator)
    if 0 in launch.grid + launch.block:
        launch = launch._replace(grid=(0, 1, 1))
    outcome = simulator.run(program, launch, _MOST_TOUCHES)
    if outcome.fault:
        raise outcome.fault
    return summary(program, launch, outcome)


def dry_run(compiled: devices.Program, launch: Launch, owner: Driver) -> Profile:
    """Profile the first blocks on copies, in a simulator of their own, so that nothing changes.

    A fault is not raised: the profile ends there, and keeps it.
    """
    program = cast(Program, compiled)
    with contextlib.closing(Simulator()) as simulator:
        launch = _copied(launch, owner, simulator)
        if 0 in launch.grid + launch.block:
            launch = launch._replace(grid=(0, 1, 1))
        blocks = _DRY_RUN_THREADS // max(math.prod(launch.block), 256)
        outcome = simulator.run(program, launch, _MOST_TOUCHES, blocks)
    return summary(program, launch, outcome)


def summary(program: Program, launch: Launch, outcome: Outcome) -> Profile:
    """The profile of a launch that `Simulator.run` has counted."""
    regions, reply, fault, _ = outcome
    lines = np.array(program.facts.lines)
    counters = np.frombuffer(reply["counters"], np.int64).reshape(len(lines), 2, -1)
    groups = _groups(program.facts, counters)
    targets = np.frombuffer(reply["targets"], np.int64).reshape(-1, 4)
    sums = {key: counters[sites, key.space, 1:].sum(axis=0) for key, sites in groups.items()}
    rows = tuple(
        Usage(key.line, SPACES[key.space], ACCESSES[key.access], *counts[:3].tolist())
        for key, counts in sums.items()
    )
    contention = tuple(
        _contention(key, sites, sums[key], targets)
        for key, sites in groups.items()
        if ACCESSES[key.access] == "atomic"
    )
    totals = _totals(rows, int(counters[:, :, 4].sum()), targets, reply)
    touches = np.frombuffer(reply["touches"], _TOUCH).copy()
    accesses = counters[:, :, 0].max(axis=1)[touches["site"]]
    is_complete = reply["touch_count"] == len(touches)
    record = Record(
        program.source,
        regions,
        touches,
        lines[touches["site"]],
        accesses,
        reply["blocks_run"],
        fault,
        totals,
        contention,
        tuple(key.file for key in groups),
        program.card,
        launch.shared_bytes,
    )
    return Profile(program.name, launch.grid, launch.block, rows, is_complete, record)


class _RowKey(NamedTuple):
    file: str
    line: int
    access: int
    space: int


def _groups(facts: Facts, counters: Array) -> dict[_RowKey, list[int]]:
    """The sites of each row, in order. The source's own lines come before those of its headers."""
    groups: dict[_RowKey, list[int]] = {}
    for site, space in np.argwhere(counters[:, :, 1]).tolist():
        file, access = facts.headers.get(site, sources.FILE), int(counters[site, space, 0])
        groups.setdefault(_RowKey(file, facts.lines[site], access, space), []).append(site)
    return dict(sorted(groups.items(), key=lambda item: (item[0].file != sources.FILE, item[0])))


def _totals(rows: tuple[Usage, ...], lanes: int, targets: Array, reply: Reply) -> Totals:
    in_global, in_shared = ([row for row in rows if row.space == space] for space in SPACES[:2])
    return Totals(
        flops=reply["flops"] + reply["tensor_core_flops"],
        tensor_core_flops=reply["tensor_core_flops"],
        global_requests=sum(row.requests for row in in_global),
        global_bytes=_SECTOR_BYTES * sum(row.cost for row in in_global),
        shared_requests=sum(row.requests for row in in_shared),
        shared_turns=sum(row.cost for row in in_shared),
        active_lanes=lanes / max(sum(row.requests for row in rows), 1),
        atomics=int(targets[:, 3].sum()),
        busiest_address=int(_by_address(targets).max(initial=0)),
    )


def _contention(key: _RowKey, sites: list[int], counts: Array, targets: Array) -> Contention:
    """`counts` are those of a Counter, and `targets` are rows of Target, in runtime/interface.h."""
    requests, _, _, lanes, contenders = counts.tolist()
    loads = _by_address(targets[np.isin(targets[:, 0], 2 * np.array(sites) + key.space)])
    busiest = int(loads.max(initial=0))
    return Contention(
        key.line, SPACES[key.space], lanes, len(loads), busiest, contenders / requests
    )


def _by_address(targets: Array) -> Array:
    """How many atomics each address gets, from all the sites among `targets`."""
    _, blocks, addresses, counts = targets[np.lexsort((targets[:, 2], targets[:, 1]))].T
    is_first = (np.diff(blocks, prepend=-1) != 0) | (np.diff(addresses, prepend=-1) != 0)
    return np.add.reduceat(counts, np.flatnonzero(is_first))


def _copied(launch: Launch, owner: Driver, simulator: Driver) -> Launch:
    copies: dict[int, object] = {}  # arguments that share a buffer must still do so
    arguments = list(launch.arguments)
    for i, argument in enumerate(arguments):
        if isinstance(argument, Pointer):
            if id(argument.buffer) not in copies:
                data = owner.read(argument.buffer)
                copies[id(argument.buffer)] = simulator.allocate(len(data))
                simulator.write(copies[id(argument.buffer)], data)
            arguments[i] = argument._replace(buffer=copies[id(argument.buffer)])
    return launch._replace(arguments=arguments)
