"""The algebra behind symbolic dimensions.

`expr` has the nodes of an expression, `terms` keeps it a polynomial, and `text` prints it. `facts`
holds what conditions have taught. From the facts, `ranges` bounds an expression, and `simplify`
builds expressions and conditions in their simplest form. `readable`, with `periods`, words a
report's conditions.
"""

import itertools
import zlib
from collections.abc import Callable
from contextlib import suppress

from opkit.core.errors import ZeroDivisorError
from opkit.core.symbolic import simplify
from opkit.core.symbolic import terms as t
from opkit.core.symbolic.expr import And, Claim, Expr, Max, Min, Number, Or, Stretch, Verdict
from opkit.core.symbolic.facts import Facts
from opkit.core.symbolic.ranges import bounds
from opkit.core.symbolic.readable import readable
from opkit.core.symbolic.terms import evaluated, meaning, size, symbols
from opkit.core.symbolic.text import to_python

__all__ = [
    "Facts",
    "apply",
    "evaluated",
    "meaning",
    "readable",
    "simplify",
    "size",
    "symbols",
    "to_python",
    "typical",
]

_MOST_PAIRS = 4
_TYPICAL_LENGTH = 5040  # large and divisible by much, so that typical lengths stay distinct from 1


def _divided(facts: Facts, a: Expr, b: Expr) -> Expr:
    if b is t.ZERO:
        raise ZeroDivisorError(f"the length {to_python(a)} is divided by 0.")
    return simplify.simplified(facts, simplify.floordiv(facts, a, b))


def _broadcasts(facts: Facts, a: Expr, b: Expr) -> Verdict:
    """Whether two lengths do. What has been broadcast before is compared part by part, if few."""
    left, right = ({*each.args} if isinstance(each, Stretch) else {each} for each in (a, b))
    left, right = left - right, right - left
    pairs = itertools.product(left, right) if len(left) * len(right) <= _MOST_PAIRS else [(a, b)]
    gaps = [(t.minus(x, y), t.minus(x, 1), t.minus(y, 1)) for x, y in pairs]
    fits = [simplify.joined(facts, Or, *(simplify.zero(facts, gap) for gap in g)) for g in gaps]
    return simplify.joined(facts, And, *fits)


def _is_within(facts: Facts, expr: Expr, most: Number, longest: Expr) -> bool:
    """Whether its magnitude is at most `most` while no symbol is greater than `longest`."""
    there = Facts(facts.inputs, facts)
    for each in symbols(expr):
        simplify.assume(there, simplify.nonnegative(there, t.minus(longest, each)))
    return all(abs(end) <= most.value for end in bounds(there, expr))


def _gap(facts: Facts, a: Expr, b: Expr, margin: int = 0) -> Expr:
    return simplify.simplified(facts, t.minus(t.minus(a, b), margin))


def _exceeds(facts: Facts, a: Expr, b: Expr, margin: int) -> Verdict:
    """`a >= b + margin`. The ranges answer most, such as whether a length is negative."""
    (low, high), (least, most) = bounds(facts, a), bounds(facts, b)
    if low >= most + margin or high < least + margin:
        return bool(low >= most + margin)
    return simplify.nonnegative(facts, _gap(facts, a, b, margin))


_OPERATIONS: dict[str, Callable[..., Verdict]] = {
    "simplify": lambda facts, a: a,
    "solve": simplify.solved,
    "total": simplify.total,
    "within": _is_within,
    "+": lambda facts, a, b: t.plus(a, b),
    "sum": lambda facts, *parts: t.summed(*parts),
    "-": lambda facts, a, b: t.minus(a, b),
    "*": lambda facts, a, b: t.times(a, b),
    "//": _divided,
    "%": lambda facts, a, b: _gap(facts, a, t.times(b, _divided(facts, a, b))),
    "min": lambda facts, a, b: simplify.extreme(facts, Min, a, b),
    "max": lambda facts, a, b: simplify.extreme(facts, Max, a, b),
    "select": simplify.select,
    "stretch": simplify.stretch,
    "broadcasts": _broadcasts,
    "==": lambda facts, a, b: simplify.zero(facts, _gap(facts, a, b)),
    "!=": lambda facts, a, b: simplify.negated(facts, simplify.zero(facts, _gap(facts, a, b))),
    ">=": lambda facts, a, b: _exceeds(facts, a, b, 0),
    "<=": lambda facts, a, b: _exceeds(facts, b, a, 0),
    ">": lambda facts, a, b: _exceeds(facts, a, b, 1),
    "<": lambda facts, a, b: _exceeds(facts, b, a, 1),
    "and": lambda facts, a, b: simplify.joined(facts, And, a, b),
    "or": lambda facts, a, b: simplify.joined(facts, Or, a, b),
    "not": simplify.negated,
}


def apply(facts: Facts, operation: str, *operands: Expr | int) -> Expr | int:
    """An operation on expressions, claims and ints. Returns one of those, or a bool."""
    parts = (
        simplify.decided(facts, x)
        if isinstance(x, Claim)
        else simplify.simplified(facts, t.number(x))
        for x in operands
    )
    result = _OPERATIONS[operation](facts, *parts)
    return result.value if isinstance(result, Number) else result


@t.cached
def typical(expr: Expr) -> int:
    """The magnitude when every symbol is large.

    With all symbols alike, `A - B` and `A % 2` would pass for empty, so then other sizes are tried.
    """
    names = [each.name for each in symbols(expr)]
    alike = dict.fromkeys(names, _TYPICAL_LENGTH)
    unlike = {n: _TYPICAL_LENGTH * (2 + zlib.crc32(n.encode()) % 251) - 1 for n in names}
    for sizes in (alike, unlike):
        with suppress(ZeroDivisionError):
            if value := evaluated(expr, sizes):
                return int(abs(value))
    return _TYPICAL_LENGTH
