"""Tick labels as plain numbers. Pictures read no mathtext, which is what log axes write."""

from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import Formatter, LogFormatterMathtext, LogitFormatter


class _Plain(Formatter):
    """It labels the ticks that `chooser` would."""

    def __init__(self, chooser: Formatter) -> None:
        self._chooser = chooser

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:.8g}" if self._chooser(x, pos) else ""

    def set_locs(self, locs: list[float]) -> None:
        self._chooser.set_locs(locs)


def make_ticks_plain(figure: Figure) -> None:
    """Replace each formatter in the figure that writes mathtext."""
    for axis in figure.findobj(Axis):
        for ticker in (axis.major, axis.minor):
            if isinstance(ticker.formatter, LogFormatterMathtext | LogitFormatter):
                ticker.formatter = _Plain(ticker.formatter)
