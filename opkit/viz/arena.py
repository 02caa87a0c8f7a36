"""The picture of a memory plan: each block of the arena, by its offset and the steps it lives."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from opkit.core.errors import ArgumentError
from opkit.graph.compiler.memory import MemoryPlan
from opkit.viz import style
from opkit.viz.canvas import shorten
from opkit.viz.picture import Picture, draw
from opkit.viz.style import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_NAMED_STEPS, _MOST_LABELLED_STEPS = 16, 40
_UNITS = ((1 << 20, "MiB"), (1 << 10, "KiB"), (1, "bytes"))
_COLUMNS, _ROWS = 84, 22  # of small text, that the axes hold


@draw.register(MemoryPlan)
def _plan(
    plan: MemoryPlan, /, beside: MemoryPlan | None = None, titles: Sequence[str] = ("", "")
) -> Picture:
    """No two blocks overlap. The line is what is live, and so the least that any plan needs.

    A plan `beside` it is drawn to the same scale.
    """
    if not isinstance(beside, MemoryPlan | None):
        raise ArgumentError(f"'beside' must be a memory plan, found {type(beside).__name__}.")
    if not isinstance(titles, list | tuple) or len(titles) != 2:
        raise ArgumentError(f"'titles' must be two names, found {titles!r}.")
    if beside is None:
        return Picture(_text(plan), lambda figure: _paint(figure, plan))
    titled = [
        (printable(str(title)), each) for title, each in zip(titles, (plan, beside), strict=True)
    ]
    text = "\n\n".join(f"{title}\n{_text(each)}".lstrip() for title, each in titled)
    return Picture(text, lambda figure: _paint_pair(figure, titled))


def _text(plan: MemoryPlan) -> str:
    lines = [plan.summary(), *map(str, plan.blocks)]
    lines += [f"step {k}, {name}: {plan.live[k]:,} bytes live" for k, name in enumerate(plan.steps)]
    return "\n".join(lines)


def _paint(figure: "Figure", plan: MemoryPlan) -> None:
    figure.set_size_inches(7.2, 4.2)
    _paint_plan(figure.add_subplot(), plan, max(plan.nbytes, 1), _COLUMNS, {})
    figure.legend(loc="outside upper center", ncols=3, fontsize=8)


def _paint_pair(figure: "Figure", titled: list[tuple[str, MemoryPlan]]) -> None:
    figure.set_size_inches(9.6, 4.8)
    colours: dict[str, str] = {}
    top = max(1, *(plan.nbytes for _, plan in titled))
    for axes, (title, plan) in zip(figure.subplots(1, 2), titled, strict=True):
        _paint_plan(axes, plan, top, _COLUMNS * 2 // 3, colours)
        axes.legend(title=title, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, fontsize=7.5)


def _paint_plan(
    axes: "Axes", plan: MemoryPlan, top: int, columns: int, colours: dict[str, str]
) -> None:
    """The axes reach up to `top` bytes, and hold `columns` of text. `colours` go by name."""
    from matplotlib.ticker import MaxNLocator

    count = max(len(plan.steps), 1)
    unit, unit_name = next(pair for pair in _UNITS if top >= 2 * pair[0] or pair[0] == 1)
    _paint_blocks(axes, plan, unit, top, columns, colours)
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


def _paint_blocks(
    axes: "Axes", plan: MemoryPlan, unit: int, top: int, columns: int, colours: dict[str, str]
) -> None:
    from matplotlib.collections import PatchCollection
    from matplotlib.patches import Rectangle

    boxes = []
    for block in plan.blocks:
        colours.setdefault(block.values[0], style.FILLS[len(colours) % len(style.FILLS)])
    fills = [colours[block.values[0]] for block in plan.blocks]
    for block, fill in zip(plan.blocks, fills, strict=True):
        steps = block.last - block.first + 1
        boxes.append(
            Rectangle((block.first - 0.5, block.offset / unit), steps, block.nbytes / unit)
        )
        room = columns * steps // len(plan.steps)
        if room >= 4 and len(plan.steps) <= _MOST_LABELLED_STEPS and block.nbytes * _ROWS >= top:
            middle = (block.first + block.last) / 2, (block.offset + block.nbytes / 2) / unit
            label = shorten(", ".join(block.values), room)
            back = {"facecolor": fill, "lw": 0, "pad": 1}  # or the live line strikes it through
            axes.text(*middle, label, ha="center", va="center", fontsize=7.5, zorder=5, bbox=back)
    axes.add_collection(PatchCollection(boxes, facecolors=fills, edgecolors=style.MUTED, lw=0.4))
