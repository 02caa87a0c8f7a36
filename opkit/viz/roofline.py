"""The roofline: how fast a machine could run a kernel of each intensity, and how fast some ran."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from numbers import Real
from typing import TYPE_CHECKING

from opkit.core.errors import ArgumentError, InvalidValueError
from opkit.viz import style
from opkit.viz.canvas import shorten
from opkit.viz.picture import Picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_Rows = dict[str, tuple[float, ...]]
_MOST_ROOFS, _MOST_KERNELS = 4, 12
_DASHES = ("-", "--", ":", "-.")
_MARKERS = "os^DvP*X<>ph"
_LONGEST_NAME = 32


def draw_roofline(
    roofs: Mapping[str, Sequence[float]],
    kernels: Mapping[str, Sequence[float]] | None = None,
) -> Picture:
    """Each roof is (bytes a second, flops a second), and each kernel (flops, bytes, seconds).

    The text holds only what was counted and nothing that was timed, so it is the same everywhere.
    """
    limits = _checked("roofs", roofs, ("bytes a second", "flops a second"), _MOST_ROOFS)
    given = {} if kernels is None else kernels
    points = _checked("kernels", given, ("flops", "bytes", "seconds"), _MOST_KERNELS)
    if not limits:
        raise InvalidValueError("'roofs' is empty. Pass {'mine': course.measure_roofs()}.")
    lines = [f"roofline for {' and '.join(limits)}; the speeds are in the image"]
    lines += [
        f"{name}: {flops / size:.3g} flops a byte" for name, (flops, size, _) in points.items()
    ]
    return Picture("\n".join(lines), lambda figure: _paint(figure, limits, points))


def _checked(what: str, rows: object, fields: tuple[str, ...], most: int) -> _Rows:
    form = f"({', '.join(fields)})"
    if not isinstance(rows, Mapping):
        raise ArgumentError(
            f"'{what}' must be a dict from names to {form}, found {type(rows).__name__}."
        )
    if len(rows) > most:
        raise InvalidValueError(f"a roofline shows {most} {what} at most, found {len(rows)}.")
    for name, row in rows.items():
        is_row = isinstance(row, Sequence) and len(row) == len(fields)
        if not (is_row and all(isinstance(number, Real) for number in row)):
            raise ArgumentError(f"{what}[{name!r}] must be {form}, found {shorten(repr(row), 60)}.")
        for field, number in zip(fields, row, strict=True):
            if not 1e-30 < number < 1e30:
                raise InvalidValueError(
                    f"{what}[{name!r}]: {field} must be from 1e-30 to 1e30, found {number}.\n"
                    "The axes are logarithmic, so 0 has no place on them."
                )
    return {str(name): tuple(map(float, row)) for name, row in rows.items()}


def _paint(figure: "Figure", roofs: _Rows, kernels: _Rows) -> None:
    figure.set_size_inches(7.6, 4.0)
    axes = figure.add_subplot(xscale="log", yscale="log")
    spots = [(flops / size, flops / seconds / 1e9) for flops, size, seconds in kernels.values()]
    across = [x for x, _ in spots] + [peak / bandwidth for bandwidth, peak in roofs.values()]
    left, right = min(0.1, min(across) / 1.5), max(100, max(across) * 2)
    heights = [y for _, y in spots]
    for (name, (bandwidth, peak)), dashes in zip(roofs.items(), _DASHES, strict=False):
        line = [left * bandwidth / 1e9, peak / 1e9, peak / 1e9]
        label = f"{shorten(name, _LONGEST_NAME)}\n{bandwidth / 1e9:.0f} GB/s, {line[1]:.0f} GFLOP/s"
        axes.plot([left, peak / bandwidth, right], line, dashes, color=style.INK, label=label)
        heights += line
    for name, spot, marker, fill in zip(kernels, spots, _MARKERS, cycle(style.COLOURS)):
        label = shorten(name, _LONGEST_NAME)
        axes.plot(*spot, marker, ms=7, mfc=fill, mec=style.INK, mew=0.6, label=label)
    axes.set(xlim=(left, right), ylim=(min(heights) / 1.5, max(heights) * 2))
    axes.set(xlabel="intensity, flops a byte", ylabel="speed, GFLOP/s")
    axes.grid(lw=0.4)
    bandwidth, peak = map(max, zip(*roofs.values(), strict=True))
    _name_the_limits(axes, bandwidth, peak, left)
    labels = [str(line.get_label()) for line in axes.lines]  # by itself it skips "_name"
    figure.legend(axes.lines, labels, loc="outside right upper", fontsize=8, labelspacing=0.8)


def _name_the_limits(axes: "Axes", bandwidth: float, peak: float, left: float) -> None:
    ridge = peak / bandwidth
    middle = math.sqrt(left * ridge) * 1.6
    for text, x, shift, side in (
        ("memory-bound", middle, (-6, 6), "right"),
        ("compute-bound", ridge, (8, 5), "left"),
    ):
        place = x, min(x * bandwidth, peak) / 1e9
        axes.annotate(
            text, place, shift, textcoords="offset points", ha=side, color=style.MUTED, fontsize=8
        )
