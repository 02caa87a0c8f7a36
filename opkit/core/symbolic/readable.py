"""Putting a list of conditions as a person would, once inference has found them all.

Each in turn is rewritten or dropped in the light of the others, so the list as a whole allows
exactly the sizes that it did. `simplify` cannot afford this work for every claim that it builds.
"""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from opkit.core.errors import UndecidedError
from opkit.core.symbolic import periods, simplify
from opkit.core.symbolic import terms as t
from opkit.core.symbolic.expr import (
    And,
    Atom,
    Claim,
    Expr,
    FloorDiv,
    Max,
    NonNegative,
    Number,
    Or,
    Select,
    Stretch,
    Symbol,
    Verdict,
)
from opkit.core.symbolic.facts import Facts
from opkit.core.symbolic.ranges import bounds
from opkit.core.symbolic.text import to_python

_MOST_CLAIMS = 48  # that are worked on
_MOST_NEIGHBOURS = 12  # of one symbol: the other claims that are taken into account
_LARGEST = 200  # parts of a claim
_MOST_SYMBOLS = 6  # of a claim. Each brings neighbours, and no wording makes more of them readable
_MOST_CASES = 6  # alternatives of a claim
_MOST_SPLITS = 3  # into two cases, one inside the other


def readable(claims: Sequence[Expr], inputs: Mapping[str, int]) -> list[Verdict]:
    """Each claim in its clearest form, or True where the others imply it.

    They must have a value at every size, and so will the results.
    """
    found: list[Verdict] = list(claims)
    about = defaultdict(list)
    small = [place for place, claim in enumerate(claims) if _is_small(claim)]
    for place in small:
        for symbol in t.symbols(claims[place]):
            about[symbol].append(place)
    hard = [place for place in small if not _is_plain(claims[place])]
    for step in (_clearest, _pruned, _unless_implied):
        for place in sorted(hard[:_MOST_CLAIMS], key=lambda place: -t.size(claims[place])):
            near = {p for s in t.symbols(claims[place]) for p in about[s][:_MOST_NEIGHBOURS]}
            others = [x for p in sorted(near - {place}) if isinstance(x := found[p], Expr)]
            with suppress(UndecidedError):  # a product grew past its limit
                if isinstance(claim := found[place], Expr):
                    found[place] = step(_knowing(others, inputs), claim, others)
    return found


def _is_small(claim: Expr) -> bool:
    return t.size(claim) <= _LARGEST and len(t.symbols(claim)) <= _MOST_SYMBOLS


def _is_plain(claim: Expr) -> bool:
    """Such as `seq <= 512` or `a == 2*b`."""
    return not any(t.atoms(part) for part in claim.args)


def _knowing(claims: Sequence[Expr], inputs: Mapping[str, int]) -> Facts:
    """The bounds that these claims give. The simplest come first, as they simplify the others."""
    facts = Facts(inputs)
    parts = (part for claim in claims for part in _parts(And, claim))
    for part in sorted((each for each in parts if isinstance(each, NonNegative)), key=t.size):
        simplify.assume(facts, _restated(facts, part))
    return facts


def _parts(kind: type[Claim], claim: Expr) -> Sequence[Expr]:
    return [*claim.args] if isinstance(claim, kind) else [claim]


def _clearest(facts: Facts, claim: Expr, others: Sequence[Expr]) -> Verdict:
    restated = _restated(facts, claim)
    forms = [
        simplify.solved(facts, x) for x in (restated, _by_cases(facts, restated, _MOST_SPLITS))
    ]
    if any(form is True for form in forms):
        return True
    worded = [_total(facts, _with_remainders(facts, x)) for x in forms if isinstance(x, Expr)]
    return min([claim, *worded], key=_effort)


def _effort(claim: Expr) -> int:
    """How hard it is to read. A choice inside a comparison is worse than its letters say."""
    text = to_python(claim)
    return len(text) + 20 * text.count(" if ") + 10 * (text.count("//") + text.count("(-"))


def _restated(facts: Facts, claim: Expr) -> Verdict:
    """The claim over `_rebuilt` lengths."""
    if isinstance(claim, And | Or):
        return simplify.joined(facts, type(claim), *(_restated(facts, x) for x in claim.args))
    return simplify.compared(facts, type(claim), _rebuilt(facts, claim.args[0]))


def _rebuilt(facts: Facts, expr: Expr) -> Expr:
    """With `a if a != 1 else b` for a broadcast, and `-((n + 3) // 4)` for `(-n) // 4`."""
    if not expr.args:
        return simplify.simplified(facts, expr)
    if isinstance(expr, Select):
        test, a, b = expr.args
        return simplify.select(
            facts, _restated(facts, test), _rebuilt(facts, a), _rebuilt(facts, b)
        )
    parts = [_rebuilt(facts, part) for part in expr.args]
    if not isinstance(expr, Atom):
        return t.with_args(expr, parts)
    if isinstance(expr, Stretch):
        return functools.reduce(functools.partial(_unless_1, facts), reversed(parts))
    if isinstance(expr, FloorDiv) and isinstance(parts[1], Number) and parts[1].value > 0:
        top, bottom = parts
        if all(n < 0 for monomial, n in t.terms(top).items() if monomial is not t.ONE):
            return t.times(simplify.floordiv(facts, t.minus(t.minus(bottom, 1), top), bottom), -1)
    return simplify.atom(facts, type(expr), *parts)


def _unless_1(facts: Facts, otherwise: Expr, length: Expr) -> Expr:
    is_1 = simplify.zero(facts, t.minus(length, 1))
    return simplify.select(facts, is_1, otherwise, length)


def _by_cases(facts: Facts, claim: Verdict, splits: int) -> Verdict:
    """The claim with `and` and `or` in place of the choices inside it."""
    if isinstance(claim, bool) or not splits or not (choices := t.atoms(claim, Select)):
        return claim
    test = min(choices, key=lambda choice: (t.size(choice), to_python(choice))).args[0]
    tests = test, simplify.negated(facts, test)
    cases = []
    for each in tests:
        there = Facts(facts.inputs, facts)
        simplify.assume(there, each)
        cases.append(_by_cases(there, simplify.decided(there, claim), splits - 1))
    for place in (0, 1):
        if cases[place] is True:
            return simplify.joined(facts, Or, tests[place], cases[1 - place])
    both = (simplify.joined(facts, And, *pair) for pair in zip(tests, cases, strict=True))
    return cases[0] if cases[0] == cases[1] else simplify.joined(facts, Or, *both)


def _with_remainders(facts: Facts, claim: Expr) -> Expr:
    if not t.atoms(claim, FloorDiv):
        return claim
    forms = [claim]
    if isinstance(claim, And | Or):
        kind, parts = type(claim), [_with_remainders(facts, part) for part in claim.args]
        forms.append(kind(*(each for part in parts for each in _parts(kind, part))))
    if len(symbols := t.symbols(claim)) == 1:
        forms.append(periods.with_remainders(claim, bounds(facts, *symbols)[0]))
    return min(forms, key=_effort)


def _total(facts: Facts, claim: Expr) -> Expr:
    """With a value at every size. A divisor that cannot be 0 is replaced wherever it is a factor,
    so that a remainder is still printed as one."""
    whole = simplify.total(Facts(facts.inputs), claim)
    divisors = {
        each.args[1] for each in t.atoms(claim, FloorDiv) if isinstance(each.args[1], Symbol)
    }
    guarded: dict[Expr, Expr] = {b: Max(b, t.ONE) for b in divisors if bounds(facts, b)[0] >= 1}
    if not guarded or any(each.args[1].args for each in t.atoms(claim, FloorDiv)):
        return whole
    return min([whole, _replaced(claim, guarded)], key=_effort) if divisors == {*guarded} else whole


def _replaced(expr: Expr, new: Mapping[Expr, Expr]) -> Expr:
    if not expr.args:
        return new.get(expr, expr)
    return t.with_args(expr, [_replaced(part, new) for part in expr.args])


def _pruned(facts: Facts, claim: Expr, others: Sequence[Expr]) -> Expr:
    """Without the alternatives that the other claims leave no room of their own."""
    cases = list(_parts(Or, claim))
    choices = [_restated(facts, other) for other in others if isinstance(other, Or)]
    for case in tuple(cases) if len(cases) <= _MOST_CASES else ():
        if len(cases) == 1 or isinstance(plain := _restated(facts, case), bool):
            continue
        there, rest = simplify.given(facts, plain), [each for each in cases if each != case]
        wanted = _restated(there, Or(*rest))
        for choice in (simplify.decided(there, c) for c in choices if not isinstance(c, bool)):
            if choice is not True and (choice is False or _implies(there, choice, wanted)):
                cases = rest
                break
    return Or(*cases) if cases[1:] else cases[0]


def _unless_implied(facts: Facts, claim: Expr, others: Sequence[Expr]) -> Verdict:
    wanted = _restated(facts, claim)
    premises = [_restated(facts, part) for other in others for part in _parts(And, other)]
    is_implied = any(_implies(facts, p, wanted) for p in premises if not isinstance(p, bool))
    return True if is_implied or wanted is True else claim


def _implies(facts: Facts, premise: Expr, claim: Verdict) -> bool:
    """Whether that can be proved from each of the premise's alternatives."""
    return all(_follows(facts, case, claim) for case in _parts(Or, premise))


def _follows(facts: Facts, premise: Expr, claim: Verdict) -> bool:
    if isinstance(claim, bool) or premise in _parts(Or, claim):
        return claim is not False
    if simplify.decided(simplify.given(facts, premise), claim) is True:
        return True
    symbols = t.symbols(premise)
    alike = [part for part in _parts(Or, claim) if t.symbols(part) == symbols]
    if len(symbols) > 1 or not alike:
        return False
    return periods.implies(premise, Or(*alike), bounds(facts, *symbols))
