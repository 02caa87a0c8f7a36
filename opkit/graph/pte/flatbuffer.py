"""Reading a flatbuffer that may be damaged.

A flatbuffer is a tree of tables. A table begins with the distance to its *vtable*, which says where
each field lies, or that it is absent. Numbers lie in the table itself. A string, a vector or
another table lies further on, and the field holds the distance to it.

The `flatbuffers` package for Python has no verifier, and takes every length on trust.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple


class Damaged(Exception):
    """The bytes contradict the format. The caller, who knows the file, words the error."""


class Flatbuffer:
    def __init__(self, data: memoryview) -> None:
        self.data = data
        # Many fields may point to one long vector. A sound file is read about once.
        self._allowance = 4 * len(data)

    @property
    def root(self) -> "Table":
        return Table(self, self.follow(0))

    def spend(self, nbytes: int) -> None:
        """Count bytes as read, which keeps the work linear in the size of the file."""
        self._allowance -= nbytes
        if self._allowance < 0:
            raise Damaged("its tables refer to the same data over and over")

    def number(self, code: str, start: int) -> Any:
        """`code` is its type, as the `struct` module writes that."""
        return struct.unpack(f"<{code}", part(self.data, start, struct.calcsize(f"<{code}")))[0]

    def follow(self, start: int) -> int:
        return start + int(self.number("I", start))


def part(data: memoryview, start: int, nbytes: int, what: str = "a field") -> memoryview:
    if start < 0 or start + nbytes > len(data):
        raise Damaged(f"{what} needs bytes {start:,} to {start + nbytes:,} of only {len(data):,}")
    return data[start : start + nbytes]


class Table(NamedTuple):
    """Fields go by their place in the schema. An absent one reads as 0, or as empty."""

    buffer: Flatbuffer
    start: int

    def _find(self, field: int) -> int | None:
        number = self.buffer.number
        vtable, entry = self.start - number("i", self.start), 4 + 2 * field
        offset = number("H", vtable + entry) if entry < number("H", vtable) else 0
        return self.start + offset if offset else None

    def _vector(self, field: int, itemsize: int) -> tuple[int, memoryview]:
        if (found := self._find(field)) is None:
            return 0, self.buffer.data[:0]
        start = self.buffer.follow(found)
        nbytes = self.buffer.number("I", start) * itemsize
        items = part(self.buffer.data, start + 4, nbytes, "a vector")
        self.buffer.spend(nbytes)
        return start + 4, items

    def number(self, field: int, code: str) -> Any:
        if (found := self._find(field)) is None:
            return {"d": 0.0, "?": False}.get(code, 0)
        return self.buffer.number(code, found)

    def numbers(self, field: int, code: str) -> tuple[Any, ...]:
        _, items = self._vector(field, struct.calcsize(f"<{code}"))
        return tuple(item for (item,) in struct.iter_unpack(f"<{code}", items))

    def raw(self, field: int) -> memoryview:
        return self._vector(field, 1)[1]

    def text(self, field: int) -> str:
        try:
            return str(self.raw(field), "utf-8")
        except UnicodeDecodeError:
            raise Damaged("a name is not UTF-8 text") from None

    def table(self, field: int) -> "Table | None":
        found = self._find(field)
        return None if found is None else Table(self.buffer, self.buffer.follow(found))

    def tables(self, field: int) -> Iterator["Table"]:
        start, items = self._vector(field, 4)
        for place in range(start, start + len(items), 4):
            yield Table(self.buffer, self.buffer.follow(place))

    def union(self, field: int) -> tuple[int, "Table"]:
        """A union takes two fields: which of its types it holds, from 1 on, and that table."""
        if (table := self.table(field + 1)) is None:
            raise Damaged("a value or an instruction is empty")
        return self.number(field, "B"), table
