"""Memory planning: every intermediate value gets an offset in one arena, before anything runs.

Sizes may be expressions. The blocks are then placed at the sizes of the call at hand, which says
who lies above whom. At any size, a block starts where the highest of those below it ends.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from opkit.backends.launch import Buffer
from opkit.core.conditions import known
from opkit.core.dims import Dim, ceil_div, hint, identity
from opkit.core.dtypes import Array
from opkit.graph.compiler.formulas import Formulas, Term
from opkit.graph.compiler.schedule import GraphSchedule
from opkit.graph.ir.nodes import Node

ALIGNMENT = 64  # bytes: a cache line, and the widest vector
_MOST_LINES = 20


class Block(NamedTuple):
    """Bytes of the arena, in use from step `first` to step `last`, both included.

    It has several `values` where a loop writes its result over an input that nothing else needs.
    """

    values: tuple[str, ...]
    offset: int
    nbytes: int
    first: int
    last: int

    def __str__(self) -> str:
        where = f"{self.nbytes:,} bytes at {self.offset:,}, steps {self.first} to {self.last}"
        return f"{', '.join(self.values)}: {where}"


@dataclass(frozen=True, repr=False)
class MemoryPlan:
    """`steps` names the operator of each step, and `live` counts the bytes in use during it."""

    blocks: tuple[Block, ...]
    steps: tuple[str, ...]
    live: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        """The size of the arena."""
        return max((block.offset + block.nbytes for block in self.blocks), default=0)

    @property
    def peak(self) -> int:
        """The most bytes in use at once. No plan for this order of steps can take less."""
        return max(self.live, default=0)

    def summary(self) -> str:
        """The sizes, in one line."""
        if not self.blocks:
            return "no arena: there is no intermediate value to plan"
        apart = sum(block.nbytes * len(block.values) for block in self.blocks)
        return (
            f"arena of {self.nbytes:,} bytes, {self.nbytes / self.peak:.2f} times the peak of live "
            f"values ({self.peak:,}); without reuse {apart:,}"
        )

    def __repr__(self) -> str:
        lines = [self.summary(), *map(str, self.blocks[:_MOST_LINES])]
        if len(self.blocks) > _MOST_LINES:
            lines.append(f"... and {len(self.blocks) - _MOST_LINES:,} more blocks")
        return "\n".join(lines)


@dataclass(eq=False)
class _Lifetime:
    nbytes: Dim
    first: int
    last: int
    names: list[str] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)
    offset: Term = 0


class Layout(NamedTuple):
    """A memory plan for all sizes. `offsets` has one for each slot that lies in the arena."""

    offsets: dict[int, Term]
    nbytes: Term
    lifetimes: list[_Lifetime]
    steps: tuple[str, ...]

    def plan(self, number: Callable[[Dim | Term], int]) -> MemoryPlan:
        """At the sizes that `number` evaluates for."""
        change = np.zeros(len(self.steps) + 1, np.int64)
        blocks = []
        for each in self.lifetimes:
            offset, nbytes = number(each.offset), number(each.nbytes)
            blocks.append(Block(tuple(each.names), offset, nbytes, each.first, each.last))
            change[[each.first, each.last + 1]] += nbytes, -nbytes
        return MemoryPlan(tuple(blocks), self.steps, tuple(np.cumsum(change)[:-1].tolist()))


def plan_arena(scheduled: GraphSchedule, formulas: Formulas) -> Layout:
    """The offsets are numbers, or else registers that this adds to `formulas`."""
    lifetimes = _lifetimes(scheduled)
    sizes = np.array([hint(each.nbytes) for each in lifetimes], np.int64)
    first, last = (np.array([getattr(each, n) for each in lifetimes]) for n in ("first", "last"))
    hinted = _greedy_by_size(sizes, first, last)
    is_static = all(isinstance(each.nbytes, int) for each in lifetimes)
    ends: dict[int, Term] = {}
    for place in np.argsort(hinted, kind="stable").tolist():
        lifetime = lifetimes[place]
        lifetime.offset = int(hinted[place])
        if not is_static:
            is_below = (hinted < hinted[place]) & (first <= last[place]) & (last >= first[place])
            lifetime.offset = formulas.maximum(
                map(ends.__getitem__, np.flatnonzero(is_below).tolist())
            )
        ends[place] = formulas.add(lifetime.offset, formulas.term(lifetime.nbytes))
    offsets = {slot: lifetime.offset for lifetime in lifetimes for slot in lifetime.slots}
    steps = tuple(node.op_name for node in scheduled.steps)
    return Layout(offsets, formulas.maximum(ends.values()), lifetimes, steps)


def _lifetimes(scheduled: GraphSchedule) -> list[_Lifetime]:
    """When each slot is in use. Reading a view uses its slot, and scratch memory lasts one step.

    Outputs and the inputs of fallback nodes are left out, since the caller or a user's kernel may
    hold on to them.
    """
    last = {
        b.slot: step for step, node in enumerate(scheduled.steps) for b in _read(node, scheduled)
    }
    escaping = {
        b.slot
        for n in (*scheduled.graph._all_pushes, *scheduled.fallbacks)
        for b in _read(n, scheduled)
    }
    lifetimes: dict[int, _Lifetime] = {}
    for step, node in enumerate(scheduled.steps):
        if node in scheduled.fallbacks:
            continue
        dying = (b for b in _overwritable(node, scheduled) if last[b.slot] == step)
        spare = {_view_key(b): b for b in reversed([*dying]) if b.slot in lifetimes}
        made = [(value.name, scheduled.buffers[value]) for value in node.outputs]
        name, scratch = f"scratch of {node.outputs[0].name}", scheduled.scratch.get(node, ())
        made += [(name, scheduled.schedule.slots[slot]) for slot in scratch]
        for name, buffer in made:
            if buffer.slot in escaping or not buffer.numel:
                continue
            nbytes = ceil_div(buffer.numel * buffer.dtype.itemsize, ALIGNMENT) * ALIGNMENT
            lifetime = _Lifetime(nbytes, step, step)
            if old := spare.pop(_view_key(buffer), None):
                lifetime = lifetimes[old.slot]
            lifetime.last = last.get(buffer.slot, step)
            lifetime.names.append(name)
            lifetime.slots.append(buffer.slot)
            lifetimes[buffer.slot] = lifetime
    return list(dict.fromkeys(lifetimes.values()))


def _read(node: Node, scheduled: GraphSchedule) -> list[Buffer]:
    return [scheduled.buffers[value] for value in node.inputs if value in scheduled.buffers]


def _overwritable(node: Node, scheduled: GraphSchedule) -> list[Buffer]:
    """A loop reads an element before it writes it, so a result may replace an input just like it.

    Gives each input that is the whole of its slot, where the slot is read in no other way.
    """
    buffers = _read(node, scheduled) if scheduled.is_one_loop(node) else []
    read = list({(b.slot, _view_key(b)): b for b in buffers}.values())
    slots, wholes = [buffer.slot for buffer in read], scheduled.schedule.slots
    return [b for b in read if slots.count(b.slot) == 1 and known(b.numel == wholes[b.slot].numel)]


def _view_key(buffer: Buffer) -> Hashable:
    """Equal for buffers that lie alike in their slots at every size."""
    return buffer.dtype, *map(identity, (buffer.offset, *buffer.lens, *buffer.strides))


def _greedy_by_size(sizes: Array, first: Array, last: Array) -> Array:
    """Largest first, each into the tightest gap among those placed that live at the same time."""
    offsets = np.full(len(sizes), -1, np.int64)
    for place in np.argsort(-sizes, kind="stable"):
        (others,) = np.nonzero((offsets >= 0) & (first <= last[place]) & (last >= first[place]))
        others = others[np.argsort(offsets[others])]
        starts = np.maximum.accumulate(np.append(0, offsets[others] + sizes[others]))
        gaps = np.append(offsets[others] - starts[:-1], np.iinfo(np.int64).max)  # and the open top
        (fitting,) = np.nonzero(gaps >= sizes[place])
        offsets[place] = starts[fitting[gaps[fitting].argmin()]]
    return offsets
