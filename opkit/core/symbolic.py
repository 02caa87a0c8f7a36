"""The sympy behind symbolic dimensions. Imported only once a symbol appears."""

import zlib
from contextlib import suppress
from typing import Any, TypeAlias

import sympy
from sympy.printing.precedence import PRECEDENCE
from sympy.printing.str import StrPrinter

from opkit.core.errors import ZeroDivisorError

Expr: TypeAlias = Any  # sympy has no type annotations

_TYPICAL_LENGTH = 5040  # large and divisible by much, so that typical lengths stay distinct from 1


class FloorDiv(sympy.Function):  # type: ignore[misc]
    """`a // b`. sympy's own floor(a / b) goes through fractions, and never merges when nested."""

    is_integer = True

    @classmethod
    def eval(cls, a: Expr, b: Expr) -> Expr:
        if b == 0:
            raise ZeroDivisorError(f"the length {to_python(a)} is divided by 0.")
        if a.is_Integer and b.is_Integer:
            return a // b
        if not b.is_Integer:
            quotient = sympy.cancel(a / b)
            return sympy.expand(quotient) if quotient.is_integer else None
        terms = a.as_coefficients_dict()
        if b < 0:
            return cls(-a, -b)
        whole = sum(
            factor // b * term for term, factor in terms.items() if _leaves(factor, term, b)
        )
        if whole != 0:
            return whole + cls(sympy.expand(a - whole * b), b)
        offset, inner = a.as_coeff_Add()
        if isinstance(inner, cls) and inner.args[1].is_Integer:
            top, bottom = inner.args
            return cls(top + offset * bottom, bottom * b)
        return None

    def _eval_is_extended_nonnegative(self) -> bool | None:
        return True if all(arg.is_nonnegative for arg in self.args) else None


def _leaves(factor: Expr, term: Expr, divisor: Expr) -> bool:
    """Whether a term can move out of a floor division: multiples can, and the constant's share."""
    return bool(term == 1 or factor % divisor == 0)


class Select(sympy.Function):  # type: ignore[misc]
    """`a if condition else b`. Unlike Piecewise, it does not rewrite what surrounds it."""

    is_integer = True

    @classmethod
    def eval(cls, condition: Expr, a: Expr, b: Expr) -> Expr:
        if condition is sympy.true or a == b:
            return a
        return b if condition is sympy.false else None

    def _eval_is_extended_nonnegative(self) -> bool | None:
        return True if all(arg.is_nonnegative for arg in self.args[1:]) else None


class _PythonPrinter(StrPrinter):  # type: ignore[misc]
    """Prints with Python's operators alone, so that the text can be evaluated."""

    def _operand(self, expr: Expr) -> str:
        return str(self.parenthesize(expr, PRECEDENCE["Mul"]))

    def _print_FloorDiv(self, expr: Expr) -> str:
        return f"({self._operand(expr.args[0])} // {self._operand(expr.args[1])})"

    def _print_Select(self, expr: Expr) -> str:
        condition, a, b = map(self._print, expr.args)
        return f"({a} if {condition} else {b})"

    def _print_Pow(self, expr: Expr) -> str:
        return "*".join([self._operand(expr.base)] * int(expr.exp))

    def _print_Min(self, expr: Expr) -> str:
        return f"min({self.stringify(expr.args, ', ')})"

    def _print_Max(self, expr: Expr) -> str:
        return f"max({self.stringify(expr.args, ', ')})"

    def _print_Relational(self, expr: Expr) -> str:
        return f"{self._print(expr.lhs)} {expr.rel_op} {self._print(expr.rhs)}"

    def _print_And(self, expr: Expr) -> str:
        return f"({self.stringify(expr.args, ' and ')})"

    def _print_Or(self, expr: Expr) -> str:
        return f"({self.stringify(expr.args, ' or ')})"


def to_python(expr: Expr) -> str:
    """The expression as Python text."""
    text = str(_PythonPrinter().doprint(expr))
    return text[1:-1] if isinstance(expr, FloorDiv | Select | sympy.And | sympy.Or) else text


def symbol(name: str) -> Expr:
    """A length: an integer that may be 0. The name is a label and is never parsed."""
    return sympy.Symbol(name, integer=True, nonnegative=True)


def compare(a: Expr, relation: str, b: Expr) -> Expr:
    """True or False if that is so at every size, else the relation itself."""
    difference = sympy.expand(a - b)
    decided = {
        "==": lambda: difference.is_zero,
        "!=": lambda: difference.is_nonzero,
        ">=": lambda: difference.is_nonnegative,
        ">": lambda: difference.is_positive,
        "<=": lambda: difference.is_nonpositive,
        "<": lambda: difference.is_negative,
    }[relation]()
    return sympy.Rel(a, b, relation, evaluate=False) if decided is None else decided


def typical(expr: Expr) -> int:
    """The magnitude when every symbol is large.

    With all symbols alike, `A - B` and `A % 2` would pass for empty, so then other sizes are tried.
    """
    symbols = expr.free_symbols
    alike = dict.fromkeys(symbols, _TYPICAL_LENGTH)
    unlike = {s: _TYPICAL_LENGTH * (2 + zlib.crc32(s.name.encode()) % 251) - 1 for s in symbols}
    for sizes in (alike, unlike):
        with suppress(ZeroDivisionError):
            if value := int(expr.xreplace({s: sympy.Integer(n) for s, n in sizes.items()})):
                return abs(value)
    return _TYPICAL_LENGTH


OPERATIONS = {
    "+": lambda a, b: a + b,
    "-": lambda a, b: a - b,
    "*": lambda a, b: sympy.expand(a * b),
    "//": FloorDiv,
    "%": lambda a, b: sympy.expand(a - b * FloorDiv(a, b)),
    "min": sympy.Min,
    "max": sympy.Max,
    "and": sympy.And,
    "or": sympy.Or,
    "not": lambda a: sympy.to_nnf(sympy.Not(a), simplify=False),
    "select": Select,
}


def apply(operation: str, *operands: Expr) -> Expr:
    """One of OPERATIONS on expressions, ints and bools."""
    return OPERATIONS[operation](*(sympy.sympify(operand, strict=True) for operand in operands))
