"""The explorer of threads: one block of a launch on the simulator, a memory access at a time.

The simulator runs each thread as far as it can go before the next. The explorer shows the recorded
accesses in lockstep instead. A GPU could take that order too, since it keeps each thread's own
order and every barrier.
"""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opkit.backends.cuda.kernel import Kernel, Size
from opkit.backends.cuda.profile import Profile, Record, cost_text
from opkit.backends.cuda.simulator.regions import Region
from opkit.backends.cuda.simulator.reports import ACCESSES
from opkit.backends.faults import Dim3, KernelFault, index_text
from opkit.core.dtypes import Array
from opkit.core.errors import OpkitError
from opkit.viz import style
from opkit.viz.canvas import Canvas, shorten
from opkit.viz.explorers.controls import Slider, Text, numbers_in, typed
from opkit.viz.explorers.explorer import Scene
from opkit.viz.picture import Picture

_MOST_STEPS = 1000
_WARP = 32
_NEVER = np.iinfo(np.int64).max

_MOST_LINES, _MOST_ARRAYS = 12, 4
_SMALL, _LINE = 8.0, 11.0
_VERBS = {"read": "read", "write": "write", "atomic": "update"}
_NONE = np.empty(0, np.int64)

_LEGEND = {
    "now": "bold: the thread that touches it in this step",
    "several": "+: others do too",
    "before": "faint: the last to have touched it",
    "later": "dot: touched in a later step",
    "others": "grey: touched by other blocks only",
    "never": "hatched: no access was recorded",
    "fault": "orange outline: the fault",
}
_MOST_ROWS, _MOST_COLUMNS, _FLAT_WIDTH = 6, 33, 32  # 33, to show a padded tile whole
_HEIGHT, _TINY = 15.0, 7.0


class Step(NamedTuple):
    """One load, store or atomic, by all the threads that reach it together."""

    barriers: int  # how many the block has passed
    places: Array  # of its accesses in the record, by thread; none if a fault stopped it


def steps_of(record: Record, block: int) -> tuple[list[Step], bool]:
    """The block's first steps, and whether it has no more."""
    places = np.flatnonzero(record.touches["block"] == block)
    if not len(places):
        return [], True
    places = places[np.argsort(record.touches["thread"][places], kind="stable")]
    touches = record.touches[places]
    groups, times = _groups(touches), touches["time"].astype(np.int64)
    waiting = np.bincount(groups)
    threads, heads = np.unique(touches["thread"], return_index=True)
    ends, warps = np.append(heads[1:], len(places)), threads // _WARP
    steps: list[Step] = []
    while (live := np.flatnonzero(heads < ends)).size and len(steps) < _MOST_STEPS:
        barriers = touches["barriers"][heads[live]]
        live = live[barriers == barriers.min()]
        earliest = np.full(warps[-1] + 1, _NEVER)  # no lane may pass a warp's barrier early
        np.minimum.at(earliest, warps[live], times[heads[live]])
        live = live[times[heads[live]] == earliest[warps[live]]]
        # Wait for stragglers where that is possible, so that threads meet again after a branch.
        at = groups[heads[live]]
        found, inverse, counts = np.unique(at, return_inverse=True, return_counts=True)
        is_partial = (counts < waiting[found])[inverse]
        group = at[np.lexsort((places[heads[live]], is_partial))[0]]
        moving = live[at == group]
        steps.append(Step(int(barriers.min()), places[heads[moving]]))
        waiting[group] -= len(moving)
        heads[moving] += 1
    return steps, not live.size


def _groups(touches: Array) -> Array:
    """A number for each access, shared by the nth runs of one instruction between two barriers."""
    sites = touches["barriers"].astype(np.int64) * (touches["site"].max() + 1) + touches["site"]
    order = np.argsort(sites, kind="stable")  # by thread and in program order within each
    ranks = np.cumsum(np.diff(sites[order], prepend=sites.min()) != 0)
    is_first = np.diff(ranks * 1024 + touches["thread"][order], prepend=-1) != 0
    position = np.arange(len(order))
    nth = position - np.maximum.accumulate(np.where(is_first, position, 0))
    groups = np.empty(len(order), np.int64)
    groups[order] = np.unique(ranks * len(order) + nth, return_inverse=True)[1]
    return groups


class ProfileScene(Scene):
    """A launch that has been profiled. It opens at its first step, or at its fault."""

    def __init__(self, profile: Profile, /) -> None:
        self.controls = {
            "block_number": Slider("in block", 0, high=0),
            "thread": Slider("follow thread", 0, beside=True, high=0),
            "step": Slider("step", 1, low=1, high=1, has_buttons=True),
        }
        self._open(profile)

    def changed(self, name: str) -> None:
        if name == "block_number":
            self._enter_block()

    def draw(self) -> Picture:
        where = self["block_number"], self["step"], self["thread"]
        return _StepView(self.profile, self.steps, self.has_all_steps, *where).picture()

    def _open(self, profile: Profile) -> None:
        self.profile, record = profile, profile._record
        recorded = record.blocks if profile.is_complete else record.touches["block"][-1] + 1
        self.slider("block_number").set_high(int(recorded) - 1)
        self.slider("thread").set_high(math.prod(profile.block) - 1)
        block, thread = _culprit(profile)
        if record.fault:
            self.controls["block_number"].value = min(block, self.slider("block_number").high)
        if thread is not None:
            self.controls["thread"].value = thread
        self._enter_block()
        if record.fault:
            self.controls["step"].value = self.fault_step or self.slider("step").high

    def _enter_block(self) -> None:
        record, (block, thread) = self.profile._record, _culprit(self.profile)
        self.steps, self.has_all_steps = steps_of(record, self["block_number"])
        self.fault_step: int | None = None
        if thread is not None and block == self["block_number"] and self.has_all_steps:
            self.fault_step = _step_of_fault(record, self.steps, thread)
            if self.fault_step is None:  # it was stopped before it was recorded, so add a step
                self.steps.append(Step(self.steps[-1].barriers if self.steps else 0, _NONE))
                self.fault_step = len(self.steps)
        self.slider("step").set_high(len(self.steps))


class KernelScene(ProfileScene):
    """A kernel and its arguments, so the grid and the block can change too."""

    def __init__(
        self,
        kernel: Kernel,
        /,
        grid: Size,
        block: Size,
        *arguments: object,
        shared_bytes: int = 0,
        timeout: float = 10.0,
    ) -> None:
        self.kernel, self.rest = kernel, (arguments, shared_bytes, timeout)
        self.problem: OpkitError | None = None
        super().__init__(kernel._dry_run(grid, block, *self.rest))
        sizes = {
            "grid": Text("grid", _dim3_text(self.profile.grid)),
            "block": Text("block", _dim3_text(self.profile.block), beside=True),
        }
        self.controls = sizes | self.controls

    def changed(self, name: str) -> None:
        if name not in ("grid", "block"):
            super().changed(name)
            return
        try:
            grid, block = numbers_in(self.controls["grid"]), numbers_in(self.controls["block"])
            self._open(self.kernel._dry_run(grid, block, *self.rest))
            self.problem = None
        except OpkitError as error:
            self.problem = error

    def draw(self) -> Picture:
        if self.problem is not None:
            raise self.problem
        return super().draw()


def _culprit(profile: Profile) -> tuple[int, int | None]:
    """The numbers of the block and the thread that the fault names first.

    A read of unwritten memory is reported late, so that block need not be the last one that ran.
    """
    fault = profile._record.fault
    if not isinstance(fault, KernelFault) or not fault.threads:
        return profile._record.blocks, None
    block, thread = fault.threads[0]
    return _number(block, profile.grid), _number(thread, profile.block)


def _number(index: Dim3, size: Dim3) -> int:
    return int(index[0] + size[0] * (index[1] + size[1] * index[2]))


def _step_of_fault(record: Record, steps: list[Step], thread: int) -> int | None:
    """The step, from 1, in which the thread read memory that nothing had written."""
    fault = record.fault
    if not isinstance(fault, KernelFault) or fault.kind != "uninitialised":
        return None
    for number, step in enumerate(steps, 1):
        for place in step.places[record.touches["thread"][step.places] == thread]:
            touch = record.touches[place]
            region = record.regions[touch["region"]]
            element = (touch["at"] - region.first) // region.array.itemsize
            found = region.array.name, element, record.lines[place]
            if found == (fault.array, fault.element, fault.line):
                return number
    return None


def _dim3_text(size: tuple[int, ...]) -> str:
    return typed(size[: 3 if size[2] != 1 else 2 if size[1] != 1 else 1])


@dataclass
class _ArrayView:
    """One array of the kernel, as a grid of cells that say which thread accesses them."""

    region: Region
    now: Array  # the recorded accesses of this step
    before: list[Array]  # of each earlier step
    own: Array  # of the whole block
    others: Array  # of the other blocks
    fault: int | None  # the element that a fault names
    digits: int  # of the highest thread's number

    def __post_init__(self) -> None:
        self.shape = tuple(self.region.array.shape) or (self.region.length,)
        is_matrix = len(self.shape) > 1 and self.shape[-1] > 1
        self.width = self.shape[-1] if is_matrix else _FLAT_WIDTH
        self.kinds: set[str] = set()  # of the marks that have been drawn
        # A view with negative strides has elements before the one that its pointer names.
        self.first = (self.region.low - self.region.first) // self.region.array.itemsize
        self.end = self.first + math.prod(self.shape)

    def draw(self, canvas: Canvas, access: str, thread: int) -> list[str]:
        """Draw it under all else, and return its text form."""
        followed = self._starts(self.now[self.now["thread"] == thread])
        rows = self._window(followed)
        cells = self._cells([element for row in rows for element in row])
        self.kinds = {kind for kind, _ in cells.values()}
        self.kinds |= {"several" for _, label in cells.values() if "+" in label}
        self.kinds |= {"fault"} if self.fault in cells or self._stray() else set()
        title = f"{shorten(self.region.array.name, 40)} ({' x '.join(map(str, self.shape))})"
        title += f", {self.region.space}"
        if len(cells) < self.end - self.first:
            title += f"; {len(cells):,} of {self.end - self.first:,} elements are shown"
        canvas.paragraph(title, gap=8)
        heads = [row[0] for row in rows] + [self.fault] * bool(self._stray())
        indent = max((len(f"[{head}]") for head in heads), default=0)
        left, top, text = indent * _TINY * style.CHARACTER + 5, canvas.bottom + 3, [title]
        width = max((self.digits + ("several" in self.kinds)) * 4.3 + 3, _HEIGHT + 1)
        for place, row in enumerate(rows):
            y, head = top + place * _HEIGHT, f"[{row[0]}]"
            canvas.text(left - 4, y + 7.5, head, align="right", size=_TINY, colour=style.MUTED)
            for column, element in enumerate(row):
                outline = style.INK if element in followed else None
                outline = style.ORANGE if element == self.fault else outline
                _cell(canvas, (left + column * width, y, width), *cells[element], access, outline)
            marks = (_mark(*cells[element]) + "!" * (element == self.fault) for element in row)
            text.append(f"  {head:>{indent}} {' '.join(marks)}")
        if where := self._stray():  # it has no cell of the array, so it gets a row of its own
            y, head = top + len(rows) * _HEIGHT + 3, f"[{self.fault}]"
            canvas.text(left - 4, y + 7.5, head, align="right", size=_TINY, colour=style.ORANGE)
            _cell(canvas, (left, y, width), "stray", "!", access, style.ORANGE)
            canvas.text(left + width + 5, y + 7.5, where, size=_SMALL, colour=style.ORANGE)
            text.append(f"  {head:>{indent}} ! {where}")
        return text

    def _stray(self) -> str:
        """Where the fault's element lies, if that is outside the array."""
        if self.fault is None or self.first <= self.fault < self.end:
            return ""
        return "before the start" if self.fault < self.first else "past the end"

    def _cells(self, shown: list[int]) -> dict[int, tuple[str, str]]:
        """The kind and the label of each cell. The access nearest to this step decides them."""
        cells = dict.fromkeys(shown, ("never", ""))
        cells |= dict.fromkeys(self._reached(self.others, shown), ("others", ""))
        cells |= dict.fromkeys(self._reached(self.own, shown), ("later", "·"))
        left = set(shown)
        for kind, step in [("now", self.now), *(("before", step) for step in self.before[::-1])]:
            labels = self._labels(step, sorted(left)) if len(step) and left else {}
            cells |= {element: (kind, label) for element, label in labels.items()}
            left -= labels.keys()
        return cells

    def _starts(self, touches: Array) -> Array:
        starts: Array = (touches["at"] - self.region.first) // self.region.array.itemsize
        return starts

    def _stops(self, touches: Array) -> Array:
        """An access may be wider than an element, as that of a float4 is."""
        ends = touches["at"] + touches["size"] - self.region.first
        stops: Array = -(-ends // self.region.array.itemsize)
        return stops

    def _window(self, followed: Array) -> list[range]:
        """The rows to show: the followed thread's first, then the step's, then the block's."""
        if self.end == self.first:
            return []
        first_row, last_row = self.first // self.width, (self.end - 1) // self.width
        wanted = [followed, self._starts(self.now), self._starts(self.own), np.array([self.first])]
        if self.fault is not None:
            wanted.insert(1, np.array([min(max(self.fault, self.first), self.end - 1)]))
        rows = [int(r) for each in wanted for r in np.unique(each // self.width)[:_MOST_ROWS]]
        if last_row - first_row < _MOST_ROWS:
            rows = list(range(first_row, last_row + 1))
        elif len(self.own):  # the array's first row is wanted only if there is no other
            rows.pop()
        column = int(next(each for each in wanted if len(each))[0]) % self.width
        left = 0 if self.width <= _MOST_COLUMNS else column - column % _FLAT_WIDTH
        right = self.width if self.width <= _MOST_COLUMNS else min(left + _FLAT_WIDTH, self.width)
        starts = [row * self.width for row in sorted(list(dict.fromkeys(rows))[:_MOST_ROWS])]
        return [range(max(at + left, self.first), min(at + right, self.end)) for at in starts]

    def _reached(self, touches: Array, shown: list[int]) -> set[int]:
        """The elements that are accessed: those by which more accesses have begun than ended."""
        begun, ended = (
            np.searchsorted(np.sort(edges), shown, side="right")
            for edges in (self._starts(touches), self._stops(touches))
        )
        return {element for element, count in zip(shown, begun - ended, strict=True) if count}

    def _labels(self, touches: Array, shown: list[int]) -> dict[int, str]:
        starts, stops, labels = self._starts(touches), self._stops(touches), {}
        for element in self._reached(touches, shown):
            who = touches["thread"][(starts <= element) & (element < stops)]
            labels[element] = f"{who.min()}{'+' * bool(who.min() != who.max())}"
        return labels


def _legend(views: list[_ArrayView]) -> str:
    """What the marks mean, for those that the views have drawn."""
    used = (text for kind, text in _LEGEND.items() if any(kind in view.kinds for view in views))
    return "; ".join(used)


def _cell(
    canvas: Canvas,
    place: tuple[float, float, float],
    kind: str,
    label: str,
    access: str,
    outline: str | None,
) -> None:
    x, y, width = place
    fills = {"now": style.FILLS[0 if access == "read" else 1], "others": style.FILLS[-1]}
    fill, hatch = fills.get(kind, style.PAPER), "////" if kind == "never" else None
    edge, weight = (outline, 2) if outline else (style.RULE, 0.5)
    canvas.box(x, y, width, _HEIGHT, fill=fill, edge=edge, weight=weight, hatch=hatch)
    ink, x, y = style.INK if kind == "now" else style.MUTED, x + width / 2, y + _HEIGHT / 2
    canvas.text(x, y, label, align="center", size=_TINY, colour=ink, bold=kind == "now")


def _mark(kind: str, label: str) -> str:
    return {"now": label, "before": f"({label})", "later": ".", "others": "-", "never": "/"}[kind]


@dataclass
class _StepView:
    """The picture of one step: the line of source, the threads at it, and the memory they use."""

    profile: Profile
    steps: list[Step]
    has_all_steps: bool
    block: int
    number: int  # of the step, from 1
    thread: int  # the one to follow

    def __post_init__(self) -> None:
        self.record = self.profile._record
        self.now: Array = self.steps[self.number - 1].places if self.steps else _NONE
        self.line: int | None = None
        self.access = "read"
        if len(self.now):
            self.line = int(self.record.lines[self.now[0]])
            self.access = ACCESSES[self.record.accesses[self.now[0]]]
        elif self.steps:
            self.line = getattr(self.record.fault, "line", None)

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
        views = [self._array_view(region) for region in regions[:_MOST_ARRAYS]]
        for view in views:
            lines += view.draw(canvas, self.access, self.thread)
        if views:
            canvas.paragraph(_legend(views), colour=style.MUTED, gap=8)
        for note in self._truncation_notes(len(regions) - _MOST_ARRAYS):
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
            shown[1:] = _dedented(shown[1:])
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
        if not len(touches):
            culprit = _numbered(_culprit(profile)[1] or 0, profile.block)
            yield f"{block}, step {self.number} of {len(self.steps)}: a fault in thread {culprit}"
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
        side, in_a_row = (8.0, 2) if count <= 4 * _WARP else (4.0, 4)
        for thread in range(count):
            (row, warp), lane = divmod(thread // _WARP, in_a_row), thread % _WARP
            x, y = warp * (_WARP * side + 6) + lane * side, top + row * (side + 2)
            fill = style.BLUE if self.access == "read" else style.ORANGE
            fill = fill if thread in active else style.PAPER
            edge, weight = (style.INK, 1.6) if thread == self.thread else (style.RULE, 0.4)
            canvas.box(x, y, side, side, fill=fill, edge=edge, weight=weight)

    def _regions(self) -> list[int]:
        """The arrays in order of first use. If there are too many, those of this step are first."""
        regions = self.record.touches["region"]
        used = [int(number) for step in self.steps for number in np.unique(regions[step.places])]
        name = getattr(self.record.fault, "array", None)
        blamed = [n for n, region in enumerate(self.record.regions) if region.array.name == name]
        found = list(dict.fromkeys(used + np.unique(regions).tolist() + blamed[:1]))
        is_crowded, first = len(found) > _MOST_ARRAYS, regions[self.now].tolist() or blamed
        return sorted(found, key=lambda number: is_crowded and number not in first)

    def _array_view(self, number: int) -> _ArrayView:
        touches, fault = self.record.touches, self.record.fault
        before = [step.places for step in self.steps[: self.number - 1]]
        is_here = touches["region"] == number
        is_own = touches["block"] == self.block
        region = self.record.regions[number]
        is_blamed = getattr(fault, "array", None) == region.array.name
        return _ArrayView(
            region,
            now=touches[self.now[is_here[self.now]]],
            before=[touches[places[is_here[places]]] for places in before],
            own=touches[is_here & is_own],
            others=touches[is_here & ~is_own & (region.space != "shared")],  # each has its own
            fault=getattr(fault, "element", None) if is_blamed else None,
            digits=len(str(math.prod(self.profile.block) - 1)),
        )

    def _truncation_notes(self, hidden_arrays: int) -> Iterator[str]:
        blocks = math.prod(self.profile.grid)
        if hidden_arrays > 0:
            yield f"arrays that are not shown: {hidden_arrays}"
        if not self.has_all_steps:
            yield f"only the block's first {_MOST_STEPS:,} steps are shown"
        if not self.profile.is_complete:
            yield f"only the first {len(self.record.touches):,} accesses were recorded"
        if 0 < self.record.blocks < blocks:
            yield f"only the first {self.record.blocks:,} of {blocks:,} blocks were run"


def _numbered(number: int, size: Dim3) -> str:
    """A thread's or block's number, with its index too if the launch has several axes."""
    index = index_text(number, size)
    return index if index == str(number) else f"{number} = {index}"


def _dedented(lines: list[str]) -> list[str]:
    return textwrap.dedent("\n".join(lines)).split("\n") if lines else []
