"""`check_op`: read what the user gave, check each overload, and report."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from opkit.backends.cpu.checked import checked_kernels
from opkit.backends.cpu.toolchain import find_zig
from opkit.core import dtypes as all_dtypes
from opkit.core.devices import as_device
from opkit.core.errors import ArgumentError, InvalidValueError
from opkit.kernels.libraries import current_library, kernel_library
from opkit.testing.checker.cases import Case
from opkit.testing.checker.coverage import cpu_launches_watched
from opkit.testing.checker.overload_check import OverloadCheck
from opkit.testing.checker.randomness import random_state_kept
from opkit.testing.checker.report import CheckError, CheckReport
from opkit.testing.checker.scripts import inside
from opkit.testing.checker.subjects import Example, Subject, examples_of, subjects_of
from opkit.testing.checker.trial import Finding, Options
from opkit.testing.comparisons import as_tolerance

_PLAIN_KERNELS = ("the portable kernel", "the CPU kernel")  # which go without saying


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

    It runs every kernel of the operator, CUDA on "sim", at sizes past one thread and one block.
    The report's first line names any that it could not run. It looks for kernel faults, ignored
    strides and offsets, crashes on empty and 0-dim tensors, skipped tails, writes past `out`,
    changed inputs, undeclared aliases, dropped NaNs, wrong promotion, wrong gradients, and kernels
    that disagree. The error names the cause, and holds the code for a small failing case. To
    refuse a call, a kernel raises an `ok.OpkitError`.

    reference: a NumPy, PyTorch or opkit function of the same arguments, less `out`. Without one,
        overflow, and a formula that is wrong everywhere alike, go unnoticed.
    examples: a list of valid calls, each a tuple of arguments that may end in a dict of keywords.
        They are copied, and varied. By default, calls are made up from the schema.
    dtypes: those to try. By default all ten, of which the operator may refuse any.
    rtol, atol: as in `assert_close`. By default they follow the dtype.
    seed: of the generated values. device: the one to start on, which gets all the checks.
    """
    __tracebackhide__ = True  # pytest then points at the caller
    options = _options(dtypes, rtol, atol, seed, device)
    if reference is not None and not callable(reference):
        raise ArgumentError(
            f"check_op: 'reference' must be a function, found {type(reference).__name__}.\n"
            "Pass the arguments of a call as examples=[(a, b)]."
        )
    plan = _plan(op, examples)
    may_compile = current_library() != "portable"
    checks: list[OverloadCheck] = []
    failure = None
    with warnings.catch_warnings(), np.errstate(all="ignore"), kernel_library("portable"):
        warnings.simplefilter("ignore")  # awkward inputs are bound to overflow
        with random_state_kept(options.seed), cpu_launches_watched(), _cpp_checked():
            for subject, example in plan:
                check = OverloadCheck(subject, options, example, reference, may_compile)
                try:
                    check.run(checks)
                except Finding as found:
                    code = _reproduction(found, check)
                    failure = CheckError(subject.name, found.cause, found.explained(), code)
                    break
                checks.append(check)
    if failure:
        raise failure  # out here, so that its traceback holds none of the checker's frames
    return _report(checks, reference is not None)


def _cpp_checked() -> AbstractContextManager[None]:
    """The checked build needs zig. With another compiler alone, C++ runs as it is."""
    return checked_kernels() if find_zig() else nullcontext()


def _has_cpp(check: OverloadCheck) -> bool:
    return any(kernel.kind == "C++" for kernel in check.watcher.kernels)


def _reproduction(found: Finding, check: OverloadCheck) -> str:
    lines = found.lines()
    if _has_cpp(check) and found.script.device == "cpu" and find_zig():
        lines = inside("ok.cpu.checked()", lines)
    return found.script.program(lines)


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


def _report(checks: list[OverloadCheck], has_reference: bool) -> CheckReport:
    done = [
        trial
        for check in checks
        if check.baseline
        for trial in check.trials
        if trial.typed or trial is check.baseline
    ]
    idle = [check.trials[0] for check in checks if not check.baseline]
    trials = [*done, *idle]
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
    if any(map(_has_cpp, checks)) and not find_zig():
        unchecked["the addresses that C++ uses"] = "that needs the ziglang package"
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
    ran, not_run = _kernels(checks)
    checked |= dict.fromkeys(name for name in ran if name not in _PLAIN_KERNELS)
    calls = sum(trial.calls for trial in trials)
    return CheckReport(names, calls, tuple(checked), not_run | unchecked, ran, tuple(not_run))


def _kernels(checks: list[OverloadCheck]) -> tuple[tuple[str, ...], dict[str, str]]:
    """The names of the kernels that ran, and of the others, each with the reason."""
    ran = {kernel for check in checks for trial in check.trials for kernel in trial.ran}
    kernels = {kernel: check for check in checks for kernel in check.watcher.kernels}
    alone = len({kernel.owner for kernel in kernels if not kernel.source}) == 1
    alone &= all(k.source or k.owner.partition(".")[0] in checks[0].subject.name for k in kernels)
    not_run = {k.named(alone): check.why_not_run(k) for k, check in kernels.items() if k not in ran}
    for check in checks:  # of an overload with a catch-all kernel, all that shows is the calls
        if not check.watcher.kernels and not any(
            other.baseline for other in checks if other.subject is check.subject
        ):
            not_run[check.subject.name] = check.trials[0].unchecked[check.subject.name]
    return tuple(kernel.named(alone) for kernel in kernels if kernel in ran), not_run
