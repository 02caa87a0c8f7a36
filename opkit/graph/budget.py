"""A limit on the work of inferring one node, whose subgraphs and functions may nest.

A loop's body is inferred several times, and a function once for each call, so the work can
multiply at every level.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from opkit.core.errors import UndecidedError
from opkit.graph.nodes import Node

_MOST_VISITS = 200  # to one node
_MOST_ON_AVERAGE = 8  # a large body may call one small function from many places


class _Exhausted(Exception):
    """No OpkitError, so that the nodes in between let it pass."""


@dataclass
class _Work:
    total: int = 0
    visits: Counter[Node] = field(default_factory=Counter)


_work: ContextVar[_Work | None] = ContextVar("work", default=None)


@contextmanager
def visiting(node: Node) -> Iterator[None]:
    """Count a visit against the outermost node. Past the limit, that one's shapes are unknown."""
    if (work := _work.get()) is not None:
        work.total += 1
        work.visits[node] += 1
        if work.visits[node] > _MOST_VISITS and work.total > _MOST_ON_AVERAGE * len(work.visits):
            raise _Exhausted
        yield
        return
    token = _work.set(_Work())
    try:
        yield
    except _Exhausted:
        raise UndecidedError(
            f"its subgraphs and functions reach the limit on work: a node in them was inferred "
            f"more than {_MOST_VISITS} times."
        ) from None
    finally:
        _work.reset(token)
