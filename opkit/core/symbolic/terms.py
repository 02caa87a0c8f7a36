"""The form of an expression: a polynomial, kept expanded by sympy, over symbols and atoms.

The atoms are classes of our own, which sympy never rewrites. Its `floor` goes through fractions,
its `Piecewise` rewrites what surrounds it, and its `Min` takes a millisecond to build.
"""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import sympy

from opkit.core.errors import UndecidedError

Expr: TypeAlias = Any  # sympy has no type annotations

cached = functools.lru_cache(maxsize=1 << 15)
LARGEST_TO_SPLIT = 40  # into cases. Beyond it that costs much time, and seldom simplifies
_MOST_PRODUCTS = 500  # of terms, when two sums are multiplied out
_MOST_FACTORS = 1000  # in one term, and bits in its coefficient
_WIDEST_NUMBER = 128  # bits. Each one beyond these counts as a part of the expression
ZERO, ONE = sympy.S.Zero, sympy.S.One
_compare = cached(sympy.Basic.compare)
_in_order = functools.cmp_to_key(_compare)


class Atom(sympy.Expr):  # type: ignore[misc]
    is_commutative = True

    # Equal atoms are mostly one object, so comparing them need not look inside.
    __new__ = staticmethod(cached(sympy.Expr.__new__))  # type: ignore[assignment]


class FloorDiv(Atom):
    """`a // b`"""


class Min(Atom):
    """The least of its arguments."""


class Max(Atom):
    """The greatest of its arguments."""


class Select(Atom):
    """`a if condition else b`, from (condition, a, b)."""


class Stretch(Atom):
    """What lengths broadcast to: any of them that is not 1."""


class Claim(Atom):
    """A condition. One that is decided is a Python bool instead."""


class Zero(Claim):
    """`a == 0`"""


class NonZero(Claim):
    """`a != 0`"""


class NonNegative(Claim):
    """`a >= 0`"""


class And(Claim):
    """All of its arguments hold."""


class Or(Claim):
    """One of its arguments holds."""


def symbol(name: str) -> Expr:
    """A length: an integer that may be 0. The name is a label and is never parsed."""
    return sympy.Symbol(name, integer=True, nonnegative=True)


def number(value: Any) -> Expr:
    return sympy.Integer(value) if isinstance(value, int) else value


@cached
def terms(expr: Expr) -> Mapping[Expr, int]:
    """The coefficient of each monomial. The constant's monomial is ONE."""
    pairs = (term.as_coeff_Mul() for term in sympy.Add.make_args(expr))
    return {monomial: int(factor) for factor, monomial in pairs if factor}


def polynomial(coefficients: Mapping[Expr, int]) -> Expr:
    """The sum that sympy would build, which would take it several times as long."""
    parts = [_term(factor, monomial) for monomial, factor in coefficients.items() if factor]
    return _sum(*sorted(parts, key=_in_order))


@cached
def _sum(*parts: Expr) -> Expr:
    return sympy.Add(*parts, evaluate=False)


@cached
def _term(factor: int, monomial: Expr) -> Expr:
    if max(factor.bit_length(), sum(powers(monomial).values())) > _MOST_FACTORS:
        raise UndecidedError(f"a term of a length has more than {_MOST_FACTORS} factors or bits.")
    if monomial is ONE or factor == 1:
        return number(factor) if monomial is ONE else monomial
    return sympy.Mul(number(factor), *sympy.Mul.make_args(monomial), evaluate=False)


@cached
def powers(monomial: Expr) -> Mapping[Expr, int]:
    """The exponent of each symbol and atom."""
    pairs = (factor.as_base_exp() for factor in sympy.Mul.make_args(monomial) if factor is not ONE)
    return {base: int(exponent) for base, exponent in pairs}


@cached
def plus(a: Expr, b: Expr, times_b: int = 1) -> Expr:
    total = dict(terms(number(a)))
    for monomial, factor in terms(number(b)).items():
        total[monomial] = total.get(monomial, 0) + times_b * factor
    return polynomial(total)


def summed(*parts: Expr) -> Expr:
    """In one step, since adding them one by one would copy all the terms each time."""
    total: Counter[Expr] = Counter()
    for part in parts:
        total.update(terms(part))
    return polynomial(total)


def minus(a: Expr, b: Expr) -> Expr:
    return plus(a, b, -1)


@cached
def times(a: Expr, b: Expr) -> Expr:
    total: dict[Expr, int] = {}
    lefts, rights = terms(number(a)), terms(number(b))
    if min(len(lefts), len(rights)) > 1 and len(lefts) * len(rights) > _MOST_PRODUCTS:
        raise UndecidedError(f"a product of lengths has more than {_MOST_PRODUCTS} terms.")
    for left, i in lefts.items():
        for right, j in rights.items():
            monomial = _product(left, right)
            total[monomial] = total.get(monomial, 0) + i * j
    return polynomial(total)


@cached
def _product(a: Expr, b: Expr) -> Expr:
    return _monomial(Counter(powers(a)) + Counter(powers(b)))


def _monomial(exponents: Mapping[Expr, int]) -> Expr:
    """The product that sympy would build. To do so, it would first import much more of itself."""
    factors = [
        base if n == 1 else sympy.Pow(base, n, evaluate=False) for base, n in exponents.items() if n
    ]
    return sympy.Mul(*sorted(factors, key=_in_order), evaluate=False)


@cached
def common_factor(*exprs: Expr) -> Expr:
    """The largest monomial that divides every term."""
    first, *rest = [powers(monomial) for expr in exprs for monomial in terms(expr)]
    shared = {base: min([n, *(other.get(base, 0) for other in rest)]) for base, n in first.items()}
    return _monomial(shared)


def without_factor(expr: Expr, factor: Expr) -> Expr:
    if factor is ONE:
        return expr
    gone = Counter(powers(factor))
    return polynomial({_monomial(Counter(powers(m)) - gone): n for m, n in terms(expr).items()})


class Affine(NamedTuple):
    """`scale * core + offset`. Expressions that differ only in the two numbers share a core."""

    scale: int
    core: Expr
    offset: int


@cached
def affine(expr: Expr) -> Affine:
    rest = dict(terms(expr))
    offset = rest.pop(ONE, 0)
    leading = min(rest, key=_in_order)
    scale = math.gcd(*rest.values()) * (1 if rest[leading] > 0 else -1)
    return Affine(scale, polynomial({m: n // scale for m, n in rest.items()}), offset)


@cached
def as_extreme(expr: Expr) -> tuple[type, tuple[Expr, ...]] | None:
    """`N - min(N, 1)` is the Max of 0 and N - 1.

    None unless one term is a Min or a Max that contains all the other terms that are.
    """
    found = [monomial for monomial in terms(expr) if isinstance(monomial, Min | Max)]
    if not found or size(expr) > LARGEST_TO_SPLIT:
        return None
    atom = max(found, key=size)
    if not all(map(atom.has, found)):
        return None
    factor = terms(expr)[atom]
    kind = Min if isinstance(atom, Min) == (factor > 0) else Max
    return kind, tuple(plus(plus(expr, atom, -factor), part, factor) for part in atom.args)


@cached
def symbols(expr: Expr) -> frozenset[Expr]:
    return frozenset([expr]) if expr.is_Symbol else frozenset().union(*map(symbols, expr.args))


@cached
def size(expr: Expr) -> int:
    """How many parts it has when written out."""
    if expr.is_Integer:
        return max(int(expr.p.bit_length()) - _WIDEST_NUMBER, 1)
    if expr.is_Pow:
        return 1 + size(expr.base) * int(expr.exp)
    twice = expr.args[:-1] if isinstance(expr, Stretch) else ()
    return 1 + sum(map(size, (*expr.args, *twice)))


_MEANINGS: dict[type, Callable[..., Any]] = {
    sympy.Add: lambda *values: sum(values),
    sympy.Mul: lambda *values: math.prod(values),
    sympy.Pow: operator.pow,
    FloorDiv: operator.floordiv,
    Min: min,
    Max: max,
    Stretch: lambda *values: next((value for value in values if value != 1), 1),
    Zero: lambda value: value == 0,
    NonZero: lambda value: value != 0,
    NonNegative: lambda value: value >= 0,
    And: lambda *values: all(values),
    Or: lambda *values: any(values),
}


def meaning(expr: Expr) -> Callable[..., Any]:
    """The function of its arguments' values that it stands for. Here nothing raises.

    A division by 0 gives 0, since it may lie in the branch of a Select that is not taken.
    """
    if isinstance(expr, Select):
        return lambda condition, a, b: a if condition else b
    if isinstance(expr, FloorDiv):
        return lambda a, b: a // b if b else 0
    pairwise = {sympy.Add: operator.add, sympy.Mul: operator.mul} if len(expr.args) == 2 else {}
    return pairwise.get(type(expr)) or _MEANINGS[type(expr)]


def evaluated(expr: Expr, sizes: Mapping[str, int]) -> Any:
    """The int or bool at these sizes. It may raise ZeroDivisionError."""
    if expr.is_Integer:
        return expr.p
    if expr.is_Symbol:
        return sizes[expr.name]
    if isinstance(expr, Select):
        return evaluated(expr.args[1 if evaluated(expr.args[0], sizes) else 2], sizes)
    return _MEANINGS[type(expr)](*[evaluated(part, sizes) for part in expr.args])
