"""A figure's labels as plain text. Pictures read no mathtext, which is what log axes write."""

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

from opkit.viz.text import printable


class _Plain(Formatter):
    """It labels the ticks that `chooser` would."""

    def __init__(self, chooser: Formatter) -> None:
        self._chooser = chooser

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:.8g}" if self._chooser(x, pos) else ""

    def set_locs(self, locs: list[float]) -> None:
        self._chooser.set_locs(locs)


class _Printable(_Plain):
    """It gives the names that `chooser` would. Ticks get their text only as they are drawn."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return printable(str(self._chooser(x, pos)))

    def get_offset(self) -> str:
        return printable(self._chooser.get_offset())


def make_labels_plain(figure: Figure) -> None:
    """Replace each formatter that writes mathtext, and each character that cannot be drawn."""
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
