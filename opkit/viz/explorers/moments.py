"""The picture of one step of a launch: the line, the threads at it, and the memory they touch."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkit.backends.cuda.profile import Profile, cost_text
from opkit.backends.cuda.simulator.reports import ACCESSES
from opkit.backends.faults import Dim3, index_text
from opkit.core.dtypes import Array
from opkit.viz import style
from opkit.viz.canvas import Canvas, shorten
from opkit.viz.explorers.sheets import Sheet, key_to
from opkit.viz.explorers.steps import MOST_STEPS, WARP, Step
from opkit.viz.picture import Picture

_MOST_LINES, _MOST_ARRAYS = 12, 4
_SMALL, _LINE = 8.0, 11.0
_VERBS = {"read": "read", "write": "write", "atomic": "update"}
_NONE = np.empty(0, np.int64)


@dataclass
class Moment:
    """`number` counts steps from 1, and `thread` is the one to follow."""

    profile: Profile
    steps: list[Step]
    has_all_steps: bool
    block: int
    number: int
    thread: int

    def __post_init__(self) -> None:
        self.record = self.profile._record
        self.now: Array = self.steps[self.number - 1].places if self.steps else _NONE
        self.line = int(self.record.lines[self.now[0]]) if self.steps else None
        self.access = ACCESSES[self.record.accesses[self.now[0]]] if self.steps else "read"

    def picture(self) -> Picture:
        profile, canvas = self.profile, Canvas()
        lines = [f"{profile.name} on 'sim', grid {profile.grid}, block {profile.block}"]
        canvas.text(0, 0, shorten(lines[0], 100), bold=True)
        lines += self._source(canvas)
        for place, sentence in enumerate(self._sentences()):
            canvas.paragraph(sentence, gap=1 if place else 8, bold=not place)
            lines.append(sentence)
        if self.steps:
            self._threads(canvas)
        regions = self._regions()
        sheets = [self._sheet(region) for region in regions[:_MOST_ARRAYS]]
        for sheet in sheets:
            lines += sheet.draw(canvas, self.access, self.thread)
        if sheets:
            canvas.paragraph(key_to(sheets), colour=style.MUTED, gap=8)
        for note in self._limits(len(regions) - _MOST_ARRAYS):
            canvas.paragraph(note, colour=style.MUTED, gap=1)
            lines.append(note)
        if self.record.fault:
            lines.append(f"the launch ends in a fault. {self.record.fault}")
            canvas.paragraph(lines[-1], colour=style.ORANGE)
        return canvas.picture("\n".join(lines))

    def _source(self, canvas: Canvas) -> list[str]:
        source = self.record.source.expandtabs(4).rstrip().split("\n")
        first = max(min((self.line or 1) - 1 - _MOST_LINES // 2, len(source) - _MOST_LINES), 0)
        shown = source[first : first + _MOST_LINES]
        if first == 0:  # a string that opens on the line of its quotes has no indent there
            shown[1:] = _hung(shown[1:])
        top = canvas.bottom + 6
        for place, text in enumerate(shown):
            number, y = first + place + 1, top + place * _LINE
            is_now = number == self.line
            if is_now:
                canvas.box(0, y, 530, _LINE, fill=style.PANEL, edge=style.MUTED)
            text = f"{'>' if is_now else ' '}{number:3}  {shorten(text, 102)}"
            ink = style.INK if is_now else style.MUTED
            canvas.text(2, y + _LINE / 2, text, size=_SMALL, colour=ink, bold=is_now)
        is_there = self.line is not None and 0 < self.line <= len(source)
        return [f"> {self.line}  {source[(self.line or 1) - 1].strip()}"] if is_there else []

    def _sentences(self) -> Iterator[str]:
        profile, touches = self.profile, self.record.touches[self.now]
        if not self.record.blocks:
            yield "the grid or the block is empty, so nothing runs"
            return
        block = f"block {_numbered(self.block, profile.grid)}"
        if not self.steps:
            yield f"{block} touches no memory"
            return
        regions = [self.record.regions[number] for number in np.unique(touches["region"])]
        names, verb = " and ".join(region.array.name for region in regions), _VERBS[self.access]
        passed = self.steps[self.number - 1].barriers
        yield (
            f"{block}, step {self.number} of {len(self.steps)}"
            + f", after {passed} barrier{'s' * (passed > 1)}" * (passed > 0)
            + f": {len(touches)} of {math.prod(profile.block)} threads {verb} {names}"
        )
        thread = f"thread {_numbered(self.thread, profile.block)}"
        own = touches[touches["thread"] == self.thread]
        if len(own):
            region = self.record.regions[own["region"][0]]
            element = (own["at"][0] - region.first) // region.array.itemsize
            yield f"{thread} {verb}s element {element} of {region.array.name} (outlined)"
        else:
            yield f"{thread} takes no part in this step"
        for row in profile.rows:
            if (row.line, row.space, row.access) == (self.line, regions[0].space, self.access):
                cost = cost_text(row) + " for each request" * (row.space == "global")
                yield f"this line's {row.space} {row.access}s: {cost}"

    def _threads(self, canvas: Canvas) -> None:
        """A square for each thread, in runs of a warp, filled if it takes part."""
        count = math.prod(self.profile.block)
        canvas.paragraph("the block's threads, filled if they take part", colour=style.MUTED, gap=8)
        top, active = canvas.bottom + 3, set(self.record.touches["thread"][self.now].tolist())
        side, in_a_row = (8.0, 2) if count <= 4 * WARP else (4.0, 4)
        for thread in range(count):
            (row, warp), lane = divmod(thread // WARP, in_a_row), thread % WARP
            x, y = warp * (WARP * side + 6) + lane * side, top + row * (side + 2)
            fill = style.BLUE if self.access == "read" else style.ORANGE
            look: Any = {"edge": style.INK, "weight": 1.6} if thread == self.thread else {}
            look = {"fill": fill if thread in active else style.PAPER, "weight": 0.4} | look
            canvas.box(x, y, side, side, **look)

    def _regions(self) -> list[int]:
        """In the order of first use. If they are too many, those of this step come first."""
        regions = self.record.touches["region"]
        used = [int(number) for step in self.steps for number in np.unique(regions[step.places])]
        found = list(dict.fromkeys(used + np.unique(regions).tolist()))
        is_crowded = len(found) > _MOST_ARRAYS
        return sorted(found, key=lambda number: is_crowded and number not in regions[self.now])

    def _sheet(self, number: int) -> Sheet:
        touches, fault = self.record.touches, self.record.fault
        before = [step.places for step in self.steps[: self.number - 1]]
        is_here = touches["region"] == number
        is_own = touches["block"] == self.block
        region = self.record.regions[number]
        is_blamed = getattr(fault, "array", None) == region.array.name
        return Sheet(
            region,
            now=touches[self.now[is_here[self.now]]],
            before=[touches[places[is_here[places]]] for places in before],
            own=touches[is_here & is_own],
            others=touches[is_here & ~is_own & (region.space != "shared")],  # each has its own
            fault=getattr(fault, "element", None) if is_blamed else None,
            digits=len(str(math.prod(self.profile.block) - 1)),
        )

    def _limits(self, hidden_arrays: int) -> Iterator[str]:
        blocks = math.prod(self.profile.grid)
        if hidden_arrays > 0:
            yield f"arrays that are not shown: {hidden_arrays}"
        if not self.has_all_steps:
            yield f"only the block's first {MOST_STEPS:,} steps are shown"
        if not self.profile.is_complete:
            yield f"only the first {len(self.record.touches):,} accesses were recorded"
        if 0 < self.record.blocks < blocks:
            yield f"only the first {self.record.blocks:,} of {blocks:,} blocks were run"


def _numbered(number: int, size: Dim3) -> str:
    """With its index too, in a launch of several axes."""
    index = index_text(number, size)
    return index if index == str(number) else f"{number} = {index}"


def _hung(lines: list[str]) -> list[str]:
    return textwrap.dedent("\n".join(lines)).split("\n") if lines else []
