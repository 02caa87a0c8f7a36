"""What inference takes for granted about named lengths, such as that float32 holds one exactly.

An assumption is no condition: the model also runs where it fails, but at other lengths than the
inferred ones. So every shape that rests on one carries it, and `graph.at` refuses those sizes.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from opkit.core.dims import SymDim, Truth, apply


class Assumption(NamedTuple):
    """`holds` is a Python expression over named lengths, and `why` ends the sentence."""

    holds: str
    why: str


class AssumingDim(SymDim):
    """A length in a report, which `graph.at` may be given without its shape."""

    __slots__ = ("assumes",)

    def __init__(self, dim: SymDim, assumes: tuple[Assumption, ...]) -> None:
        super().__init__(dim.expr)
        self.assumes = assumes


_collected = ContextVar[dict[Assumption, None] | None]("collected", default=None)


def assume(condition: Truth, why: str) -> None:
    """In a shape rule: the results are right only where `condition` holds."""
    solved = condition if isinstance(condition, bool) else apply("solve", condition)
    if solved is not True:
        pass_on([Assumption(str(solved), why)])


def pass_on(assumptions: Iterable[Assumption]) -> None:
    """Add them to those of the node that is being inferred, if there is one."""
    if (collected := _collected.get()) is not None:
        collected.update(dict.fromkeys(assumptions))


@contextmanager
def collecting() -> Iterator[dict[Assumption, None]]:
    """The assumptions that are made inside the block, in order."""
    collected: dict[Assumption, None] = {}
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)
