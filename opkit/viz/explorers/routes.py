"""An operator's table and one call's path through it, side by side."""

import itertools

from opkit.dispatch.explain import Explanation
from opkit.dispatch.table import Entry, Table
from opkit.viz import style
from opkit.viz.canvas import Canvas, shorten
from opkit.viz.dispatching import chip, row_look
from opkit.viz.picture import Picture

_ROW, _SMALL = 19.0, 8.0
_KEYS, _SOURCES, _CALL = 10.0, 136.0, 300.0  # where each column starts
_RARE = ("PrivateUse1", "FPGA", "Other")  # such rows are shown only when they matter


def draw_route(table: Table, real: Table, call: Explanation | None) -> Picture:
    """Rows that differ from those of `real` are starred."""
    fates = _fates(call) if call else {}
    own = {key for each in (table, real) for key in each if each[key].source == key}
    keys = [key for key in table if key in fates or key in own or not key.endswith(_RARE)]
    title = shorten(f"{call.op}({call.call})" if call else table.name, 100)
    canvas, lines = Canvas(), [title]
    canvas.text(0, 0, title, bold=True)
    headings = {_KEYS: "key, highest first", _SOURCES: "the table: what serves it"}
    for x, heading in (headings | ({_CALL: "this call"} if call else {})).items():
        canvas.text(x, 20, heading, size=_SMALL, colour=style.MUTED)
    heights = {key: 37 + _ROW * row for row, key in enumerate(keys)}
    starred = [key for key in keys if _source(table[key]) != _source(real[key])]
    for key, y in heights.items():
        star, source = "*" * (key in starred), _source(table[key])
        canvas.text(0, y, star, bold=True, colour=style.ORANGE)
        chip(canvas, _KEYS, y, _SOURCES - _KEYS - 8, key, row_look(table[key]))
        ink = style.ORANGE if star else style.INK if table[key].kernel else style.MUTED
        canvas.text(_SOURCES, y, source, size=_SMALL, colour=ink, bold=bool(star))
        lines.append(f"{star:1} {key:19} {source:26} {fates.get(key, '')}".rstrip())
    notes = ["* differs from the real table, which is untouched"] * bool(starred)
    if call:
        _path(canvas, call, fates, heights)
        notes += [f"{n}. {entry.key}: {entry.why}" for n, entry in enumerate(call.path, 1)]
        notes += [f"library: {call.library} ({call.library_why})"] * bool(call.library)
        notes += [f"dtype: {call.dtype_why}"] * bool(call.dtype_why)
    for place, note in enumerate(notes):
        canvas.paragraph(note, gap=1 if place else 8)
    if call and call.error:
        notes.append(f"refused: {call.error}")
        canvas.paragraph(notes[-1], colour=style.ORANGE)
    return canvas.picture("\n".join(lines + notes))


def _source(entry: Entry) -> str:
    if entry.kernel is None:
        return "nothing" if entry.rule == "missing" else entry.rule
    if entry.is_fallthrough:
        return "a fallthrough"
    if entry.source == "fallback":
        return "the key's fallback"
    return "its own kernel" if entry.source == entry.key else str(entry.source)


def _fates(call: Explanation) -> dict[str, str]:
    """What becomes of each key that the call has."""
    fates = {key: "not reached" for keys in call.brought.values() for key in keys}
    for key, why in call.masked.items():
        fates[key] = "skipped" if "fallthrough" in why else why.partition(",")[0]
    for number, entry in enumerate(call.path, 1):
        name = entry.kernel and not entry.is_fallthrough and shorten(entry.kernel.name, 38)
        fates[entry.key] = f"{number}. runs {name}" if name else f"{number}. the call fails here"
    return fates


def _path(
    canvas: Canvas, call: Explanation, fates: dict[str, str], heights: dict[str, float]
) -> None:
    steps = [entry.key for entry in call.path]
    for key, fate in fates.items():
        if key in steps:
            look = "fails" if call.error and key == steps[-1] else "runs"
            chip(canvas, _CALL, heights[key], 12 + len(fate) * 9 * style.CHARACTER, fate, look)
        else:
            canvas.text(_CALL + 6, heights[key], fate, size=_SMALL, colour=style.MUTED)
    for above, below in itertools.pairwise(steps):
        start, end = heights[above] + 3, heights[below] - 3
        route = [(_CALL, start), (_CALL - 14, start), (_CALL - 14, end), (_CALL, end)]
        canvas.line(route, colour=style.BLUE, weight=1.3, arrow=True)
