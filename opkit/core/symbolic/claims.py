"""Building conditions in their simplest form: True or False where the facts decide them."""

from typing import Any

from opkit.core.symbolic import algebra, learning
from opkit.core.symbolic import terms as t
from opkit.core.symbolic.facts import Facts, remembered
from opkit.core.symbolic.ranges import bounds
from opkit.core.symbolic.terms import ONE, Expr
from opkit.core.symbolic.text import to_python

_MOST_COMPARED = 8  # parts of an `and` or an `or` that are checked against each other
_LARGEST_COMPARED = 30
_MOST_OPENED = 4  # lengths of a broadcast, for a claim about it to become one about each


def _by_branch(facts: Facts, expr: Expr, claim: Any) -> Any:
    """A claim about a Select that one of its branches decides, or None."""
    scale, core, offset = t.affine(expr)
    if not isinstance(core, t.Select) or t.size(core) > t.LARGEST_TO_SPLIT:
        return None
    a, b = (claim(facts, t.plus(offset, branch, scale)) for branch in core.args[1:])
    taken, other = core.args[0], negated(facts, core.args[0])
    for decided, there, elsewhere, rest in ((a, taken, other, b), (b, other, taken, a)):
        if decided is True:
            return joined(facts, t.Or, there, rest)
        if decided is False:
            return joined(facts, t.And, elsewhere, rest)
    return None


@remembered
def nonnegative(facts: Facts, expr: Expr) -> Any:
    """`expr >= 0`"""
    low, high = bounds(facts, expr)
    if low >= 0 or high < 0:
        return low >= 0
    scale, core, offset = t.affine(expr)
    sign, offset = (1 if scale > 0 else -1), offset // abs(scale)
    expr = t.plus(offset, core, sign)
    if isinstance(core, t.FloorDiv) and core.args[1].is_Integer:
        top, bottom = core.args
        return nonnegative(
            facts, t.plus(offset * bottom.p + (sign < 0) * (bottom.p - 1), top, sign)
        )
    if extreme := t.as_extreme(expr):
        cases = [nonnegative(facts, part) for part in extreme[1]]
        return joined(facts, t.And if extreme[0] is t.Min else t.Or, *cases)
    if (found := _by_branch(facts, expr, nonnegative)) is not None:
        return found
    if bounds(facts, expr)[1] == 0:
        return zero(facts, expr)
    if (sign, offset) == (1, -1) and (factors := _factors(facts, core)):
        return joined(facts, t.And, *(nonnegative(facts, t.minus(f, 1)) for f in factors))
    return t.NonNegative(expr)


def _is_short_stretch(expr: Expr) -> bool:
    return isinstance(expr, t.Stretch) and len(expr.args) <= _MOST_OPENED


def _factors(facts: Facts, core: Expr) -> list[Expr]:
    """Lengths such that it is 0 just where one of them is, or none."""
    is_product = core.is_Mul or core.is_Pow
    found = core.args if _is_short_stretch(core) else t.powers(core) if is_product else ()
    return list(found) if all(bounds(facts, part)[0] >= 0 for part in found) else []


@remembered
def zero(facts: Facts, expr: Expr) -> Any:
    """`expr == 0`"""
    low, high = bounds(facts, expr)
    if low > 0 or high < 0 or low == high:
        return low == high == 0
    scale, core, offset = t.affine(expr)
    if offset % scale:
        return False
    offset //= scale
    expr = t.plus(core, offset)
    if facts.holds(t.NonZero(expr)):
        return False
    is_quotient = isinstance(core, t.FloorDiv) and core.args[1].is_Integer
    if is_quotient or t.as_extreme(expr):
        sides = nonnegative(facts, expr), nonnegative(facts, t.times(expr, -1))
        return joined(facts, t.And, *sides)
    if (found := _by_branch(facts, expr, zero)) is not None:
        return found
    if _is_short_stretch(core) and offset in (0, -1):
        cases = [zero(facts, t.plus(part, offset)) for part in core.args]
        return joined(facts, t.And if offset else t.Or, *cases)
    shared = t.common_factor(expr)
    if shared is not ONE and (shared != expr or expr.is_Mul or expr.is_Pow):
        factors = [*t.powers(shared), t.without_factor(expr, shared)]
        return joined(facts, t.Or, *(zero(facts, factor) for factor in factors))
    return t.Zero(expr)


def negated(facts: Facts, claim: Any) -> Any:
    if isinstance(claim, bool):
        return not claim
    if isinstance(claim, t.And | t.Or):
        kind = t.Or if isinstance(claim, t.And) else t.And
        return joined(facts, kind, *(negated(facts, part) for part in claim.args))
    (expr,) = claim.args
    if isinstance(claim, t.NonZero):
        return zero(facts, expr)
    if isinstance(claim, t.NonNegative):
        return nonnegative(facts, t.minus(-1, expr))
    low, high = bounds(facts, expr)
    if low == 0 or high == 0:
        return nonnegative(facts, t.plus(-1, expr, 1 if low == 0 else -1))
    return t.NonZero(expr)


@remembered
def joined(facts: Facts, kind: Any, *claims: Any) -> Any:
    """And or Or, without the parts that the others make needless."""
    decisive = kind is t.Or
    if any(claim is decisive for claim in claims):
        return decisive
    open_ = [claim for claim in claims if not isinstance(claim, bool)]
    parts = {part for claim in open_ for part in (claim.args if type(claim) is kind else [claim])}
    if kind is t.And and (both := _both_sides(parts)):
        return joined(facts, kind, *parts - both, zero(facts, min(both, key=to_python).args[0]))
    kept = sorted(parts, key=lambda part: (t.size(part), to_python(part)))
    small = [part for part in kept if t.size(part) <= _LARGEST_COMPARED][:_MOST_COMPARED]
    for part in reversed(small):
        for other in small:
            if other is part or other not in kept or not t.symbols(other) & t.symbols(part):
                continue
            # In `and`, a part matters only where the other holds; in `or`, where it does not.
            there = learning.given(facts, negated(facts, other) if decisive else other)
            verdict = None if there is facts else algebra.simplified(there, part)
            if verdict is decisive:
                return decisive
            if isinstance(verdict, bool) or (decisive and _implies(facts, part, other)):
                kept.remove(part)
                break
    if len(kept) < 2:
        return kept[0] if kept else not decisive
    return facts.holds(kind(*kept)) or kind(*kept)


def _both_sides(parts: set[Expr]) -> set[Expr]:
    """`a >= 0` and `-a >= 0`, if both are there."""
    for part in parts:
        if isinstance(part, t.NonNegative) and not t.as_extreme(part.args[0]):
            opposite = t.NonNegative(t.times(part.args[0], -1))
            if opposite in parts and not t.as_extreme(opposite.args[0]):
                return {part, opposite}
    return set()


def _implies(facts: Facts, claim: Expr, other: Expr) -> bool:
    there = learning.given(facts, claim)
    return there is not facts and algebra.simplified(there, other) is True
