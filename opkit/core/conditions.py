"""How shape rules compare dimensions. On ints these check; on symbols they record conditions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from opkit.core import symbolic
from opkit.core.dims import (
    Condition,
    Dim,
    Shape,
    SymDim,
    Truth,
    apply,
    identity,
    is_too_long,
    negated,
    simplified,
    symbol,
)
from opkit.core.errors import IndexingError, ShapeError, UndecidedError
from opkit.core.shape_env import ShapeEnv as ShapeEnv
from opkit.core.shape_env import current, has_hints, local
from opkit.core.shape_env import recording as recording
from opkit.core.symbolic.expr import Expr

TOO_LONG = "the expression for a length has grown too long to keep."


def known(condition: Truth) -> bool:
    """Whether it holds at every size still allowed. Safe to branch on, if both ways are right."""
    return condition is True


def require(condition: Truth, message: str) -> None:
    """Raise ShapeError if it never holds; record it if it holds at some sizes."""
    if isinstance(condition, Condition) and has_hints():
        condition = bool(condition)  # which records a guard, whichever way it goes
    elif isinstance(condition, Condition) and local.shape_env is not None:
        condition = apply("solve", condition)
        if isinstance(condition, Condition):
            local.shape_env.add(condition)
    if not isinstance(condition, Condition) and not condition:
        raise ShapeError(message)


@contextmanager
def supposing(when: Truth | None) -> Iterator[None]:
    """For code that runs only `when`: its conditions bind only then, and never if that is None."""
    inner, when = ShapeEnv(parent=current()), simplified(when)
    if isinstance(when, Condition):
        inner.add(when)
    supposed = len(inner.conditions)
    with recording(inner):
        yield
    for condition in inner.conditions[supposed:] if when is not None else ():
        require(negated(when) | condition, f"it needs {condition}, which cannot hold.")


def readable(conditions: Sequence[Condition], names: Mapping[str, int]) -> list[Condition | None]:
    """Each as a person would write it, or None if the others imply it. `names` has their order.

    Together they allow the same sizes as before, and each can be evaluated at any size.
    """
    if not conditions:
        return []
    with recording(None):
        claims = [apply("total", each).expr for each in conditions]
    return [Condition(x) if isinstance(x, Expr) else None for x in symbolic.readable(claims, names)]


def require_equal(a: Dim, b: Dim, what: str) -> Dim:
    """Require `a == b`, and return the more exact of the two."""
    require(a == b, f"{what} must be equal, found {a} and {b}.")
    return b if isinstance(b, int) else simplified(a)


def require_same_shape(found: Sequence[Dim], wanted: Sequence[Dim], message: str) -> None:
    """Require the same rank, and then each length."""
    require(len(found) == len(wanted), message)
    for length, other in zip(found, wanted, strict=True):
        require(length == other, message)


def fresh_dim(why: str = "a length depends on the data.") -> SymDim:
    """A new symbol, for a length that depends on data."""
    if has_hints():  # it would have none
        raise UndecidedError(why)
    name = next(current().names)
    if local.shape_env is not None:
        local.shape_env.fresh.append((name, why))
    return symbol(name)


def broadcast(*shapes: Shape) -> Shape:
    """The shape that all of `shapes` stretch to, aligned at their last axes."""
    result: list[Dim] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis in range(-len(shape), 0):
            a, b = result[axis], shape[axis]
            are_ints = isinstance(a, int) and isinstance(b, int)
            fits = (a == b or a == 1 or b == 1) if are_ints else apply("broadcasts", a, b)
            if fits is not True:
                require(
                    fits,
                    f"shapes {' and '.join(map(str, shapes))} do not broadcast: axis {axis} has "
                    f"lengths {a} and {b}.\nCounted from the end, lengths must be equal or 1.",
                )
            # Not max(a, b): 0 with 1 gives 0.
            result[axis] = (b if a == 1 else a) if are_ints else _stretched(a, b)
    return tuple(result)


def _stretched(a: Dim, b: Dim) -> Dim:
    """One call may broadcast any number of shapes, so this does not wait for the node's end."""
    length: Dim = apply("stretch", a, b)
    is_new = identity(length) not in (identity(a), identity(b))
    return fresh_dim(TOO_LONG) if is_new and is_too_long(length) else length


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
