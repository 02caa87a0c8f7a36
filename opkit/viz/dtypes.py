"""Pictures of dtypes: a number's bits in each floating dtype, and the table of promotion."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from opkit.core.dtypes import FLOATS, REAL, DType, as_dtype, bfloat16, cast, names
from opkit.core.errors import ArgumentError, DTypeError, InvalidValueError
from opkit.core.promotion import category, promote_types
from opkit.viz import style
from opkit.viz.canvas import Canvas
from opkit.viz.picture import Picture

_BIT, _BIT_HEIGHT, _ROW = 13, 16, 46
_FIELDS = {"sign": style.PANEL, "exponent": style.PALE_ORANGE, "fraction": style.PALE_BLUE}

_CELL_WIDTH, _CELL_HEIGHT = 50, 24
_SMALL, _TINY = 8.0, 6.5
_FILLS = (style.PAPER, style.PANEL, style.PALE_BLUE)  # by category
_LEGEND = (
    "White, grey and blue: the result's category is bool, integer or floating.\n"
    "Orange: NumPy gives another dtype, in brackets. It has no bfloat16 to compare.\n"
    "Bold: the result is neither operand's dtype."
)


def draw_floats(
    value: float, dtypes: Sequence[object] = ("float32", "bfloat16", "float16")
) -> Picture:
    """The sign, exponent and fraction bits of `value` in each dtype, and the number they hold."""
    number, chosen = _number(value), _floats(dtypes)
    canvas, lines = Canvas(), [f"{number!r}, as sign, exponent and fraction"]
    widest = max(ml_dtypes.finfo(dtype).nexp for dtype in chosen)
    point = (widest + 2) * _BIT  # the fractions start here, so that like bits line up
    for name, x in zip(_FIELDS, (-6, 2 * _BIT, point + 4), strict=True):
        canvas.text(x, -10, name, size=_SMALL, colour=style.MUTED)
    canvas.text(-60, -30, repr(number), bold=True)
    for row, dtype in enumerate(chosen):
        fields, facts = _stored(number, dtype)
        y = row * _ROW
        canvas.text(-60, y + _BIT_HEIGHT / 2, dtype.name)
        starts = (0, point - len(fields[1]) * _BIT, point + 4)
        for bits, start, fill in zip(fields, starts, _FIELDS.values(), strict=True):
            for place, bit in enumerate(bits):
                canvas.box(start + place * _BIT, y, _BIT, _BIT_HEIGHT, fill=fill)
                canvas.text(start + (place + 0.5) * _BIT, y + _BIT_HEIGHT / 2, bit, align="center")
        canvas.text(0, y + _BIT_HEIGHT + 10, facts, size=_SMALL)
        lines.append(f"{dtype.name:8} {' '.join(fields)}: {facts}")
    return canvas.picture("\n".join(lines))


def _number(value: object) -> float:
    if not isinstance(value, int | float | np.integer | np.floating):
        raise ArgumentError(f"'value' must be a number, found {type(value).__name__}.")
    try:
        return float(value)
    except OverflowError:
        raise InvalidValueError("'value' is an int that not even float64 can hold.") from None


def _floats(dtypes: object) -> list[DType]:
    if not isinstance(dtypes, list | tuple) or not dtypes:
        raise ArgumentError("'dtypes' must be a list of one or more, such as ['float16'].")
    chosen = [as_dtype(dtype) for dtype in dtypes]
    for dtype in chosen:
        if dtype not in FLOATS:
            raise DTypeError(f"each of 'dtypes' must be {names(FLOATS)}, found {dtype}.")
    return chosen


@np.errstate(all="ignore")  # overflow is one of the things to show
def _stored(number: float, dtype: DType) -> tuple[tuple[str, str, str], str]:
    """The three fields, and what they amount to."""
    limits, stored = ml_dtypes.finfo(dtype), cast(np.array(number), dtype)
    bits = format(stored.view(f"uint{limits.bits}").item(), f"0{limits.bits}b")
    fields = bits[0], bits[1 : 1 + limits.nexp], bits[1 + limits.nexp :]
    facts = f"holds {float(stored):.{17 if limits.bits == 64 else 10}g}"
    if np.isfinite(float(stored)):
        # Below the smallest normal number the exponent field is 0, and the steps shrink no more.
        power = max(int(fields[1], 2), 1) + limits.minexp - 1
        facts += f", in steps of {2.0 ** (power - limits.nmant):.3g}"
    return fields, f"{facts}; the largest is {float(limits.max):.5g}"


def draw_promotion() -> Picture:
    """The dtype of `a + b` for every pair of tensors with dimensions, beside NumPy's."""
    canvas, lines, differences = Canvas(), [], []
    for row, a in enumerate(REAL):
        canvas.text(-6, (row + 0.5) * _CELL_HEIGHT, a.name, align="right", size=_SMALL, bold=True)
        canvas.text((row + 0.5) * _CELL_WIDTH, -9, a.name, align="center", size=_SMALL, bold=True)
        lines.append(f"{a.name:>8} | " + " ".join(_column(a, b) for b in REAL))
        for column, b in enumerate(REAL):
            _cell(canvas, column * _CELL_WIDTH, row * _CELL_HEIGHT, a, b)
            if row < column and (theirs := _numpy_instead(a, b)):
                differences.append(f"{a} with {b}: NumPy gives {theirs}")
    canvas.text(0, canvas.bottom + 18, _LEGEND, size=_SMALL, colour=style.MUTED)
    heading = f"{'':8} | " + " ".join(f"{b.name:8}" for b in REAL)
    return canvas.picture("\n".join(line.rstrip() for line in [heading, *lines, *differences]))


def _column(a: DType, b: DType) -> str:
    return f"{promote_types(a, b).name:8}"


def _numpy_instead(a: DType, b: DType) -> str:
    """NumPy's answer, where it has one of its own and that is not ours."""
    if bfloat16 in (a, b) or np.promote_types(a, b) == promote_types(a, b):
        return ""
    return np.promote_types(a, b).name


def _cell(canvas: Canvas, x: float, y: float, a: DType, b: DType) -> None:
    result, theirs = promote_types(a, b), _numpy_instead(a, b)
    fill = style.PALE_ORANGE if theirs else _FILLS[category(result)]
    canvas.box(x, y, _CELL_WIDTH, _CELL_HEIGHT, fill=fill)
    x, y = x + _CELL_WIDTH / 2, y + _CELL_HEIGHT / 2
    if theirs:
        canvas.text(x, y + 5.5, f"({theirs})", align="center", size=_TINY)
        y -= 4.5
    canvas.text(x, y, result.name, align="center", size=_SMALL, bold=result not in (a, b))
