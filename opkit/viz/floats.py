"""The picture of one number in several floating dtypes: its bits, and what is left of it."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from opkit.core.dtypes import FLOATS, DType, as_dtype, cast, names
from opkit.core.errors import ArgumentError, DTypeError, InvalidValueError
from opkit.viz import style
from opkit.viz.canvas import Canvas
from opkit.viz.picture import Picture

_BIT, _HEIGHT, _ROW, _SMALL = 13, 16, 46, 8.0
_FIELDS = {"sign": style.PANEL, "exponent": style.PALE_ORANGE, "fraction": style.PALE_BLUE}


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
        canvas.text(-60, y + _HEIGHT / 2, dtype.name)
        starts = (0, point - len(fields[1]) * _BIT, point + 4)
        for bits, start, fill in zip(fields, starts, _FIELDS.values(), strict=True):
            for place, bit in enumerate(bits):
                canvas.box(start + place * _BIT, y, _BIT, _HEIGHT, fill=fill)
                canvas.text(start + (place + 0.5) * _BIT, y + _HEIGHT / 2, bit, align="center")
        canvas.text(0, y + _HEIGHT + 10, facts, size=_SMALL)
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
