"""Building expressions in their simplest form. Operands are simplified already."""

import math
from collections.abc import Sequence
from typing import Any

import sympy

from opkit.core.symbolic import claims, learning
from opkit.core.symbolic import terms as t
from opkit.core.symbolic.facts import Facts, remembered
from opkit.core.symbolic.ranges import bounds
from opkit.core.symbolic.terms import ONE, ZERO, Expr
from opkit.core.symbolic.text import to_python


@remembered
def simplified(facts: Facts, expr: Expr) -> Expr:
    """The expression or claim built again, now that these facts are known."""
    if facts.is_free(expr):
        return expr
    if expr.is_Symbol and facts.replacement(expr) is not None:
        expr = _replacement(facts, expr)
    if expr.is_Integer:
        return expr
    if facts.holds(expr):
        return True
    if isinstance(expr, t.Select):
        return select(facts, simplified(facts, expr.args[0]), *expr.args[1:])
    if isinstance(expr, t.Atom):
        expr = _BUILDERS[type(expr)](facts, *(simplified(facts, part) for part in expr.args))
    elif not expr.is_Symbol:
        expr = _polynomial(facts, expr)
        if not isinstance(expr, t.Atom) and (found := t.as_extreme(expr)):
            expr = min(expr, extreme(facts, found[0], *found[1]), key=t.size)
    if isinstance(expr, bool | t.Claim):
        return expr
    low, high = bounds(facts, expr)
    return t.number(low) if low == high else expr


def _replacement(facts: Facts, symbol: Expr) -> Expr:
    """What it equals, in symbols that are not replaced in turn. Each chain is walked only once."""
    stack, seen = [symbol], {symbol}
    while stack:
        value = facts.replacement(stack[-1])
        replaced = [each for each in t.symbols(value) if facts.replacement(each) is not None]
        if (unseen := next((each for each in replaced if each not in seen), None)) is not None:
            stack.append(unseen)
            seen.add(unseen)
            continue
        if replaced:
            facts.restate("equal", stack[-1], simplified(facts, value))
        stack.pop()
    return facts.replacement(symbol)


def _polynomial(facts: Facts, expr: Expr) -> Expr:
    if all(simplified(facts, b) == b and not _is_exact(facts, b) for b in _bases(expr)):
        return expr
    total = ZERO
    for monomial, factor in t.terms(expr).items():
        term = ONE
        for base, exponent in t.powers(monomial).items():
            for _ in range(exponent):
                part = simplified(facts, base)
                if _is_exact(facts, part) and factor % part.args[1].p == 0:
                    part, factor = part.args[0], factor // part.args[1].p
                term = t.times(term, part)
        total = t.plus(total, term, factor)
    return total


def _bases(expr: Expr) -> list[Expr]:
    return [base for monomial in t.terms(expr) for base in t.powers(monomial)]


def _is_exact(facts: Facts, expr: Expr) -> bool:
    """Whether it is a division by a number that is known to leave no remainder."""
    if facts.is_empty or not (isinstance(expr, t.FloorDiv) and expr.args[1].is_Integer):
        return False
    return bounds(facts, t.plus(expr.args[0], expr, -expr.args[1].p)) == (0, 0)


@remembered
def floordiv(facts: Facts, a: Expr, b: Expr) -> Expr:
    if a == 0 or b == 0:  # a divisor turns out 0 only where a condition rules that out
        return ZERO
    shared = t.common_factor(a, b)
    a, b = t.without_factor(a, shared), t.without_factor(b, shared)
    if b.is_Integer:
        return _by_number(a, b.p) if b.p > 0 else _by_number(t.times(a, -1), -b.p)
    if b.is_Add and not a.is_Integer:
        quotient = _exact_quotient(a, b)
        if quotient is not None:
            return quotient
    common = math.gcd(*t.terms(a).values(), *t.terms(b).values())
    return t.FloorDiv(_by_number(a, common), _by_number(b, common))


@t.cached
def _exact_quotient(a: Expr, b: Expr) -> Expr:
    names = {base: sympy.Dummy() for base in (*_bases(a), *_bases(b))}
    top, bottom = (sympy.Poly(each.xreplace(names), *names.values()) for each in (a, b))
    quotient, remainder = top.div(bottom, auto=False)
    if not remainder.is_zero:
        return None
    return quotient.as_expr().xreplace({name: base for base, name in names.items()})


@t.cached
def _by_number(a: Expr, b: int) -> Expr:
    """Multiples of `b` move out of the division, and a division inside it merges with it."""
    whole = {m: n // b for m, n in t.terms(a).items() if m is ONE or n % b == 0}
    left = t.plus(a, t.polynomial(whole), -b)
    if left.is_Integer:
        return t.polynomial(whole)
    scale, core, offset = t.affine(left)
    inner = [m for m, n in t.terms(left).items() if n == 1 and isinstance(m, t.FloorDiv)]
    if (common := math.gcd(scale, b)) > 1:
        part = _by_number(t.plus(offset // common, core, scale // common), b // common)
    elif inner and inner[0].args[1].is_Integer:
        top, bottom = inner[0].args
        part = _by_number(t.plus(top, t.minus(left, inner[0]), bottom.p), bottom.p * b)
    else:
        part = t.FloorDiv(left, t.number(b))
    return t.plus(t.polynomial(whole), part)


def _flat(kind: Any, parts: Sequence[Expr]) -> list[Expr]:
    found = {each for part in parts for each in (part.args if isinstance(part, kind) else [part])}
    return sorted(found, key=lambda part: (bool(part.is_Integer), t.size(part), to_python(part)))


@remembered
def extreme(facts: Facts, kind: type, *parts: Expr) -> Expr:
    """Min or Max, without the parts that never win."""
    opened = [(t.as_extreme(part) or (None, ()), part) for part in parts]
    kept = _flat(
        kind, [p for (own, inner), part in opened for p in (inner if own is kind else [part])]
    )
    for part in list(kept):
        gaps = (t.minus(part, o) if kind is t.Min else t.minus(o, part) for o in kept if o != part)
        if any(bounds(facts, gap)[0] >= 0 for gap in gaps):
            kept.remove(part)
    return kept[0] if len(kept) == 1 else kind(*kept)


@remembered
def stretch(facts: Facts, *parts: Expr) -> Expr:
    kept = [part for part in _flat(t.Stretch, parts) if part != 1]
    for part in reversed(kept):  # numbers first
        if not facts.is_free(part) and claims.zero(facts, t.minus(part, 1)) is False:
            return part
    return t.Stretch(*kept) if len(kept) > 1 else kept[0] if kept else ONE


@remembered
def select(facts: Facts, condition: Any, a: Expr, b: Expr) -> Expr:
    """Each branch is simplified by what is known where it is taken."""
    if isinstance(condition, bool):
        return simplified(facts, a if condition else b)
    if max(map(t.size, (condition, a, b))) > t.LARGEST_TO_SPLIT:
        a, b = simplified(facts, a), simplified(facts, b)
        return a if a == b and _is_total(a) else t.Select(condition, a, b)
    opposite = claims.negated(facts, condition)
    taken, other = learning.given(facts, condition), learning.given(facts, opposite)
    gap = t.minus(a, b)
    if simplified(taken, gap) == 0 and _is_total(b):
        return simplified(facts, b)
    if simplified(other, gap) == 0 and _is_total(a):
        return simplified(facts, a)
    a, b = simplified(taken, a), simplified(other, b)
    gap = t.minus(a, b)
    if not (_is_total(a) and _is_total(b)):
        return t.Select(condition, a, b)
    if gap == 0:
        return a
    if isinstance(condition, t.NonNegative):
        for kind, sign in ((t.Max, 1), (t.Min, -1)):
            if condition.args[0] in (t.times(gap, sign), t.plus(-1, gap, sign)):
                return extreme(facts, kind, a, b)
    return t.Select(condition, a, b)


@t.cached
def _is_total(expr: Expr) -> bool:
    """Whether it has a value at every size."""
    may_fail = isinstance(expr, t.FloorDiv) and not expr.args[1].is_Integer
    return not may_fail and all(map(_is_total, expr.args))


_BUILDERS: dict[type, Any] = {
    t.FloorDiv: floordiv,
    t.Min: lambda facts, *parts: extreme(facts, t.Min, *parts),
    t.Max: lambda facts, *parts: extreme(facts, t.Max, *parts),
    t.Stretch: stretch,
    t.Zero: lambda facts, part: claims.zero(facts, part),
    t.NonZero: lambda facts, part: claims.negated(facts, claims.zero(facts, part)),
    t.NonNegative: lambda facts, part: claims.nonnegative(facts, part),
    t.And: lambda facts, *parts: claims.joined(facts, t.And, *parts),
    t.Or: lambda facts, *parts: claims.joined(facts, t.Or, *parts),
}
