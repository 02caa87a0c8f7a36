"""Memory planning: every intermediate value gets an offset in one arena, before anything runs."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from opkit.core.storage import Storage
from opkit.graph.compiler.layout import Layout
from opkit.graph.nodes import Node, Value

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
    values: list[Value] = field(default_factory=list)


def plan(layout: Layout) -> tuple[MemoryPlan, dict[Storage, int]]:
    """The plan, and the offset of each storage that it holds."""
    lives = _lives(layout)
    offsets = _greedy_by_size(lives)
    change = np.zeros(len(layout.steps) + 1, np.int64)
    blocks, homes = [], {}
    for life, offset in zip(lives, offsets, strict=True):
        names = tuple(value.name for value in life.values)
        blocks.append(Block(names, offset, life.nbytes, life.first, life.last))
        homes.update({layout.tensors[value].storage: offset for value in life.values})
        change[[life.first, life.last + 1]] += life.nbytes, -life.nbytes
    steps = tuple(node.op_name for node in layout.steps)
    return MemoryPlan(tuple(blocks), steps, tuple(np.cumsum(change)[:-1].tolist())), homes


def _lives(layout: Layout) -> list[_Life]:
    """A view shares its storage, so reading the view keeps the storage alive.

    Left out is what the caller or a kernel that we cannot see into might hold on to.
    """
    tensors = layout.tensors
    last = {
        tensors[value].storage: step
        for step, node in enumerate(layout.steps)
        for value in node.inputs
        if value in tensors
    }
    exposed = [value for node in (*layout.graph.pushes, *layout.kept) for value in node.inputs]
    escaping = {tensors[value].storage for value in exposed if value in tensors}
    lives: dict[Storage, _Life] = {}
    for step, node in enumerate(layout.steps):
        spare = _overwritable(node, layout, [s for s in _read(node, layout) if last[s] == step])
        for value in () if node in layout.kept else node.outputs:
            tensor = tensors[value]
            if tensor.storage in escaping or not tensor.storage.nbytes:
                continue
            size = -(-int(tensor.storage.nbytes) // ALIGNMENT) * ALIGNMENT
            old = next((s for s in spare if s in lives and spare[s] == tensor.descriptor.key), None)
            life = _Life(size, step, step) if old is None else lives[old]
            spare.pop(old, None)  # type: ignore[arg-type]
            life.last = last.get(tensor.storage, step)
            life.values.append(value)
            lives[tensor.storage] = life
    return list(dict.fromkeys(lives.values()))


def _read(node: Node, layout: Layout) -> list[Storage]:
    return [layout.tensors[value].storage for value in node.inputs if value in layout.tensors]


def _overwritable(node: Node, layout: Layout, dying: list[Storage]) -> dict[Storage, object]:
    """A loop reads an element before it writes it, so a result may replace an input just like it.

    Gives the descriptor through which each such storage is read, whole and in no other way.
    """
    found: dict[Storage, object] = {}
    for storage in dying if node in layout.loops else ():
        views = [t for value in node.inputs if (t := layout.tensors[value]).storage is storage]
        ways = {(view.descriptor.key, view.offset) for view in views}
        if len(ways) == 1 and views[0].descriptor.nbytes == storage.nbytes:
            found[storage] = views[0].descriptor.key
    return found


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
