"""Users' text in pictures. What a font, XML or a terminal cannot take is shown as its escape."""

import re

# Control characters but for tab and newline; separators and marks that reorder a line;
# halves of surrogate pairs; and the two that XML forbids besides.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    r"""`text`, with each such character spelt as Python would, for example as \x01."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
