"""What every printed report needs: names that are safe to show, columns, and lists cut short."""

from collections.abc import Container, Sequence


def printable(line: str) -> str:
    """A name in a model may hold anything, and a terminal would obey control characters."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in line)


def aligned(
    rows: Sequence[Sequence[str]], *, widest: int | None = None, right: Container[int] = ()
) -> list[str]:
    """A line for each row of a table. The columns numbered in `right` are aligned to the right.

    A cell that is longer than `widest` pushes only the rest of its own row aside.
    """
    widths = [max(len(cell[:widest]) for cell in column) for column in zip(*rows, strict=True)]

    def padded(cell: str, place: int) -> str:
        return cell.rjust(widths[place]) if place in right else cell.ljust(widths[place])

    return ["  ".join(map(padded, row, range(len(row)))).rstrip() for row in rows]


def listed(items: Sequence[str], most: int | None) -> str:
    """Such as "a, b and 3 more"."""
    more = len(items) - len(items[:most])
    return ", ".join(items[:most]) + f" and {more:,} more" * bool(more)


def first_lines(lines: Sequence[str], most: int | None, remark: str = "") -> list[str]:
    """At most `most` lines, and then one that counts the others."""
    return [*lines[:most], *more_line(len(lines) - len(lines[:most]), remark)]


def more_line(count: int, remark: str = "") -> list[str]:
    """The line that stands for `count` others, if there are any."""
    return [f"... and {count:,} more{remark}"] if count > 0 else []
