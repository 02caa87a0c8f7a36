"""Making a failing case smaller, one step at a time, for as long as it fails for the same cause."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opkit.core.dtypes import Array
from opkit.testing.checker.cases import Case, is_float
from opkit.testing.checker.trial import Finding
from opkit.testing.checker.variants import with_sizes

_MOST_TRIES = 250


def shrunk(check: Callable[[Case], None], case: Case, finding: Finding) -> Finding:
    """Greedy: take the first step that still fails, and start again from there."""
    steps = _smaller(case)
    for _ in range(_MOST_TRIES):
        if (candidate := next(steps, None)) is None:
            break
        try:
            check(candidate)
        except Finding as again:
            if again.cause == finding.cause:
                finding, steps = again, _smaller(candidate)
    return finding


def _smaller(case: Case) -> Iterator[Case]:
    for name in case.layouts if len(case.layouts) > 1 else ():
        yield case.laid_out({name: case.layouts[name]})
    rank = max((array.ndim for _, array in case.arrays()), default=0)
    for length in case.lengths():
        for new in sorted({1, 2, length // 2, length - length // 2, length - 1}):
            if 0 < new < length:
                for start in dict.fromkeys((0, length - new)):
                    yield _cut(case, length, slice(start, start + new))
    for axis in range(-rank, 0) if rank > 1 else ():
        yield _without(case, axis)
    for name, array in case.arrays():
        if array is case.args[name] and is_float(array):
            for simple in _simpler(array):
                yield case.given(name, simple)


def _cut(case: Case, length: int, part: slice) -> Case:
    def cut(_: str, array: Array) -> Array:
        index: Any = tuple(part if n == length else slice(None) for n in array.shape)
        return np.asarray(array[index])

    return with_sizes(case.changed(cut), length, part.stop - part.start)


def _without(case: Case, axis: int) -> Case:
    def drop(_: str, array: Array) -> Array:
        return array.take(0, axis) if array.ndim >= -axis and array.shape[axis] else array

    return case.changed(drop)


def _simpler(array: Array) -> Iterator[Array]:
    """1, 2, 3 and so on, then the same with the old signs, then the old values rounded."""
    counting = np.arange(1, array.size + 1).reshape(array.shape)
    for simple in (counting, counting * np.where(array < 0, -1, 1), np.round(array * 2) / 2):
        new = np.where(np.isfinite(array), simple, array).astype(array.dtype)
        if new.tobytes() == array.tobytes():
            return
        yield new
