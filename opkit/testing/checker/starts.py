"""Finding a call that works, and learning from it what kind of operator this is."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opkit.testing.checker import generating, variants
from opkit.testing.checker.cases import Case, is_float
from opkit.testing.checker.references import ways_to_call
from opkit.testing.checker.tail_checks import stretched
from opkit.testing.checker.trial import Fault, Trial
from opkit.testing.checker.value_checks import expected_by_reference


def attempts(trial: Trial, example: Case | None) -> Iterator[Case]:
    """The example, or guesses. The last resort is for kernels that take channels-last alone."""
    tried = []
    for case in generating.with_outs(trial, example) if example else generating.first_calls(trial):
        tried.append(case)
        yield case
    for case in tried[:8]:
        if names := [name for name, array in case.arrays() if array.ndim > 3]:
            yield case.laid_out(dict.fromkeys([*names, *trial.subject.outs], "channels-last"))


def telling(trial: Trial, example: Case) -> Case:
    """The example with fresh values if it takes them, since a tensor of ones hides most faults."""

    def finite(case: Case) -> bool:
        return all(np.isfinite(array).all() for array in trial.run(case).arrays)

    signed = example.changed(
        lambda name, a: (
            generating.values(trial.rng, a.shape, a.dtype)
            if name in trial.data and is_float(a)
            else a
        )
    )
    alike = example.changed(
        lambda name, a: variants.reshaped(trial, name, a, a.shape) if is_float(a) else a
    )
    return next((case for case in (signed, alike) if trial.accepts(case) and finite(case)), example)


def is_elementwise(trial: Trial, case: Case) -> bool:
    """Whether a result's element follows from the inputs' at its place, whatever the shape."""
    if trial.subject.takes_places or not trial.data:
        return False
    flat = variants.shaped(trial, case, (64,))
    whole = trial.run(flat)
    if not whole.results or any(array.shape != (64,) for array in whole.arrays):
        return False
    order = np.random.default_rng(0).permutation(64)
    for part in (order.reshape(2, 1, 32), order[:32], order[32:]):
        found = trial.run(flat.on_all(np.take, part))
        if found.error or trial.mismatch(found, [array[part] for array in whole.arrays]):
            return False
    return True


def choose_reference(trial: Trial, function: Callable[..., Any], case: Case) -> Exception | None:
    """Take the first way of calling it that agrees, or else the first that runs at all.

    Returns the error of the likeliest way if none does.
    """
    ways = ways_to_call(function, trial.subject)
    running = [way for way in ways if way(case)]
    for way in running:
        trial.reference = way
        expected = expected_by_reference(trial, case)
        if expected is not None and not trial.mismatch(trial.run(case), expected):
            return None
    trial.reference = next(iter(running), None)
    return None if running else ways[0].error or TypeError("it returns nothing")


def learn_kind(trial: Trial, case: Case) -> None:
    """Whether its values can be compared at all, and whether it is elementwise."""
    # At a length that leaves no tail, since garbage there would look like chance.
    longer = (variants.resized(trial, *found) for found in stretched(trial, case))
    probe = next(filter(trial.accepts, longer), case)
    if "empty" in trial.subject.schema.name.partition("::")[2].split("_")[:2] and not any(
        array.any() for array in trial.rerun(probe, 0).arrays
    ):
        trial.unchecked["values"] = "it returns new memory as it is"
        trial.is_random = trial.returns_new_memory = True
    elif trial.varies(probe):
        trial.unchecked["values"] = "its results are random"
        trial.is_random = True
    try:
        trial.is_elementwise = is_elementwise(trial, case)
    except Fault:
        if not trial.from_example:  # or else these probes broke what the example says of shapes
            raise


def doubt_randomness(trial: Trial, case: Case) -> None:
    """Beside a reference that is not random, results that vary are garbage or a race."""
    reference = trial.reference
    if trial.is_random and not trial.returns_new_memory and reference and reference.is_steady(case):
        trial.is_random = False
        del trial.unchecked["values"]
