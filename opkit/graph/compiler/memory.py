"""Memory planning: every intermediate value gets an offset in one arena, before anything runs."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from opkit.backends.launch import Buffer
from opkit.graph.compiler.schedule import Layout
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
class _Life:
    nbytes: int
    first: int
    last: int
    names: list[str] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)


def plan_arena(layout: Layout) -> tuple[MemoryPlan, dict[int, int]]:
    """The plan, and the offset of each slot of the layout's schedule that it holds."""
    lives = _lives(layout)
    offsets = _greedy_by_size(lives)
    change = np.zeros(len(layout.steps) + 1, np.int64)
    blocks, homes = [], {}
    for life, offset in zip(lives, offsets, strict=True):
        blocks.append(Block(tuple(life.names), offset, life.nbytes, life.first, life.last))
        homes.update(dict.fromkeys(life.slots, offset))
        change[[life.first, life.last + 1]] += life.nbytes, -life.nbytes
    steps = tuple(node.op_name for node in layout.steps)
    return MemoryPlan(tuple(blocks), steps, tuple(np.cumsum(change)[:-1].tolist())), homes


def _lives(layout: Layout) -> list[_Life]:
    """A view shares its slot, so reading the view keeps the slot alive. Scratch lives for a step.

    Left out is what the caller or a kernel that we cannot see into might hold on to.
    """
    last = {b.slot: step for step, node in enumerate(layout.steps) for b in _read(node, layout)}
    escaping = {b.slot for n in (*layout.graph.pushes, *layout.fallbacks) for b in _read(n, layout)}
    lives: dict[int, _Life] = {}
    for step, node in enumerate(layout.steps):
        if node in layout.fallbacks:
            continue
        spare = [b for b in _overwritable(node, layout) if last[b.slot] == step and b.slot in lives]
        made = [(value.name, layout.buffers[value]) for value in node.outputs]
        name = f"scratch of {node.outputs[0].name}"
        made += [(name, layout.schedule.slots[slot]) for slot in layout.scratch[node]]
        for name, buffer in made:
            if buffer.slot in escaping or not buffer.numel:
                continue
            life = _Life(
                -(-buffer.numel * buffer.dtype.itemsize // ALIGNMENT) * ALIGNMENT, step, step
            )
            if old := next((b for b in spare if b._replace(slot=buffer.slot) == buffer), None):
                spare.remove(old)
                life = lives[old.slot]
            life.last = last.get(buffer.slot, step)
            life.names.append(name)
            life.slots.append(buffer.slot)
            lives[buffer.slot] = life
    return list(dict.fromkeys(lives.values()))


def _read(node: Node, layout: Layout) -> list[Buffer]:
    return [layout.buffers[value] for value in node.inputs if value in layout.buffers]


def _overwritable(node: Node, layout: Layout) -> list[Buffer]:
    """A loop reads an element before it writes it, so a result may replace an input just like it.

    Gives each input that is the whole of its slot, where the slot is read in no other way.
    """
    read = list(dict.fromkeys(_read(node, layout))) if layout.loop_of(node) else []
    slots = [buffer.slot for buffer in read]
    wholes = layout.schedule.slots
    return [b for b in read if slots.count(b.slot) == 1 and b.numel == wholes[b.slot].numel]


def _greedy_by_size(lives: list[_Life]) -> list[int]:
    """Largest first, each into the tightest gap among those placed that live at the same time."""
    sizes, first, last = (
        np.array([getattr(life, name) for life in lives], np.int64)
        for name in ("nbytes", "first", "last")
    )
    offsets = np.full(len(lives), -1, np.int64)
    for place in np.argsort(-sizes, kind="stable"):
        (others,) = np.nonzero((offsets >= 0) & (first <= last[place]) & (last >= first[place]))
        others = others[np.argsort(offsets[others])]
        starts = np.maximum.accumulate(np.append(0, offsets[others] + sizes[others]))
        gaps = np.append(offsets[others] - starts[:-1], np.iinfo(np.int64).max)  # and the open top
        (fitting,) = np.nonzero(gaps >= sizes[place])
        offsets[place] = starts[fitting[gaps[fitting].argmin()]]
    return offsets.tolist()
