"""Checks of values against an oracle: the reference, the baseline, another overload or layout."""

import numpy as np

from opkit.core import dtypes
from opkit.core.dtypes import Array
from opkit.testing.checker import execute
from opkit.testing.checker.cases import OFFSETS, Case, is_float
from opkit.testing.checker.checks.memory import PAST_OUT, check_memory
from opkit.testing.checker.checks.metadata import PROMOTION, numpy_results
from opkit.testing.checker.execute import Outcome
from opkit.testing.checker.harness import Finding, Harness, Mismatch

NAN = "NaN dropped"
_NAN_ADVICE = "Every comparison with NaN is false, so `x > 0 ? x : 0` and its kin lose it."
OVERFLOW_ADVICE = "A step on the way leaves the range of its dtype, as exp(89) does in float32."
_SAMPLE = 1000  # the fewest random results from which a distribution is judged
_FARTHEST = 0.2  # two samples of one distribution lie farther apart with a chance below 1e-16


def expected_by_reference(harness: Harness, case: Case) -> list[Array] | None:
    """The reference's results, converted to the dtypes that the operator should give."""
    if harness.reference is None:
        return None
    found = harness.run(case).arrays
    if harness.reference.kind == "numpy":
        expected = numpy_results(harness, case, found)
    else:
        expected = harness.reference(case)
    if expected is None or len(expected) > len(found):
        return None
    inputs = [array for name, array in case.arrays() if name not in harness.info.outs]
    if harness.info.written:  # the caller chose the dtype
        if any(is_float(e) != is_float(f) for e, f in zip(expected, found, strict=False)):
            return None
        expected = [dtypes.cast(e, f.dtype) for e, f in zip(expected, found, strict=False)]
    for place, result in enumerate(harness.run(case).results[: len(expected)]):
        if result.tensor is None:  # a Python number has no dtype to get wrong
            expected[place] = expected[place].astype(result.values.dtype)
    if any(np.isinf(array).any() for array in inputs) and expected[0].shape == found[0].shape:
        # inf * 0 in the reference's formula is no reason to demand a NaN.
        accidental = np.isnan(expected[0]) & ~_nan_inputs(inputs, expected[0].shape)
        expected[0] = np.where(accidental, found[0], expected[0]).astype(expected[0].dtype)
    return without_tied_indices(expected, inputs)


def without_tied_indices(expected: list[Array], inputs: list[Array]) -> list[Array]:
    """Leave out a result of indices if the inputs have ties, since either index is right."""
    is_open = len(expected) > 1 and expected[-1].dtype == dtypes.int64 and _has_ties(inputs)
    return expected[:-1] if is_open else expected


def _nan_inputs(inputs: list[Array], shape: tuple[int, ...]) -> Array:
    masks = [np.isnan(array) for array in inputs if array.shape == shape]
    return np.asarray(np.any([np.zeros(shape, bool), *masks], axis=0))


def _has_ties(inputs: list[Array]) -> bool:
    return any(len(np.unique(array.astype(np.float64))) < array.size for array in inputs)


def check_reference(harness: Harness, case: Case) -> None:
    outcome = harness.run(case)
    if outcome.error or (expected := expected_by_reference(harness, case)) is None:
        return
    harness.checked["the reference"] = None
    if (mismatch := harness.mismatch(outcome, expected)) and not _is_chance(harness, case):
        raise explained(harness, outcome, mismatch, "wrong result", "as the reference has it")


def _is_chance(harness: Harness, case: Case) -> bool:
    """Whether results are random. If the reference's are not, they are garbage or a race."""
    return harness.varies(case) and not (
        harness.reference and harness.reference.is_deterministic(case)
    )


def explained(
    harness: Harness, outcome: Outcome, mismatch: Mismatch, cause: str, why: str
) -> Finding:
    found, wanted = mismatch.result.values, mismatch.expected
    if found.shape == wanted.shape and found.dtype != wanted.dtype:
        return harness.differs(PROMOTION, why, outcome, mismatch)
    has_nan = any(np.isnan(array).any() for _, array in outcome.case.arrays())
    if mismatch.wrong is not None and has_nan and np.isnan(wanted[mismatch.wrong]).all():
        return harness.differs(NAN, why, outcome, mismatch, _NAN_ADVICE)
    return harness.differs(cause, why, outcome, mismatch)


def check_overflow(harness: Harness, case: Case) -> None:
    outcome = harness.run(case)
    if outcome.error or (expected := expected_by_reference(harness, case)) is None:
        return
    if (mismatch := overflowed(harness, outcome, expected)) and not harness.varies(case):
        why = "as the reference has it"
        raise harness.differs("overflow", why, outcome, mismatch, OVERFLOW_ADVICE)


def overflowed(harness: Harness, outcome: Outcome, expected: list[Array]) -> Mismatch | None:
    """Large inputs magnify rounding, so only a result that is lost altogether counts."""
    pairs = list(zip(expected, outcome.arrays, strict=False))
    if any(e.shape != found.shape for e, found in pairs):
        return None
    lost = [np.where(np.isfinite(e) & ~np.isfinite(f), e, f).astype(f.dtype) for e, f in pairs]
    return harness.mismatch(outcome, lost)


def check_overloads(harness: Harness, case: Case) -> None:
    """`out=` and in-place overloads compute what the functional one does."""
    outcome = harness.run(case)
    if outcome.error or (functional := harness.functional(case)) is None or functional.error:
        return
    if [a.shape for a in functional.arrays] != [a.shape for a in outcome.arrays]:
        return
    pairs = zip(functional.arrays, outcome.arrays, strict=True)
    expected = [dtypes.cast(theirs, mine.dtype) for theirs, mine in pairs]
    harness.checked["the functional overload"] = None
    if (mismatch := harness.mismatch(outcome, expected)) and not harness.varies(case):
        why = "as the functional overload has it"
        raise explained(harness, outcome, mismatch, "overloads disagree", why)


def check_layout(harness: Harness, case: Case) -> None:
    """Where the values lie in memory makes no difference."""
    plain, outcome = harness.run(case.laid_out({})), harness.run(case)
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
    if harness.info.is_pytorch:
        advice = advice.replace(".offset", ".storage_offset()")
    if outcome.error:
        if note_refused_layout(harness, case):
            return
        if layout == "padded":
            check_memory(harness, case)
        why = f"That is with {names} {how}; the same values pass when contiguous. {advice}"
        raise harness.raised(cause, why, outcome)
    mismatch = harness.mismatch(outcome, plain.arrays)
    try:
        check_memory(harness, case)
    except Finding as finding:
        # A kernel that misreads the layout of `out` writes outside it too, but that is the effect.
        if not (mismatch and finding.cause == PAST_OUT and layout != "padded"):
            raise
    if mismatch and not harness.varies(case.laid_out({})):
        why = f"as when contiguous. Here {names} {'are' if ' ' in names else 'is'} {how}"
        raise harness.differs(cause, why, outcome, mismatch, advice)
    topic = "storage offsets" if layout in OFFSETS else "strides"
    if harness.is_random:
        harness.unchecked[topic] = harness.unchecked["values"]
    else:
        harness.checked[topic] = None


def note_refused_layout(harness: Harness, case: Case) -> bool:
    """Whether the call's error is one that its layout excuses."""
    error, layout = harness.run(case).error, next(iter(case.layouts.values()), None)
    # PyTorch has no negative strides, so code that hands a tensor on may fail in any way on one.
    if error and layout and (layout == "reversed" or execute.refuses_layout(error)):
        harness.unchecked[f"{layout} tensors"] = execute.described(error)
        return True
    return False


def check_nan(harness: Harness, case: Case) -> None:
    """With no reference: a result that follows an element smoothly must be NaN when that is."""
    outcome = harness.run(case)
    if outcome.error or harness.is_random:
        return
    harness.checked["NaN"] = None
    if expected_by_reference(harness, case) is not None:
        return
    if any(np.isnan(array).any() for array in outcome.arrays):
        return

    def results_with(number: float) -> list[Array]:
        return harness.run(case.on_floats(_without_nan, number)).arrays

    gives_indices = any(array.dtype == dtypes.int64 for array in outcome.arrays)
    if gives_indices and not harness.mismatch(outcome, results_with(1e4)):
        return  # it ranks NaN highest, as sorting does, and picks from the other end
    for number in (1.5, -1.5, 0.5, 0.0, 8.0, -8.0):
        steps = [results_with(number + step) for step in (0, 1 / 64, 2 / 64)]
        for result, a, b, c in zip(outcome.results, *steps, strict=False):
            if not (is_float(a) and a.shape == b.shape == c.shape == result.values.shape):
                continue
            follows = np.asarray((a != b) & (b != c) & np.isfinite(a + b + c))
            if follows.any() and not _is_position(case) and not harness.varies(case):
                at = tuple(np.argwhere(follows)[0].tolist())
                harness.fail(_nan_dropped(harness, outcome, result, at))
                return


def _without_nan(array: Array, number: float) -> Array:
    return np.where(np.isnan(array), number, array).astype(array.dtype)


def _is_position(case: Case) -> bool:
    """A NaN coordinate lies outside the image, so a sampler gives its padding for it."""
    return any("grid" in name and np.isnan(array).any() for name, array in case.arrays())


def _nan_dropped(
    harness: Harness, outcome: Outcome, result: execute.Result, at: tuple[int, ...]
) -> Finding:
    script = harness.script(outcome)
    name = script.at(result.path)
    return Finding(
        NAN,
        f"{name} is {result.values[at]!s}{f' at {list(at)}' if at else ''}, though it depends on "
        f"an element that is NaN.\n{_NAN_ADVICE}\nIf that is meant, pass a reference that says so.",
        script,
        lambda: [*script.run(), f"assert {script.has_nan(name)}"],
    )


def check_crash(
    harness: Harness, case: Case, neighbour: Case, cause: str, has_answer: bool = False
) -> None:
    """`case` differs from `neighbour` in one awkward way. If that works, this must not crash.

    `has_answer` says that the right result is known to exist.
    """
    error = harness.run(case).error
    if error is None or not harness.accepts(neighbour):
        return
    error_kind = execute.error_kind(error)
    is_defined = harness.is_elementwise
    if not is_defined and harness.reference and harness.reference(neighbour) is not None:
        is_defined = harness.reference(case) is not None
        if not is_defined:
            return
    if error_kind == "crash" or (error_kind == "ambiguous" and (is_defined or has_answer)):
        advice = f"If it cannot take such a call, refuse it with {harness.info.refuses_with}."
        raise harness.raised(cause, advice, harness.run(case))


def check_agreement(harness: Harness, case: Case) -> None:
    """Compare with the baseline, or with the reference if the baseline refuses the call."""
    outcome, plain = harness.run(case), harness.baseline and harness.baseline.run(case)
    if not (harness.baseline and plain and plain.error is None):
        check_reference(harness, case)
    elif outcome.error:
        _check_refusal(harness, case, outcome.error)
    elif len(outcome.results) != len(plain.results):
        detail = (
            f"It returns {len(outcome.results)} values, not {len(plain.results)} {_as(harness)}."
        )
        script, count = harness.script(outcome), len(plain.results)
        lines = [*script.run(), f"assert len(result) == {count}"]
        raise Finding(_cause(harness), detail, script, lambda: lines)
    else:
        _check_values(harness, case, outcome, plain.arrays)
        if harness.is_random and not harness.returns_new_memory:
            _check_distribution(harness, case, outcome, plain.arrays)


def _cause(harness: Harness) -> str:
    return f"{harness.kind} kernel disagrees"


def _as(harness: Harness) -> str:
    return f"as the {harness.baseline and harness.baseline.kind} kernel has it"


def _check_refusal(harness: Harness, case: Case, error: Exception) -> None:
    """A device's kernel may refuse what it cannot do. An optimized one must decline instead, or a
    call that works would fail once it is large enough."""
    if note_refused_layout(harness, case):
        return
    if harness.library == "optimized":
        why = "The portable kernel takes this call. To decline one, `optimized` returns None."
    elif execute.error_kind(error) == "crash" and case.dtypes() in harness.accepted_dtypes:
        why = "The CPU takes this call. If this kernel cannot, refuse it with an ok.OpkitError."
    else:
        return  # a crash too may only mean that it has no code for these dtypes
    raise harness.raised(_cause(harness), why, harness.run(case))


def _check_values(harness: Harness, case: Case, outcome: Outcome, expected: list[Array]) -> None:
    assert harness.baseline
    mismatch = harness.mismatch(outcome, expected) and harness.mismatch(
        outcome, without_tied_indices(expected, [array for _, array in case.arrays()])
    )
    if mismatch and not harness.baseline.varies(case):
        laid_out = [f"{name} is {layout}" for name, layout in case.layouts.items()]
        why = _as(harness) + (f". Here {', '.join(laid_out)}" if laid_out else "")
        finding = explained(harness, outcome, mismatch, _cause(harness), why)
        if finding.cause != _cause(harness):
            finding.detail += f"\nThe fault is in the {harness.kind} kernel alone."
        raise finding


def check_range(harness: Harness, case: Case) -> None:
    """On large values, no result overflows that is finite in the baseline."""
    assert harness.baseline
    outcome = harness.run(case)
    if mismatch := overflowed(harness, outcome, harness.baseline.run(case).arrays):
        raise harness.differs(_cause(harness), _as(harness), outcome, mismatch, OVERFLOW_ADVICE)


def _check_distribution(
    harness: Harness, case: Case, outcome: Outcome, expected: list[Array]
) -> None:
    """Random results differ from the baseline's, but must have the same distribution."""
    assert harness.baseline
    if not expected or expected[0].size < _SAMPLE or not is_float(expected[0]):
        return
    if _distance(outcome.arrays[0], expected[0]) <= _FARTHEST:
        return
    # If one draw serves all the elements, the baseline does not agree with itself either.
    others = (harness.baseline.rerun(case).arrays[0] for _ in range(8))
    if all(_distance(other, expected[0]) <= _FARTHEST / 3 for other in others):
        script = harness.script(outcome)
        found, wanted = (_deciles(array) for array in (outcome.arrays[0], expected[0]))
        name = script.at(outcome.results[0].path)
        detail = f"The values of {name} have the deciles {found}, not {wanted} {_as(harness)}."
        shown = f"print(np.quantile({name}.numpy().astype(float), [0.1, 0.5, 0.9]))"
        raise Finding(_cause(harness), detail, script, lambda: [*script.run(), shown])


def _distance(a: Array, b: Array) -> float:
    """The Kolmogorov-Smirnov statistic. Values that differ only by rounding count as equal."""
    a, b = (np.sort(array.astype(np.float64), axis=None) for array in (a, b))
    ahead = [
        np.arange(1, x.size + 1) / x.size - np.searchsorted(y, x + abs(x) / 100, "right") / y.size
        for x, y in ((a, b), (b, a))
    ]
    return float(np.max(ahead))


def _deciles(array: Array) -> str:
    first, middle, last = np.quantile(array.astype(np.float64), [0.1, 0.5, 0.9])
    return f"{first:.3g} to {last:.3g} round {middle:.3g}"
