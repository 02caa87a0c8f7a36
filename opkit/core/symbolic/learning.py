"""Turning a condition into facts: a range, a symbol's replacement, or just that it holds."""

import itertools
from typing import Any

from opkit.core.symbolic import algebra, claims
from opkit.core.symbolic import terms as t
from opkit.core.symbolic.facts import Facts, Range, remembered
from opkit.core.symbolic.ranges import INF, bounds, overlap
from opkit.core.symbolic.terms import Expr

_DEEPEST = 2  # suppositions within suppositions; each level multiplies the work
_SAMPLES = (*range(20), *(3**power for power in range(3, 26)))
_MOST_PIECES = 5
_MOST_TRIED = 256


@remembered
def given(facts: Facts, claim: Any) -> Facts:
    """The facts where the claim holds too. Too deep in, just these facts, which is also right."""
    if facts.depth >= _DEEPEST or isinstance(claim, bool):
        return facts
    there = Facts(facts.inputs, facts)
    there.depth = facts.depth + 1
    assume(there, claim)
    return there


def assume(facts: Facts, claim: Any) -> None:
    """Learn a claim that is in its simplest form."""
    if isinstance(claim, t.And):
        for part in claim.args:
            assume(facts, algebra.simplified(facts, part))
    elif isinstance(claim, t.Or | t.NonZero):
        facts.learn("holds", claim)
    elif isinstance(claim, t.Claim):
        sign, core, offset = t.affine(claim.args[0])
        if isinstance(claim, t.NonNegative):
            _narrow(facts, core, (-offset, INF) if sign > 0 else (-INF, offset))
        elif not _replace_a_symbol(facts, claim.args[0]):
            _narrow(facts, core, (-offset, -offset))


def _narrow(facts: Facts, core: Expr, limits: Range) -> None:
    low, high = overlap(bounds(facts, core), limits)
    if low <= high:  # otherwise the case cannot arise, and nothing needs to be known about it
        facts.learn("range", core, (low, high))


def _replace_a_symbol(facts: Facts, expr: Expr) -> bool:
    """Solve `expr == 0` for a fresh symbol if it has one, and else for the last input's."""

    def lateness(symbol: Expr) -> tuple[Any, ...]:
        return facts.inputs.get(symbol.name, INF), len(symbol.name), symbol.name

    ordered = sorted(t.symbols(expr), key=lateness, reverse=True)
    for symbol in [each for each in ordered if each.name not in facts.inputs] or ordered:
        factor = t.terms(expr).get(symbol, 0)
        value = t.plus(symbol, expr, -factor)
        is_plain = symbol.name not in facts.inputs or all(
            n > 0 and not m.has(t.Atom) for m, n in t.terms(value).items()
        )
        if abs(factor) == 1 and symbol not in t.symbols(value) and is_plain:
            low, high = bounds(facts, symbol)
            facts.learn("equal", symbol, value)
            assume(facts, claims.nonnegative(facts, t.minus(value, low)))
            if high != INF:
                assume(facts, claims.nonnegative(facts, t.minus(high, value)))
            return True
    return False


@remembered
def solved(facts: Facts, claim: Any) -> Any:
    """A claim about one symbol as the ranges in which it holds, where those can be proved.

    Samples suggest where its truth changes, and the pieces in between are then proved one by one.
    """
    if isinstance(claim, bool) or len(t.symbols(claim)) > 1:
        return claim
    (symbol,) = t.symbols(claim)
    if not isinstance(claim, t.And | t.Or) and t.affine(claim.args[0]).core == symbol:
        return claim
    try:
        pieces = _pieces(claim, symbol, bounds(facts, symbol))
        if not pieces or not all(_is_so(facts, claim, symbol, *piece) for piece in pieces):
            return claim
    except ZeroDivisionError:
        return claim
    ranges = [_within(facts, symbol, limits) for limits, holds in pieces if holds]
    return claims.joined(facts, t.Or, *ranges)


def _at(claim: Expr, symbol: Expr, size: int) -> bool:
    return bool(t.evaluated(claim, {symbol.name: size}))


def _pieces(claim: Expr, symbol: Expr, limits: Range) -> list[tuple[Range, bool]]:
    low, high = limits
    starts = [low]
    for a, b in itertools.pairwise(sorted({min(low + step, high) for step in _SAMPLES})):
        if (first := _at(claim, symbol, a)) != _at(claim, symbol, b):
            while b - a > 1:
                middle = (a + b) // 2
                a, b = (middle, b) if _at(claim, symbol, middle) == first else (a, middle)
            starts.append(b)
            if len(starts) > _MOST_PIECES:
                return []
    ends = [*(start - 1 for start in starts[1:]), high]
    return [((a, b), _at(claim, symbol, a)) for a, b in zip(starts, ends, strict=True)]


def _is_so(facts: Facts, claim: Expr, symbol: Expr, limits: Range, holds: bool) -> bool:
    """Whether it has that truth all through the range: by proof, or by trying every size."""
    low, high = limits
    for start in (low, low + _MOST_TRIED):
        there = Facts(facts.inputs, facts)
        there.learn("range", symbol, (start, high))
        if start > high or algebra.simplified(there, claim) is holds:
            return all(_at(claim, symbol, n) == holds for n in range(low, min(start, high + 1)))
    return False


def _within(facts: Facts, symbol: Expr, limits: Range) -> Any:
    low, high = limits
    if low == high:
        return claims.zero(facts, t.minus(symbol, low))
    below = high == INF or claims.nonnegative(facts, t.minus(high, symbol))
    return claims.joined(facts, t.And, claims.nonnegative(facts, t.minus(symbol, low)), below)
