"""A profile's rows, their sums, and their forms as text, as plain data and as a trace."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from opkit.core.dims import Dim, total, typical
from opkit.core.errors import InvalidValueError
from opkit.core.locks import cached_property
from opkit.core.text import aligned, more_line, printable
from opkit.graph.ir.modules import enclosing

_MOST_SHOWN = 10
_NUMBER = re.compile(r"[\d.,?]+ ?[a-zA-Z%]{0,2}")
_WIDEST = 56
_TITLES = {"run": "run one by one", "compiled": "compiled", "counts": "counted, and not run"}


class Row(NamedTuple):
    """The cost of one node, or of one step of a compiled graph."""

    node: str
    op: str
    seconds: float | None
    flops: Dim | None
    nbytes: Dim | None
    nodes: tuple[str, ...] = ()
    launches: tuple[str, ...] = ()
    module: str = ""


class Total(NamedTuple):
    """The cost of all the rows of one operator."""

    op: str
    rows: int
    seconds: float | None
    flops: Dim | None
    nbytes: Dim | None


@dataclass(repr=False)
class Profile:
    """What `graph.profile` found. Iterating gives its `rows`, in running order."""

    rows: list[Row]
    kind: Literal["run", "compiled", "counts"]
    notes: list[str] = field(default_factory=list)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, place: int) -> Row:
        return self.rows[place]

    @property
    def seconds(self) -> float | None:
        """The time of all rows, or None if nothing was run."""
        return None if self.kind == "counts" else sum(row.seconds or 0.0 for row in self.rows)

    @property
    def flops(self) -> Dim:
        """The FLOPs of all rows that have a count."""
        return total([row.flops for row in self.rows if row.flops is not None])

    @property
    def nbytes(self) -> Dim:
        """The bytes of all rows that have a count."""
        return total([row.nbytes for row in self.rows if row.nbytes is not None])

    @property
    def operators(self) -> list[Total]:
        """The sums for each kind of operator, the costliest first."""
        groups: dict[str, list[Row]] = defaultdict(list)
        for row in self.rows:
            groups[row.op].append(row)
        totals = [
            Total(
                op,
                len(rows),
                None if self.kind == "counts" else sum(row.seconds or 0.0 for row in rows),
                _sum(row.flops for row in rows),
                _sum(row.nbytes for row in rows),
            )
            for op, rows in groups.items()
        ]
        return sorted(totals, key=_cost, reverse=True)

    def to_dict(self) -> dict[str, object]:
        """As plain data. An expression is Python text, which `graph.at` takes."""
        whole = {"seconds": self.seconds, "flops": self.flops, "nbytes": self.nbytes}
        return {
            "kind": self.kind,
            "total": _plain(whole),
            "rows": [_plain(row._asdict()) for row in self.rows],
            "operators": [_plain(each._asdict()) for each in self.operators],
            "notes": list(self.notes),
        }

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the rows end to end in Chrome's trace format, which Perfetto opens."""
        if self.kind == "counts":
            raise InvalidValueError("a trace needs times.\nGive graph.profile some inputs.")
        trace = {"traceEvents": [*_events(self.rows, f"opkit, {_TITLES[self.kind]}")]}
        Path(path).write_text(json.dumps(trace), encoding="utf-8")

    def summary(self, most: int | None = None) -> str:
        """The totals, and tables of the `most` costliest operators and nodes."""
        unit = "step" if self.kind == "compiled" else "node"
        amounts = [f"{_amount(self.flops)}FLOPs", f"{_amount(self.nbytes)}B"]
        if self.seconds is not None:
            amounts.insert(0, _time(self.seconds))
        count = f"{len(self):,} {unit}{'s' * (len(self) != 1)}"
        lines = [f"{count}, {_TITLES[self.kind]}: {', '.join(amounts)}", *self.notes]
        costliest = sorted(self.rows, key=_cost, reverse=True)
        for heading, items in (
            (["operator", f"{unit}s"], [([t.op, f"{t.rows:,}"], t) for t in self.operators]),
            (["node", "operator"], [([_label(row), row.op], row) for row in costliest]),
        ):
            cells = [[*names, *self._cells(item)] for names, item in items[:most]]
            if cells:
                lines += ["", *_table([[*heading, *self._heading()], *cells])]
            lines += more_line(len(items) - len(cells))
        return "\n".join(map(printable, lines))

    def _heading(self) -> list[str]:
        timed = ["time", "share", "FLOPs", "bytes", "GFLOP/s", "GB/s"]
        return ["FLOPs", "bytes"] if self.kind == "counts" else timed

    def _cells(self, item: Row | Total) -> list[str]:
        counts = [_amount(item.flops).strip(), _amount(item.nbytes).strip()]
        if not item.seconds:
            return counts
        speeds = [f"{int(n or 0) / item.seconds / 1e9:.1f}" for n in (item.flops, item.nbytes)]
        return [_time(item.seconds), f"{item.seconds / self._whole:.1%}", *counts, *speeds]

    @cached_property
    def _whole(self) -> float:
        return self.seconds or 1.0

    def __repr__(self) -> str:
        return self.summary(_MOST_SHOWN)


def _sum(counts: Iterable[Dim | None]) -> Dim | None:
    found = [count for count in counts if count is not None]
    return total(found) if found else None


def _cost(item: Row | Total) -> tuple[float, int, int]:
    """Expressions are ranked by their size at large lengths."""
    flops, nbytes = (0 if n is None else typical(n) for n in (item.flops, item.nbytes))
    return item.seconds or 0, flops, nbytes


def _plain(fields: Mapping[str, object]) -> dict[str, object]:
    def plain(value: object) -> object:
        if isinstance(value, tuple):
            return list(value)
        return value if isinstance(value, int | float | None) else str(value)

    return {name: plain(value) for name, value in fields.items()}


def _events(rows: Sequence[Row], title: str) -> Iterator[dict[str, object]]:
    """A track of the rows, and another of the modules that they lie in, one inside the other."""
    nodes, modules = {"pid": 1, "tid": 1}, {"pid": 1, "tid": 2}
    yield {"ph": "M", "name": "process_name", **nodes, "args": {"name": title}}
    for track, name in ((nodes, "nodes"), (modules, "modules")):
        yield {"ph": "M", "name": "thread_name", **track, "args": {"name": name}}
    clock, before = 0, list[str]()  # in whole nanoseconds, so that rounding makes no overlaps
    for row in (*rows, None):
        now = enclosing(row.module) if row else []
        for phase, names in (("E", before[::-1]), ("B", now)):
            for name in (name for name in names if name not in now or name not in before):
                yield {"ph": phase, "name": name, "ts": clock / 1e3, **modules}
        if row:
            length = max(round((row.seconds or 0) * 1e9), 2)
            times, args = {"ts": clock / 1e3, "dur": (length - 1) / 1e3}, _plain(row._asdict())
            yield {"ph": "X", "name": row.node, "cat": row.op, **times, **nodes, "args": args}
            clock, before = clock + length, now


def _label(row: Row) -> str:
    """Names such as `linear_7` say little without their module."""
    name = row.node if row.module in row.node else f"{row.node} in {row.module}"
    return name + f" (+{len(row.nodes) - 1})" * (len(row.nodes) > 1)


def _amount(count: Dim | None) -> str:
    """Such as "1.25 G", to be followed by a unit."""
    if not isinstance(count, int):
        return "? " if count is None else f"{count} "
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{count / 1000**power:.4g} {' kMGTP'[power].strip()}"


def _time(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.1f} {unit}" if scale > 1 else f"{seconds:.2f} s"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Names go to the left of their column, and numbers to the right."""
    columns = enumerate(zip(*rows, strict=True))
    numbers = {place for place, column in columns if all(map(_NUMBER.fullmatch, column[1:]))}
    return aligned(rows, widest=_WIDEST, right=numbers)
