"""The form of an expression: an expanded polynomial over symbols and atoms."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from opkit.core.errors import UndecidedError
from opkit.core.symbolic.expr import (
    Add,
    And,
    Atom,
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
    Zero,
)

Polynomial: TypeAlias = Expr | int

cached = functools.lru_cache(maxsize=1 << 15)
LARGEST_TO_SPLIT = 40  # into cases. Beyond it that costs much time, and seldom simplifies
_MOST_PRODUCTS = 500  # of terms, when two sums are multiplied out
_MOST_FACTORS = 1000  # in one term, and bits in its coefficient
_WIDEST_NUMBER = 128  # bits. Each one beyond these counts as a part of the expression
ZERO: Expr = Number(0)
ONE: Expr = Number(1)
_in_order = operator.attrgetter("order")


def number(value: Polynomial) -> Expr:
    return Number(int(value)) if isinstance(value, int) else value


def _parts(kind: type[Expr], expr: Expr) -> tuple[Expr, ...]:
    return expr.args if isinstance(expr, kind) else (expr,)


def _joined(kind: type[Expr], parts: Iterable[Expr], empty: Expr) -> Expr:
    first, *rest = sorted(parts, key=_in_order) or [empty]
    return kind(first, *rest) if rest else first


@cached
def terms(expr: Expr) -> Mapping[Expr, int]:
    """The coefficient of each monomial. The constant's monomial is ONE."""
    found = {}
    for term in _parts(Add, expr):
        first, *rest = _parts(Mul, term)
        if not isinstance(first, Number):
            found[term] = 1
        elif first.value:
            found[_joined(Mul, rest, ONE)] = first.value
    return found


def polynomial(coefficients: Mapping[Expr, int]) -> Expr:
    """The expression with these `terms`."""
    return _joined(Add, [_term(n, monomial) for monomial, n in coefficients.items() if n], ZERO)


@cached
def _term(factor: int, monomial: Expr) -> Expr:
    if max(factor.bit_length(), sum(powers(monomial).values())) > _MOST_FACTORS:
        raise UndecidedError(f"a term of a length has more than {_MOST_FACTORS} factors or bits.")
    if monomial is ONE or factor == 1:
        return number(factor) if monomial is ONE else monomial
    return Mul(number(factor), *_parts(Mul, monomial))


@cached
def powers(monomial: Expr) -> Mapping[Expr, int]:
    """The exponent of each symbol and atom."""
    factors = () if monomial is ONE else _parts(Mul, monomial)
    return dict((x.args[0], x.exponent) if isinstance(x, Pow) else (x, 1) for x in factors)


@cached
def plus(a: Polynomial, b: Polynomial, times_b: int = 1) -> Expr:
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


def minus(a: Polynomial, b: Polynomial) -> Expr:
    return plus(a, b, -1)


@cached
def times(a: Polynomial, b: Polynomial) -> Expr:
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
    """The monomial with these `powers`."""
    factors = [base if n == 1 else Pow(base, Number(n)) for base, n in exponents.items() if n]
    return _joined(Mul, factors, ONE)


def quotient(a: Expr, b: Expr) -> Expr | None:
    """`a / b` if that is a polynomial, by long division. None too if it has very many terms."""
    bases = sorted({base for m in (*terms(a), *terms(b)) for base in powers(m)}, key=_in_order)

    def exponents(monomial: Expr) -> list[int]:
        return [powers(monomial).get(base, 0) for base in bases]

    leading, left, found = max(terms(b), key=exponents), dict(terms(a)), dict[Expr, int]()
    while left and len(found) < _MOST_PRODUCTS:
        top = max(left, key=exponents)
        factor, remainder = divmod(left[top], terms(b)[leading])
        if remainder or common_factor(top, leading) is not leading:
            return None
        monomial = without_factor(top, leading)
        found[monomial] = factor
        for each, n in terms(b).items():
            product = _product(monomial, each)
            if coefficient := left.pop(product, 0) - factor * n:
                left[product] = coefficient
    return None if left else polynomial(found)


def with_args(expr: Expr, args: Sequence[Expr]) -> Expr:
    """A node of the same kind over other arguments. A polynomial is expanded again."""
    if isinstance(expr, Atom):
        return type(expr)(*args)
    if isinstance(expr, Add):
        return summed(*args)
    return functools.reduce(times, [args[0]] * expr.exponent if isinstance(expr, Pow) else args)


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
def as_extreme(expr: Expr) -> tuple[type[Atom], tuple[Expr, ...]] | None:
    """`N - min(N, 1)` is the Max of 0 and N - 1.

    None unless one term is a Min or a Max that contains all the other terms that are.
    """
    found = [monomial for monomial in terms(expr) if isinstance(monomial, Min | Max)]
    if not found or size(expr) > LARGEST_TO_SPLIT:
        return None
    atom = max(found, key=size)
    if not all(each in nodes(atom) for each in found):
        return None
    factor = terms(expr)[atom]
    kind = Min if isinstance(atom, Min) == (factor > 0) else Max
    return kind, tuple(plus(plus(expr, atom, -factor), part, factor) for part in atom.args)


def nodes(expr: Expr) -> set[Expr]:
    """It, and all that is inside it."""
    found, stack = {expr}, [expr]
    while stack:
        stack += (new := {*stack.pop().args} - found)
        found |= new
    return found


def atoms(expr: Expr, kind: type[Atom] = Atom) -> list[Expr]:
    """Those of that kind, at any depth."""
    return [each for each in nodes(expr) if isinstance(each, kind)]


@cached
def symbols(expr: Expr) -> frozenset[Symbol]:
    if isinstance(expr, Symbol):
        return frozenset([expr])
    return frozenset().union(*map(symbols, expr.args))


@cached
def size(expr: Expr) -> int:
    """How many parts it has when written out."""
    if isinstance(expr, Number):
        return max(expr.value.bit_length() - _WIDEST_NUMBER, 1)
    if isinstance(expr, Pow):
        return 1 + size(expr.args[0]) * expr.exponent
    twice = expr.args[:-1] if isinstance(expr, Stretch) else ()
    return 1 + sum(map(size, (*expr.args, *twice)))


_MEANINGS: dict[type, Callable[..., int]] = {
    Add: lambda *values: sum(values),
    Mul: lambda *values: math.prod(values),
    Pow: operator.pow,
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


def meaning(expr: Expr) -> Callable[..., int]:
    """The function of its arguments' values that it stands for. Here nothing raises.

    A division by 0 gives 0, since it may lie in the branch of a Select that is not taken.
    """
    if isinstance(expr, Select):
        return lambda condition, a, b: a if condition else b
    if isinstance(expr, FloorDiv):
        return lambda a, b: a // b if b else 0
    if isinstance(expr, Add | Mul) and len(expr.args) == 2:
        return operator.add if isinstance(expr, Add) else operator.mul
    return _MEANINGS[type(expr)]


def evaluated(expr: Expr, sizes: Mapping[str, int]) -> int:
    """The int or bool at these sizes. It may raise ZeroDivisionError."""
    if isinstance(expr, Number):
        return expr.value
    if isinstance(expr, Symbol):
        return sizes[expr.name]
    if isinstance(expr, Select):
        return evaluated(expr.args[1 if evaluated(expr.args[0], sizes) else 2], sizes)
    return _MEANINGS[type(expr)](*[evaluated(part, sizes) for part in expr.args])
