"""An optimized or CUDA kernel computes what the operator's plainest kernel does."""

import numpy as np

from opkit.core.dtypes import Array
from opkit.testing.checker import running
from opkit.testing.checker.cases import Case, is_float
from opkit.testing.checker.running import Outcome
from opkit.testing.checker.trial import Finding, Trial
from opkit.testing.checker.value_checks import (
    OVERFLOW_ADVICE,
    check_reference,
    explained,
    note_refused_layout,
    overflowed,
    without_tied_indices,
)

_SAMPLE = 1000  # random results that tell one distribution from another
_FARTHEST = 0.2  # apart that two samples of one distribution lie, but for a chance below 1e-16


def check_agreement(trial: Trial, case: Case) -> None:
    """With the baseline. The reference stands in where that has no answer."""
    outcome, plain = trial.run(case), trial.baseline and trial.baseline.run(case)
    if not (trial.baseline and plain and plain.error is None):
        check_reference(trial, case)
    elif outcome.error:
        _check_refusal(trial, case, outcome.error)
    elif len(outcome.results) != len(plain.results):
        detail = f"It returns {len(outcome.results)} values, not {len(plain.results)} {_as(trial)}."
        script, count = trial.script(outcome), len(plain.results)
        lines = [*script.run(), f"assert len(result) == {count}"]
        raise Finding(_cause(trial), detail, script, lambda: lines)
    else:
        _check_values(trial, case, outcome, plain.arrays)
        if trial.is_random and not trial.returns_new_memory:
            _check_distribution(trial, case, outcome, plain.arrays)


def _cause(trial: Trial) -> str:
    return f"{trial.kind} kernel disagrees"


def _as(trial: Trial) -> str:
    return f"as the {trial.baseline and trial.baseline.kind} kernel has it"


def _check_refusal(trial: Trial, case: Case, error: Exception) -> None:
    """A device's kernel may refuse what it cannot do. An optimized one must decline instead, or a
    call that works would fail once it is large enough."""
    if note_refused_layout(trial, case):
        return
    if trial.library == "optimized":
        why = "The portable kernel takes this call. To decline one, `optimized` returns None."
    elif running.manner(error) == "crash" and case.dtypes() in trial.typed:
        why = "The CPU takes this call. If this kernel cannot, refuse it with an ok.OpkitError."
    else:
        return  # a crash too may only mean that it has no code for these dtypes
    raise trial.raised(_cause(trial), why, trial.run(case))


def _check_values(trial: Trial, case: Case, outcome: Outcome, expected: list[Array]) -> None:
    assert trial.baseline
    mismatch = trial.mismatch(outcome, expected) and trial.mismatch(
        outcome, without_tied_indices(expected, [array for _, array in case.arrays()])
    )
    if mismatch and not trial.baseline.varies(case):
        laid_out = [f"{name} is {layout}" for name, layout in case.layouts.items()]
        why = _as(trial) + (f". Here {', '.join(laid_out)}" if laid_out else "")
        finding = explained(trial, outcome, mismatch, _cause(trial), why)
        if finding.cause != _cause(trial):
            finding.detail += f"\nThe fault is in the {trial.kind} kernel alone."
        raise finding


def check_range(trial: Trial, case: Case) -> None:
    """On large values, it loses no result that the baseline keeps."""
    assert trial.baseline
    outcome = trial.run(case)
    if mismatch := overflowed(trial, outcome, trial.baseline.run(case).arrays):
        raise trial.differs(_cause(trial), _as(trial), outcome, mismatch, OVERFLOW_ADVICE)


def _check_distribution(trial: Trial, case: Case, outcome: Outcome, expected: list[Array]) -> None:
    """Random results cannot be equal, but they are spread alike."""
    assert trial.baseline
    if not expected or expected[0].size < _SAMPLE or not is_float(expected[0]):
        return
    if _distance(outcome.arrays[0], expected[0]) <= _FARTHEST:
        return
    # If one draw serves all the elements, the baseline does not agree with itself either.
    others = (trial.baseline.rerun(case).arrays[0] for _ in range(8))
    if all(_distance(other, expected[0]) <= _FARTHEST / 3 for other in others):
        script = trial.script(outcome)
        found, wanted = (_deciles(array) for array in (outcome.arrays[0], expected[0]))
        name = script.at(outcome.results[0].path)
        detail = f"The values of {name} have the deciles {found}, not {wanted} {_as(trial)}."
        shown = f"print(np.quantile({name}.numpy().astype(float), [0.1, 0.5, 0.9]))"
        raise Finding(_cause(trial), detail, script, lambda: [*script.run(), shown])


def _distance(a: Array, b: Array) -> float:
    """Kolmogorov and Smirnov's: the most by which the shares below some value differ. Values that
    differ only by rounding count as equal."""
    a, b = (np.sort(array.astype(np.float64), axis=None) for array in (a, b))
    ahead = [
        np.arange(1, x.size + 1) / x.size - np.searchsorted(y, x + abs(x) / 100, "right") / y.size
        for x, y in ((a, b), (b, a))
    ]
    return float(np.max(ahead))


def _deciles(array: Array) -> str:
    first, middle, last = np.quantile(array.astype(np.float64), [0.1, 0.5, 0.9])
    return f"{first:.3g} to {last:.3g} round {middle:.3g}"
