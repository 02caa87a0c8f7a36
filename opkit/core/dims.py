"""Dimensions: a plain int, or an expression over named lengths.

Comparing dimensions gives a bool when the answer is the same at every size that the conditions
so far allow, and otherwise a Condition, which refuses to be branched on unless the shape
environment has hints. What a shape rule does with one is in `conditions`.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from opkit.core import symbolic
from opkit.core.errors import ArgumentError, UndecidedError
from opkit.core.shape_env import current
from opkit.core.symbolic.expr import Claim, Expr, Number, Symbol

_MOST_PARTS = 250


class _Expression:
    """An expression's tree, with operators that use what the shape environment knows."""

    __slots__ = ("expr",)

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    @property
    def symbols(self) -> frozenset[str]:
        """The names that it depends on."""
        return frozenset(symbol.name for symbol in symbolic.symbols(self.expr))

    def __repr__(self) -> str:
        return symbolic.to_python(self.expr)


def apply(operation: str, *operands: object) -> Any:
    """One of the operations of `symbolic.apply`, on dimensions and conditions."""
    parts: list[Any] = [operation]
    for operand in operands:
        if isinstance(operand, _Expression):
            parts.append(operand.expr)
        elif isinstance(operand, int):
            parts.append(int(operand))
        else:
            return NotImplemented
    facts, key = current().facts, tuple(parts)
    result = facts.remembered.get(key)  # shape rules ask the same few questions again and again
    if result is None:
        result = symbolic.apply(facts, *key)
        if not isinstance(result, int):
            result = Condition(result) if isinstance(result, Claim) else SymDim(result)
        facts.remember(key, result)
    return result


class Condition(_Expression):
    """A comparison that is true at some sizes only. Combine with `&` and `|`."""

    __slots__ = ()

    def __bool__(self) -> bool:
        shape_env = current()
        if shape_env.hints is None:
            raise UndecidedError(
                f"cannot branch on {self}: it holds at some sizes only.\n"
                "In a shape rule, use known(), require() or select() from opkit.kernels."
            )
        holds = bool(hint(self))
        guard = simplified(self if holds else negated(self))
        if isinstance(guard, Condition):
            shape_env.add(guard)
        return holds

    def __and__(self, other: "Truth") -> "Truth":
        return (other and self) if isinstance(other, bool) else apply("and", self, other)

    def __or__(self, other: "Truth") -> "Truth":
        return (other or self) if isinstance(other, bool) else apply("or", self, other)

    __rand__ = __and__
    __ror__ = __or__


def _arithmetic(operation: str, reflected: bool = False) -> Callable[["SymDim", "Dim"], "Dim"]:
    if reflected:
        return lambda self, other: apply(operation, other, self)
    return lambda self, other: apply(operation, self, other)


def _comparison(relation: str) -> Callable[["SymDim", Any], Any]:
    def compare(self: "SymDim", other: Any) -> Any:
        if isinstance(other, str) and relation in ("==", "!="):
            return (self.name == other) == (relation == "==")
        return NotImplemented if isinstance(other, Condition) else apply(relation, self, other)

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
        return self.expr.name if isinstance(self.expr, Symbol) else None

    def __neg__(self) -> "Dim":
        return self * -1

    def __abs__(self) -> "Dim":
        return maximum(self, -self)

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
    return SymDim(Symbol(name))


def as_shape(values: Any, what: str) -> Shape:
    """Dimensions from a sequence of ints, names and symbolic dimensions."""
    try:
        if not isinstance(values, (str, bytes, set, dict)):
            return tuple([value if type(value) is int else _as_dim(value) for value in values])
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
    """An object whose `==` asks "written the same?", for cache keys. It never raises."""
    return dim.expr if isinstance(dim, SymDim) else dim


def typical(dim: Dim) -> int:
    """An int itself, else the magnitude at large sizes: enough to choose a layout by."""
    return dim if isinstance(dim, int) else symbolic.typical(dim.expr)


def simplified(item: Any) -> Any:
    """A dimension or a condition, in the light of the conditions so far."""
    return apply("simplify", item) if isinstance(item, _Expression) else item


def evaluated(item: Any, sizes: dict[str, int]) -> Any:
    """A dimension or a condition at these sizes."""
    return symbolic.evaluated(item.expr, sizes) if isinstance(item, _Expression) else item


def hint(item: "Dim | Condition") -> int:
    """Its value at the sizes of the call that is being compiled. Asking records no guard."""
    if not isinstance(item, _Expression):
        return item
    hints = current().hints or {}
    if unknown := item.symbols - hints.keys():
        raise UndecidedError(f"the length {min(unknown)} is not known.")
    return int(evaluated(item, hints))


def formula(item: SymDim | Condition) -> "str | tuple[Callable[..., int], list[Dim]]":
    """The name of a symbol, or else the last step of an expression: a function and its operands."""
    if isinstance(item.expr, Symbol):
        return item.expr.name
    operands = [x.value if isinstance(x, Number) else SymDim(x) for x in item.expr.args]
    return symbolic.meaning(item.expr), operands


def complexity(dim: Dim) -> int:
    """How many parts it has when written out."""
    return 1 if isinstance(dim, int) else symbolic.size(dim.expr)


def is_too_long(dim: Dim) -> bool:
    """Whether inference puts a fresh symbol in its place. Some graphs double one at every node."""
    return complexity(dim) > _MOST_PARTS


def product(dims: Shape | list[Dim]) -> Dim:
    """All the dimensions multiplied; 1 for none."""
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def ceil_div(a: Dim, b: Dim) -> Dim:
    """How many pieces of `b` cover `a`."""
    return (a + b - 1) // b


def total(dims: Shape | list[Dim]) -> Dim:
    """All the dimensions added. Unlike `sum`, it takes linear time on symbols."""
    return sum(dims) if all(isinstance(dim, int) for dim in dims) else apply("sum", *dims)


def replaced(dims: Shape, axis: int, *new: Dim) -> Shape:
    """`dims` with the entry at `axis` replaced by none, one or several."""
    return (*dims[:axis], *new, *dims[axis + 1 :])


def minimum(a: Dim, b: Dim) -> Dim:
    """`min`, without branching."""
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else apply("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    """`max`, without branching."""
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else apply("max", a, b)


def negated(condition: Truth) -> Truth:
    """`not condition`, without branching."""
    return not condition if isinstance(condition, bool) else apply("not", condition)


def select(condition: Truth, a: Dim, b: Dim) -> Dim:
    """`a if condition else b`, without branching."""
    if isinstance(condition, bool):
        return a if condition else b
    return apply("select", condition, a, b)  # type: ignore[no-any-return]
