"""`check_op`: read what the user gave, find calls that work, and run the stages on them."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from opkit.core import dtypes as all_dtypes
from opkit.core.devices import as_device
from opkit.core.errors import ArgumentError, InvalidValueError
from opkit.dispatch.binding import BAD_RETURN
from opkit.kernels.libraries import current_library, kernel_library
from opkit.testing.checker import running, stages, starts
from opkit.testing.checker.cases import Case
from opkit.testing.checker.generating import data_arguments
from opkit.testing.checker.memory_checks import check_memory
from opkit.testing.checker.meta_checks import check_meta
from opkit.testing.checker.randomness import random_state_kept
from opkit.testing.checker.report import CheckError, CheckReport
from opkit.testing.checker.subjects import Example, Subject, examples_of, subjects_of
from opkit.testing.checker.trial import Finding, Options, Trial
from opkit.testing.comparisons import as_tolerance


def check_op(
    op: Callable[..., Any],
    reference: Callable[..., Any] | None = None,
    *,
    examples: Any = None,
    dtypes: Iterable[object] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    device: str = "cpu",
) -> CheckReport:
    """Try an operator on awkward inputs. Returns a report, or raises CheckError at the first fault.

        check_op(ok.ops.demo.scale)                      # every overload, out= and in-place too
        check_op(ok.ops.demo.exp.default, reference=np.exp)
        check_op(ok.ops.demo.matmul, examples=[(a, b)])  # arguments that must fit together
        check_op(lambda x: x * 2)                        # a kernel that is not registered

    It looks for ignored strides and offsets, crashes on empty and 0-dim tensors, skipped tails,
    writes past `out`, changed inputs, undeclared aliases, dropped NaNs, wrong promotion, wrong
    gradients, and Meta or optimized kernels that disagree. The error names the cause, and holds
    the code for a small failing case. To refuse a call, a kernel raises an `ok.OpkitError`.

    reference: a NumPy, PyTorch or opkit function of the same arguments, less `out`. Without one,
        overflow, and a formula that is wrong everywhere alike, go unnoticed.
    examples: a list of valid calls, each a tuple of arguments that may end in a dict of keywords.
        They are copied, and varied. By default, calls are made up from the schema.
    dtypes: those to try. By default all ten, of which the operator may refuse any.
    rtol, atol: as in `assert_close`. By default they follow the dtype.
    seed: of the generated values. device: where the tensors are put.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    options = _options(dtypes, rtol, atol, seed, device)
    if reference is not None and not callable(reference):
        raise ArgumentError(
            f"check_op: 'reference' must be a function, found {type(reference).__name__}.\n"
            "Pass the arguments of a call as examples=[(a, b)]."
        )
    plan = _plan(op, examples)
    trials = [Trial(subject, options, from_example=case is not None) for subject, case in plan]
    for trial in trials:  # a compile takes longer than all other checks, so none is spent twice
        is_derived = trial.subject.functional is not None and len(trials) > 1
        trial.may_compile = current_library() != "portable" and not is_derived
    failure = None
    with warnings.catch_warnings(), np.errstate(all="ignore"), kernel_library("portable"):
        warnings.simplefilter("ignore")  # awkward inputs are bound to overflow
        with random_state_kept(options.seed):
            for trial, (_, example) in zip(trials, plan, strict=True):
                try:
                    _check(trial, example, reference)
                except Finding as found:
                    code = found.script.program(found.lines())
                    failure = CheckError(trial.subject.name, found.cause, found.detail, code)
                    break
    if failure:
        raise failure  # out here, so that its traceback holds none of the checker's frames
    return _report(trials, reference is not None)


def _options(dtypes: Any, rtol: Any, atol: Any, seed: Any, device: str) -> Options:
    if dtypes is not None:
        listed = (
            dtypes if isinstance(dtypes, Iterable) and not isinstance(dtypes, str) else [dtypes]
        )
        dtypes = tuple(dict.fromkeys(map(all_dtypes.tensor_dtype, listed)))
        if not dtypes:
            raise InvalidValueError("check_op: 'dtypes' is empty; leave it out to try them all.")
    rtol, atol = as_tolerance(rtol, "check_op: 'rtol'"), as_tolerance(atol, "check_op: 'atol'")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InvalidValueError(f"check_op: 'seed' must be an int, 0 or more; found {seed!r}.")
    if as_device(device).memory is None:
        raise InvalidValueError(f"check_op: 'device' must hold data, which {device!r} does not.")
    return Options(dtypes, rtol, atol, int(seed), device)


def _plan(op: Any, examples: Any) -> list[tuple[Subject, Case | None]]:
    """Each overload with each example that fits it, or with None if none does."""
    try:
        return _paired(op, examples_of(examples))
    except ArgumentError as error:
        if not isinstance(examples, list) or any(isinstance(call, tuple) for call in examples):
            raise
        try:  # [a, b] is not two calls, so it may be one
            return _paired(op, examples_of(tuple(examples)))
        except ArgumentError:
            raise error from None


def _paired(op: Any, examples: list[Example]) -> list[tuple[Subject, Case | None]]:
    fitting: dict[Subject, list[Case | None]] = {each: [] for each in subjects_of(op, examples)}
    for number, example in enumerate(examples):
        errors = []
        for subject, cases in fitting.items():
            try:
                cases.append(subject.bind(example))
            except ArgumentError as error:
                errors.append(error)
        if len(errors) == len(fitting):
            raise errors[0].within(f"check_op: example {number} does not fit")
    return [(subject, case) for subject, cases in fitting.items() for case in cases or [None]]


def _check(trial: Trial, example: Case | None, reference: Callable[..., Any] | None) -> None:
    if (case := _working_call(trial, example)) is None:
        return
    trial.data = data_arguments(trial, case)
    main = case if example is None else starts.telling(trial, case)
    starts.learn_kind(trial, main)
    if reference and (error := starts.choose_reference(trial, reference, main)):
        trial.unchecked["the reference"] = f"it raises {running.described(error)}"
    for stage in stages.STAGES:
        stage(trial, main)
    if main is not case:
        stages.ordinary(trial, case)


def _working_call(trial: Trial, example: Case | None) -> Case | None:
    first = None
    for case in starts.attempts(trial, example):
        if trial.accepts(case):
            return case
        first = first or case
        stages.hold(trial, [case], check_memory)
        if case is first:  # a shape rule that is always wrong makes every call fail
            stages.hold(trial, [case], check_meta)
    outcome = trial.run(first or Case({}))
    assert outcome.error is not None
    if example and running.manner(outcome.error) == "crash":
        raise trial.raised("crash", "That is on the example itself.", outcome)
    if f"{trial.subject.name}: {BAD_RETURN}" in str(outcome.error):  # no example would help
        raise trial.raised("crash", "A kernel returns what its schema says, `out` too.", outcome)
    trial.unchecked[trial.subject.name] = running.described(outcome.error)
    return None


def _report(trials: list[Trial], has_reference: bool) -> CheckReport:
    done = [trial for trial in trials if trial.checked]
    idle = [trial for trial in trials if not trial.checked]
    if not done or (any(t.from_example for t in idle) and not any(t.from_example for t in done)):
        trial = next((each for each in idle if each.from_example), idle[0])
        name = trial.subject.name
        tried = "refuses the example" if trial.from_example else "takes none of the made-up calls"
        raise InvalidValueError(
            f"check_op: nothing was checked, since {name} {tried}:\n{trial.unchecked[name]}\n"
            "It needs an example of a valid call: check_op(op, examples=[(a, b)])."
        )
    checked = {topic: None for trial in done for topic in trial.checked}
    unchecked = {
        t: why for trial in trials for t, why in trial.unchecked.items() if t not in checked
    }
    if not has_reference:
        unchecked["the formula itself"] = "there is no reference"
    elif not any(trial.reference for trial in done):
        raise ArgumentError(
            f"check_op: the reference takes the arguments of {done[0].subject.name} neither as "
            f"NumPy arrays nor as tensors:\n{unchecked['the reference']}\nWrap it in a lambda."
        )
    elif "the reference" not in checked:
        unchecked.setdefault("the reference", "its results are of another number or kind")
    names = tuple(dict.fromkeys(trial.subject.name for trial in done))
    return CheckReport(names, sum(trial.calls for trial in trials), tuple(checked), unchecked)
