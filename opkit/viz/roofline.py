"""The roofline: how fast a machine could run a kernel of each intensity, and how fast some ran."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from numbers import Real
from typing import TYPE_CHECKING

from opkit.backends.cpu.speed import measure_roofs
from opkit.core.errors import ArgumentError, CompileError, InvalidValueError
from opkit.graph.profiling.results import Profile, Row, Total
from opkit.viz import style
from opkit.viz.canvas import shorten
from opkit.viz.picture import Picture, draw

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_Rows = dict[str, tuple[float, ...]]
_Spot = tuple[float, float]  # flops a byte, and GFLOP/s
_MOST_ROOFS, _MOST_KERNELS, _MOST_OPERATORS = 4, 12, 8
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


@draw.register(Profile)
def _profile(profile: Profile, /, *, roofs: Mapping[str, Sequence[float]] | None = None) -> Picture:
    """The costliest kinds of operator that do arithmetic, and a dot for each of their nodes.

    Unless `roofs` are given, this machine's are measured, which takes a second and a C++ compiler.
    """
    if profile.kind == "counts":
        raise InvalidValueError("a roofline needs times.\nGive graph.profile some inputs.")
    fields = ("bytes a second", "flops a second")
    limits = None if roofs is None else _checked("roofs", roofs, fields, _MOST_ROOFS)
    placed = [each for each in profile.operators if each.flops and each.nbytes]
    shown, whole = placed[:_MOST_OPERATORS], profile.seconds or 1
    # In running order and without the shares, so that the text is the same in every run.
    first = {row.op: None for row in profile}
    intensities = {each.op: _spot(each)[0] for each in placed}
    lines = ["roofline of a profile; the speeds are in the image"]
    lines += [f"{op}: {intensities[op]:.3g} flops a byte" for op in first if op in intensities]

    def paint(figure: "Figure") -> None:
        labels = [f"{(t.seconds or 0) / whole:.0%} {t.op}" for t in shown]
        points = {label: _counted(each) for label, each in zip(labels, shown, strict=True)}
        dots = [[_spot(r) for r in profile if r.op == t.op and r.flops and r.nbytes] for t in shown]
        _paint(figure, _measured() if limits is None else limits, points, dots)
        rest = 1 - sum(each.seconds or 0 for each in shown) / whole
        if rest > 0.005:
            title = f"{rest:.0%} of the time is in operators that are not shown"
            figure.axes[0].set_title(title, fontsize=9)

    return Picture("\n".join(lines), paint)


def _counted(item: Row | Total) -> tuple[float, ...]:
    return int(item.flops or 0), int(item.nbytes or 0), item.seconds or 0


def _spot(item: Row | Total) -> _Spot:
    return _placed(*_counted(item))


def _placed(flops: float, size: float, seconds: float) -> _Spot:
    return flops / size, flops / seconds / 1e9


def _measured() -> _Rows:
    """With no C++ compiler there is no roof, and the points stand alone."""
    try:
        return {"this machine": measure_roofs()}
    except CompileError:
        return {}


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


def _paint(
    figure: "Figure", roofs: _Rows, kernels: _Rows, dots: Sequence[Sequence[_Spot]] = ()
) -> None:
    """`dots` has, for each kernel, the parts that it is the sum of."""
    figure.set_size_inches(7.6, 4.0)
    axes = figure.add_subplot(xscale="log", yscale="log")
    spots = [_placed(*counts) for counts in kernels.values()]
    everything = [*spots, *(dot for group in dots for dot in group)]
    across = [x for x, _ in everything] + [peak / bandwidth for bandwidth, peak in roofs.values()]
    left, right = min(0.1, min(across, default=1) / 1.5), max(100, max(across, default=1) * 2)
    heights = [y for _, y in everything]
    for group, fill in zip(dots, cycle(style.COLOURS)):
        axes.scatter([x for x, _ in group], [y for _, y in group], s=9, color=fill, alpha=0.6, lw=0)
    for (name, (bandwidth, peak)), dashes in zip(roofs.items(), _DASHES, strict=False):
        line = [left * bandwidth / 1e9, peak / 1e9, peak / 1e9]
        label = f"{shorten(name, _LONGEST_NAME)}\n{bandwidth / 1e9:.0f} GB/s, {line[1]:.0f} GFLOP/s"
        axes.plot([left, peak / bandwidth, right], line, dashes, color=style.INK, label=label)
        heights += line
    for name, spot, marker, fill in zip(kernels, spots, _MARKERS, cycle(style.COLOURS)):
        label = shorten(name, _LONGEST_NAME)
        axes.plot(*spot, marker, ms=7, mfc=fill, mec=style.INK, mew=0.6, label=label)
    axes.set(xlim=(left, right), ylim=(min(heights, default=1) / 1.5, max(heights, default=1) * 2))
    axes.set(xlabel="intensity, flops a byte", ylabel="speed, GFLOP/s")
    axes.grid(lw=0.4)
    if roofs:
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
