"""An explorer's controls, as plain data. They work without a notebook; panel.py shows them."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

from opkit.core.errors import ArgumentError, InvalidValueError, did_you_mean
from opkit.viz.canvas import shorten
from opkit.viz.style import printable

_LONGEST_TEXT = 1000


@dataclass
class Control:
    """A value that the learner can change. One that is `beside` shares the row before it."""

    label: str
    value: Any
    beside: bool = False
    enabled: bool = True

    def checked(self, value: object) -> object:
        """`value` as this control keeps it. Raises if the control cannot hold it."""
        raise NotImplementedError


@dataclass(kw_only=True)
class Slider(Control):
    """An int from `low` to `high`."""

    low: int = 0
    high: int
    has_buttons: bool = False  # for one step back and one forwards

    def checked(self, value: object) -> int:
        number = _int(value)
        if not self.low <= number <= self.high:
            raise InvalidValueError(f"expected {self.low} to {self.high}, found {number}.")
        return number

    def set_high(self, high: int) -> None:
        """Move the upper end, and the value if it lies beyond."""
        self.high = max(high, self.low)
        self.value = min(self.value, self.high)


@dataclass(kw_only=True)
class Sliders(Control):
    """An int for each axis. The ranges are for dragging: from Python, any int will do."""

    axes: Sequence[str]
    ranges: Sequence[tuple[int, int]] = ()

    def checked(self, value: object) -> tuple[int, ...]:
        if not isinstance(value, list | tuple) or len(value) != len(self.axes):
            raise ArgumentError(f"expected {len(self.axes)} ints, found {_brief(value)}.")
        return tuple(map(_int, value))


@dataclass(kw_only=True)
class Choice(Control):
    """One of `options`."""

    options: Sequence[str]

    def checked(self, value: object) -> str:
        return _option(value, self.options)


@dataclass(kw_only=True)
class Switches(Control):
    """Those of `options` that are on. `{"CPU": True}` changes one, and leaves the others."""

    options: Sequence[str]
    prefix: str = ""  # of each box's label, so that two rows with one option can be told apart

    def checked(self, value: object) -> tuple[str, ...]:
        if isinstance(value, list | tuple | set | frozenset):
            on = {_option(name, self.options) for name in value}
        elif isinstance(value, Mapping):
            changes = {_option(name, self.options): is_on for name, is_on in value.items()}
            on = {name for name in self.options if changes.get(name, name in self.value)}
        else:
            raise ArgumentError(f"expected a list or a dict of names, found {_brief(value)}.")
        return tuple(name for name in self.options if name in on)


class Text(Control):
    """Lengths as they were typed, such as "2, 3, seq". They are read only when they are used."""

    def checked(self, value: object) -> str:
        if isinstance(value, str):
            return value
        return typed(value if isinstance(value, list | tuple) else [_int(value)])


def typed(lengths: Iterable[object]) -> str:
    """Lengths as one would type them, such as "2, 3, seq"."""
    return printable(", ".join(map(str, lengths)))


def numbers_in(control: Control, known: Iterable[Any] | None = None) -> tuple[Any, ...]:
    """What a control holds. With `known`, text may also hold names, and those lengths."""
    if not isinstance(control, Text):
        return tuple(control.value)
    text = control.value.strip()
    if len(text) > _LONGEST_TEXT:
        raise InvalidValueError(f"{control.label}: that is over {_LONGEST_TEXT:,} characters.")
    if text[:1] + text[-1:] in ("()", "[]") and not re.search(r"[()]", text[1:-1]):
        text = text[1:-1]
    by_text = {typed([length]): length for length in known or ()}
    found: list[Any] = []
    for word in _words(text):
        if re.fullmatch(r"[-+]?[0-9]{1,19}", word):
            found.append(int(word))
        elif word in by_text or (known is not None and word.isidentifier()):
            found.append(by_text.get(word, word))
        else:
            wanted = "whole numbers" + " or names" * (known is not None)
            raise InvalidValueError(
                f"{control.label}: type {wanted} with commas between them; found {_brief(word)}."
            )
    return tuple(found)


def _words(text: str) -> list[str]:
    """The parts between commas. A comma in brackets, as in min(n, 4), is inside a part."""
    words, depth = [""], 0
    for letter in text.removesuffix(","):
        depth += (letter == "(") - (letter == ")")
        if letter == "," and depth <= 0:
            words.append("")
        else:
            words[-1] += letter
    return [word.strip() for word in words] if text.strip() else []


def _int(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise ArgumentError(f"expected an int, found {_brief(value)}.")
    return operator.index(value)


def _option(value: object, options: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in options:
        listed = shorten(", ".join(map(repr, options)), 300)
        raise InvalidValueError(
            f"expected one of {listed}; found {_brief(value)}.{did_you_mean(value, options)}"
        )
    return value


def _brief(value: object) -> str:
    return shorten(repr(value), 40)
