"""Inputs on which a formula that is right on paper loses its result: -inf, and large numbers.

Each check applies only to operators for which such inputs are usual, as the oracle's results show.
"""

import numpy as np

from opkit.core import dtypes
from opkit.core.dtypes import Array
from opkit.testing.checker.cases import Case, is_float
from opkit.testing.checker.checks.values import expected_by_reference, overflowed
from opkit.testing.checker.harness import Harness, Mismatch

_MEAN = 4096  # its square leaves float32 no digits for a variance near 1
_SCALE = 256
_SPIKE = 200  # whose exponential overflows float32
_MASKED_ADVICE = "An attention mask puts -inf there, and -inf - -inf is NaN."
_SHIFTED_ADVICE = "Subtract their maximum or their mean before taking exponentials or squares."
_SCALED_ADVICE = f"In float16, the square of {_SCALE} is infinite. Compute such steps in float32."
_SPIKE_ADVICE = f"One element of each row is {_SPIKE}. See that a maximum takes in every element."


def check_masked(harness: Harness, case: Case) -> None:
    """Rows that start with -inf, if the oracle's results stay finite, as those of a softmax do."""
    if (name := _first_input(harness, case)) is None:
        return
    values = case.args[name].copy()
    values[..., : values.shape[-1] // 2] = -np.inf
    _check_finite(harness, case.given(name, values), "wrong on -inf", _MASKED_ADVICE)


def check_shifted(harness: Harness, case: Case) -> None:
    """A large mean, if the results do not depend on the mean, as a variance does not."""
    if (name := _first_input(harness, case)) is None or case.args[name].dtype != dtypes.float32:
        return
    for mean in (_MEAN, -_MEAN):  # a maximum that starts from 0 fails only below it
        shifted = case.given(name, case.args[name] + np.float32(mean))
        if not (harness.baseline or harness.reference):
            _note_shift(harness, case, shifted, name, mean)
            continue
        before, after = _expected(harness, case), _expected(harness, shifted)
        if mismatch := _lost(harness, shifted, before, after):
            is_finite = np.isfinite(mismatch.result.values).all()
            cause = "cancellation" if is_finite else "overflow"
            advice = f"The inputs are near {mean}. {_SHIFTED_ADVICE}"
            raise harness.differs(cause, _as(harness), harness.run(shifted), mismatch, advice)


def _note_shift(harness: Harness, case: Case, shifted: Case, name: str, mean: int) -> None:
    """With no oracle, a small shift shows whether the results depend on the mean."""
    nearby = harness.run(case.given(name, case.args[name] + np.float32(3))).arrays
    if harness.mismatch(harness.run(case), nearby):
        return
    if mismatch := _lost(harness, shifted, nearby, nearby):
        harness.notes.setdefault(
            "cancellation",
            f"Adding 3 to {name} changes nothing, but with {mean} added the result "
            f"{mismatch.text}. With a reference, that would be a fault.",
        )


def check_spikes(harness: Harness, case: Case, length: int) -> None:
    """One large value in each long row. A softmax overflows only if its maximum misses that."""
    name = _first_input(harness, case)
    if name is None or not (harness.baseline or harness.reference):
        return
    values = case.args[name].copy()
    if length not in values.shape or values.dtype.itemsize < 4:
        return
    axis = values.shape.index(length)
    places = harness.rng.integers(0, length, values.take([0], axis).shape)
    places.flat[-1] = length - 1
    np.put_along_axis(values, places, _SPIKE, axis)
    _check_finite(harness, case.given(name, values), "overflow", _SPIKE_ADVICE)


def _check_finite(harness: Harness, case: Case, cause: str, advice: str) -> None:
    if (expected := _expected(harness, case)) is None:
        return
    outcome = harness.run(case)
    if mismatch := overflowed(harness, outcome, expected):
        raise harness.differs(cause, _as(harness), outcome, mismatch, advice)


def check_scaled(harness: Harness, case: Case) -> None:
    """Large float16 values, if the results do not depend on the scale, as those of a norm layer."""
    if (name := _first_input(harness, case)) is None or case.args[name].dtype != dtypes.float16:
        return
    scaled = case.given(name, case.args[name] * np.float16(_SCALE))
    if mismatch := _lost(harness, scaled, _expected(harness, case), _expected(harness, scaled)):
        outcome = harness.run(scaled)
        raise harness.differs("overflow", _as(harness), outcome, mismatch, _SCALED_ADVICE)


def _lost(
    harness: Harness, moved: Case, before: list[Array] | None, after: list[Array] | None
) -> Mismatch | None:
    """A gross error on the moved inputs, if the right results are the same before and after."""
    if not (before and after and harness.accepts(moved) and is_float(before[0])):
        return None
    found = harness.run(moved).arrays[0]
    plain, expected = before[0].astype(np.float64), after[0].astype(np.float64)
    size = np.abs(plain).max(initial=0)
    if not found.shape == plain.shape == expected.shape or not size >= 0.1:
        return None
    if np.abs(expected - plain).max() > size / 100:
        return None
    wanted = np.where(np.abs(found - expected) <= size / 10, found, expected)
    return harness.mismatch(harness.run(moved), [wanted.astype(found.dtype)])


def _first_input(harness: Harness, case: Case) -> str | None:
    if harness.is_elementwise or harness.is_random or harness.coverage.is_built_in:
        return None
    inputs = harness.data - set(harness.info.outs)
    arrays = (pair for pair in case.arrays() if pair[0] in inputs and is_float(pair[1]))
    return next((name for name, a in arrays if a is case.args[name] and a.ndim and a.size), None)


def _expected(harness: Harness, case: Case) -> list[Array] | None:
    """The oracle's results, if both it and the kernel take the call, and they are all finite."""
    if not (harness.is_valid(case) and harness.accepts(case)):
        return None
    if harness.baseline:
        expected: list[Array] | None = harness.baseline.run(case).arrays
    else:
        expected = expected_by_reference(harness, case)
    return expected if expected and all(np.isfinite(a).all() for a in expected) else None


def _as(harness: Harness) -> str:
    oracle = f"{harness.baseline.kind} kernel" if harness.baseline else "reference"
    return f"as the {oracle} has it"
