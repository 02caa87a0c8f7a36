"""Shrinking a failing case, one step at a time, for as long as it fails with the same cause."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from opkit.backends.faults import KernelFault
from opkit.core.dtypes import Array
from opkit.testing.checker.cases import Case, is_float
from opkit.testing.checker.generate import with_sizes
from opkit.testing.checker.harness import FatalError, Finding, Harness

Failure = TypeVar("Failure", Finding, FatalError)

_MOST_TRIES = 250
_MOST_ELEMENTS = 10_000_000  # in all the tries together
_MOST_CALLS = 1000  # likewise: one try of a gradient makes many
_MOST_FAULTS = 10  # each try of a kernel fault costs a new process


def run_checks(
    harness: Harness, cases: Iterable[Case], *checks: Callable[[Harness, Case], None]
) -> None:
    """Run each check on each case, and shrink the first that fails."""
    for case in cases:
        for check in checks:
            try:
                check(harness, case)
            except Finding as finding:
                raise _shrink_finding(harness, check, case, finding) from None


def _shrink_finding(
    harness: Harness, check: Callable[[Harness, Case], None], case: Case, finding: Finding
) -> Finding:
    """The finding for the smallest case that fails with the same cause."""
    last_call = harness.calls + _MOST_CALLS

    def again(candidate: Case) -> Finding | None:
        try:
            if harness.calls < last_call and harness.is_valid(candidate):
                check(harness, candidate)
        except Finding as found:
            return found if found.cause == finding.cause else None
        except FatalError:
            pass
        return None

    return _smallest(again, case, finding, _MOST_TRIES)


def shrink_fatal_error(fault: FatalError) -> FatalError:
    """The same fault, at the same line, in the smallest case. An endless loop is not run twice."""
    place = _place(fault)

    def again(candidate: Case) -> FatalError | None:
        try:
            if fault.harness.is_valid(candidate):
                fault.harness.run(candidate)
        except FatalError as found:
            return found if found.harness is fault.harness and _place(found) == place else None
        return None

    is_worth_it = place is not None and place[0] != "timeout"
    return _smallest(again, fault.case, fault, _MOST_FAULTS) if is_worth_it else fault


def _place(fault: FatalError) -> tuple[str, int | None] | None:
    return (fault.error.kind, fault.error.line) if isinstance(fault.error, KernelFault) else None


def _smallest(
    again: Callable[[Case], Failure | None], case: Case, failure: Failure, most_steps: int
) -> Failure:
    """Greedy: take the first step that still fails, and start again from there."""
    steps, elements = _smaller(case), 0
    for _ in range(_MOST_TRIES):
        if (candidate := next(steps, None)) is None or not most_steps or elements > _MOST_ELEMENTS:
            break
        elements += candidate.size
        if smaller := again(candidate):
            failure, steps, most_steps = smaller, _smaller(candidate), most_steps - 1
    return failure


def _smaller(case: Case) -> Iterator[Case]:
    for name in case.layouts if len(case.layouts) > 1 else ():
        yield case.laid_out({name: case.layouts[name]})
    rank = max((array.ndim for _, array in case.arrays()), default=0)
    for length in case.lengths():
        past_a_block = 2 ** max(length - 2, 1).bit_length() // 2 + 1
        for new in sorted({1, 2, length // 2, length - length // 2, past_a_block, length - 1}):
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
        index = tuple(part if n == length else slice(None) for n in array.shape)
        return np.asarray(array[index])

    return with_sizes(case.changed(cut), {length: part.stop - part.start})


def _without(case: Case, axis: int) -> Case:
    def drop(_: str, array: Array) -> Array:
        return array.take(0, axis) if array.ndim >= -axis and array.shape[axis] else array

    return case.changed(drop)


def _simpler(array: Array) -> Iterator[Array]:
    """1, 2, 3 and so on, then the same with the old signs, then the old values rounded."""
    counting = np.arange(1, array.size + 1).reshape(array.shape)
    for simple in (counting, counting * np.where(array < 0, -1, 1), np.round(array * 2) / 2):
        new = np.where(np.isfinite(array), simple.astype(array.dtype), array)
        if new.tobytes() == array.tobytes():
            return
        yield new
