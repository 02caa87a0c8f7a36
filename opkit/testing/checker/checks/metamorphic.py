"""Metamorphic relations: checks that need no reference, since they compare two related calls.

Rotating the input along an axis rotates the result of `exp` (equivariance), and leaves that of
`sum` as it is (invariance). Along a batch axis, slices give the same results when passed alone.
A relation that holds at a few easy lengths is expected to hold at every length.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from opkit.core.dtypes import Array
from opkit.testing.checker import generate
from opkit.testing.checker.cases import Case, is_float
from opkit.testing.checker.execute import Outcome
from opkit.testing.checker.harness import Harness, Mismatch

CAUSE = "wrong at large sizes"
_IRREGULAR = (0, 1, 3, 7, 8, 10, 13, 14)  # with every other slice, a flip would pass for a batch
# What adds up to 1 along the axis of a softmax, a log-softmax and a normalized vector. Each has
# the function that gives the terms, and the one that mends results whose terms have other totals.
_TERMS: dict[str, tuple[Callable[[Array], Array], Callable[[Array, Array], Array]]] = {
    "results": (np.positive, np.divide),
    "exponentials of the results": (np.exp, lambda found, totals: found - np.log(totals)),
    "squares of the results": (np.square, lambda found, totals: found / np.sqrt(totals)),
}
_LARGEST_TOTAL = 1.5  # far beyond rounding; two blocks that are normalized apart give 2

# None if the relation does not apply. Otherwise the mismatch, if any, and words for the message.
Verdict: TypeAlias = tuple[Mismatch | None, str] | None
Relation: TypeAlias = Callable[[Harness, Case, int], Verdict]  # the int is the length of the axis
Resize: TypeAlias = Callable[[int], Case | None]  # the call with an axis at a new length


def _rolled(array: Array, length: int, shift: int) -> Array:
    axes = tuple(axis for axis, n in enumerate(array.shape) if n == length)
    return np.roll(array, shift, axes) if axes else array


def equivariant(harness: Harness, case: Case, length: int) -> Verdict:
    """Rotating the input rotates the result."""
    outcome, shift = harness.run(case), length // 2 | 1
    other = harness.run(case.on_all(_rolled, length, shift))
    if other.error or not outcome.results or length not in outcome.arrays[0].shape:
        return None
    if outcome.arrays[0].shape.count(length) > max(a.shape.count(length) for _, a in case.arrays()):
        return None  # another axis may have come to this length by chance, as by padding
    expected = _rolled(other.arrays[0], length, -shift)
    if expected.shape != outcome.arrays[0].shape:
        return None
    mismatch = harness.mismatch(outcome, [expected])
    if mismatch and mismatch.wrong is not None:
        # The rotated call has a tail of its own, so a mismatch near this call's end comes first.
        axis = expected.shape.index(length)
        is_late = np.indices(expected.shape)[axis] >= length - shift
        late = harness.mismatch(outcome, [np.where(is_late, expected, outcome.arrays[0])])
        mismatch = late or mismatch
    return mismatch, "as when the same values stand elsewhere"


def invariant(harness: Harness, case: Case, length: int) -> Verdict:
    """Rotating the input leaves the result as it is, as for a sum.

    Some rotations put an extreme at the end of the axis, where a faulty maximum would miss it.
    """
    outcome = harness.run(case)
    first = next((a.astype(np.float64) for _, a in case.arrays() if length in a.shape), None)
    if first is None or not outcome.results or length in outcome.arrays[0].shape:
        return None
    if not is_float(outcome.arrays[0]):
        return None
    axis = first.shape.index(length)
    extremes = [int(np.unravel_index(f(first), first.shape)[axis]) for f in (np.argmax, np.argmin)]
    for shift in (length // 2 | 1, *(end - n for n in extremes for end in (length - 1, 0))):
        other = harness.run(case.on_all(_rolled, length, shift))
        if other.error:
            return None
        if mismatch := harness.mismatch(outcome, other.arrays[:1]):
            return mismatch, "as with the same values in another order"
    return None, ""


def find_relations(harness: Harness, start: Case, resize: Resize) -> list[Relation]:
    """The relations that hold along this axis at two lengths that fit into any warp or tile."""
    has_oracle = harness.baseline and harness.baseline.accepts(start)
    if has_oracle or (harness.reference and harness.reference(start)) or harness.is_random:
        return []
    options = [v for value in start.args.values() for v in np.ravel([value] * _is_count(value))]
    if any(abs(option) > 8 for option in options):
        return []  # it may be the width of a window or a band, which a short axis does not show
    if not (harness.is_elementwise or all(is_float(array) for _, array in start.arrays())):
        return []  # among a few integers, a relation may hold by chance
    made = ((n, resize(n)) for n in (11, 13, 12, 16, 8))
    small = [(n, case) for n, case in made if case and harness.reaches(start, case)][:2]

    def holds(relation: Relation, cases: list[tuple[int, Case]]) -> bool:
        verdicts = (relation(harness, case, n) for n, case in cases)
        return len(cases) == 2 and all(verdict and verdict[0] is None for verdict in verdicts)

    # Large values show an operator that joins the slices only past a limit, as clipping does.
    scaled = [(n, case.on_floats(np.multiply, 16)) for n, case in small]
    if holds(_batch_independent, small) and holds(_batch_independent, scaled):
        return [_batch_independent, equivariant]
    if holds(equivariant, small):
        totals = [partial(_adds_up_to_1, terms) for terms in _TERMS]
        held = (total for total in totals if holds(total, small) and holds(total, scaled))
        return [*held, _equivariant_or_blockwise]
    if holds(_delayed, small):
        return [_delayed]
    shapes = {array.shape for _, case in small for array in harness.run(case).arrays[:1]}
    return (
        [partial(_invariant_with_shape, shapes.pop())]
        if len(shapes) == 1 and holds(invariant, small)
        else []
    )


def _is_count(value: object) -> bool:
    return type(value) is int or (type(value) is list and all(type(n) is int for n in value))


def check_relation(harness: Harness, case: Case, length: int, relation: Relation) -> None:
    verdict = relation(harness, case, length)
    if verdict and verdict[0] and not harness.varies(case):
        if is_ill_conditioned(harness, case, verdict[0]):
            return
        advice = (
            f"That holds for short axes, but not at a length of {length}. Look at what each block "
            "or thread does after the first.\nIf that is meant, pass a reference that says so."
        )
        raise harness.differs(CAUSE, verdict[1], harness.run(case), verdict[0], advice)


def is_ill_conditioned(harness: Harness, case: Case, mismatch: Mismatch) -> bool:
    """Whether a change in the inputs' last bits moves about as many results, as of eigenvalues."""
    if harness.is_elementwise or mismatch.wrong is None or harness.varies(case):
        return False  # results that vary by themselves are garbage, not a matter of conditioning
    rng = np.random.default_rng(0)
    nudged = harness.run(
        case.on_floats(lambda a: (a * (1 + rng.uniform(-1, 1, a.shape) * 2**-20)).astype(a.dtype))
    )
    moved = harness.mismatch(nudged, harness.run(case).arrays)
    return bool(moved and moved.wrong is not None and 4 * moved.wrong.sum() >= mismatch.wrong.sum())


def _taken(array: Array, length: int, places: Array) -> Array:
    for axis in (axis for axis, n in enumerate(array.shape) if n == length):
        array = array.take(places, axis)
    return array


def _batch_independent(harness: Harness, case: Case, length: int) -> Verdict:
    """Along a batch axis, a few slices give the same results when they are passed alone."""
    outcome = harness.run(case)
    if (axis := _only_axis(outcome, length)) is None:
        return None
    expected = outcome.arrays[0].copy()
    spread = np.unique(np.linspace(0, length - 1, 16).astype(int))
    is_first = np.isin(np.arange(len(spread)), _IRREGULAR)
    for places in (spread[is_first], spread[~is_first]):
        few = generate.with_sizes(case.on_all(_taken, length, places), {length: len(places)})
        alone = harness.run(few)
        if alone.error or alone.arrays[0].shape != _taken(expected, length, places).shape:
            return None
        np.moveaxis(expected, axis, 0)[places] = np.moveaxis(alone.arrays[0], axis, 0)
    return harness.mismatch(outcome, [expected]), "as with the same values in a smaller call"


def _equivariant_or_blockwise(harness: Harness, case: Case, length: int) -> Verdict:
    """Equivariance, unless the axis's two ends are independent, as when blocks are intended."""

    def follows(result: int, source: int) -> bool:
        factors = np.where(np.arange(length) == source, 1.25, 1)

        def moved(array: Array) -> Array:
            shape = [length if n == length else 1 for n in array.shape]
            if shape.count(length) != 1:
                return array
            return np.asarray(array * factors.reshape(shape)).astype(array.dtype)

        both = (harness.run(each).arrays for each in (case, case.on_all(moved)))
        return len({_taken(a[0], length, np.array([result])).tobytes() for a in both if a}) > 1

    verdict, last = equivariant(harness, case, length), length - 1
    if (
        verdict
        and verdict[0]
        and follows(last, last)
        and not (follows(0, last) or follows(last, 0))
    ):
        harness.unchecked.setdefault(
            "whether blocks are meant",
            f"along a short axis each result depends on the whole axis, but at {length} the ends "
            "are independent; pass a reference to check that",
        )
        return None
    return verdict


def _only_axis(outcome: Outcome, length: int) -> int | None:
    """The first result's axis of that length, if it has just one."""
    shape = outcome.arrays[0].shape if outcome.results else ()
    return shape.index(length) if shape.count(length) == 1 else None


def _adds_up_to_1(terms: str, harness: Harness, case: Case, length: int) -> Verdict:
    """A softmax normalizes the whole axis, and not each block of it."""
    outcome = harness.run(case)
    if (axis := _only_axis(outcome, length)) is None or not is_float(outcome.arrays[0]):
        return None
    found, (term, rescaled) = outcome.arrays[0], _TERMS[terms]
    totals = term(found.astype(np.float64)).sum(axis, keepdims=True)
    if np.allclose(totals, 1, 0, 0.02):
        return None, ""
    if not (totals > _LARGEST_TOTAL).any():
        return None
    expected = rescaled(found, totals).astype(found.dtype)
    why = f"as when the {terms} add up to 1 along axis {axis}, rather than to {totals.max():.3g}"
    return harness.mismatch(outcome, [expected]), why


def _delayed(harness: Harness, case: Case, length: int) -> Verdict:
    """Zeros in front only delay the results of a running sum, wherever its blocks then begin."""
    outcome, shift = harness.run(case), length // 3 | 1
    if (axis := _only_axis(outcome, length)) is None:
        return None

    def delay(array: Array) -> Array:
        later = _rolled(array, length, shift).copy()
        for each in (each for each, n in enumerate(array.shape) if n == length):
            np.moveaxis(later, each, 0)[:shift] = 0
        return later

    other, expected = harness.run(case.on_all(delay)), outcome.arrays[0].copy()
    if other.error or other.arrays[0].shape != expected.shape or not is_float(expected):
        return None
    np.moveaxis(expected, axis, 0)[:-shift] = np.moveaxis(other.arrays[0], axis, 0)[shift:]
    return harness.mismatch(outcome, [expected]), f"as when {shift} zeros stand before the values"


def _invariant_with_shape(
    shape: tuple[int, ...], harness: Harness, case: Case, length: int
) -> Verdict:
    """Invariance, unless the result grows with the input, as one sum for each block does."""
    return invariant(harness, case, length) if harness.run(case).arrays[0].shape == shape else None
