"""Expressions as Python text, which gives the same value when it is evaluated."""

from opkit.core.symbolic import terms as t
from opkit.core.symbolic.expr import (
    And,
    Expr,
    FloorDiv,
    Max,
    Min,
    NonNegative,
    NonZero,
    Number,
    Or,
    Select,
    Stretch,
    Symbol,
    Zero,
)
from opkit.core.symbolic.terms import ONE

_RELATIONS: dict[type[Expr], str] = {Zero: "==", NonZero: "!=", NonNegative: ">="}


@t.cached
def to_python(expr: Expr) -> str:
    if isinstance(expr, Number | Symbol):
        return str(expr.value if isinstance(expr, Number) else expr.name)
    parts = expr.args
    if type(expr) in _RELATIONS:
        return _comparison(parts[0], _RELATIONS[type(expr)])
    if isinstance(expr, And | Or):
        return (" and " if isinstance(expr, And) else " or ").join(map(_clause, parts))
    if isinstance(expr, FloorDiv):
        return f"{_operand(parts[0])} // {_operand(parts[1])}"
    if isinstance(expr, Min | Max):
        return f"{type(expr).__name__.lower()}({', '.join(map(to_python, parts))})"
    if isinstance(expr, Select):
        return f"{_branch(parts[1])} if {to_python(parts[0])} else {to_python(parts[2])}"
    if isinstance(expr, Stretch):
        firsts = "".join(f"{text} if {text} != 1 else " for text in map(_branch, parts[:-1]))
        return firsts + to_python(parts[-1])
    return _remainder(expr) or _sum(expr)


def _clause(claim: Expr) -> str:
    return f"({to_python(claim)})" if isinstance(claim, And | Or) else to_python(claim)


def _branch(expr: Expr) -> str:
    return f"({to_python(expr)})" if isinstance(expr, Select | Stretch) else to_python(expr)


def _operand(expr: Expr) -> str:
    is_tight = isinstance(expr, (Symbol, Min | Max)) or (
        isinstance(expr, Number) and expr.value >= 0
    )
    return to_python(expr) if is_tight else f"({to_python(expr)})"


def _sum(expr: Expr) -> str:
    rows = []
    for monomial, factor in t.terms(expr).items():
        parts = sorted(_operand(base) for base, n in t.powers(monomial).items() for _ in range(n))
        body = "*".join(parts if abs(factor) == 1 and parts else [str(abs(factor)), *parts])
        is_quotient = isinstance(monomial, FloorDiv) and abs(factor) == 1
        bare = to_python(monomial) if is_quotient else body
        rows.append((not parts, factor < 0, -len(parts), parts, body, bare))
    rows.sort()
    if all(row[1] for row in rows[:-1]) and not rows[-1][1]:  # 512 - N, not -N + 512
        rows.insert(0, rows.pop())
    (_, negative, _, _, body, bare), *rest = rows
    first = f"-{body}" if negative else bare  # -(a // b) is not -a // b
    return first + "".join(f" {'-' if row[1] else '+'} {row[-1]}" for row in rest)


def _remainder(expr: Expr) -> str | None:
    """`a % b` is kept as `a - b*(a // b)`, so that it cancels against quotients."""
    for monomial in t.terms(expr):
        for atom in t.powers(monomial):
            if isinstance(atom, FloorDiv):
                a, b = atom.args
                if expr == t.minus(a, t.times(b, atom)):
                    return f"{_operand(a)} % {_operand(b)}"
    return None


def _comparison(expr: Expr, relation: str) -> str:
    """`expr <relation> 0`, with every term on the side where it is positive."""
    offset = t.terms(expr).get(ONE, 0)
    variable = t.minus(expr, offset)
    flipped = "<=" if relation == ">=" else relation
    if remainder := _remainder(variable):
        return f"{remainder} {relation} {-offset}"
    if remainder := _remainder(t.times(variable, -1)):
        return f"{remainder} {flipped} {offset}"
    left = t.polynomial({m: n for m, n in t.terms(variable).items() if n > 0})
    if left is t.ZERO:
        return f"{_branch(t.times(variable, -1))} {flipped} {offset}"
    return f"{_branch(left)} {relation} {_branch(t.minus(left, expr))}"
