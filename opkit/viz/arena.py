"""The picture of a memory plan: each block of the arena, by its offset and the steps it lives."""

from typing import TYPE_CHECKING

from opkit.graph.compiler.memory import MemoryPlan
from opkit.viz import style
from opkit.viz.canvas import shorten
from opkit.viz.picture import Picture, draw

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_NAMED_STEPS, _MOST_LABELLED_STEPS = 16, 40
_UNITS = ((1 << 20, "MiB"), (1 << 10, "KiB"), (1, "bytes"))
_COLUMNS, _ROWS = 84, 22  # of small text, that the axes hold


@draw.register(MemoryPlan)
def _plan(plan: MemoryPlan, /) -> Picture:
    """No two blocks overlap. The line is what is live, and so the least that any plan needs."""
    lines = [plan.summary(), *map(str, plan.blocks)]
    lines += [f"step {k}, {name}: {plan.live[k]:,} bytes live" for k, name in enumerate(plan.steps)]
    return Picture("\n".join(lines), lambda figure: _paint(figure, plan))


def _paint(figure: "Figure", plan: MemoryPlan) -> None:
    from matplotlib.ticker import MaxNLocator

    figure.set_size_inches(7.2, 4.2)
    axes, count, top = figure.add_subplot(), max(len(plan.steps), 1), max(plan.nbytes, 1)
    unit, unit_name = next(pair for pair in _UNITS if top >= 2 * pair[0] or pair[0] == 1)
    _paint_blocks(axes, plan, unit)
    edges = [step - 0.5 for step in range(len(plan.steps) + 1)]
    live = [nbytes / unit for nbytes in plan.live]
    if live:
        axes.stairs(live, edges, baseline=None, color=style.INK, lw=1.2, label="live", zorder=3)
    peak, arena = f"peak, {plan.peak:,} bytes", f"arena, {plan.nbytes:,} bytes"
    axes.axhline(plan.peak / unit, color=style.ORANGE, ls="--", lw=1.2, label=peak, zorder=4)
    axes.axhline(plan.nbytes / unit, color=style.BLUE, ls=":", lw=1.2, label=arena, zorder=4)
    axes.set(xlim=(-0.5, count - 0.5), ylim=(0, top / unit * 1.04), ylabel=f"offset, {unit_name}")
    if count <= _MOST_NAMED_STEPS:
        names = [shorten(name.removeprefix("aten::"), 22) for name in plan.steps]
        axes.set_xticks(range(len(names)), names, rotation=30, ha="right", fontsize=7.5)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel("step")
    figure.legend(loc="outside upper center", ncols=3, fontsize=8)


def _paint_blocks(axes: "Axes", plan: MemoryPlan, unit: int) -> None:
    from matplotlib.collections import PatchCollection
    from matplotlib.patches import Rectangle

    boxes = []
    fills = [style.FILLS[place % len(style.FILLS)] for place in range(len(plan.blocks))]
    for block, fill in zip(plan.blocks, fills, strict=True):
        steps = block.last - block.first + 1
        boxes.append(
            Rectangle((block.first - 0.5, block.offset / unit), steps, block.nbytes / unit)
        )
        room = _COLUMNS * steps // len(plan.steps)
        if (
            room >= 4
            and len(plan.steps) <= _MOST_LABELLED_STEPS
            and block.nbytes * _ROWS >= plan.nbytes
        ):
            middle = (block.first + block.last) / 2, (block.offset + block.nbytes / 2) / unit
            label = shorten(", ".join(block.values), room)
            back = {"facecolor": fill, "lw": 0, "pad": 1}  # or the live line strikes it through
            axes.text(*middle, label, ha="center", va="center", fontsize=7.5, zorder=5, bbox=back)
    axes.add_collection(PatchCollection(boxes, facecolors=fills, edgecolors=style.MUTED, lw=0.4))
