"""Dimensions: a plain int, or an expression over named lengths.

Comparing dimensions gives a bool when the answer is the same at every size, and otherwise a
Condition, which refuses to be branched on. What a shape rule does with one is in `conditions`.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from opkit.core.errors import ArgumentError, UndecidedError


class _Expression:
    """A sympy expression, wrapped because sympy answers `A == B` with a silent False."""

    __slots__ = ("expr",)

    def __init__(self, expr: Any) -> None:
        self.expr = expr

    def _sympy_(self) -> Any:
        return self.expr

    def __repr__(self) -> str:
        from opkit.core import symbolic

        return symbolic.to_python(self.expr)


def _apply(operation: str, *operands: object) -> Any:
    from opkit.core import symbolic

    if not all(isinstance(operand, int | _Expression) for operand in operands):
        return NotImplemented
    expr = symbolic.apply(operation, *operands)
    if operation in ("and", "or", "not"):
        return Condition(expr) if expr.free_symbols else bool(expr)
    return int(expr) if expr.is_Integer else SymDim(expr)


class Condition(_Expression):
    """A comparison that is true at some sizes only. Combine with `&` and `|`."""

    __slots__ = ()

    def __bool__(self) -> bool:
        raise UndecidedError(
            f"cannot branch on {self}: it holds at some sizes only.\n"
            "In a shape rule, use known(), require() or select() from opkit.kernels."
        )

    def __and__(self, other: "Truth") -> "Truth":
        return _apply("and", self, other)  # type: ignore[no-any-return]

    def __or__(self, other: "Truth") -> "Truth":
        return _apply("or", self, other)  # type: ignore[no-any-return]

    __rand__ = __and__
    __ror__ = __or__


def _arithmetic(operation: str, reflected: bool = False) -> Callable[["SymDim", "Dim"], "Dim"]:
    if reflected:
        return lambda self, other: _apply(operation, other, self)
    return lambda self, other: _apply(operation, self, other)


def _comparison(relation: str) -> Callable[["SymDim", Any], Any]:
    def compare(self: "SymDim", other: Any) -> Any:
        from opkit.core import symbolic

        if isinstance(other, str) and relation in ("==", "!="):
            return (self.name == other) == (relation == "==")
        if not isinstance(other, int | SymDim):
            return NotImplemented
        answer = symbolic.compare(self.expr, relation, identity(other))
        return answer if isinstance(answer, bool) else Condition(answer)

    return compare


class SymDim(_Expression):
    """A length that depends on named lengths, such as `2*batch + 1`."""

    __slots__ = ()

    __add__ = __radd__ = _arithmetic("+")
    __mul__ = __rmul__ = _arithmetic("*")
    __sub__, __rsub__ = _arithmetic("-"), _arithmetic("-", reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic("//"), _arithmetic("//", reflected=True)
    __mod__, __rmod__ = _arithmetic("%"), _arithmetic("%", reflected=True)
    __eq__, __ne__ = _comparison("=="), _comparison("!=")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")

    @property
    def name(self) -> str | None:
        """The name, if this is one symbol alone. A symbol equals its name."""
        return str(self.expr.name) if self.expr.is_Symbol else None

    @property
    def symbols(self) -> frozenset[str]:
        """The names that it depends on."""
        return frozenset(symbol.name for symbol in self.expr.free_symbols)

    def __neg__(self) -> "Dim":
        return self * -1

    def __hash__(self) -> int:
        return hash(self.name or self.expr)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        raise UndecidedError(f"a number is needed here, but the length {self} is symbolic.")


Dim: TypeAlias = int | SymDim
Shape: TypeAlias = tuple[Dim, ...]
Truth: TypeAlias = bool | Condition


def symbol(name: str) -> SymDim:
    """The length called `name`."""
    from opkit.core import symbolic

    return SymDim(symbolic.symbol(name))


def as_shape(values: Any, what: str) -> Shape:
    """Dimensions from a sequence of ints, names and symbolic dimensions."""
    try:
        if not isinstance(values, str | bytes | set | dict):
            return tuple(_as_dim(value) for value in values)
    except TypeError:
        pass
    raise ArgumentError(f"{what} must be a sequence of ints or names, found {values!r}.")


def _as_dim(value: Any) -> Dim:
    if isinstance(value, SymDim):
        return value
    if isinstance(value, bool):
        raise TypeError
    return symbol(value) if isinstance(value, str) and value else operator.index(value)


def identity(dim: Dim) -> Any:
    """A stand-in whose `==` asks "written the same?", for cache keys. It never raises."""
    return dim.expr if isinstance(dim, SymDim) else dim


def typical(dim: Dim) -> int:
    """An int itself, else the magnitude at large sizes: enough to choose a layout by."""
    if isinstance(dim, int):
        return dim
    from opkit.core import symbolic

    return symbolic.typical(dim.expr)


def product(dims: Shape | list[Dim]) -> Dim:
    """All the dimensions multiplied; 1 for none."""
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def minimum(a: Dim, b: Dim) -> Dim:
    """`min`, without branching."""
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else _apply("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    """`max`, without branching."""
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else _apply("max", a, b)


def negated(condition: Truth) -> Truth:
    """`not condition`, without branching."""
    return not condition if isinstance(condition, bool) else _apply("not", condition)


def select(condition: Truth, a: Dim, b: Dim) -> Dim:
    """`a if condition else b`, without branching."""
    if isinstance(condition, bool):
        return a if condition else b
    return _apply("select", condition, a, b)  # type: ignore[no-any-return]
