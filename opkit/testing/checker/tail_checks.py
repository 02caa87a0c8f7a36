"""The elements after the last full vector get the same treatment as the others.

Lengths of 256 and 512 leave no tail at any usual width. What holds there must hold at 263 too: that
the kernel agrees with the reference, or that rotating the input rotates the result or leaves it be.
"""

from collections.abc import Callable, Iterator

import numpy as np

from opkit.core.dtypes import Array
from opkit.testing.checker import variants
from opkit.testing.checker.cases import Case, is_float
from opkit.testing.checker.memory_checks import TAIL, TAIL_ADVICE, check_memory, check_written
from opkit.testing.checker.trial import Finding, Mismatch, Trial
from opkit.testing.checker.value_checks import expected_by_reference

Law = Callable[[Trial, Case, int], "tuple[Mismatch | None, str] | None"]
_SHORT = (9, 17, 33, 65, 129)  # one more than a vector: the smallest failure tells the width


def stretched(trial: Trial, case: Case) -> Iterator[tuple[Case, int, int]]:
    """For each length that can grow: the call with short other axes, that length, a whole one."""
    if trial.is_elementwise:
        case = variants.shaped(trial, case, (2,))
    for length in case.lengths()[:3]:
        thin = case
        for other in set(case.lengths()) - {length, 1}:
            thinner = variants.resized(trial, thin, other, 1)
            thin = thinner if trial.accepts(thinner) else thin
        for whole in (256, 32) if length > 1 else ():
            if variants.size_with(thin, {length: 2 * whole}) <= variants.MOST_ELEMENTS:
                yield thin, length, whole
                break


def check_tail(trial: Trial, thin: Case, length: int, whole: int) -> None:
    def at(new: int) -> Case:
        return variants.resized(trial, thin, length, new)

    even, ragged = {n: at(n) for n in (whole, 2 * whole)}, at(whole + 7)
    if not trial.accepts(even[whole]) or trial.varies(even[whole]):
        return
    if not _is_written(trial, even[whole]):
        return  # that has another cause, which a later check names

    def search(check: Callable[[Case, int], None]) -> None:
        try:
            check(ragged, whole + 7)
        except Finding as finding:
            for short in (n for n in _SHORT if n < whole + 7):
                try:
                    check(at(short), short)
                except Finding as smaller:
                    if smaller.cause == finding.cause:
                        raise smaller from None
            raise

    if trial.accepts(ragged):
        search(lambda case, _: check_written(trial, case))
        trial.checked["tails"] = None
    for law in (_reference, rotates, stays) if trial.accepts(ragged) else ():

        def check(case: Case, n: int, law: Law = law) -> None:
            verdict = law(trial, case, n) if trial.accepts(case) else None
            if verdict and verdict[0]:
                advice = f"At a length of {whole} all is well, but not at {n}. {TAIL_ADVICE}"
                raise trial.differs(TAIL, verdict[1], trial.run(case), verdict[0], advice)

        verdicts = (law(trial, c, n) if trial.accepts(c) else None for n, c in even.items())
        if all(verdict and verdict[0] is None for verdict in verdicts):
            search(check)
            break


def _is_written(trial: Trial, case: Case) -> bool:
    try:
        check_memory(trial, case)
        check_written(trial, case)
    except Finding:
        return False
    return True


def _reference(trial: Trial, case: Case, length: int) -> tuple[Mismatch | None, str] | None:
    expected = expected_by_reference(trial, case)
    why = "as the reference has it"
    return None if expected is None else (trial.mismatch(trial.run(case), expected), why)


def _rolled(array: Array, length: int, shift: int) -> Array:
    axes = tuple(axis for axis, n in enumerate(array.shape) if n == length)
    return np.roll(array, shift, axes) if axes else array


def rotates(trial: Trial, case: Case, length: int) -> tuple[Mismatch | None, str] | None:
    outcome, shift = trial.run(case), length // 2 | 1
    other = trial.run(case.on_all(_rolled, length, shift))
    if other.error or not outcome.results or length not in outcome.arrays[0].shape:
        return None
    expected = _rolled(other.arrays[0], length, -shift)
    if expected.shape != outcome.arrays[0].shape:
        return None
    mismatch = trial.mismatch(outcome, [expected])
    if mismatch and mismatch.wrong is not None:
        # The rotated call has a tail of its own, so only the end of this one is held against it.
        axis = expected.shape.index(length)
        is_late = np.indices(expected.shape)[axis] >= length - shift
        late = trial.mismatch(outcome, [np.where(is_late, expected, outcome.arrays[0])])
        mismatch = late or mismatch
    return mismatch, "as when the same values stand elsewhere"


def stays(trial: Trial, case: Case, length: int) -> tuple[Mismatch | None, str] | None:
    """As a sum does. The extremes take turns at the end, so that a maximum shows it too."""
    outcome = trial.run(case)
    first = next((a.astype(np.float64) for _, a in case.arrays() if length in a.shape), None)
    if first is None or not outcome.results or length in outcome.arrays[0].shape:
        return None
    if not is_float(outcome.arrays[0]):
        return None
    axis = first.shape.index(length)
    extremes = [int(np.unravel_index(f(first), first.shape)[axis]) for f in (np.argmax, np.argmin)]
    for shift in (length // 2 | 1, *(end - n for n in extremes for end in (length - 1, 0))):
        other = trial.run(case.on_all(_rolled, length, shift))
        if other.error:
            return None
        if mismatch := trial.mismatch(outcome, other.arrays[:1]):
            return mismatch, "as with the same values in another order"
    return None, ""
