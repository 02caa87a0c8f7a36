"""Deciding a claim about one length by trying sizes, which is a proof if the claim repeats.

Sums, divisions by numbers, `min` and `max` all become regular from some size on: going one period
further always adds the same amount. A comparison of such expressions is then periodic, so its truth
up to the end of the first period settles it for all sizes.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from opkit.core.symbolic import terms as t
from opkit.core.symbolic.expr import (
    And,
    Expr,
    FloorDiv,
    Max,
    Min,
    Mul,
    NonNegative,
    NonZero,
    Number,
    Or,
    Pow,
    Stretch,
    Symbol,
    Zero,
)
from opkit.core.symbolic.facts import Range

_MOST_TRIED = 1100  # sizes
_MOST_LISTED = 2  # remainders, or exceptions to a rule


class Cycle(NamedTuple):
    """For each `n >= start`, the values at n, n + period, n + 2*period ... are evenly spaced."""

    start: int
    period: int


class _Irregular(Exception):
    """It multiplies or divides by the length, or its cycle is too long to try."""


def _at(expr: Expr, size: int) -> int:
    return int(t.evaluated(expr, {each.name: size for each in t.symbols(expr)}))


def _common(*cycles: Cycle) -> Cycle:
    found = Cycle(max(c.start for c in cycles), math.lcm(*(c.period for c in cycles)))
    if sum(found) > _MOST_TRIED:
        raise _Irregular
    return found


def _cycle(expr: Expr) -> Cycle:
    if isinstance(expr, Number | Symbol):
        return Cycle(0, 1)
    if isinstance(expr, Pow) or (
        isinstance(expr, Mul) and sum(not isinstance(part, Number) for part in expr.args) > 1
    ):
        raise _Irregular
    inner = _common(*map(_cycle, expr.args))
    if isinstance(expr, FloorDiv):
        if not isinstance(expr.args[1], Number):
            raise _Irregular
        return _common(Cycle(inner.start, inner.period * abs(expr.args[1].value)))
    if isinstance(expr, Min | Max):
        gaps = (t.minus(a, b) for a in expr.args for b in expr.args)
        return _common(*(_of_sign(gap, inner) for gap in gaps))
    if isinstance(expr, Stretch):
        return _common(*(_of_sign(t.minus(part, 1), inner) for part in expr.args))
    if isinstance(expr, Zero | NonZero | NonNegative):
        return _common(_of_sign(expr.args[0], inner))
    return inner


def _of_sign(expr: Expr, cycle: Cycle) -> Cycle:
    """A cycle from whose start on the sign of `expr` repeats."""
    start, period = cycle
    for size in range(cycle.start, cycle.start + period):
        value = _at(expr, size)
        step = _at(expr, size + period) - value
        if step and value * step <= 0:  # it has yet to pass 0
            start = max(start, size + period * (abs(value) // abs(step)) + 1)
    return Cycle(start, period)


def _table(claim: Expr, low: int) -> tuple[Cycle, dict[int, bool]]:
    """Its truth from `low` to the end of a period that lies wholly in its cycle."""
    cycle = _cycle(claim)
    cycle = _common(cycle._replace(start=max(cycle.start, low)))
    return cycle, {size: bool(_at(claim, size)) for size in range(low, sum(cycle))}


def implies(premise: Expr, claim: Expr, limits: Range) -> bool:
    """Whether that can be proved for each size in `limits`. Both are about the same one length."""
    try:
        cycle = _common(_cycle(premise), _cycle(claim))
    except _Irregular:
        return False
    low, high = limits
    sizes = range(low, min(max(cycle.start, low) + cycle.period, high + 1))
    return all(_at(claim, size) for size in sizes if _at(premise, size))


def with_remainders(claim: Expr, low: int) -> Expr:
    """A claim about one length as `n % 8 == 0`, `n == 1 or n % 4 <= 1` and the like, or as it is.

    The two agree at all sizes from `low` on.
    """
    (n,) = t.symbols(claim)
    try:
        cycle, truths = _table(claim, low)
    except _Irregular:
        return claim
    tail = {size % cycle.period: truths[size] for size in range(cycle.start, sum(cycle))}
    period = next(p for p in range(1, len(tail) + 1) if _has_period(tail, p))
    remainders = [r for r in range(period) if tail[r]]
    if period == 1 or (rule := _one_of(n, period, remainders)) is None:
        return claim
    missing = [size for size, holds in truths.items() if tail[size % period] and not holds]
    least = max(missing, default=-1) + 1
    if missing:
        least += min((r - least) % period for r in remainders)
        rule = And(NonNegative(t.minus(n, least)), rule)
    extra = [s for s, holds in truths.items() if holds and (s < least or not tail[s % period])]
    if len(extra) > 1 and all(truths[size] for size in range(low, extra[-1])):
        return Or(NonNegative(t.minus(extra[-1], n)), rule)
    if len(extra) > _MOST_LISTED:
        return claim
    return Or(*(Zero(t.minus(n, size)) for size in extra), rule) if extra else rule


def _has_period(tail: dict[int, bool], period: int) -> bool:
    return len(tail) % period == 0 and all(tail[r] == tail[r % period] for r in tail)


def _one_of(n: Expr, period: int, remainders: list[int]) -> Expr | None:
    """`n % period in remainders`, if there is a short way to say so."""
    left = t.plus(n, FloorDiv(n, t.number(period)), -period)
    return next(_spellings(left, period, remainders), None)


def _spellings(left: Expr, period: int, remainders: list[int]) -> Iterator[Expr]:
    first, last, count = remainders[0], remainders[-1], len(remainders)
    if count == 1:
        yield Zero(t.minus(left, first))
    if count == period - 1:
        yield NonZero(t.minus(left, sum(range(period)) - sum(remainders)))
    if last - first == count - 1:
        ends = [NonNegative(t.minus(left, first))] * (first > 0)
        ends += [NonNegative(t.minus(last, left))] * (last < period - 1)
        yield And(*ends) if ends[1:] else ends[0]
    others = sorted(set(range(period)) - set(remainders))
    if others[-1] - others[0] == len(others) - 1:
        below = t.minus(left, 0) if others[0] == 1 else t.minus(others[0] - 1, left)
        above = NonNegative(t.minus(left, others[-1] + 1))
        yield Or((Zero if others[0] == 1 else NonNegative)(below), above)
    if count <= _MOST_LISTED:
        yield Or(*(Zero(t.minus(left, each)) for each in remainders))
