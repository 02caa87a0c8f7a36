"""The nodes of an expression's tree. Making one simplifies nothing: `terms` and `simplify` do that.

PyTorch keeps its lengths in sympy. That takes longer to import than a model takes to infer, and its
own rewriting does not suit integers: it turns `floor` into fractions, and expands `Piecewise`.
"""

from typing import ClassVar, Self, TypeAlias, cast
from weakref import WeakValueDictionary

from opkit.core.locks import new_lock

Part: TypeAlias = "Expr | int | str"
Order: TypeAlias = tuple["int | str | Order", ...]

_made: WeakValueDictionary[tuple[type, tuple[Part, ...]], "Expr"] = WeakValueDictionary()
_making = new_lock()


class Expr:
    """A node never changes, and two that are written the same are one object.

    So `==` and `hash` need not look inside, however large the tree is.
    """

    parts: tuple[Part, ...]  # what it was made from
    args: tuple["Expr", ...]  # the nodes among those
    order: Order  # sorts terms and factors, so that a polynomial has only one form
    rank: ClassVar[int]  # where its kind comes in that order

    def __new__(cls, *parts: Part) -> Self:
        with _making:
            if not isinstance(node := _made.get((cls, parts)), cls):
                node = object.__new__(cls)
                node.parts, node.args = parts, tuple(x for x in parts if isinstance(x, Expr))
                inner = (x.order if isinstance(x, Expr) else x for x in parts)
                node.order = cls.rank, cls.__name__, len(parts), *inner
                _made[cls, parts] = node
            return node

    def __reduce__(self) -> tuple[type[Self], tuple[Part, ...]]:
        return type(self), self.parts

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.parts))})"


class Number(Expr):
    """An integer."""

    rank = 0

    @property
    def value(self) -> int:
        return cast(int, self.parts[0])


class Symbol(Expr):
    """A length: an integer that may be 0. The name is a label and is never parsed."""

    rank = 1

    @property
    def name(self) -> str:
        return cast(str, self.parts[0])


class Pow(Expr):
    """A symbol or an atom, to the power of a number above 1."""

    rank = 2

    @property
    def exponent(self) -> int:
        return cast(Number, self.args[1]).value


class Mul(Expr):
    """A term: its coefficient unless that is 1, and then its symbols, atoms and their powers."""

    rank = 3


class Add(Expr):
    """Terms, no two of which have the same monomial."""

    rank = 4


class Atom(Expr):
    """What a polynomial cannot express. It stands in one as a symbol does."""

    rank = 5


class FloorDiv(Atom):
    """`a // b`"""

    @property
    def divisor(self) -> int | None:
        """`b`, if that is a number."""
        return self.args[1].value if isinstance(self.args[1], Number) else None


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


Verdict: TypeAlias = Expr | bool  # a claim, or its truth where that is known
