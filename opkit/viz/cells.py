"""The parts that pictures of tensors are made of: a grid of elements, and a strip of memory."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from opkit.viz import style
from opkit.viz.canvas import Canvas, shorten, text_size
from opkit.viz.placement import Index, Placement, Stretch

PAGE = 640  # the width at which rows wrap
HEIGHT = 22
SMALL = 6.5


def index_text(index: Iterable[object]) -> str:
    return shorten(",".join(map(str, index)), 13)


def cell_width(large: Iterable[str], small: Iterable[str]) -> float:
    """Room for the longest label of each size."""
    widths = [text_size(text)[0] for text in large] + [text_size(text, SMALL)[0] for text in small]
    return max(max(widths, default=0) + 6, HEIGHT)


def look(placement: Placement, indices: list[Index]) -> dict[str, Any]:
    """How to paint the box that holds these elements."""
    if not indices:  # in a cropped picture, it may hold an element that is not shown
        return {"fill": style.PAPER, "hatch": "////" if placement.is_whole else None}
    groups = {placement.group(index) % len(style.FILLS) for index in indices}
    fill = style.FILLS[groups.pop()] if len(groups) == 1 else style.PANEL
    if any(index in placement.highlighted for index in indices):
        return {"fill": fill, "edge": style.INK, "weight": 2.2}
    return {"fill": fill, "edge": style.MUTED, "weight": 0.8}


def caption(canvas: Canvas, text: str, gap: float = 16) -> float:
    """A small heading under everything so far. Gives the height at which to go on."""
    canvas.text(0, canvas.bottom + gap, text, size=8, colour=style.MUTED)
    return canvas.bottom + 5


def grid(canvas: Canvas, top: float, placement: Placement, label: Callable[[Index], str]) -> None:
    """The elements as they print: a panel for the last two axes, for each index of the others."""
    *outer, rows, columns = (1,) * max(2 - len(placement.shown), 0) + placement.shown
    rank = len(placement.shown)
    width = cell_width(map(label, placement.slots), [])
    panels = list(itertools.product(*map(range, outer)))
    names = [f"[{index_text(panel)},:,:]" for panel in panels]
    across = max(columns * width, *(text_size(name, SMALL)[0] for name in names)) + 12
    in_a_row = max(int(PAGE // across), 1)
    if outer and outer[-1] < in_a_row:  # so that a column of panels is one channel
        in_a_row -= in_a_row % outer[-1]
    headroom = 12 if outer else 0
    for number, (panel, name) in enumerate(zip(panels, names, strict=True)):
        down, along = divmod(number, in_a_row)
        x, y = along * across, top + headroom + down * (rows * HEIGHT + 20)
        if outer:
            canvas.text(x, y - 6, name, size=SMALL, colour=style.MUTED)
        for row, column in itertools.product(range(rows), range(columns)):
            index = (*panel, row, column)[-rank:] if rank else ()
            left, upper = x + column * width, y + row * HEIGHT
            canvas.box(left, upper, width, HEIGHT, **look(placement, [index]))
            canvas.text(left + width / 2, upper + HEIGHT / 2, label(index), align="center")


def strip(
    canvas: Canvas,
    top: float,
    width: float,
    placement: Placement,
    label: Callable[[Stretch], str],
    size: float = style.FONT_SIZE,
) -> None:
    """Memory from left to right, with each slot's number, and a count where it is shared."""
    stretches = placement.stretches()
    fit = max(int(PAGE // width), 1)
    in_a_row = fit if len(stretches) <= fit or fit < 4 else fit - fit % 4
    shared = any(len(stretch.indices) > 1 for stretch in stretches)
    for number, stretch in enumerate(stretches):
        down, along = divmod(number, in_a_row)
        x, y = along * width, top + down * (HEIGHT + (26 if shared else 17))
        middle, under = x + width / 2, y + HEIGHT + 7
        canvas.box(x, y, width, HEIGHT, **look(placement, stretch.indices))
        if stretch.length > 1:
            canvas.text(middle, y + HEIGHT / 2, "…", align="center", bold=True)
            continue
        text, colour = label(stretch), style.INK if stretch.indices else style.MUTED
        if text and not stretch.indices:
            _clear_hatching(canvas, middle, y + HEIGHT / 2, text_size(text, size)[0])
        canvas.text(middle, y + HEIGHT / 2, text, align="center", size=size, colour=colour)
        canvas.text(
            middle, under, str(stretch.start), align="center", size=SMALL, colour=style.MUTED
        )
        if len(stretch.indices) > 1:
            count = f"x{len(stretch.indices)}"
            canvas.text(
                middle, under + 9, count, align="center", size=7.5, colour=style.ORANGE, bold=True
            )


def _clear_hatching(canvas: Canvas, x: float, y: float, width: float) -> None:
    """Paper behind a value, as a hatch line reads like a minus sign or a part of a digit."""
    canvas.box(x - width / 2 - 1, y - 5, width + 2, 10, fill=style.PAPER, edge=style.PAPER)
