"""Building expressions and conditions in their simplest form, and learning facts from conditions.

The three need one another: a `max` is simplified by deciding a comparison, and a condition by
supposing its other parts. Operands are simplified already.
"""

import itertools
import math
from collections.abc import Callable, Sequence

from opkit.core.symbolic import terms as t
from opkit.core.symbolic.expr import (
    Add,
    And,
    Atom,
    Claim,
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
    Select,
    Stretch,
    Symbol,
    Verdict,
    Zero,
)
from opkit.core.symbolic.facts import Facts, Range, remembered
from opkit.core.symbolic.ranges import INF, bounds, overlap
from opkit.core.symbolic.terms import ONE, ZERO
from opkit.core.symbolic.text import to_python


@remembered
def simplified(facts: Facts, expr: Expr) -> Expr:
    """The length built again, now that these facts are known."""
    if facts.is_free(expr):
        return expr
    if isinstance(expr, Symbol) and facts.replacement(expr):
        expr = _replacement(facts, expr)
    if isinstance(expr, Number):
        return expr
    if isinstance(expr, Select):
        return select(facts, decided(facts, expr.args[0]), *expr.args[1:])
    if isinstance(expr, Atom):
        expr = atom(facts, type(expr), *(simplified(facts, part) for part in expr.args))
    elif not isinstance(expr, Symbol):
        expr = _polynomial(facts, expr)
        if not isinstance(expr, Atom) and (found := t.as_extreme(expr)):
            expr = min(expr, extreme(facts, found[0], *found[1]), key=t.size)
    low, high = bounds(facts, expr)
    return t.number(low) if low == high else expr


@remembered
def decided(facts: Facts, claim: Expr) -> Verdict:
    """The same for a claim."""
    if facts.holds(claim):
        return True
    if isinstance(claim, And | Or):
        return joined(facts, type(claim), *(decided(facts, part) for part in claim.args))
    return compared(facts, type(claim), simplified(facts, claim.args[0]))


def atom(facts: Facts, kind: type[Atom], *parts: Expr) -> Expr:
    """A FloorDiv, a Stretch, a Min or a Max."""
    if kind is FloorDiv:
        return floordiv(facts, *parts)
    return stretch(facts, *parts) if kind is Stretch else extreme(facts, kind, *parts)


def compared(facts: Facts, kind: type[Expr], expr: Expr) -> Verdict:
    """A NonNegative, a Zero or a NonZero."""
    if kind is NonNegative:
        return nonnegative(facts, expr)
    return zero(facts, expr) if kind is Zero else negated(facts, zero(facts, expr))


def _replacement(facts: Facts, symbol: Expr) -> Expr:
    """What it equals, in symbols that are not replaced in turn. Each chain is walked only once."""
    stack, seen = [symbol], {symbol}
    while stack:
        value = facts.replacement(stack[-1]) or stack[-1]
        replaced = [each for each in t.symbols(value) if facts.replacement(each) is not None]
        if (unseen := next((each for each in replaced if each not in seen), None)) is not None:
            stack.append(unseen)
            seen.add(unseen)
            continue
        if replaced:
            facts.restate("equal", stack[-1], simplified(facts, value))
        stack.pop()
    return facts.replacement(symbol) or symbol


def _polynomial(facts: Facts, expr: Expr) -> Expr:
    if all(simplified(facts, b) == b and not _exact_divisor(facts, b) for b in _bases(expr)):
        return expr
    total = ZERO
    for monomial, factor in t.terms(expr).items():
        term = ONE
        for base, exponent in t.powers(monomial).items():
            for _ in range(exponent):
                part = simplified(facts, base)
                if (divisor := _exact_divisor(facts, part)) and factor % divisor == 0:
                    part, factor = part.args[0], factor // divisor
                term = t.times(term, part)
        total = t.plus(total, term, factor)
    return total


def _bases(expr: Expr) -> list[Expr]:
    return [base for monomial in t.terms(expr) for base in t.powers(monomial)]


def _exact_divisor(facts: Facts, expr: Expr) -> int | None:
    """The number that it divides by, if that is known to leave no remainder."""
    if facts.is_empty or not (isinstance(expr, FloorDiv) and expr.divisor):
        return None
    remainder = t.plus(expr.args[0], expr, -expr.divisor)
    return expr.divisor if bounds(facts, remainder) == (0, 0) else None


@remembered
def floordiv(facts: Facts, a: Expr, b: Expr) -> Expr:
    if ZERO in (a, b):  # a divisor turns out 0 only where a condition rules that out
        return ZERO
    shared = t.common_factor(a, b)
    a, b = t.without_factor(a, shared), t.without_factor(b, shared)
    if isinstance(b, Number):
        return _by_number(a, b.value) if b.value > 0 else _by_number(t.times(a, -1), -b.value)
    if isinstance(b, Add) and (quotient := t.quotient(a, b)) is not None:
        return quotient
    common = math.gcd(*t.terms(a).values(), *t.terms(b).values())
    return FloorDiv(_by_number(a, common), _by_number(b, common))


@t.cached
def _by_number(a: Expr, b: int) -> Expr:
    """Multiples of `b` move out of the division, and a division inside it merges with it."""
    whole = {m: n // b for m, n in t.terms(a).items() if m is ONE or n % b == 0}
    left = t.plus(a, t.polynomial(whole), -b)
    if isinstance(left, Number):
        return t.polynomial(whole)
    scale, core, offset = t.affine(left)
    inner = [m for m, n in t.terms(left).items() if n == 1 and isinstance(m, FloorDiv)]
    if (common := math.gcd(scale, b)) > 1:
        part = _by_number(t.plus(offset // common, core, scale // common), b // common)
    elif inner and (divisor := inner[0].divisor):
        part = _by_number(t.plus(inner[0].args[0], t.minus(left, inner[0]), divisor), divisor * b)
    else:
        part = FloorDiv(left, t.number(b))
    return t.plus(t.polynomial(whole), part)


def _flat(kind: type[Atom], parts: Sequence[Expr]) -> list[Expr]:
    found = {each for part in parts for each in (part.args if isinstance(part, kind) else [part])}
    return sorted(found, key=lambda part: (isinstance(part, Number), t.size(part), to_python(part)))


@remembered
def extreme(facts: Facts, kind: type[Atom], *parts: Expr) -> Expr:
    """Min or Max, without the parts that never win."""
    opened = [(t.as_extreme(part) or (None, ()), part) for part in parts]
    kept = _flat(
        kind, [p for (own, inner), part in opened for p in (inner if own is kind else [part])]
    )
    for part in list(kept):
        gaps = (t.minus(part, o) if kind is Min else t.minus(o, part) for o in kept if o != part)
        if any(bounds(facts, gap)[0] >= 0 for gap in gaps):
            kept.remove(part)
    return kept[0] if len(kept) == 1 else kind(*kept)


@remembered
def stretch(facts: Facts, *parts: Expr) -> Expr:
    kept = [part for part in _flat(Stretch, parts) if part is not ONE]
    for part in reversed(kept):  # numbers first
        if not facts.is_free(part) and zero(facts, t.minus(part, 1)) is False:
            return part
    return Stretch(*kept) if len(kept) > 1 else kept[0] if kept else ONE


@remembered
def select(facts: Facts, condition: Verdict, a: Expr, b: Expr) -> Expr:
    """Each branch is simplified by what is known where it is taken."""
    if isinstance(condition, bool):
        return simplified(facts, a if condition else b)
    if max(map(t.size, (condition, a, b))) > t.LARGEST_TO_SPLIT:
        a, b = simplified(facts, a), simplified(facts, b)
        return a if a == b and _is_total(a) else Select(condition, a, b)
    opposite = negated(facts, condition)
    taken, other = given(facts, condition), given(facts, opposite)
    gap = t.minus(a, b)
    if simplified(taken, gap) is ZERO and _is_total(b):
        return simplified(facts, b)
    if simplified(other, gap) is ZERO and _is_total(a):
        return simplified(facts, a)
    a, b = simplified(taken, a), simplified(other, b)
    gap = t.minus(a, b)
    if not (_is_total(a) and _is_total(b)):
        return Select(condition, a, b)
    if gap is ZERO:
        return a
    if isinstance(condition, NonNegative):
        for kind, sign in ((Max, 1), (Min, -1)):
            if condition.args[0] in (t.times(gap, sign), t.plus(-1, gap, sign)):
                return extreme(facts, kind, a, b)
    return Select(condition, a, b)


@t.cached
def _is_total(expr: Expr) -> bool:
    """Whether it has a value at every size."""
    may_fail = isinstance(expr, FloorDiv) and expr.divisor is None
    return not may_fail and all(map(_is_total, expr.args))


def total(facts: Facts, expr: Expr) -> Expr:
    """With 1 for a divisor that is 0, so that a condition can be evaluated at any size."""
    if not t.atoms(expr, FloorDiv):
        return expr
    parts = [total(facts, part) for part in expr.args]
    if isinstance(expr, FloorDiv) and zero(facts, parts[1]) is not False:
        b = parts[1]
        parts[1] = Max(b, t.ONE) if bounds(facts, b)[0] >= 0 else Select(Zero(b), t.ONE, b)
    return t.with_args(expr, parts)


_MOST_COMPARED = 8  # parts of an `and` or an `or` that are checked against each other
_LARGEST_COMPARED = 30
_MOST_OPENED = 4  # lengths of a broadcast, for a claim about it to become one about each


def _by_branch(facts: Facts, expr: Expr, claim: Callable[[Facts, Expr], Verdict]) -> Verdict | None:
    """A claim about a Select that one of its branches decides, or None."""
    scale, core, offset = t.affine(expr)
    if not isinstance(core, Select) or t.size(core) > t.LARGEST_TO_SPLIT:
        return None
    a, b = (claim(facts, t.plus(offset, branch, scale)) for branch in core.args[1:])
    taken, other = core.args[0], negated(facts, core.args[0])
    for verdict, there, elsewhere, rest in ((a, taken, other, b), (b, other, taken, a)):
        if verdict is True:
            return joined(facts, Or, there, rest)
        if verdict is False:
            return joined(facts, And, elsewhere, rest)
    return None


@remembered
def nonnegative(facts: Facts, expr: Expr) -> Verdict:
    """`expr >= 0`"""
    low, high = bounds(facts, expr)
    if low >= 0 or high < 0:
        return bool(low >= 0)
    scale, core, offset = t.affine(expr)
    sign, offset = (1 if scale > 0 else -1), offset // abs(scale)
    expr = t.plus(offset, core, sign)
    if isinstance(core, FloorDiv) and (bottom := core.divisor):
        top = core.args[0]
        return nonnegative(facts, t.plus(offset * bottom + (sign < 0) * (bottom - 1), top, sign))
    if extreme := t.as_extreme(expr):
        cases = [nonnegative(facts, part) for part in extreme[1]]
        return joined(facts, And if extreme[0] is Min else Or, *cases)
    if (found := _by_branch(facts, expr, nonnegative)) is not None:
        return found
    if bounds(facts, expr)[1] == 0:
        return zero(facts, expr)
    if (sign, offset) == (1, -1) and (factors := _factors(facts, core)):
        return joined(facts, And, *(nonnegative(facts, t.minus(f, 1)) for f in factors))
    return NonNegative(expr)


def _is_short_stretch(expr: Expr) -> bool:
    return isinstance(expr, Stretch) and len(expr.args) <= _MOST_OPENED


def _factors(facts: Facts, core: Expr) -> list[Expr]:
    """Lengths such that it is 0 just where one of them is, or none."""
    is_product = isinstance(core, Mul | Pow)
    found = core.args if _is_short_stretch(core) else t.powers(core) if is_product else ()
    return list(found) if all(bounds(facts, part)[0] >= 0 for part in found) else []


@remembered
def zero(facts: Facts, expr: Expr) -> Verdict:
    """`expr == 0`"""
    low, high = bounds(facts, expr)
    if low > 0 or high < 0 or low == high:
        return bool(low == high == 0)
    scale, core, offset = t.affine(expr)
    if offset % scale:
        return False
    offset //= scale
    expr = t.plus(core, offset)
    if facts.holds(NonZero(expr)):
        return False
    is_quotient = isinstance(core, FloorDiv) and core.divisor
    if is_quotient or t.as_extreme(expr):
        sides = nonnegative(facts, expr), nonnegative(facts, t.times(expr, -1))
        return joined(facts, And, *sides)
    if (found := _by_branch(facts, expr, zero)) is not None:
        return found
    if _is_short_stretch(core) and offset in (0, -1):
        cases = [zero(facts, t.plus(part, offset)) for part in core.args]
        return joined(facts, And if offset else Or, *cases)
    shared = t.common_factor(expr)
    if shared is not ONE and (shared != expr or isinstance(expr, Mul | Pow)):
        factors = [*t.powers(shared), t.without_factor(expr, shared)]
        return joined(facts, Or, *(zero(facts, factor) for factor in factors))
    return Zero(expr)


def negated(facts: Facts, claim: Verdict) -> Verdict:
    if isinstance(claim, bool):
        return not claim
    if isinstance(claim, And | Or):
        kind = Or if isinstance(claim, And) else And
        return joined(facts, kind, *(negated(facts, part) for part in claim.args))
    (expr,) = claim.args
    if isinstance(claim, NonZero):
        return zero(facts, expr)
    if isinstance(claim, NonNegative):
        return nonnegative(facts, t.minus(-1, expr))
    low, high = bounds(facts, expr)
    if low == 0 or high == 0:
        return nonnegative(facts, t.plus(-1, expr, 1 if low == 0 else -1))
    return NonZero(expr)


@remembered
def joined(facts: Facts, kind: type[Claim], *claims: Verdict) -> Verdict:
    """And or Or, without the parts that the others make needless."""
    decisive = kind is Or
    if any(claim is decisive for claim in claims):
        return decisive
    open_ = [claim for claim in claims if not isinstance(claim, bool)]
    parts = {part for claim in open_ for part in (claim.args if type(claim) is kind else [claim])}
    if kind is And and (both := _both_sides(parts)):
        return joined(facts, kind, *parts - both, zero(facts, min(both, key=to_python).args[0]))
    kept = sorted(parts, key=lambda part: (t.size(part), to_python(part)))
    small = [part for part in kept if t.size(part) <= _LARGEST_COMPARED][:_MOST_COMPARED]
    for part in reversed(small):
        for other in small:
            if other is part or other not in kept or not t.symbols(other) & t.symbols(part):
                continue
            # In `and`, a part matters only where the other holds; in `or`, where it does not.
            there = given(facts, negated(facts, other) if decisive else other)
            verdict = None if there is facts else decided(there, part)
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
        if isinstance(part, NonNegative) and not t.as_extreme(part.args[0]):
            opposite = NonNegative(t.times(part.args[0], -1))
            if opposite in parts and not t.as_extreme(opposite.args[0]):
                return {part, opposite}
    return set()


def _implies(facts: Facts, claim: Expr, other: Expr) -> bool:
    there = given(facts, claim)
    return there is not facts and decided(there, other) is True


_DEEPEST = 2  # suppositions within suppositions; each level multiplies the work
_SAMPLES = (*range(20), *(3**power for power in range(3, 26)))
_MOST_PIECES = 5
_MOST_TRIED = 256


@remembered
def given(facts: Facts, claim: Verdict) -> Facts:
    """The facts where the claim holds too. Too deep in, just these facts, which is also right."""
    if facts.depth >= _DEEPEST or isinstance(claim, bool):
        return facts
    there = Facts(facts.inputs, facts)
    there.depth = facts.depth + 1
    assume(there, claim)
    return there


def assume(facts: Facts, claim: Verdict) -> None:
    """Learn a claim that is in its simplest form."""
    if isinstance(claim, And):
        for part in claim.args:
            assume(facts, decided(facts, part))
    elif isinstance(claim, Or | NonZero):
        facts.learn("holds", claim)
    elif isinstance(claim, Claim):
        sign, core, offset = t.affine(claim.args[0])
        if isinstance(claim, NonNegative):
            _narrow(facts, core, (-offset, INF) if sign > 0 else (-INF, offset))
        elif not _replace_a_symbol(facts, claim.args[0]):
            _narrow(facts, core, (-offset, -offset))


def _narrow(facts: Facts, core: Expr, limits: Range) -> None:
    low, high = overlap(bounds(facts, core), limits)
    if low <= high:  # otherwise the case cannot arise, and nothing needs to be known about it
        facts.learn("range", core, (low, high))


def _replace_a_symbol(facts: Facts, expr: Expr) -> bool:
    """Solve `expr == 0` for a fresh symbol if it has one, and else for the last input's."""

    def lateness(symbol: Symbol) -> tuple[float, int, str]:
        return facts.inputs.get(symbol.name, INF), len(symbol.name), symbol.name

    ordered = sorted(t.symbols(expr), key=lateness, reverse=True)
    for symbol in [each for each in ordered if each.name not in facts.inputs] or ordered:
        factor = t.terms(expr).get(symbol, 0)
        value = t.plus(symbol, expr, -factor)
        is_plain = symbol.name not in facts.inputs or all(
            n > 0 and not t.atoms(m) for m, n in t.terms(value).items()
        )
        if abs(factor) == 1 and symbol not in t.symbols(value) and is_plain:
            low, high = bounds(facts, symbol)
            facts.learn("equal", symbol, value)
            assume(facts, nonnegative(facts, t.minus(value, low)))
            if high != INF:
                assume(facts, nonnegative(facts, t.minus(high, value)))
            return True
    return False


@remembered
def solved(facts: Facts, claim: Verdict) -> Verdict:
    """A claim about one symbol as the ranges in which it holds, where those can be proved.

    Samples suggest where its truth changes, and the pieces in between are then proved one by one.
    """
    if isinstance(claim, bool) or len(t.symbols(claim)) > 1:
        return claim
    (symbol,) = t.symbols(claim)
    if not isinstance(claim, And | Or) and t.affine(claim.args[0]).core == symbol:
        return claim
    try:
        pieces = _pieces(claim, symbol, bounds(facts, symbol))
        if not pieces or not all(_is_so(facts, claim, symbol, *piece) for piece in pieces):
            return claim
    except ZeroDivisionError:
        return claim
    ranges = [_within(facts, symbol, limits) for limits, holds in pieces if holds]
    return joined(facts, Or, *ranges)


def _at(claim: Expr, symbol: Symbol, size: int) -> bool:
    return bool(t.evaluated(claim, {symbol.name: size}))


def _pieces(claim: Expr, symbol: Symbol, limits: Range) -> list[tuple[Range, bool]]:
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


def _is_so(facts: Facts, claim: Expr, symbol: Symbol, limits: Range, holds: bool) -> bool:
    """Whether it has that truth all through the range: by proof, or by trying every size."""
    low, high = limits
    for start in (low, low + _MOST_TRIED):
        there = Facts(facts.inputs, facts)
        there.learn("range", symbol, (start, high))
        if start > high or decided(there, claim) is holds:
            return all(_at(claim, symbol, n) == holds for n in range(low, min(start, high + 1)))
    return False


def _within(facts: Facts, symbol: Expr, limits: Range) -> Verdict:
    low, high = limits
    if low == high:
        return zero(facts, t.minus(symbol, low))
    below = high == INF or nonnegative(facts, t.minus(high, symbol))
    return joined(facts, And, nonnegative(facts, t.minus(symbol, low)), below)
