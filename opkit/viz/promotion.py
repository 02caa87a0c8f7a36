"""The picture of promotion: the dtype that each pair gives, and where NumPy gives another."""

import numpy as np

from opkit.core import dtypes
from opkit.core.dtypes import DType
from opkit.core.promotion import category, promote_types
from opkit.viz import style
from opkit.viz.canvas import Canvas
from opkit.viz.picture import Picture

_WIDTH, _HEIGHT = 50, 24
_SMALL, _TINY = 8.0, 6.5
_FILLS = (style.PAPER, style.PANEL, style.PALE_BLUE)  # by category
_KEY = (
    "White, grey and blue: the result's category is bool, integer or floating.\n"
    "Orange: NumPy gives another dtype, in brackets. It has no bfloat16 to compare.\n"
    "Bold: the result is neither operand's dtype."
)


def draw_promotion() -> Picture:
    """The dtype of `a + b` for every pair of tensors with dimensions, beside NumPy's."""
    canvas, lines, differences = Canvas(), [], []
    for row, a in enumerate(dtypes.REAL):
        canvas.text(-6, (row + 0.5) * _HEIGHT, a.name, align="right", size=_SMALL, bold=True)
        canvas.text((row + 0.5) * _WIDTH, -9, a.name, align="center", size=_SMALL, bold=True)
        lines.append(f"{a.name:>8} | " + " ".join(_column(a, b) for b in dtypes.REAL))
        for column, b in enumerate(dtypes.REAL):
            _cell(canvas, column * _WIDTH, row * _HEIGHT, a, b)
            if row < column and (theirs := _numpy_instead(a, b)):
                differences.append(f"{a} with {b}: NumPy gives {theirs}")
    canvas.text(0, canvas.bottom + 18, _KEY, size=_SMALL, colour=style.MUTED)
    heading = f"{'':8} | " + " ".join(f"{b.name:8}" for b in dtypes.REAL)
    return canvas.picture("\n".join(line.rstrip() for line in [heading, *lines, *differences]))


def _column(a: DType, b: DType) -> str:
    return f"{promote_types(a, b).name:8}"


def _numpy_instead(a: DType, b: DType) -> str:
    """NumPy's answer, where it has one of its own and that is not ours."""
    if dtypes.bfloat16 in (a, b) or np.promote_types(a, b) == promote_types(a, b):
        return ""
    return np.promote_types(a, b).name


def _cell(canvas: Canvas, x: float, y: float, a: DType, b: DType) -> None:
    result, theirs = promote_types(a, b), _numpy_instead(a, b)
    fill = style.PALE_ORANGE if theirs else _FILLS[category(result)]
    canvas.box(x, y, _WIDTH, _HEIGHT, fill=fill)
    x, y = x + _WIDTH / 2, y + _HEIGHT / 2
    if theirs:
        canvas.text(x, y + 5.5, f"({theirs})", align="center", size=_TINY)
        y -= 4.5
    canvas.text(x, y, result.name, align="center", size=_SMALL, bold=result not in (a, b))
