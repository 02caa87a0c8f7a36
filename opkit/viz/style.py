"""The colours and the font that all pictures share, and the characters that they can show.

A picture has its own light background, so it is legible under a dark theme. The colours are Okabe
and Ito's, and none carries a meaning alone: a word, a number or a hatching says it too.
"""

import re
from typing import Any

PAPER = "#ffffff"
INK = "#1c2430"
MUTED = "#667080"  # secondary text
RULE = "#c3c9d2"  # outlines and faint lines
PANEL = "#f1f3f6"  # the fill of what is present but idle

BLUE = "#0072b2"  # what was chosen, or ran
ORANGE = "#c85200"  # what needs attention
PALE_BLUE = "#cfe6f7"
PALE_ORANGE = "#fde0b8"

# For telling groups apart: strong for lines, pale for a fill under text.
COLOURS = (BLUE, "#e69f00", "#009e73", "#cc79a7", "#8c8400", "#56b4e9", ORANGE, "#6b7280")
FILLS = ("#b3d7f0", "#fbd690", "#b0e3d3", "#efc9de", "#f7f3b0", "#e2f3fc", "#f3bb9a", "#d5d8dd")

FONT = "DejaVu Sans Mono"  # matplotlib ships it, and the width of a text follows from its length
FONT_SIZE = 9.0  # in points, as are all distances in a picture
CHARACTER = 0.602  # the width of a character, in font sizes
LINE = 1.35  # the height of a line, in font sizes
DPI = 160

RC: dict[Any, Any] = {  # matplotlib's rcParams
    "font.family": FONT,
    "font.size": FONT_SIZE,
    "text.parse_math": False,  # a name with two $ in it is still a name
    "text.hinting": "no_hinting",  # hinting would round each character's width
    "text.color": INK,
    "figure.facecolor": PAPER,
    "axes.edgecolor": MUTED,
    "axes.labelcolor": INK,
    "axes.prop_cycle": f"cycler('color', {list(COLOURS)})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.color": RULE,
    "legend.frameon": False,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
}

# Control characters but for tab and newline; separators and marks that reorder a line;
# halves of surrogate pairs; and the two that XML forbids besides.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    r"""Escape what a font, XML or a terminal cannot take, as Python would: for example, \x01."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
