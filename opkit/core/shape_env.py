"""Where the conditions on named lengths are collected, so that later comparisons can use them."""

import itertools
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from opkit.core import symbolic
from opkit.core.symbolic.expr import Symbol


class ShapeEnv:
    """The conditions required so far, and the source of names for data-dependent lengths.

    `taken` is the inputs' symbols. Of two that are found to be equal, the earlier one is kept.
    A shape environment with a `parent` knows what that knows, but adds no condition to it.

    The graph compiler gives its own `hints`: the size that each symbol has in the call at hand.
    Code may then branch on a comparison. It goes the way that those sizes say, and the outcome
    becomes a condition, which PyTorch calls a guard. The result serves all sizes that pass them.
    """

    def __init__(self, taken: Iterable[str] = (), parent: "ShapeEnv | None" = None) -> None:
        self.hints: dict[str, int] | None = None
        self.conditions: list[Any] = []
        self._marks: list[int] = []  # how long the facts' trail was before each condition
        self.answers: dict[Any, Any] = {}  # for callers; emptied whenever more becomes known
        self.lasting: dict[Any, Any] = {}  # for callers too, and never emptied
        if parent is None:
            places = self.inputs = {name: place for place, name in enumerate(taken)}
            self.names: Iterator[str] = (
                f"u{n}" for n in itertools.count() if f"u{n}" not in places
            )
            self.fresh: list[tuple[str, str]] = []  # each new name, and why it was needed
        else:
            self.inputs, self.names, self.fresh = parent.inputs, parent.names, parent.fresh
        # What the conditions have taught.
        self.facts: symbolic.Facts = symbolic.Facts(self.inputs, parent.facts if parent else None)

    def add(self, condition: Any) -> None:
        """Record a Condition in its simplest form, and build on it from now on."""
        self.conditions.append(condition)
        self._marks.append(len(self.facts.trail))
        symbolic.simplify.assume(self.facts, condition.expr)
        self.answers.clear()

    def restarted(self) -> "ShapeEnv":
        """A new shape environment, which knows only what the fresh symbols were found to equal."""
        new = ShapeEnv(self.inputs)
        for name in (name for name, _ in self.fresh if self.conditions):
            symbol = Symbol(name)
            value = symbolic.simplify.simplified(self.facts, symbol)
            if value != symbol:
                new.facts.learn("equal", symbol, value)
        return new

    def keep_first(self, count: int) -> None:
        """Forget the later conditions, and all that they have taught."""
        if len(self.conditions) > count:
            self.facts.undo(self._marks[count])
            self.conditions, self._marks = self.conditions[:count], self._marks[:count]
            self.answers.clear()


class _Local(threading.local):
    def __init__(self) -> None:
        self.shape_env: ShapeEnv | None = None
        self.unrecorded = ShapeEnv()  # it never learns, but names lengths and remembers answers


local = _Local()


def current() -> ShapeEnv:
    return local.shape_env or local.unrecorded


def has_hints() -> bool:
    """Whether symbolic lengths stand for those of real tensors, as they do while compiling."""
    return local.shape_env is not None and local.shape_env.hints is not None


@contextmanager
def recording(shape_env: ShapeEnv | None) -> Iterator[Any]:
    """Collect conditions in it. Without one, a shape means "if the call can run at all"."""
    outer, local.shape_env = local.shape_env, shape_env
    try:
        yield shape_env
    finally:
        local.shape_env = outer
