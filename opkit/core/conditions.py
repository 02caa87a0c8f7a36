"""How shape rules compare dimensions. On ints these check; on symbols they record conditions."""

import itertools
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from opkit.core.dims import Condition, Dim, Shape, SymDim, Truth, negated, select, symbol
from opkit.core.errors import IndexingError, ShapeError


class Ledger:
    """The conditions required so far, and the source of names for data-dependent lengths."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.conditions: list[Condition] = []
        used = set(taken)
        self.names = (f"u{n}" for n in itertools.count() if f"u{n}" not in used)


class _Local(threading.local):
    def __init__(self) -> None:
        self.ledger: Ledger | None = None
        self.unrecorded = Ledger()


_local = _Local()


@contextmanager
def recording(ledger: Ledger) -> Iterator[Ledger]:
    """Collect conditions in `ledger`. Without one, a shape means "if the call can run at all"."""
    outer, _local.ledger = _local.ledger, ledger
    try:
        yield ledger
    finally:
        _local.ledger = outer


@contextmanager
def supposing(when: Truth | None) -> Iterator[None]:
    """For code that runs only `when`: its conditions bind only then, and never if that is None."""
    inner = Ledger()
    inner.names = (_local.ledger or _local.unrecorded).names
    with recording(inner):
        yield
    for condition in inner.conditions if when is not None else ():
        require(negated(when) | condition, "")


def known(condition: Truth) -> bool:
    """Whether it holds at every size. Safe to branch on, if both branches are right."""
    return condition is True


def require(condition: Truth, message: str) -> None:
    """Raise ShapeError if it never holds; record it if it holds at some sizes."""
    if isinstance(condition, Condition):
        if _local.ledger is not None:
            _local.ledger.conditions.append(condition)
    elif not condition:
        raise ShapeError(message)


def require_equal(a: Dim, b: Dim, what: str) -> Dim:
    """Require `a == b`, and return the more exact of the two."""
    require(a == b, f"{what} must be equal, found {a} and {b}.")
    return b if isinstance(b, int) else a


def fresh_dim(why: str = "a length depends on the data.") -> SymDim:
    """A new symbol, for a length that depends on data."""
    return symbol(next((_local.ledger or _local.unrecorded).names))


def broadcast(*shapes: Shape) -> Shape:
    """The shape that all of `shapes` stretch to, aligned at their last axes."""
    result: list[Dim] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis in range(-len(shape), 0):
            a, b = result[axis], shape[axis]
            fits = (a == b) | (a == 1) | (b == 1)
            if fits is not True:
                require(
                    fits,
                    f"shapes {' and '.join(map(str, shapes))} do not broadcast: axis {axis} has "
                    f"lengths {a} and {b}.\nCounted from the end, lengths must be equal or 1.",
                )
            result[axis] = _stretched(a, b)
    return tuple(result)


def _stretched(a: Dim, b: Dim) -> Dim:
    if known(a == b) or known(b == 1) or known(a != 1):
        return a
    # Not max(a, b): 0 with 1 gives 0.
    return b if known(b != 1) else select(a == 1, b, a)


def wrap_axis(axis: int, rank: int, name: str = "dim") -> int:
    """A negative axis counted from the end. As in PyTorch, rank 0 has the axes of rank 1."""
    count = max(rank, 1)
    if not -count <= axis < count:
        raise IndexingError(f"'{name}' must be from {-count} to {count - 1}, found {axis}.")
    return axis % count


def wrap_axes(axes: Iterable[int], rank: int, name: str = "dim") -> tuple[int, ...]:
    """`wrap_axis` for several, none of which may repeat."""
    wrapped = tuple(wrap_axis(axis, rank, name) for axis in axes)
    if len(set(wrapped)) != len(wrapped):
        raise ShapeError(f"'{name}' names an axis twice: {list(wrapped)}.")
    return wrapped
