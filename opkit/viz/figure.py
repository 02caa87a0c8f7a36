"""Rendering a picture with matplotlib. This module is slow to import, so it loads on first use."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import matplotlib.style
from matplotlib.axis import Axis
from matplotlib.category import StrCategoryFormatter
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import (
    FixedFormatter,
    Formatter,
    FuncFormatter,
    LogFormatterMathtext,
    LogitFormatter,
)
from PIL import Image

from opkit.core.locks import awaited_lock
from opkit.viz import style
from opkit.viz.style import printable

_MOST_PIXELS = 4000  # along one side
_painting = awaited_lock()  # matplotlib's style is global, and explorers paint from a thread


@contextmanager
def painted(paint: Callable[[Figure], object]) -> Iterator[Figure]:
    """A new figure that `paint` has drawn on. The shared style is in force inside the block."""
    with _painting, matplotlib.style.context(["default", style.RC]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the text form has it
        # Not through pyplot, which would keep the figure alive and show it a second time.
        figure = Figure(figsize=(6.4, 3.6), layout="constrained")
        paint(figure)
        _make_labels_plain(figure)
        yield figure


def render(paint: Callable[[Figure], object], kind: str) -> bytes:
    """The "png", "svg" or "pdf" file of what `paint` draws."""
    file = io.BytesIO()
    with painted(paint) as figure:
        dpi = min(style.DPI, _MOST_PIXELS / max(figure.get_size_inches()))
        figure.savefig(file, format=kind, dpi=dpi if kind == "png" else "figure")
    return _with_palette(file) if kind == "png" else file.getvalue()


def _with_palette(png: io.BytesIO) -> bytes:
    """A PNG of 256 colours is smaller, and a notebook holds many."""
    small = io.BytesIO()
    with Image.open(png) as image:
        image.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(small, "png")
    return small.getvalue()


class _Plain(Formatter):
    """Labels the same ticks as `chooser`, but with plain numbers."""

    def __init__(self, chooser: Formatter) -> None:
        self._chooser = chooser

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:.8g}" if self._chooser(x, pos) else ""

    def set_locs(self, locs: list[float]) -> None:
        self._chooser.set_locs(locs)


class _Printable(_Plain):
    """Escapes the labels of `chooser`, which gives ticks their text only as they are drawn."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return printable(str(self._chooser(x, pos)))

    def get_offset(self) -> str:
        return printable(self._chooser.get_offset())


def _make_labels_plain(figure: Figure) -> None:
    """Mathtext is off, so replace the formatters that write it, and escape what has no glyph."""
    for axis in figure.findobj(Axis):
        for ticker in (axis.major, axis.minor):
            if isinstance(ticker.formatter, LogFormatterMathtext | LogitFormatter):
                ticker.formatter = _Plain(ticker.formatter)
            elif isinstance(
                ticker.formatter, FixedFormatter | FuncFormatter | StrCategoryFormatter
            ):
                ticker.formatter = _Printable(ticker.formatter)
    for text in figure.findobj(Text):
        text.set_text(printable(text.get_text()))
