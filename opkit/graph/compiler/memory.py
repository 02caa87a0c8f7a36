"""Memory planning: every intermediate value gets an offset in one arena, before anything runs."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from opkit.backends.launch import Buffer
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
    nbytes: int
    first: int
    last: int
    names: list[str] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)


def plan_arena(scheduled: GraphSchedule) -> tuple[MemoryPlan, dict[int, int]]:
    """The plan, and the offset of each slot of the schedule that lies in the arena."""
    lifetimes = _lifetimes(scheduled)
    offsets = _greedy_by_size(lifetimes)
    change = np.zeros(len(scheduled.steps) + 1, np.int64)
    blocks, homes = [], {}
    for lifetime, offset in zip(lifetimes, offsets, strict=True):
        blocks.append(
            Block(tuple(lifetime.names), offset, lifetime.nbytes, lifetime.first, lifetime.last)
        )
        homes.update(dict.fromkeys(lifetime.slots, offset))
        change[[lifetime.first, lifetime.last + 1]] += lifetime.nbytes, -lifetime.nbytes
    steps = tuple(node.op_name for node in scheduled.steps)
    return MemoryPlan(tuple(blocks), steps, tuple(np.cumsum(change)[:-1].tolist())), homes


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
        spare = [
            b
            for b in _overwritable(node, scheduled)
            if last[b.slot] == step and b.slot in lifetimes
        ]
        made = [(value.name, scheduled.buffers[value]) for value in node.outputs]
        name = f"scratch of {node.outputs[0].name}"
        made += [(name, scheduled.schedule.slots[slot]) for slot in scheduled.scratch[node]]
        for name, buffer in made:
            if buffer.slot in escaping or not buffer.numel:
                continue
            lifetime = _Lifetime(
                -(-buffer.numel * buffer.dtype.itemsize // ALIGNMENT) * ALIGNMENT, step, step
            )
            if old := next((b for b in spare if b._replace(slot=buffer.slot) == buffer), None):
                spare.remove(old)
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
    read = list(dict.fromkeys(_read(node, scheduled))) if scheduled.loop_of(node) else []
    slots = [buffer.slot for buffer in read]
    wholes = scheduled.schedule.slots
    return [b for b in read if slots.count(b.slot) == 1 and b.numel == wholes[b.slot].numel]


def _greedy_by_size(lifetimes: list[_Lifetime]) -> list[int]:
    """Largest first, each into the tightest gap among those placed that live at the same time."""
    sizes, first, last = (
        np.array([getattr(lifetime, name) for lifetime in lifetimes], np.int64)
        for name in ("nbytes", "first", "last")
    )
    offsets = np.full(len(lifetimes), -1, np.int64)
    for place in np.argsort(-sizes, kind="stable"):
        (others,) = np.nonzero((offsets >= 0) & (first <= last[place]) & (last >= first[place]))
        others = others[np.argsort(offsets[others])]
        starts = np.maximum.accumulate(np.append(0, offsets[others] + sizes[others]))
        gaps = np.append(offsets[others] - starts[:-1], np.iinfo(np.int64).max)  # and the open top
        (fitting,) = np.nonzero(gaps >= sizes[place])
        offsets[place] = starts[fitting[gaps[fitting].argmin()]]
    return offsets.tolist()
