"""One array of a kernel as a sheet of cells, which say who touches them in a step of a launch."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkit.backends.cuda.simulator.regions import Region
from opkit.core.dtypes import Array
from opkit.viz import style
from opkit.viz.canvas import Canvas, shorten

_KEY = {
    "now": "bold: the thread that touches it in this step",
    "several": "+: others do too",
    "before": "faint: the last to have touched it",
    "later": "dot: touched in a later step",
    "others": "grey: touched by other blocks only",
    "never": "hatched: no access was recorded",
    "fault": "orange outline: the fault",
}
_MOST_ROWS, _MOST_COLUMNS, _FLAT_WIDTH = 6, 33, 32  # 33, to show a padded tile whole
_HEIGHT, _SMALL = 15.0, 7.0


@dataclass
class Sheet:
    """Its arrays hold recorded accesses: `own` all of one block's, and `others` the rest."""

    region: Region
    now: Array
    before: list[Array]  # by step
    own: Array
    others: Array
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
        self.kinds |= {"fault"} if self.fault in cells else set()
        title = f"{shorten(self.region.array.name, 40)} ({' x '.join(map(str, self.shape))})"
        title += f", {self.region.space}"
        if len(cells) < self.end - self.first:
            title += f"; {len(cells):,} of {self.end - self.first:,} elements are shown"
        canvas.paragraph(title, gap=8)
        indent = max((len(f"[{row[0]}]") for row in rows), default=0)
        left, top, text = indent * _SMALL * style.CHARACTER + 5, canvas.bottom + 3, [title]
        width = max((self.digits + ("several" in self.kinds)) * 4.3 + 3, _HEIGHT + 1)
        for place, row in enumerate(rows):
            y, head = top + place * _HEIGHT, f"[{row[0]}]"
            canvas.text(left - 4, y + 7.5, head, align="right", size=_SMALL, colour=style.MUTED)
            for column, element in enumerate(row):
                outline = style.INK if element in followed else None
                outline = style.ORANGE if element == self.fault else outline
                _cell(canvas, (left + column * width, y, width), *cells[element], access, outline)
            marks = (_mark(*cells[element]) + "!" * (element == self.fault) for element in row)
            text.append(f"  {head:>{indent}} {' '.join(marks)}")
        return text

    def _cells(self, shown: list[int]) -> dict[int, tuple[str, str]]:
        """The kind and the label of each. What is nearer to this step covers what is further."""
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
        if self.fault is not None and self.first <= self.fault < self.end:
            wanted.insert(1, np.array([self.fault]))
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
        """An element is inside an access if more of them start by it than stop by it."""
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


def key_to(sheets: list[Sheet]) -> str:
    """What the marks mean, for those that the sheets have drawn."""
    used = (text for kind, text in _KEY.items() if any(kind in sheet.kinds for sheet in sheets))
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
    look: dict[str, Any] = {"fill": fills.get(kind, style.PAPER), "weight": 0.5}
    look |= {"hatch": "////"} if kind == "never" else {}
    look |= {"edge": outline, "weight": 2} if outline else {}
    canvas.box(x, y, width, _HEIGHT, **look)
    ink, x, y = style.INK if kind == "now" else style.MUTED, x + width / 2, y + _HEIGHT / 2
    canvas.text(x, y, label, align="center", size=_SMALL, colour=ink, bold=kind == "now")


def _mark(kind: str, label: str) -> str:
    return {"now": label, "before": f"({label})", "later": ".", "others": "-", "never": "/"}[kind]
