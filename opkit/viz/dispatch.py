"""Pictures of the dispatcher: a call's stack, why it went where it did, what ran, and tables."""

import textwrap
from collections import defaultdict

from opkit.core.keys import KEY_BITS
from opkit.dispatch.explain import Explanation
from opkit.dispatch.lookup import Overloads, resolve
from opkit.dispatch.operator import Operator
from opkit.dispatch.table import Entry, Table
from opkit.dispatch.tracing import Call, Trace, summary
from opkit.viz import style
from opkit.viz.canvas import Canvas, chip, shorten, text_size
from opkit.viz.picture import Picture, draw

_SMALL = 7.5
_MOST_CALLS = 40
_MOST_ARGUMENTS = 8
_MOST_LETTERS = 32  # in one box of a stack


def _note(canvas: Canvas, x: float, y: float, text: str, align: str = "left") -> None:
    canvas.text(x, y, shorten(text, 100), size=_SMALL, colour=style.MUTED, align=align)


def _room(names: list[str]) -> float:
    return max(text_size(name)[0] for name in names) + 12


@draw.register
def _stack(target: Operator | Overloads, /, *args: object, **kwargs: object) -> Picture:
    """A call as it is written, above the schema and the stack that the call becomes."""
    op, stack = resolve(target, args, kwargs)
    written = dict(enumerate(map(summary, args)))
    written |= {op.binder.places[name]: f"{name}={summary(v)}" for name, v in kwargs.items()}
    arguments, values = list(map(str, op.schema.arguments)), list(map(summary, stack))
    texts = ["[0] default", *written.values(), *arguments, *values]
    width = _room([shorten(text, _MOST_LETTERS) for text in texts])
    canvas, step = Canvas(), width + 8

    def cell(column: int, y: float, text: str, fill: str) -> None:
        canvas.box(column * step - width / 2, y, width, 18, fill=fill)
        canvas.text(column * step, y + 9, shorten(text, _MOST_LETTERS), align="center")

    canvas.text(-width / 2, -16, shorten(op.name, 100), bold=True)
    for y, label in ((9, "call"), (69, "schema"), (119, "stack")):
        canvas.text(-step / 2 - 4, y, label, align="right", colour=style.MUTED)
    for column, (place, text) in enumerate(written.items()):
        cell(column, 0, text, style.PAPER)
        canvas.line([(column * step, 18), (place * step, 50), (place * step, 60)], arrow=True)
    lines = [op.name]
    for place, (argument, value) in enumerate(zip(arguments, values, strict=True)):
        is_given = place in written
        cell(place, 60, argument, style.PANEL)
        cell(place, 110, value, style.PALE_BLUE if is_given else style.PALE_ORANGE)
        canvas.line([(place * step, 78), (place * step, 110)], arrow=True, dashed=not is_given)
        label = f"[{place}]" + " default" * (not is_given)
        canvas.text(place * step, 138, label, align="center", colour=style.MUTED)
        origin = written.get(place, "the default")
        lines.append(f"stack[{place}] = {value}, for {argument}, from {origin}")
    return canvas.picture("\n".join(lines))


@draw.register
def _explanation(explanation: Explanation, /) -> Picture:
    """A row for each key in play, the highest first, and a column for each source of keys."""
    canvas = Canvas()
    canvas.text(0, 0, shorten(f"{explanation.op}({explanation.call})", 100), bold=True)
    steps = {entry.key: number for number, entry in enumerate(explanation.path)}
    brought = {name: list(keys) for name, keys in explanation.brought.items()}
    in_play = {*steps, *explanation.masked}.union(*brought.values())
    keys = [key for key in reversed(KEY_BITS) if key in in_play]

    columns, x = {}, 0.0
    _note(canvas, 4, 18, "brought by")
    for name in list(brought)[-_MOST_ARGUMENTS:]:
        room = text_size(shorten(name, 12), _SMALL)[0] + 10
        columns[name], x = x + room / 2, x + room
        _note(canvas, columns[name], 28, shorten(name, 12), "center")
    left, width = x + 22, _room(keys)
    _note(canvas, left, 28, "keys, highest first")

    y, heights = 34.0, {}
    for key in keys:
        room = 30 if key in steps else 21
        heights[key], y = y + room / 2, y + room
        for name, middle in columns.items():
            mark, ink = ("●", style.INK) if key in brought[name] else ("·", style.RULE)
            canvas.text(middle, heights[key], mark, align="center", colour=ink)
        if key in steps:
            _step(canvas, left, heights[key], width, explanation.path[steps[key]], steps[key])
        else:
            chip(canvas, left, heights[key], width, key, "idle")
            why = explanation.masked.get(key)
            _note(
                canvas, left + width + 8, heights[key], f"masked: {why}" if why else "not reached"
            )
    for above, below in zip(explanation.path, explanation.path[1:], strict=False):
        start, end = heights[above.key] + 3, heights[below.key] - 3
        route = [(left, start), (left - 14, start), (left - 14, end), (left, end)]
        canvas.line(route, colour=style.BLUE, weight=1.3, arrow=True)
    _conclusions(canvas, explanation)
    return canvas.picture(repr(explanation))


def _step(canvas: Canvas, x: float, y: float, width: float, entry: Entry, number: int) -> None:
    chip(canvas, x, y, width, entry.key, "runs" if entry.kernel else "fails")
    outcome = f"runs {entry.kernel}" if entry.kernel else "the call fails here"
    text = shorten(f"{'then' if number else 'wins:'} {outcome}", 90)
    canvas.text(x + width + 8, y - 5, text, size=8, bold=not number)
    _note(canvas, x + width + 8, y + 6, entry.why)


def _conclusions(canvas: Canvas, explanation: Explanation) -> None:
    library = explanation.library and f"{explanation.library}: {explanation.library_why}"
    facts = {"library": library, "dtype": explanation.dtype_why, "refused": explanation.error}
    y = canvas.bottom + 14
    for name, fact in facts.items():
        if fact:
            ink = style.ORANGE if name == "refused" else style.INK
            canvas.text(0, y, name, size=8, bold=True, colour=ink)
            for line in [row for part in fact.splitlines() for row in textwrap.wrap(part, 105)][:8]:
                canvas.text(48, y, line, size=8)
                y += 12


@draw.register
def _trace(trace: Trace, /) -> Picture:
    """A row for each kernel, indented under the kernel that it ran inside."""
    canvas, shown = Canvas(), trace[:_MOST_CALLS]
    top = min((call.depth for call in shown), default=0)
    callers: dict[int, float] = {}  # the height of the latest row at each depth
    for number, call in enumerate(shown):
        x, y = 20 * (call.depth - top), 22 * number
        callers[call.depth] = y
        if (above := callers.get(call.depth - 1)) is not None:
            route = [(x - 13, above), (x - 13, y), (x, y)]
            canvas.line(route, dashed=call.redispatched, arrow=True)
        _call(canvas, x, y, call)
    if len(trace) > len(shown):
        _note(canvas, 0, canvas.bottom + 12, f"... and {len(trace) - len(shown):,} more")
    if not shown:
        canvas.text(0, 0, "no calls")
    return canvas.picture(repr(trace))


def _call(canvas: Canvas, x: float, y: float, call: Call) -> None:
    width, failed = _room([call.key]), call.result.startswith("raised")
    look = "fails" if failed else "passes" if call.redispatched else "runs"
    chip(canvas, x, y, width, call.key, look)
    text = f"{call.op}({shorten(call.arguments, 44)}) → {shorten(call.result, 28)}"
    text = f"redispatch of {call.op}" if call.redispatched else text
    x += width + 8
    canvas.text(x, y, text, size=8, colour=style.MUTED if call.redispatched else style.INK)
    notes = [call.entry.source != call.key and call.entry.source, call.library]
    _note(canvas, x + text_size(text, 8)[0] + 8, y, " ".join(f"[{n}]" for n in notes if n))


@draw.register
def _table(table: Table, /) -> Picture:
    """The keys, with the operator's own kernels on the left and each row's rule on the right."""
    canvas = Canvas()
    heights = {key: 40 + 19.0 * row for row, key in enumerate(table)}
    served: dict[tuple[str, str], list[float]] = defaultdict(list)
    for key, entry in table.items():
        if entry.kernel and entry.source != "fallback":
            served[str(entry.source), shorten(repr(entry.kernel), 60)].append(heights[key])
    boxes = max(
        (max(_room([key]), text_size(kernel, 7)[0] + 12) for key, kernel in served), default=100
    )
    left, width = boxes + 60, _room(list(table))

    canvas.text(0, 0, shorten(table.name, 100), bold=True)
    _note(canvas, 0, 22, "registered kernels" if served else "no kernel of its own")
    _note(canvas, left, 22, "keys, highest first")
    _note(canvas, left + width + 8, 22, "what fills the row")
    for key, entry in table.items():
        look, rule = row_look(entry), _rule(entry)
        chip(canvas, left, heights[key], width, key, look)
        ink = style.INK if look in ("runs", "fails") else style.MUTED
        canvas.text(left + width + 8, heights[key], shorten(rule, 64), size=_SMALL, colour=ink)

    y = 14.0
    for (source, kernel), rows in sorted(served.items(), key=lambda item: _mean(item[1])):
        y = max(_mean(rows), y + 32)  # level with the rows that it serves, if there is room
        canvas.box(0, y - 14, boxes, 28, fill=style.PALE_BLUE, edge=style.BLUE, weight=1)
        canvas.text(6, y - 6, source, bold=True)
        canvas.text(6, y + 6, kernel, size=7)
        for row in rows:
            canvas.line([(boxes, y), (left - 12, row), (left, row)], colour=style.BLUE, arrow=True)
    return canvas.picture(repr(table))


def row_look(entry: Entry) -> str:
    """How to draw the key of a table's row."""
    if entry.kernel is None:
        return "empty" if entry.rule == "missing" else "fails"
    return "idle" if entry.is_fallthrough else "passes" if entry.source == "fallback" else "runs"


def _rule(entry: Entry) -> str:
    if entry.kernel is None:
        return entry.rule
    if entry.is_fallthrough:
        return "fallthrough: the key is skipped"
    if entry.source == "fallback":
        return f"fallback: {entry.kernel.name}"
    return "its own kernel" if entry.source == entry.key else f"the alias {entry.source}"


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)
