"""A launch's counts added up, and the table that sets several launches side by side."""

from collections.abc import Sequence
from typing import NamedTuple


class Totals(NamedTuple):
    """The counts of a whole launch, for its source as written and with no caches."""

    flops: int  # each +, -, * and / of floats, with 2 for a fused multiply-add
    tensor_core_flops: int  # the part of `flops` that wmma and mma.sync do
    global_requests: int
    global_bytes: int  # 32 for each sector of each request
    shared_requests: int
    shared_turns: int
    active_lanes: float  # in a request, on average
    atomics: int  # one for each lane that makes one
    busiest_address: int  # the most atomics that any one address gets

    @property
    def flops_per_byte(self) -> float:
        """Over `global_bytes`. It is infinite for arithmetic that touches no global memory."""
        if self.global_bytes:
            return self.flops / self.global_bytes
        return float("inf") if self.flops else 0.0

    def __repr__(self) -> str:
        return _table([self], [])


class Comparison(NamedTuple):
    """What `Profile.beside` gives. It prints with a column for each launch."""

    names: tuple[str, ...]
    totals: tuple[Totals, ...]

    def __repr__(self) -> str:
        return _table(self.totals, [["", *self.names]])


_LABELS = {
    "flops": "FLOPs",
    "tensor_core_flops": "  on tensor cores",
    "global_requests": "global requests",
    "global_bytes": "global bytes",
    "flops_per_byte": "FLOPs per byte",
    "shared_requests": "shared requests",
    "shared_turns": "shared turns",
    "active_lanes": "active lanes",
    "atomics": "atomics",
    "busiest_address": "  on the busiest address",
}
_ONLY_IF_ANY = ("tensor_core_flops", "atomics", "busiest_address")


def _table(columns: Sequence[Totals], heading: list[list[str]]) -> str:
    rows = list(heading)
    for field, label in _LABELS.items():
        values = [getattr(column, field) for column in columns]
        if any(values) or field not in _ONLY_IF_ANY:
            rows.append([label, *(f"{v:,}" if isinstance(v, int) else f"{v:,.2f}" for v in values)])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in rows
    )
