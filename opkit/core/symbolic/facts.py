"""What is known about the symbols so far, and the answers that have been worked out from it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

from opkit.core.symbolic.expr import (
    Expr,
    NonZero,
    Symbol,
)
from opkit.core.symbolic.terms import symbols

Range: TypeAlias = tuple[Any, Any]  # both ends included: ints, or infinite
Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_REMEMBERED = 1 << 16


class Facts:
    """With a parent, it knows what that knows, and keeps to itself what it learns."""

    def __init__(self, inputs: Mapping[str, int], parent: "Facts | None" = None) -> None:
        self.inputs = inputs  # the place of each input's symbol; any other depends on data
        self.depth = 0  # how many suppositions deep it is
        self._own: dict[tuple[str, Expr], Any] = {}
        self._layers: list[dict[tuple[str, Expr], Any]] = [self._own]
        self._layers += parent._layers if parent else []
        self.trail: list[tuple[tuple[str, Expr], Any]] = []  # each key stored, and its old value
        self.remembered: dict[Any, Any] = {}

    @property
    def is_empty(self) -> bool:
        return not any(self._layers)

    def _known(self, *key: Any) -> Any:
        for layer in self._layers:
            if layer and (value := layer.get(key)) is not None:
                return value
        return None

    def range(self, core: Expr) -> Range | None:
        found: Range | None = self._known("range", core)
        return found

    def replacement(self, symbol: Expr) -> Expr | None:
        """What a symbol was found to equal, or None."""
        found: Expr | None = self._known("equal", symbol)
        return found

    def holds(self, claim: Expr) -> bool:
        return self._known("holds", claim) is not None

    def is_free(self, expr: Expr) -> bool:
        """Whether it is a symbol that may still have any value. A wide broadcast has many."""
        return isinstance(expr, Symbol) and self._known("bound", expr) is None

    def remember(self, question: Any, answer: Any) -> None:
        if len(self.remembered) >= _MOST_REMEMBERED:
            self.remembered.clear()
        self.remembered[question] = answer

    def learn(self, kind: str, subject: Expr, value: Any = True) -> None:
        self.restate(kind, subject, value)
        if kind != "holds" or isinstance(subject, NonZero):
            for symbol in symbols(subject):
                self.restate("bound", symbol, True)
        self.remembered.clear()

    def restate(self, kind: str, subject: Expr, value: Any) -> None:
        """Store what follows from the facts already, so that no answer changes."""
        self.trail.append(((kind, subject), self._own.get((kind, subject))))
        self._own[kind, subject] = value

    def undo(self, length: int) -> None:
        """Go back to when the trail was that long."""
        while len(self.trail) > length:
            key, before = self.trail.pop()
            if before is None:
                del self._own[key]
            else:
                self._own[key] = before
        self.remembered.clear()


def remembered(function: Function) -> Function:
    """Keep the answers of a function of (facts, ...) until those facts change."""

    @functools.wraps(function)
    def lookup(facts: Facts, *args: Any) -> Any:
        answer = facts.remembered.get((function, args))
        if answer is None:
            answer = function(facts, *args)
            facts.remember((function, args), answer)
        return answer

    return lookup  # type: ignore[return-value]
