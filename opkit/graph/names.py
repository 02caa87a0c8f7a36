"""Names for what was given none."""

import keyword
import re
from collections.abc import Container


def unused(wanted: str, taken: Container[str], number: int = 1) -> str:
    """`wanted`, or if that is taken, `wanted` with the first free number from `number` on."""
    name = wanted
    while name in taken:
        name, number = f"{wanted}_{number}", number + 1
    return name


def identifier(text: str) -> str:
    """`text` made fit to be a variable in a Python expression, as a symbol's name must be."""
    name = re.sub(r"\W+", "_", text, flags=re.ASCII)
    is_reserved = keyword.iskeyword(name) or name in ("min", "max")
    return name if name.isidentifier() and not is_reserved else f"_{name}"
