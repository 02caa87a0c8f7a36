"""What `graph.compare` found: a row for each node, and the first fault as a graph of its own."""

import math
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from opkit.core.errors import GraphError
from opkit.core.text import printable
from opkit.graph.ir.graph import Graph

Verdict: TypeAlias = Literal["ok", "fault", "unmatched", "random", "not checked"]

_MOST_ROWS, _WIDEST_NAME = 12, 56
_LARGE_DRIFT = 0.1
_COUNTED: dict[Verdict, str] = {
    "ok": "ok",
    "fault": "faulty",
    "unmatched": "checked only through a later node",
    "random": "random",
    "not checked": "not checked",
}


class Check(NamedTuple):
    """`error` is on the reference's inputs, and `drift` in a plain run of the whole graph.

    Each is the norm of the difference over that of the reference's value, or inf for a stray NaN,
    a stray infinity or another shape. `why` describes a fault.
    """

    node: str
    op: str
    verdict: Verdict
    error: float | None = None
    drift: float | None = None
    why: str = ""


@dataclass(repr=False)
class Comparison:
    """`outputs` has each output's drift. `first_nan` names the first node or input that has a NaN.

    `reproducer` is the first faulty node as a graph that runs with no inputs given. Its outputs are
    the node's result and then the reference's.
    """

    rows: list[Check]
    first_nan: str | None
    outputs: dict[str, float]
    reproducer: Graph | None
    _against: str = "the reference"
    _lone_outputs: list[str] = field(default_factory=list)  # which one side alone has

    @property
    def faults(self) -> list[Check]:
        """The rows of all faulty nodes."""
        return [row for row in self.rows if row.verdict == "fault"]

    @property
    def first(self) -> str | None:
        """The first faulty node's name."""
        return next((row.node for row in self.faults), None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `reproducer` as an ONNX file, in which each input has its array as a default."""
        from opkit.graph.export import model, saving  # they load onnx

        if self.reproducer is None:
            raise GraphError("no node is faulty, so there is nothing to save.")
        proto, weights = model.build(self.reproducer, may_be_faulty=True)
        saving.save(proto, weights, Path(path), 1 << 30, self.reproducer)

    def to_dict(self) -> dict[str, object]:
        """As plain data. JSON has no infinity, so that is the string "inf"."""
        return {
            "first": self.first,
            "first_nan": self.first_nan,
            "outputs": {name: _plain(drift) for name, drift in self.outputs.items()},
            "unmatched_outputs": self._lone_outputs,
            "rows": [
                row._asdict() | {"error": _plain(row.error), "drift": _plain(row.drift)}
                for row in self.rows
            ],
        }

    def table(self, most: int | None = None) -> str:
        """The nodes that were checked. Past `most`, those around the first fault or the last."""
        rows = [row for row in self.rows if row.verdict != "unmatched"]
        most = len(rows) if most is None else most
        place = next((at for at, row in enumerate(rows) if row.verdict == "fault"), len(rows))
        start = max(0, min(place - most // 2, len(rows) - most))
        shown = rows[start : start + most]
        cells = [("node", "operator", "error", "drift", "verdict")]
        cells += [(r.node, r.op, _number(r.error), _number(r.drift), r.verdict) for r in shown]
        cells = [tuple(map(printable, row)) for row in cells]  # type: ignore[misc]
        names, ops = (min(max(len(row[i]) for row in cells), _WIDEST_NAME) for i in (0, 1))
        head, *lines = [f"{a:{names}}  {b:{ops}}  {c:>7}  {d:>7}  {e}" for a, b, c, d, e in cells]
        return "\n".join([head, *_more(start), *lines, *_more(len(rows) - start - len(shown))])

    def summary(self) -> str:
        """The verdict, and whatever limits it."""
        counts = Counter(row.verdict for row in self.rows)
        counted = [f"{counts[key]:,} {words}" for key, words in _COUNTED.items() if counts[key]]
        nodes = "1 node" if len(self.rows) == 1 else f"{len(self.rows):,} nodes"
        lines = [f"{nodes} against {self._against}: {', '.join(counted)}"]
        lines += [f"output {name!r} is on one side only" for name in self._lone_outputs]
        if self.first_nan is not None:
            lines.append(f"the first NaN is in {self.first_nan!r}")
        if faults := self.faults:
            node, op, *_, why = faults[0]
            lines += [f"the first faulty node is {node!r} ({op}):", *why.split("\n")]
        elif not counts["ok"]:
            lines.append("no node could be checked")
        else:
            name, drift = max(self.outputs.items(), key=lambda item: item[1], default=("", 0))
            is_large = drift > _LARGE_DRIFT and not counts["random"]
            but = f", but rounding adds up to {drift:.0%} in output {name!r}" if is_large else ""
            which = " that was checked" if counts["not checked"] else ""
            lines.append(f"no node{which} is faulty{but}")
            worst = max(self.rows, key=lambda row: row.error or 0)
            if is_large and worst.error:
                lines.append(f"the least exact node is {worst.node!r}, off by {worst.error:.0%}")
        return "\n".join(map(printable, lines))

    def __repr__(self) -> str:
        return f"{self.table(_MOST_ROWS)}\n\n{self.summary()}"


def _plain(number: float | None) -> float | str | None:
    return "inf" if number == math.inf else number


def _number(number: float | None) -> str:
    return "" if number is None else f"{number:.1e}" if number else "0"


def _more(count: int) -> list[str]:
    return [f"... {count:,} more"] if count else []
