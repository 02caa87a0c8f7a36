"""The picture of which thread of a CUDA kernel touches which element."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from opkit.backends.cuda.profile import Profile, Touch
from opkit.core.errors import InvalidValueError
from opkit.viz import style
from opkit.viz.canvas import Canvas
from opkit.viz.picture import Picture, draw

_WARP = 32
_MOST_ROWS, _MOST_COLUMNS = 16, 33  # 33, to show a padded tile whole
_HEIGHT, _SMALL, _GAP = 15, 7.0, 26
_VERBS = {"read": "reads of", "write": "writes to", "atomic": "atomics on"}


class _Panel(NamedTuple):
    """One kind of access to one array, whose rows are its last axis."""

    title: str
    width: int  # of a row of the array
    size: int
    touchers: dict[int, list[tuple[int, int]]]  # of each element: blocks and threads, in order

    @property
    def rows(self) -> list[int]:
        return sorted({element // self.width for element in self.touchers})[:_MOST_ROWS]

    @property
    def columns(self) -> range:
        used = [element % self.width for element in self.touchers]
        if self.width <= _MOST_COLUMNS:
            return range(self.width)
        return range(min(used), min(max(used) + 1, min(used) + _MOST_COLUMNS))

    def elements(self, row: int) -> list[int]:
        found = (row * self.width + column for column in self.columns)
        return [each for each in found if each < self.size or each in self.touchers]

    @property
    def shown(self) -> list[int]:
        """The touched elements that have a cell."""
        return [each for row in self.rows for each in self.elements(row) if each in self.touchers]


@draw.register(Profile)
def _profile(
    profile: Profile,
    /,
    *,
    array: str | None = None,
    line: int | None = None,
    block: int | None = 0,
) -> Picture:
    """Of one block, by its number, or of all with `block=None`; of one array and line if given."""
    panels = list(_panels(profile, array, line, block))
    if not panels:
        chosen = {"array": array, "line": line, "block": block}
        asked = ", ".join(f"{key}={value!r}" for key, value in chosen.items() if value is not None)
        lines = sorted({row.line for row in profile.rows})
        raise InvalidValueError(
            f"no access of {profile.name} was recorded for {asked or 'any thread'}.\n"
            f"It touches memory at lines {lines}, in a grid of {profile.grid}."
        )
    by_block = block is None
    key = "block:thread, a colour to a block" if by_block else "the thread, a colour to a warp"
    has_shared = any(len(panel.touchers[each]) > 1 for panel in panels for each in panel.shown)
    lines_of_text = [
        f"{profile.name} on 'sim', {'all blocks' if by_block else f'block {block}'}",
        f"each cell names {key}" + "; + means that others touch it too" * has_shared,
        *(() if profile.is_complete else ("only the launch's first accesses were recorded",)),
    ]
    canvas = Canvas()
    canvas.text(0, 0, lines_of_text[0], bold=True)
    for note in lines_of_text[1:]:
        canvas.text(0, canvas.bottom + 7, note, size=8, colour=style.MUTED)
    for panel in panels:
        lines_of_text += _draw_panel(canvas, panel, by_block)
    return canvas.picture("\n".join(lines_of_text))


def _panels(
    profile: Profile, array: str | None, line: int | None, block: int | None
) -> Iterator[_Panel]:
    shapes = profile.arrays
    for name in shapes if array is None else [array]:
        groups: defaultdict[str, list[Touch]] = defaultdict(list)
        for touch in profile.touches(name, block=block):
            if line in (None, touch.line):
                groups[touch.access].append(touch)
        for access, touches in groups.items():
            touchers: defaultdict[int, dict[tuple[int, int], None]] = defaultdict(dict)
            for touch in touches:
                touchers[touch.element][touch.block, touch.thread] = None
            lines = sorted({touch.line for touch in touches})
            where = f"line{'s' * (len(lines) > 1)} {', '.join(map(str, lines))}"
            is_matrix = len(shapes[name]) > 1 and shapes[name][-1] > 1
            yield _Panel(
                f"{_VERBS[access]} {name} ({' x '.join(map(str, shapes[name]))}), {where}",
                shapes[name][-1] if is_matrix else _WARP,
                math.prod(shapes[name]),
                {element: list(who) for element, who in touchers.items()},
            )


def _label(touchers: list[tuple[int, int]], by_block: bool) -> str:
    block, thread = touchers[0]
    return f"{f'{block}:' * by_block}{thread}{'+' * (len(touchers) > 1)}"


def _draw_panel(canvas: Canvas, panel: _Panel, by_block: bool) -> list[str]:
    """Returns its text form. Each row is headed by the index of its first element."""
    rows = {row: panel.elements(row) for row in panel.rows}
    labels = {element: _label(panel.touchers[element], by_block) for element in panel.shown}
    hidden = len(panel.touchers) - len(labels)
    title = panel.title + f"; {hidden} more elements are not shown" * bool(hidden)
    letters = max(map(len, labels.values()), default=1)
    heads = {row: f"[{row * panel.width + panel.columns[0]}]" for row in rows}
    indent = max(map(len, heads.values()))
    left, width = indent * _SMALL * style.CHARACTER + 5, max(letters * 4.4 + 4, _HEIGHT)
    top = canvas.bottom + _GAP
    canvas.text(0, top - 9, title)
    text = [title]
    for place, (row, elements) in enumerate(rows.items()):
        y = top + place * _HEIGHT
        middle = y + _HEIGHT / 2
        canvas.text(left - 4, middle, heads[row], align="right", size=_SMALL, colour=style.MUTED)
        for column, element in enumerate(elements):
            x, fill = left + column * width, style.PAPER
            if element in labels:
                block, thread = panel.touchers[element][0]
                fill = style.FILLS[(block if by_block else thread // _WARP) % len(style.FILLS)]
                canvas.text(x + width / 2, middle, labels[element], align="center", size=_SMALL)
            canvas.box(x, y, width, _HEIGHT, fill=fill, weight=0.5)
        cells = " ".join(labels.get(element, ".").rjust(letters) for element in elements)
        text.append(f"  {heads[row]:>{indent}} {cells}")
    return text
