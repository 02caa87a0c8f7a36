"""Boxes, lines and text on a canvas that grows to hold them."""

import itertools
import textwrap
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

from opkit.viz import style
from opkit.viz.picture import Picture
from opkit.viz.style import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Point: TypeAlias = tuple[float, float]


class BoxStyle(TypedDict, total=False):
    """The options of `Canvas.box`."""

    fill: str
    edge: str
    weight: float
    hatch: str | None


_MARGIN = 10
_MOST_LINES, _MOST_COLUMNS = 10, 160  # of one text
_LEFT_OF_ANCHOR = {"left": 0.0, "center": 0.5, "right": 1.0}
_CHIP = 16  # the height of the box around a name
_LOOKS = {  # fill, outline, text
    "runs": (style.PALE_BLUE, style.BLUE, style.INK),
    "passes": (style.PAPER, style.BLUE, style.INK),
    "idle": (style.PANEL, style.RULE, style.MUTED),
    "empty": (style.PAPER, style.RULE, style.MUTED),
    "fails": (style.PALE_ORANGE, style.ORANGE, style.INK),
}


def text_size(text: str, size: float = style.FONT_SIZE) -> Point:
    """The width and height of a text, in points."""
    lines = _lines(text)
    return max(map(_columns, lines)) * size * style.CHARACTER, len(lines) * size * style.LINE


def _lines(text: str) -> list[str]:
    """The lines to draw, cut short: a longer text would shrink the rest of the picture."""
    lines = [shorten(line, _MOST_COLUMNS) for line in text.expandtabs(4).split("\n")]
    return lines if len(lines) <= _MOST_LINES else [*lines[: _MOST_LINES - 1], "…"]


def _columns(line: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in line)


def shorten(text: str, most: int) -> str:
    """One line of at most `most` characters."""
    text = printable(" ".join(text.splitlines()))
    return text if len(text) <= most else text[: most - 1] + "…"


class Canvas:
    """Distances are in points, and y grows downwards. Boxes cover lines; text covers both."""

    def __init__(self) -> None:
        self._corners: list[Point] = []
        self._boxes: list[tuple[float, str | None, list[Point], str, str]] = []
        self._areas: list[tuple[list[Point], str]] = []
        self._lines: list[tuple[list[Point], bool, dict[str, Any]]] = []
        self._texts: list[dict[str, Any]] = []

    @property
    def right(self) -> float:
        """How far right the drawing reaches so far."""
        return max((x for x, _ in self._corners), default=0.0)

    @property
    def bottom(self) -> float:
        """How far down the drawing reaches so far."""
        return max((y for _, y in self._corners), default=0.0)

    def box(
        self,
        x: float,
        y: float,
        width: float,
        height: float,
        *,
        fill: str = style.PANEL,
        edge: str = style.RULE,
        weight: float = 0.7,
        hatch: str | None = None,
    ) -> None:
        """A rectangle with its top left corner at (x, y)."""
        self._corners += [(x, y), (x + width, y + height)]
        corners = [(x, y), (x + width, y), (x + width, y + height), (x, y + height)]
        self._boxes.append((weight, hatch, corners, fill, edge))

    def area(self, corners: Sequence[Point], fill: str) -> None:
        """A polygon that lies under everything else."""
        self._corners += corners
        self._areas.append((list(corners), fill))

    def line(
        self,
        points: Sequence[Point],
        *,
        colour: str = style.MUTED,
        weight: float = 0.9,
        dashed: bool = False,
        arrow: bool = False,
    ) -> None:
        """Straight segments through `points`, with an arrowhead at the last if asked."""
        self._corners += points
        look = {"color": colour, "linewidth": weight, "linestyle": "--" if dashed else "-"}
        self._lines.append((list(points), arrow, look))

    def text(
        self,
        x: float,
        y: float,
        text: str,
        *,
        align: str = "left",
        size: float = style.FONT_SIZE,
        colour: str = style.INK,
        bold: bool = False,
    ) -> None:
        """Text whose middle is at height y. It is shown as it is, never read as markup."""
        width, height = text_size(text, size)
        left = x - width * _LEFT_OF_ANCHOR[align]
        self._corners += [(left, y - height / 2), (left + width, y + height / 2)]
        look = {"fontsize": size, "color": colour, "weight": "bold" if bold else "normal"}
        for number, line in enumerate(_lines(text)):
            baseline = y - height / 2 + size * (number * style.LINE + 1.03)
            self._texts += [{"x": x, "y": baseline, "s": line, "ha": align} | look] * bool(line)

    def paragraph(
        self,
        text: str,
        *,
        gap: float = 5,
        columns: int = 110,
        colour: str = style.INK,
        bold: bool = False,
    ) -> None:
        """Small text under everything so far, wrapped, and cut short if it is very long."""
        parts = text[: columns * _MOST_LINES].splitlines()
        lines = [line for part in parts for line in textwrap.wrap(printable(part), columns)]
        wrapped = "\n".join(lines)
        middle = self.bottom + gap + text_size(wrapped, 8)[1] / 2
        self.text(0, middle, wrapped, size=8, colour=colour, bold=bold)

    def picture(self, text: str) -> Picture:
        """The drawing, with `text` as its text form."""
        return Picture(text, self._paint)

    def _paint(self, figure: "Figure") -> None:
        from matplotlib.collections import PolyCollection
        from matplotlib.lines import Line2D
        from matplotlib.patches import FancyArrowPatch

        xs, ys = zip(*self._corners or [(0, 0)], strict=True)
        left, right = min(xs) - _MARGIN, max(xs) + _MARGIN
        top, bottom = min(ys) - _MARGIN, max(ys) + _MARGIN
        figure.set_layout_engine("none")
        figure.set_size_inches((right - left) / 72, (bottom - top) / 72)
        axes = figure.add_axes((0, 0, 1, 1), xlim=(left, right), ylim=(bottom, top))
        axes.set_axis_off()
        if self._areas:
            outlines, tints = zip(*self._areas, strict=True)
            areas = PolyCollection(outlines, facecolors=tints, edgecolors=tints, zorder=0)
            axes.add_collection(areas, autolim=False)
        for points, arrow, look in self._lines:
            axes.add_artist(
                Line2D([x for x, _ in points], [y for _, y in points], **look, zorder=1)
            )
            if arrow:
                head = {"arrowstyle": "-|>", "mutation_scale": 9, "shrinkA": 0, "shrinkB": 0}
                solid: Any = look | head | {"linestyle": "-", "zorder": 1}
                axes.add_artist(FancyArrowPatch(_just_before(*points[-2:]), points[-1], **solid))
        # Runs of boxes are painted together, which is many times quicker than one by one.
        for (weight, hatch), run in itertools.groupby(self._boxes, lambda box: box[:2]):
            *_, corners, fills, edges = zip(*run, strict=True)
            looks: Any = {"facecolors": fills, "edgecolors": edges, "joinstyle": "miter"}
            # A heavier outline lies on top, or its neighbours would cover half of it.
            looks |= {"linewidths": weight, "hatch": hatch, "zorder": 2 + weight / 100}
            axes.add_collection(PolyCollection(corners, **looks), autolim=False)
        for text in self._texts:
            axes.text(**text, zorder=3)


def chip(canvas: Canvas, x: float, y: float, width: float, text: str, look: str) -> None:
    """A name in a box, coloured by `look`: "runs", "passes", "fails", "idle" or "empty"."""
    fill, edge, ink = _LOOKS[look]
    canvas.box(x, y - _CHIP / 2, width, _CHIP, fill=fill, edge=edge, weight=1)
    canvas.text(x + 6, y, text, colour=ink)


def _just_before(start: Point, end: Point) -> Point:
    """Where an arrowhead begins, so that its own solid shaft does not hide a dashed line."""
    across, down = end[0] - start[0], end[1] - start[1]
    share = 5 / max(abs(complex(across, down)), 5)
    return end[0] - across * share, end[1] - down * share
