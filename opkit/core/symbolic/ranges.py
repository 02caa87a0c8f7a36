"""The least and the greatest value of an expression. A range may be too wide, never too narrow."""

import math
from typing import Any

from opkit.core.symbolic import terms as t
from opkit.core.symbolic.expr import (
    Add,
    Atom,
    Claim,
    Expr,
    FloorDiv,
    Max,
    Min,
    Number,
    Select,
    Symbol,
)
from opkit.core.symbolic.facts import Facts, Range, remembered
from opkit.core.symbolic.terms import ONE

INF = math.inf
ANYTHING: Range = (-INF, INF)

_MOST_CASES = 4  # atoms to split into cases, each of which doubles the work
_LARGEST_TO_SHIFT = 40
_HIGHEST_TO_SHIFT = 7  # factors in a term, each of which doubles the terms
_NEGATED: dict[type[Expr], type[Expr]] = {Min: Max, Max: Min}


@remembered
def bounds(facts: Facts, expr: Expr) -> Range:
    if isinstance(expr, Number):
        return expr.value, expr.value
    scale, core, offset = t.affine(expr)
    if (scale, offset) != (1, 0):
        return _sum(_product((scale, scale), bounds(facts, core)), (offset, offset))
    if isinstance(core, Symbol):
        found = 0, INF
    elif isinstance(core, Atom):
        found = _of_atom(facts, core)
    else:
        found = _term_by_term(facts, core)
        if isinstance(core, Add):
            found = overlap(found, _opening_an_atom(facts, core))
            found = overlap(found, _shifted(facts, core))
    return overlap(found, facts.range(core) or ANYTHING)


def overlap(a: Range, b: Range) -> Range:
    return max(a[0], b[0]), min(a[1], b[1])


def _sum(a: Range, b: Range) -> Range:
    low = -INF if -INF in (a[0], b[0]) else a[0] + b[0]
    return low, INF if INF in (a[1], b[1]) else a[1] + b[1]


def _times(a: Any, b: Any) -> Any:
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    return 0 if 0 in (a, b) else INF if (a > 0) == (b > 0) else -INF


def _product(a: Range, b: Range) -> Range:
    corners = [_times(i, j) for i in a for j in b]
    return min(corners), max(corners)


def _floor(a: Any, b: int) -> Any:
    return a // b if isinstance(a, int) else a


def _combined(kind: type, cases: list[Range]) -> Range:
    """The range of an atom of this kind, from those of the values that it chooses among."""
    lows, highs = zip(*cases, strict=True)
    return (max if kind is Max else min)(lows), (min if kind is Min else max)(highs)


def _choices(atom: Expr) -> tuple[Expr, ...]:
    return atom.args[1:] if isinstance(atom, Select) else atom.args


def _of_atom(facts: Facts, atom: Expr) -> Range:
    if not isinstance(atom, FloorDiv):
        return _combined(type(atom), [bounds(facts, part) for part in _choices(atom)])
    (low, high), (least, most) = (bounds(facts, part) for part in atom.args)
    if least < 0:
        return ANYTHING
    least = max(least, 1)  # where it is 0, there is no value
    return (
        _floor(low, least) if low < 0 else 0 if most == INF else low // max(most, 1),
        _floor(high, least) if high >= 0 else -1,
    )


def _term_by_term(facts: Facts, expr: Expr) -> Range:
    total: Range = (0, 0)
    for monomial, factor in t.terms(expr).items():
        term: Range = (factor, factor)
        for base, exponent in t.powers(monomial).items():
            for _ in range(exponent):
                term = _product(term, bounds(facts, base))
        total = _sum(total, term)
    return total


@t.cached
def _cases(expr: Expr) -> int:
    is_choice = isinstance(expr, Atom) and not isinstance(expr, FloorDiv | Claim)
    return (len(_choices(expr)) - 1 if is_choice else 0) + sum(map(_cases, expr.args))


def _opening_an_atom(facts: Facts, expr: Expr) -> Range:
    """Term by term, `N - N // 2` and `N - min(N, 3)` could be anything. Look inside the atom."""
    atoms = [monomial for monomial in t.terms(expr) if isinstance(monomial, Atom)]
    if not atoms or len(atoms) > 2 * _MOST_CASES or _cases(expr) > _MOST_CASES:
        return ANYTHING
    if len(atoms) == 2 and all(isinstance(atom, Min | Max) for atom in atoms):
        return overlap(*(_opened(facts, expr, atom) for atom in atoms))  # each may give one end
    return _opened(facts, expr, max(atoms, key=t.size))


def _opened(facts: Facts, expr: Expr, atom: Expr) -> Range:
    factor = t.terms(expr)[atom]
    rest = t.plus(expr, atom, -factor)
    if not isinstance(atom, FloorDiv):
        kind = _NEGATED.get(type(atom), Select) if factor < 0 else type(atom)
        return _combined(kind, [bounds(facts, t.plus(rest, c, factor)) for c in _choices(atom)])
    top, bottom = atom.args
    if not isinstance(bottom, Number):
        return ANYTHING
    # bottom * (top // bottom) is top, less a remainder
    scaled = bounds(facts, t.plus(t.times(rest, bottom), top, factor))
    low, high = _sum(scaled, _product((-factor, -factor), (0, bottom.value - 1)))
    return -_floor(-low, bottom.value), _floor(high, bottom.value)


def _shifted(facts: Facts, expr: Expr) -> Range:
    """`2*N*N - N` is positive from N = 1 on, as writing N + 1 for N shows."""
    degree = max(sum(t.powers(monomial).values()) for monomial in t.terms(expr))
    if t.size(expr) > _LARGEST_TO_SHIFT or not 2 <= degree <= _HIGHEST_TO_SHIFT:
        return ANYTHING
    total = t.ZERO
    for monomial, factor in t.terms(expr).items():
        term = ONE
        for base, exponent in t.powers(monomial).items():
            if (low := bounds(facts, base)[0]) < 0 or exponent > _MOST_CASES:
                return ANYTHING
            for _ in range(exponent):
                term = t.times(term, t.plus(base, low))
        total = t.plus(total, term, factor)
    factors = dict(t.terms(total))
    offset = factors.pop(ONE, 0)
    return (
        offset if all(n > 0 for n in factors.values()) else -INF,
        offset if all(n < 0 for n in factors.values()) else INF,
    )
