"""`check_op`: read its arguments, check each overload, and report."""

import random
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import NamedTuple, TypeAlias

import numpy as np

from opkit.backends.cpu.checked import checked_kernels
from opkit.backends.cpu.toolchain import find_zig
from opkit.core import dtypes as all_dtypes
from opkit.core.devices import as_device
from opkit.core.errors import ArgumentError, InvalidValueError, OpkitError
from opkit.core.tensor import Tensor
from opkit.dispatch.lookup import Overloads
from opkit.dispatch.nested import mapped
from opkit.dispatch.operator import Operator
from opkit.kernels.generator import generator
from opkit.kernels.libraries import current_library, kernel_library
from opkit.testing.assertions import as_tolerance
from opkit.testing.checker import execute
from opkit.testing.checker.cases import Case
from opkit.testing.checker.coverage import libraries_named
from opkit.testing.checker.harness import Finding, Options
from opkit.testing.checker.op_info import (
    Example,
    OpInfo,
    examples_of,
    is_pytorch,
    op_infos,
    with_opkits_tensors,
)
from opkit.testing.checker.report import CheckError, CheckReport, make_report
from opkit.testing.checker.reproduce import inside
from opkit.testing.checker.runner import OverloadCheck

_Calls: TypeAlias = list[tuple[OpInfo, Case | None]]


class _Plan(NamedTuple):
    runner: type[OverloadCheck]
    device: str  # of the opkit tensors that the checks make
    calls: _Calls


def check_op(
    op: Callable[..., object],
    reference: Callable[..., object] | None = None,
    *,
    examples: object = None,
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
        check_op(torch.ops.mine.scale.default, examples=[(t,)])  # a PyTorch operator

    It runs every kernel of the operator, CUDA on "sim", at sizes past one thread and one block.
    The report's first line names any that it could not run. It looks for kernel faults, ignored
    strides and offsets, crashes on empty and 0-dim tensors, skipped tails, writes past `out`,
    changed inputs, undeclared aliases, dropped NaNs, wrong promotion, wrong gradients, and kernels
    that disagree. The error names the cause, and holds the code for a small failing case. To
    refuse a call, a kernel raises an `ok.OpkitError`.

    A PyTorch operator may be a `custom_op`, an overload or a packet of `torch.ops`, a function of
    PyTorch's tensors, a module, or an autograd.Function. Its fake kernel and its backward are
    checked too, it refuses a call with `torch._check`, and its reproductions are plain PyTorch.

    reference: a NumPy, PyTorch or opkit function of the same arguments, less `out`. Without one,
        overflow is no fault, and a formula that is wrong everywhere alike goes unnoticed.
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
    may_compile = current_library() != "portable"
    checks: list[OverloadCheck] = []
    failure = None
    with warnings.catch_warnings(), np.errstate(all="ignore"), kernel_library("portable"):
        warnings.simplefilter("ignore")  # awkward inputs are bound to overflow
        with _random_state_kept(options.seed), _cpp_checked():
            plan = _plan(op, examples, device)
            options = options._replace(device=plan.device)
            for info, example in plan.calls:
                check = plan.runner(info, options, example, reference, may_compile)
                try:
                    check.run(checks)
                except Finding as found:
                    code = _reproduction(found, check)
                    failure = CheckError(info.name, found.cause, found.explained(), code)
                    break
                checks.append(check)
    if failure:
        raise failure  # out here, so that its traceback holds none of the checker's frames
    return make_report(checks, reference is not None)


def _cpp_checked() -> AbstractContextManager[None]:
    """The checked build needs zig. With another compiler alone, C++ runs as it is."""
    return checked_kernels() if find_zig() else nullcontext()


def _reproduction(found: Finding, check: OverloadCheck) -> str:
    lines = found.lines()
    if check.has_cpp and found.script.device == "cpu" and find_zig():
        lines = inside("ok.cpu.checked()", lines)
    return found.script.program(lines)


def _options(dtypes: object, rtol: object, atol: object, seed: object, device: str) -> Options:
    chosen = None
    if dtypes is not None:
        listed = (
            dtypes if isinstance(dtypes, Iterable) and not isinstance(dtypes, str) else [dtypes]
        )
        chosen = tuple(dict.fromkeys(map(all_dtypes.tensor_dtype, listed)))
        if not chosen:
            raise InvalidValueError("check_op: 'dtypes' is empty; leave it out to try them all.")
    rtol, atol = as_tolerance(rtol, "check_op: 'rtol'"), as_tolerance(atol, "check_op: 'atol'")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InvalidValueError(f"check_op: 'seed' must be an int, 0 or more; found {seed!r}.")
    return Options(chosen, rtol, atol, int(seed), device)


def _plan(op: object, examples: object, device: str) -> _Plan:
    try:
        return _plan_calls(op, examples_of(examples), device)
    except ArgumentError as error:
        if not isinstance(examples, list) or any(isinstance(call, tuple) for call in examples):
            raise
        try:  # [a, b] is not two calls, so it may be one
            return _plan_calls(op, examples_of(tuple(examples)), device)
        except ArgumentError:
            raise error from None


def _plan_calls(op: object, examples: list[Example], device: str) -> _Plan:
    """Whose tensors the operator takes decides which runner checks it."""
    if _may_be_pytorchs(op, examples):
        from opkit.testing.checker.pytorch import runner  # which imports PyTorch

        if not _is_opkits_after_all(op, examples, runner.plan):
            return _Plan(runner.TorchCheck, "cpu", runner.plan(op, examples, device))
    if as_device(device).memory is None:
        raise InvalidValueError(f"check_op: 'device' must hold data, which {device!r} does not.")
    return _Plan(OverloadCheck, device, _paired(op, examples))


def _may_be_pytorchs(op: object, examples: list[Example]) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not callable(op) or isinstance(op, Operator | Overloads | np.ufunc):
        return False
    if _is_surely_pytorchs(op):
        return True
    kinds: set[type] = set()
    mapped(lambda value: kinds.add(type(value)), examples)
    if any(issubclass(kind, torch.Tensor) for kind in kinds):
        return True
    return Tensor not in kinds and libraries_named(op) & {"torch", "opkit"} == {"torch"}


def _is_surely_pytorchs(op: object) -> bool:
    classes = (op if isinstance(op, type) else type(op)).__mro__
    return any(map(is_pytorch, (op, *classes)))


def _is_opkits_after_all(
    op: object, examples: list[Example], plan: Callable[[object, list[Example], str], _Calls]
) -> bool:
    """A function of opkit's tensors may be given PyTorch's as examples, so a first call decides."""
    if not examples or _is_surely_pytorchs(op):
        return False

    def error_of(calls: _Calls) -> Exception | None:
        info, case = calls[0]
        if case is None or set(info.outs) - set(case.args):
            return None
        error = execute.run(info, case, "cpu").error
        return error.error if isinstance(error, execute.JudgedError) else error

    error = error_of(plan(op, examples[:1], "cpu"))
    if error is None or isinstance(error, OpkitError):
        return error is not None
    try:
        return error_of(_paired(op, examples[:1])) is None
    except OpkitError:
        return False


def _paired(op: object, examples: list[Example]) -> _Calls:
    """Each overload with each example that fits it, or with None if none does."""
    examples = list(map(with_opkits_tensors, examples))
    fitting: dict[OpInfo, list[Case | None]] = {each: [] for each in op_infos(op, examples)}
    for number, example in enumerate(examples):
        errors = []
        for info, cases in fitting.items():
            try:
                cases.append(info.bind(example))
            except ArgumentError as error:
                errors.append(error)
        if len(errors) == len(fitting):
            raise errors[0].within(f"check_op: example {number} does not fit")
    return [(info, case) for info, cases in fitting.items() for case in cases or [None]]


@contextmanager
def _random_state_kept(seed: int) -> Iterator[None]:
    """Seed opkit's, NumPy's, Python's and PyTorch's global generators, and restore them after."""
    bits, legacy = generator().bit_generator, np.random.mtrand._rand
    with ExitStack() as undo:
        undo.callback(setattr, bits, "state", bits.state)
        undo.callback(legacy.set_state, legacy.get_state(legacy=False))
        undo.callback(random.setstate, random.getstate())
        bits.state = type(bits)(seed).state
        legacy.seed(seed % 2**32)
        random.seed(seed)
        if torch := sys.modules.get("torch"):
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed % 2**63)
        yield
