"""How a launch uses memory, line by line. These are counts, so every machine gives the same."""

import contextlib
import dataclasses
import math
from typing import NamedTuple, cast

import numpy as np

from opkit.backends.cuda import devices
from opkit.backends.cuda.devices import Driver, Launch, Pointer, driver
from opkit.backends.cuda.simulator.driver import Outcome, Program, Simulator
from opkit.backends.cuda.simulator.regions import SPACES, Region
from opkit.backends.cuda.simulator.reports import ACCESSES
from opkit.backends.faults import Dim3, line_text
from opkit.core.dtypes import Array
from opkit.core.errors import InvalidValueError, OpkitError

_MOST_TOUCHES = 1 << 20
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
        for row in self.rows:
            cost = cost_text(row)
            counts = f"{row.line:4}  {row.space}  {row.access:6}  {row.requests:8}  {cost:24}"
            lines.append(f"{counts}  {line_text(self._record.source, row.line)}")
        return "\n".join(lines)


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
    return _summary(program, launch, outcome)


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
    return _summary(program, launch, outcome)


def _summary(program: Program, launch: Launch, outcome: Outcome) -> Profile:
    regions, reply, fault, _ = outcome
    lines = np.array(program.facts.lines)
    counters = np.frombuffer(reply["counters"], np.int64).reshape(len(lines), 2, -1)
    totals: dict[tuple[int, int, int], Array] = {}
    for site, space in np.argwhere(counters[:, :, 1]).tolist():
        key = int(lines[site]), int(counters[site, space, 0]), space
        totals[key] = totals.get(key, 0) + counters[site, space, 1:]
    rows = tuple(
        Usage(line, SPACES[space], ACCESSES[access], *total.tolist())
        for (line, access, space), total in sorted(totals.items())
    )
    touches = np.frombuffer(reply["touches"], _TOUCH).copy()
    accesses = counters[:, :, 0].max(axis=1)[touches["site"]]
    is_complete = reply["touch_count"] == len(touches)
    head = program.name, launch.grid, launch.block, rows, is_complete
    columns = touches, lines[touches["site"]], accesses
    ending = reply["blocks_run"], fault
    return Profile(*head, Record(program.source, regions, *columns, *ending))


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
