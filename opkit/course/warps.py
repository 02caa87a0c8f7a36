"""Pictures of threads at work together: a sum's rounds, and the sectors and banks of a request.

A request is given as the numbers of the four-byte words that a warp's lanes ask for.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral

from opkit.backends.cuda.profile import Profile
from opkit.core.errors import ArgumentError, InvalidValueError
from opkit.viz import style
from opkit.viz.canvas import Canvas
from opkit.viz.picture import Picture

_SECTOR, _BANKS = 8, 32  # in words
_SECTORS_A_ROW, _MOST_ROWS, _MOST_TURNS = 16, 8, 4  # that are drawn
_WORD, _BANK, _HEIGHT, _SMALL = 4.2, 18, 13, 7.0  # in points


def _rounds(profile: Profile, array: str, line: int) -> dict[int, dict[int, list[int]]]:
    """A thread's nth write on that line is in round n."""
    rounds: defaultdict[int, dict[int, list[int]]] = defaultdict(dict)  # target: its sources
    reads: defaultdict[int, list[int]] = defaultdict(list)
    writes: defaultdict[int, int] = defaultdict(int)
    for touch in profile.touches(array, block=0):
        if touch.line == line and touch.access == "read":
            reads[touch.thread].append(touch.element)
        elif touch.line == line:
            writes[touch.thread] += 1
            rounds[writes[touch.thread]][touch.element] = reads.pop(touch.thread, [])
    return rounds


def draw_rounds(profile: Profile, array: str, line: int) -> Picture:
    """The rounds in which one line of a kernel adds up a shared array, in block 0."""
    if not isinstance(profile, Profile):
        raise ArgumentError(f"pass what Kernel.profile returns, found {type(profile).__name__}.")
    if not (rounds := _rounds(profile, array, line)):
        raise InvalidValueError(f"line {line} of {profile.name} writes nothing to {array}.")
    canvas, text = Canvas(), []
    canvas.text(0, -10, f"{array}, with a barrier after each row", size=8, colour=style.MUTED)
    _draw_slots(canvas, 0, "filled", range(math.prod(profile.arrays[array])))
    for number, sums in sorted(rounds.items()):
        top = number * 3 * _HEIGHT
        _draw_slots(canvas, top, f"round {number}", list(sums))
        for target, terms in sums.items():
            for term in terms:
                start = (term + 0.5) * _BANK, top - 2 * _HEIGHT
                colour = style.RULE if term == target else style.BLUE
                canvas.line([start, ((target + 0.5) * _BANK, top)], colour=colour, weight=0.7)
        pairs = ("+".join(map(str, sorted(terms))) for terms in sums.values())
        text.append(f"round {number}: {' '.join(pairs)}")
    return canvas.picture("\n".join(text))


def _draw_slots(canvas: Canvas, top: float, title: str, slots: Sequence[int]) -> None:
    middle = top + _HEIGHT / 2
    canvas.text(-6, middle, title, align="right", size=8)
    for slot in slots:
        canvas.box(slot * _BANK, top, _BANK, _HEIGHT, fill=style.PALE_BLUE, weight=0.5)
        canvas.text((slot + 0.5) * _BANK, middle, str(slot), align="center", size=_SMALL)


def _checked(requests: object) -> dict[str, set[int]]:
    problem = "'requests' must map titles to lists of word numbers, as in {'a row': range(32)}."
    if not (
        isinstance(requests, Mapping) and all(isinstance(r, Iterable) for r in requests.values())
    ):
        raise ArgumentError(problem)
    lists = {title: list(words) for title, words in requests.items()}
    for word in (word for words in lists.values() for word in words):
        if not isinstance(word, Integral) or word < 0:
            raise ArgumentError(f"{problem}\nEach is an int from 0 up, found {word!r}.")
    return {title: set(map(int, words)) for title, words in lists.items()}


def draw_sectors(requests: Mapping[str, Iterable[int]]) -> Picture:
    """The sectors of global memory that a warp moves, for each list of four-byte words."""
    canvas, text = Canvas(), []
    key = "a box is a sector of 8 floats. Dark: asked for. Hatched: moved, but not wanted"
    canvas.text(0, 0, key, size=8, colour=style.MUTED)
    for title, wanted in _checked(requests).items():
        moved = {word // _SECTOR for word in wanted}
        used = len(wanted) / max(len(moved) * _SECTOR, 1)
        text.append(f"{title}: {len(moved)} sectors moved, {used:.0%} of their bytes wanted")
        top = canvas.bottom + 26
        canvas.text(0, top - 9, text[-1])
        rows = min(max(moved, default=0) // _SECTORS_A_ROW + 1, _MOST_ROWS)
        for sector in range(rows * _SECTORS_A_ROW):
            row, column = divmod(sector, _SECTORS_A_ROW)
            x, y = column * (_SECTOR * _WORD + 3), top + row * (_HEIGHT + 3)
            fill, hatch = (style.PALE_ORANGE, "////") if sector in moved else (style.PAPER, None)
            canvas.box(x, y, _SECTOR * _WORD, _HEIGHT, fill=fill, hatch=hatch, weight=0.5)
            for place in range(_SECTOR):
                if sector * _SECTOR + place in wanted:
                    left = x + place * _WORD
                    canvas.box(left, y, _WORD, _HEIGHT, fill=style.BLUE, weight=0.6)
    return canvas.picture("\n".join(text))


def draw_banks(requests: Mapping[str, Iterable[int]]) -> Picture:
    """The queue at each bank of shared memory, for each list of four-byte words."""
    canvas, text = Canvas(), []
    key = "a column is a bank, with the words that it must serve, one a turn"
    canvas.text(0, 0, key, size=8, colour=style.MUTED)
    for title, words in _checked(requests).items():
        queues = [sorted(w for w in words if w % _BANKS == bank) for bank in range(_BANKS)]
        turns, busy = max(map(len, queues)), sum(map(bool, queues))
        text.append(f"{title}: {turns} turn{'s' * (turns != 1)}, {busy} of {_BANKS} banks at work")
        top = canvas.bottom + 26
        canvas.text(0, top - 9, text[-1])
        for bank, queue in enumerate(queues):
            _draw_queue(canvas, bank, top, queue)
    return canvas.picture("\n".join(text))


def _draw_queue(canvas: Canvas, bank: int, top: float, queue: list[int]) -> None:
    left, middle = bank * _BANK, (bank + 0.5) * _BANK
    canvas.text(middle, top + 5, str(bank), align="center", size=_SMALL, colour=style.MUTED)
    for turn, label in enumerate(queue[:_MOST_TURNS] or [""], 1):
        fill = style.PAPER if not queue else style.PALE_BLUE if turn == 1 else style.PALE_ORANGE
        canvas.box(left, top + turn * _HEIGHT, _BANK, _HEIGHT, fill=fill, weight=0.5)
        canvas.text(middle, top + (turn + 0.5) * _HEIGHT, str(label), align="center", size=6.5)
    if len(queue) > _MOST_TURNS:
        more = f"and {len(queue) - _MOST_TURNS} more"
        canvas.text(left, top + (_MOST_TURNS + 1.6) * _HEIGHT, more, size=_SMALL)
