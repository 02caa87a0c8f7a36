"""Results against a second opinion: the reference, another overload, another layout or library."""

import numpy as np

from opkit.core import dtypes
from opkit.core.dtypes import Array
from opkit.testing.checker import promotion_checks, running
from opkit.testing.checker.cases import OFFSETS, Case, is_float
from opkit.testing.checker.memory_checks import PAST_OUT, check_memory
from opkit.testing.checker.running import Outcome
from opkit.testing.checker.trial import Finding, Mismatch, Trial

NAN = "NaN dropped"
_NAN_ADVICE = "Every comparison with NaN is false, so `x > 0 ? x : 0` and its kin lose it."
OVERFLOW_ADVICE = "A step on the way leaves the range of its dtype, as exp(89) does in float32."
_REFUSE = "If it cannot take such a call, refuse it with an ok.OpkitError."


def expected_by_reference(trial: Trial, case: Case) -> list[Array] | None:
    """What the reference says, in the dtypes that it has a right to ask for."""
    if trial.reference is None:
        return None
    found = trial.run(case).arrays
    if trial.reference.kind == "numpy":
        expected = promotion_checks.numpy_results(trial, case, found)
    else:
        expected = trial.reference(case)
    if expected is None or len(expected) > len(found):
        return None
    inputs = [array for name, array in case.arrays() if name not in trial.subject.outs]
    if trial.subject.written:  # the caller chose the dtype
        if any(is_float(e) != is_float(f) for e, f in zip(expected, found, strict=False)):
            return None
        expected = [dtypes.cast(e, f.dtype) for e, f in zip(expected, found, strict=False)]
    for place, result in enumerate(trial.run(case).results[: len(expected)]):
        if result.tensor is None:  # a Python number has no dtype to get wrong
            expected[place] = expected[place].astype(result.values.dtype)
    if any(np.isinf(array).any() for array in inputs) and expected[0].shape == found[0].shape:
        # inf * 0 in the reference's formula is no reason to demand a NaN.
        accidental = np.isnan(expected[0]) & ~_nan_inputs(inputs, expected[0].shape)
        expected[0] = np.where(accidental, found[0], expected[0]).astype(expected[0].dtype)
    return without_tied_indices(expected, inputs)


def without_tied_indices(expected: list[Array], inputs: list[Array]) -> list[Array]:
    """The index of either of two equal values is right."""
    is_open = len(expected) > 1 and expected[-1].dtype == dtypes.int64 and _has_ties(inputs)
    return expected[:-1] if is_open else expected


def _nan_inputs(inputs: list[Array], shape: tuple[int, ...]) -> Array:
    masks = [np.isnan(array) for array in inputs if array.shape == shape]
    return np.asarray(np.any([np.zeros(shape, bool), *masks], axis=0))


def _has_ties(inputs: list[Array]) -> bool:
    return any(len(np.unique(array.astype(np.float64))) < array.size for array in inputs)


def check_reference(trial: Trial, case: Case) -> None:
    outcome = trial.run(case)
    if outcome.error or (expected := expected_by_reference(trial, case)) is None:
        return
    trial.checked["the reference"] = None
    if (mismatch := trial.mismatch(outcome, expected)) and not _is_chance(trial, case):
        raise explained(trial, outcome, mismatch, "wrong result", "as the reference has it")


def _is_chance(trial: Trial, case: Case) -> bool:
    """Results that vary are no excuse if the reference's do not: they are garbage, or a race."""
    return trial.varies(case) and not (trial.reference and trial.reference.is_steady(case))


def explained(trial: Trial, outcome: Outcome, mismatch: Mismatch, cause: str, why: str) -> Finding:
    found, wanted = mismatch.result.values, mismatch.expected
    if found.shape == wanted.shape and found.dtype != wanted.dtype:
        return trial.differs(promotion_checks.CAUSE, why, outcome, mismatch)
    has_nan = any(np.isnan(array).any() for _, array in outcome.case.arrays())
    if mismatch.wrong is not None and has_nan and np.isnan(wanted[mismatch.wrong]).all():
        return trial.differs(NAN, why, outcome, mismatch, _NAN_ADVICE)
    return trial.differs(cause, why, outcome, mismatch)


def check_overflow(trial: Trial, case: Case) -> None:
    outcome = trial.run(case)
    if outcome.error or (expected := expected_by_reference(trial, case)) is None:
        return
    if (mismatch := overflowed(trial, outcome, expected)) and not trial.varies(case):
        why = "as the reference has it"
        raise trial.differs("overflow", why, outcome, mismatch, OVERFLOW_ADVICE)


def overflowed(trial: Trial, outcome: Outcome, expected: list[Array]) -> Mismatch | None:
    """Large inputs magnify rounding, so only a result that is lost altogether counts."""
    pairs = list(zip(expected, outcome.arrays, strict=False))
    if any(e.shape != found.shape for e, found in pairs):
        return None
    lost = [np.where(np.isfinite(e) & ~np.isfinite(f), e, f).astype(f.dtype) for e, f in pairs]
    return trial.mismatch(outcome, lost)


def check_overloads(trial: Trial, case: Case) -> None:
    """`out=` and in-place overloads compute what the functional one does."""
    outcome = trial.run(case)
    if outcome.error or (functional := trial.functional(case)) is None or functional.error:
        return
    if [a.shape for a in functional.arrays] != [a.shape for a in outcome.arrays]:
        return
    pairs = zip(functional.arrays, outcome.arrays, strict=True)
    expected = [dtypes.cast(theirs, mine.dtype) for theirs, mine in pairs]
    trial.checked["the functional overload"] = None
    if (mismatch := trial.mismatch(outcome, expected)) and not trial.varies(case):
        why = "as the functional overload has it"
        raise explained(trial, outcome, mismatch, "overloads disagree", why)


def check_layout(trial: Trial, case: Case) -> None:
    """Where the values lie in memory makes no difference."""
    plain, outcome = trial.run(case.laid_out({})), trial.run(case)
    if plain.error or not case.layouts:
        return
    layout = next(iter(case.layouts.values()))
    cause, advice = "strides ignored", "An element lies at offset + sum(index * stride)."
    if layout in OFFSETS:
        cause, advice = "storage offset ignored", "A view starts at .offset in its storage."
    elif layout == "padded":
        cause, advice = "storage size assumed", "A view may be smaller than its storage."
    names = " and ".join(case.layouts)
    how = "at an offset" if layout in OFFSETS else layout
    if outcome.error:
        if note_refused_layout(trial, case):
            return
        if layout == "padded":
            check_memory(trial, case)
        why = f"That is with {names} {how}; the same values pass when contiguous. {advice}"
        raise trial.raised(cause, why, outcome)
    mismatch = trial.mismatch(outcome, plain.arrays)
    try:
        check_memory(trial, case)
    except Finding as finding:
        # A kernel that misreads the layout of `out` writes outside it too, but that is the effect.
        if not (mismatch and finding.cause == PAST_OUT and layout != "padded"):
            raise
    if mismatch and not trial.varies(case.laid_out({})):
        why = f"as when contiguous. Here {names} {'are' if ' ' in names else 'is'} {how}"
        raise trial.differs(cause, why, outcome, mismatch, advice)
    trial.checked["storage offsets" if layout in OFFSETS else "strides"] = None


def note_refused_layout(trial: Trial, case: Case) -> bool:
    """Whether the call's error is one that its layout excuses."""
    error, layout = trial.run(case).error, next(iter(case.layouts.values()), None)
    # PyTorch has no negative strides, so code that hands a tensor on may fail in any way on one.
    if error and layout and (layout == "reversed" or running.refuses_layout(error)):
        trial.unchecked[f"{layout} tensors"] = running.described(error)
        return True
    return False


def check_nan(trial: Trial, case: Case) -> None:
    """With no reference: a result that follows an element smoothly must be NaN when that is."""
    outcome = trial.run(case)
    if outcome.error or trial.is_random:
        return
    trial.checked["NaN"] = None
    if expected_by_reference(trial, case) is not None:
        return
    if any(np.isnan(array).any() for array in outcome.arrays):
        return

    def results_with(number: float) -> list[Array]:
        return trial.run(case.on_floats(_without_nan, number)).arrays

    gives_indices = any(array.dtype == dtypes.int64 for array in outcome.arrays)
    if gives_indices and not trial.mismatch(outcome, results_with(1e4)):
        return  # it ranks NaN highest, as sorting does, and picks from the other end
    for number in (1.5, -1.5, 0.5, 0.0, 8.0, -8.0):
        steps = [results_with(number + step) for step in (0, 1 / 64, 2 / 64)]
        for result, a, b, c in zip(outcome.results, *steps, strict=False):
            if not (is_float(a) and a.shape == b.shape == c.shape == result.values.shape):
                continue
            follows = np.asarray((a != b) & (b != c) & np.isfinite(a + b + c))
            if follows.any() and not _is_position(trial, case) and not trial.varies(case):
                raise _nan_dropped(trial, outcome, result, tuple(np.argwhere(follows)[0].tolist()))


def _without_nan(array: Array, number: float) -> Array:
    return np.where(np.isnan(array), number, array).astype(array.dtype)


def _is_position(trial: Trial, case: Case) -> bool:
    """A NaN coordinate lies outside the image, so a sampler gives its padding for it."""
    return any("grid" in name and np.isnan(array).any() for name, array in case.arrays())


def _nan_dropped(
    trial: Trial, outcome: Outcome, result: running.Result, at: tuple[int, ...]
) -> Finding:
    script = trial.script(outcome)
    name = script.at(result.path)
    return Finding(
        NAN,
        f"{name} is {result.values[at]!s}{f' at {list(at)}' if at else ''}, though it depends on "
        f"an element that is NaN.\n{_NAN_ADVICE}\nIf that is meant, pass a reference that says so.",
        script,
        lambda: [*script.run(), f"assert np.isnan(np.array({name})).any()"],
    )


def check_crash(trial: Trial, case: Case, neighbour: Case, cause: str) -> None:
    """`case` differs from `neighbour` in one awkward way. If that works, this must not crash."""
    error = trial.run(case).error
    if error is None or not trial.accepts(neighbour):
        return
    manner = running.manner(error)
    is_defined = trial.is_elementwise
    if not is_defined and trial.reference and trial.reference(neighbour) is not None:
        is_defined = trial.reference(case) is not None
        if not is_defined:
            return
    if manner == "crash" or (manner == "doubtful" and is_defined):
        raise trial.raised(cause, _REFUSE, trial.run(case))
