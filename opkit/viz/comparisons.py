"""The picture of a comparison: each node's own error, and the drift, along the graph."""

import math
from typing import TYPE_CHECKING

from opkit.graph.comparison.report import Comparison
from opkit.viz import style
from opkit.viz.canvas import shorten
from opkit.viz.picture import Picture, draw

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_NAMED = 24  # nodes along the axis


@draw.register
def _draw_comparison(comparison: Comparison) -> Picture:
    """The text leaves the errors out, since their digits differ from one machine to the next."""
    lines = [comparison.summary().partition("\n")[0]]
    lines += [f"fault: {row.node} ({row.op})" for row in comparison.faults[:_MOST_NAMED]]
    lines += [f"first NaN: {comparison.first_nan}"] if comparison.first_nan else []
    return Picture("\n".join(lines), lambda figure: _paint(figure, comparison))


def _paint(figure: "Figure", comparison: Comparison) -> None:
    rows = comparison.rows
    sizes = [x for row in rows for x in (row.error, row.drift) if x and x < math.inf]
    low = max(math.floor(math.log10(min(sizes, default=1e-7))), -18)
    high = min(max(math.ceil(math.log10(max(sizes, default=1))), low + 2), 6)

    def height(error: float | None) -> float:
        """A logarithmic axis has no place for 0 or a NaN, so each gets a line beyond the ends."""
        if error is None or error == math.inf:
            return high + 1
        return min(max(math.log10(error), low), high) if error else low - 1

    figure.set_size_inches(7.6, 4.0)
    axes = figure.add_subplot()
    drifts = [(at, height(row.drift)) for at, row in enumerate(rows) if row.drift is not None]
    axes.plot(*_columns(drifts), color=style.MUTED, lw=1, label="drift in a plain run")
    for verdict, marker, colour, size, label in (
        ("ok", "o", style.BLUE, 5 if len(rows) < 100 else 2.5, "a node's own error"),
        ("fault", "X", style.ORANGE, 9, "a fault"),
    ):
        spots = [(at, height(row.error)) for at, row in enumerate(rows) if row.verdict == verdict]
        axes.plot(*_columns(spots), marker, color=colour, ms=size, label=label)
    powers = range(low, high + 1, 1 + (high - low) // 10)
    axes.set_yticks([low - 1, *powers, high + 1], ["0", *(f"1e{n}" for n in powers), "inf"])
    axes.set(ylim=(low - 1.4, high + 1.4), ylabel="relative error")
    if len(rows) <= _MOST_NAMED:
        names = [shorten(row.node, 18) for row in rows]
        axes.set_xticks(range(len(rows)), names, rotation=45, ha="right", rotation_mode="anchor")
    else:
        axes.set_xlabel("nodes, in the order in which they run")
    first = comparison.first
    title = "no node is faulty" if first is None else f"first fault: {shorten(first, 60)}"
    axes.set_title(title, loc="left", fontsize=style.FONT_SIZE)
    axes.grid(axis="y", lw=0.4)
    figure.legend(loc="outside lower center", ncols=3, fontsize=8)


def _columns(points: list[tuple[int, float]]) -> tuple[list[int], list[float]]:
    return [x for x, _ in points], [y for _, y in points]
