"""The checks of one call and its variants, in an order in which the first failure is the cause."""

import numpy as np

from opkit.core import dtypes
from opkit.testing.checker import running, variants
from opkit.testing.checker.cases import Case, is_float
from opkit.testing.checker.gradient_checks import check_gradient
from opkit.testing.checker.memory_checks import check_memory, check_written
from opkit.testing.checker.meta_checks import check_meta
from opkit.testing.checker.promotion_checks import check_promotion
from opkit.testing.checker.shrinking import hold
from opkit.testing.checker.tail_checks import check_tail, stretched
from opkit.testing.checker.trial import Finding, Mismatch, Trial
from opkit.testing.checker.value_checks import (
    check_crash,
    check_layout,
    check_nan,
    check_overflow,
    check_overloads,
    check_reference,
)

EVERY_DTYPE = tuple(dict.fromkeys((dtypes.float32, dtypes.int64, dtypes.int32, *dtypes.REAL[::-1])))
BASIC = (check_memory, check_written, check_reference, check_overloads, check_meta)


def _note(trial: Trial, topic: str, case: Case) -> None:
    if error := trial.run(case).error:
        trial.unchecked[topic] = running.refusal(error)
    else:
        trial.checked[topic] = None


def tails(trial: Trial, case: Case) -> None:
    for thin, length, whole in stretched(trial, case):
        hold(trial, [variants.resized(trial, thin, length, whole + 7)], check_memory)
        check_tail(trial, thin, length, whole)


def ordinary(trial: Trial, case: Case) -> None:
    hold(trial, [case], *BASIC)
    hold(trial, variants.other_arguments(trial, case), check_memory, check_reference, check_meta)
    trial.checked["writes and aliases"] = None


def layouts(trial: Trial, case: Case) -> None:
    if "storage_offset" in trial.subject.types:
        trial.unchecked["strides"] = "the operator addresses the storage itself"
        return
    for laid_out in variants.layouts(trial, case):
        try:
            hold(trial, [laid_out], check_layout)
        except Finding as finding:
            shifted = trial.run(case.laid_out(dict.fromkeys(laid_out.layouts, "offset")))
            is_wrong = shifted.error or trial.mismatch(shifted, trial.run(case).arrays)
            if finding.cause == "strides ignored" and is_wrong:
                finding.detail += "\nThe storage offset is ignored too."
            raise


def empty(trial: Trial, case: Case) -> None:
    for emptied in variants.emptied(trial, case):
        hold(trial, [emptied], _check_empty, _check_shape, *BASIC)
        _note(trial, "empty tensors", emptied)
    if trial.is_elementwise:
        hold(trial, [variants.shaped(trial, case, (0,))], _check_empty, _check_shape, *BASIC)


def _check_empty(trial: Trial, case: Case) -> None:
    if 0 in case.lengths():
        check_crash(trial, case, variants.resized(trial, case, 0, 1), "crash on empty input")


def rank_0(trial: Trial, case: Case) -> None:
    if variants.has_one_shape(trial, case):
        single = variants.shaped(trial, case, ())
        inputs = [name for name, _ in case.arrays() if name not in trial.subject.outs]
        # Several tensors that must fit together, as in a product, may need their axes.
        is_free = len(inputs) == 1 or trial.accepts(variants.shaped(trial, case, (2, 3)))
        if is_free or trial.reference:
            neighbour = variants.shaped(trial, case, (1,))
            check_crash(trial, single, neighbour, "crash on rank 0")
        hold(trial, [single], _check_shape, *BASIC)
        _note(trial, "rank 0", single)


def _check_shape(trial: Trial, case: Case) -> None:
    """An elementwise result has its inputs' shape. np.ascontiguousarray, for one, adds an axis."""
    outcome, shapes = trial.run(case), {array.shape for _, array in case.arrays()}
    if trial.is_elementwise and outcome.results and len(shapes) == 1:
        (shape,), found = shapes, outcome.arrays[0]
        if found.shape != shape:
            text = f"has shape {found.shape}, not {shape}"
            mismatch = Mismatch(outcome.results[0], np.resize(found, shape), None, text)
            cause = "wrong shape on empty input" if shape else "wrong shape on rank 0"
            raise trial.differs(cause, "like its input", outcome, mismatch)


def other_shapes(trial: Trial, case: Case) -> None:
    hold(trial, variants.other_shapes(trial, case), *BASIC)
    for broadcast in variants.broadcasts(trial, case):
        hold(trial, [broadcast], *BASIC)
        _note(trial, "broadcasting", broadcast)


def _floating(trial: Trial, case: Case, *choices: np.dtype) -> Case | None:
    """The call in the first of these dtypes that is wanted and taken. Floats keep their values."""
    for dtype in (each for each in choices if each in (trial.options.dtypes or choices)):
        other = variants.retyped(trial, case, dtype)
        if any(is_float(array) for _, array in case.arrays()):
            other = case.on_floats(dtypes.cast, dtype)
        if trial.data and trial.is_valid(other) and trial.accepts(other):
            return other
    return None


def special_values(trial: Trial, case: Case) -> None:
    if (floats := _floating(trial, case, dtypes.float32, *dtypes.FLOATS[::-1])) is None:
        return
    hold(trial, variants.with_nan(trial, floats), check_memory, check_reference, check_nan)
    for special in variants.special_values(trial, floats):
        hold(trial, [special], check_memory, check_reference, check_overloads, _check_special)
    if trial.reference:
        hold(trial, variants.large_values(trial, floats), check_overflow)
    if trial.is_elementwise:
        trial.checked["infinities"] = None


def _check_special(trial: Trial, case: Case) -> None:
    error = trial.run(case).error
    if trial.is_elementwise and error and running.manner(error) == "crash":
        ones = case.on_floats(np.ones_like)
        check_crash(trial, case, ones, "crash on special values")


def gradients(trial: Trial, case: Case) -> None:
    if trial.subject.outs:
        return
    finest_first = dtypes.float64, dtypes.float32, dtypes.float16, dtypes.bfloat16
    if (precise := _floating(trial, case, *finest_first)) is None:
        return
    if trial.is_random:
        trial.unchecked["gradients"] = "its results are random"
        return
    precise = _without_gradient_options(trial, precise)
    larger = precise.on_floats(np.multiply, 3)
    others = [*variants.other_arguments(trial, precise), *variants.broadcasts(trial, precise)]
    others = [*filter(trial.is_valid, others)]
    others = [other for other in others if not _same_forward(trial, precise, other)]
    valid = filter(trial.is_valid, (precise, larger, *others))
    hold(trial, (c for c in valid if trial.accepts(c) and not trial.varies(c)), check_gradient)
    if trial.has_native_backward:
        for length in precise.lengths():
            if variants.size_with(precise, {length: 1031}) <= variants.MOST_ELEMENTS:
                long = variants.resized(trial, precise, length, 1031)
                hold(trial, filter(trial.is_valid, [long]), check_gradient)


def _same_forward(trial: Trial, case: Case, other: Case) -> bool:
    bits = [[array.tobytes() for array in trial.run(each).arrays] for each in (case, other)]
    return bits[0] == bits[1]


def _without_gradient_options(trial: Trial, case: Case) -> Case:
    """An option that leaves the result alone, as `padding_idx` does, is there to bend gradients."""
    for argument in trial.subject.inputs:
        if argument.default_text is not None and argument.type.leaf.kind != "Tensor":
            usual = case.given(argument.name, argument.default)
            case = usual if _same_forward(trial, case, usual) else case
    return case


def other_dtypes(trial: Trial, case: Case) -> None:
    checks = (check_memory, check_reference, check_promotion, check_overloads, check_meta)
    hold(trial, variants.mixed_dtypes(trial, case), *checks)
    for dtype in (trial.options.dtypes or EVERY_DTYPE) if trial.data else ():
        other = variants.retyped(trial, case, dtype)
        hold(trial, [other], *checks)
        error = trial.run(other).error
        if trial.options.dtypes and error and running.manner(error) == "crash":
            raise trial.raised(
                f"crash on {dtype}", "That is one of the dtypes asked for.", trial.run(other)
            )
        _note(trial, dtype.name, other)
        if dtype == dtypes.int64:  # with the default 1, `x * k` has no fraction to lose
            hold(trial, variants.other_arguments(trial, other), check_reference, check_promotion)


STAGES = (
    tails,
    ordinary,
    layouts,
    empty,
    rank_0,
    other_shapes,
    special_values,
    gradients,
    other_dtypes,
)
