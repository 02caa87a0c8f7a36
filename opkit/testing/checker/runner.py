"""Checking every kernel of one overload.

The runner finds a call that the plainest kernel accepts, and probes what kind of operator this is.
That kernel gets the whole suite of checks, and then serves as the *baseline*. Each other kernel
gets a harness with the device and the library that reach it, and is compared with the baseline.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from opkit.core.devices import DEVICES, as_device
from opkit.core.errors import CompileError, DeviceError
from opkit.dispatch.binding import BAD_RETURN
from opkit.kernels import libraries
from opkit.testing.checker import execute, generate, suites
from opkit.testing.checker.cases import Case, is_float
from opkit.testing.checker.checks import sizes
from opkit.testing.checker.checks.memory import check_memory
from opkit.testing.checker.checks.metadata import check_meta
from opkit.testing.checker.checks.sizes import growable_axes
from opkit.testing.checker.checks.values import expected_by_reference
from opkit.testing.checker.coverage import Coverage, KernelInfo, libraries_named
from opkit.testing.checker.generate import data_arguments
from opkit.testing.checker.harness import FatalError, Finding, Harness, Options
from opkit.testing.checker.op_info import OpInfo
from opkit.testing.checker.reference import ways_to_call
from opkit.testing.checker.shrink import run_checks, shrink_fatal_error

Stage: TypeAlias = Callable[[Harness, Case], None]

_LEFT_OUT = "ok.kernel_library('portable') is in force"


class OverloadCheck:
    """The checks of one overload, from one example if the user gave any."""

    harness_class = Harness

    def __init__(
        self,
        info: OpInfo,
        options: Options,
        example: Case | None,
        reference: Callable[..., object] | None,
        may_compile: bool,
    ) -> None:
        self.info = info
        self.options = options
        self.example = example
        self.reference = reference
        self.may_compile = may_compile
        self.coverage = Coverage(info.function)
        self.harnesses: list[Harness] = []
        self.baseline: Harness | None = None
        self.main = Case({})  # the baseline's call

    @property
    def has_cpp(self) -> bool:
        return any(kernel.kind == "C++" for kernel in self.coverage.kernels)

    def run(self, earlier: Sequence["OverloadCheck"]) -> None:
        """Raises a Finding at the first fault."""
        try:
            self._find_baseline()
            if self.baseline:
                self.compare_the_rest(self.baseline, earlier)
        except FatalError as fault:
            raise _finding(shrink_fatal_error(fault)) from None

    def _find_baseline(self) -> None:
        asked = self.options.device
        if as_device(asked).key != "CPU":
            if self._run_stages(asked) and self._has("CPU"):
                self._run_stages("cpu")
        elif not self._run_stages(asked):
            for device in self._other_devices():
                if self._run_stages(device):
                    break

    def _has(self, key: str) -> bool:
        is_likely = key == "CUDA" and self.coverage.may_launch_cuda
        return is_likely or any(kernel.key == key for kernel in self.coverage.kernels)

    def _other_devices(self) -> list[str]:
        """One for each further key that has a kernel. "sim" comes before "cuda"."""
        chosen = {as_device(self.options.device).key: self.options.device}
        for device in DEVICES.values():
            chosen.setdefault(device.key, device.name)
        return [name for key, name in chosen.items() if key != "CPU" and self._has(key)]

    def _run_stages(self, device: str) -> bool:
        """Run the baseline's suite on a device. Returns whether any call is accepted there."""
        options = self.options._replace(device=device)
        harness = self.harness_class(self.info, options, self.coverage)
        harness.from_example = self.example is not None
        self.harnesses.append(harness)
        try:
            self.prepare(harness)
            case = _working_call(harness, self.example)
        except (FatalError, Finding) as failure:
            if device != "cpu" or not self._wants_a_gpu(failure):
                raise
            self.coverage.may_launch_cuda = True
            harness.unchecked[self.info.name] = f"it does not run on {device!r}"
            return False
        if case is None:
            return False
        harness.data = data_arguments(harness, case)
        main = case if self.example is None else _with_random_values(harness, case)
        _classify(harness, main)
        if self.reference and (error := _choose_reference(harness, self.reference, main)):
            harness.unchecked["the reference"] = f"it raises {execute.described(error)}"
        _rule_out_randomness(harness, main)
        for stage in self.stages():
            stage(harness, main)
        if main is not case:
            suites.ordinary(harness, case)
        self.baseline, self.main = harness, main
        return True

    def stages(self) -> list[Stage]:
        return list(suites.STAGES)

    def prepare(self, harness: Harness) -> None:
        """Tell a new harness what is known of the operator beforehand."""

    def other_kernels(self) -> tuple[list[str], dict[str, str]]:
        """Of the kernels that `coverage` cannot see: those that ran, and why the rest did not."""
        return [], {}

    def _wants_a_gpu(self, failure: FatalError | Finding) -> bool:
        """Whether code that fails its first call on the CPU may never have been meant for it."""
        op = self.info.op
        if op and op.table()["CPU"].source == "CPU":
            return False
        if isinstance(failure, FatalError):
            return isinstance(failure.error, DeviceError)
        return failure.cause == "crash" and self._has("CUDA")

    def compare_the_rest(self, baseline: Harness, earlier: Sequence["OverloadCheck"]) -> None:
        others = {k for c in earlier if c.info is not self.info for k in c.coverage.kernels}
        out_only = bool(self.coverage.kernels) and self.coverage.kernels.keys() <= others
        is_native = any(kernel.is_native for kernel in baseline.ran)
        if is_native or (baseline.targets and not self._has_optimized()):
            suites.compare(baseline, self.main, out_only)
        elif not out_only:
            sizes.check_sizes(baseline, self.main, sizes.NUMPY)
        if self._has_optimized() and not self._why_not_optimized():
            self._compare(baseline.for_kernel("cpu", "optimized"), out_only)
        for device in self._other_devices():
            is_wanted = self.may_compile or device != "sim" or device == self.options.device
            if is_wanted and device != baseline.options.device:
                self._compare(baseline.for_kernel(device, "portable"), out_only)

    def _has_optimized(self) -> bool:
        return any(kernel.kind == "optimized" for kernel in self.coverage.kernels)

    def _compare(self, harness: Harness, out_only: bool) -> None:
        self.harnesses.append(harness)
        try:
            suites.compare(harness, self.main, out_only)
        except FatalError as fault:
            # Code that serves every device may have been written with only the CPU in mind.
            op = self.info.op
            is_own = op and op.table()[as_device(harness.options.device).key].source == harness.kind
            if is_own or harness.accepted_dtypes or not isinstance(fault.error, DeviceError):
                raise
            harness.refusal = fault.error

    def _why_not_optimized(self) -> str | None:
        if not self.may_compile:
            return _LEFT_OUT
        with libraries.kernel_library("optimized"):
            library, why = libraries.choose(1)
        return None if library == "optimized" else why

    def why_not_run(self, kernel: KernelInfo) -> str:
        """The reason, for a kernel that no harness has seen run."""
        harnesses = [
            harness
            for harness in self.harnesses
            if as_device(harness.options.device).key == kernel.key
        ]
        if harnesses and (why := harnesses[0].unchecked.get(self.info.name)):
            return f"it takes none of the calls: {why}".rstrip(".")
        if self.baseline is None:
            return "the operator takes none of the calls"
        if kernel.key == "CPU" and kernel.is_native and (why := self._why_not_optimized()):
            return why
        if not harnesses:
            return _LEFT_OUT if kernel.key == "CUDA" else f"no device has the key {kernel.key}"
        if error := harnesses[-1].refusal:
            return f"no call reached it: {execute.described(error).splitlines()[0]}".rstrip(".")
        return "it was passed over in every call; give an example that reaches it"


def _working_call(harness: Harness, example: Case | None) -> Case | None:
    first = None
    for case in _candidate_calls(harness, example):
        if harness.accepts(case):
            return case
        first = first or case
        run_checks(harness, [case], check_memory)
        if case is first:  # a shape rule that is always wrong makes every call fail
            run_checks(harness, [case], check_meta)
    outcome = harness.run(first or Case({}))
    assert outcome.error is not None
    if example and execute.error_kind(outcome.error) == "crash":
        raise harness.raised("crash", "That is on the example itself.", outcome)
    if f"{harness.info.name}: {BAD_RETURN}" in str(outcome.error):  # no example would help
        raise harness.raised("crash", "A kernel returns what its schema says, `out` too.", outcome)
    harness.unchecked[harness.info.name] = execute.described(outcome.error)
    return None


def _finding(fault: FatalError) -> Finding:
    advice = f"That is with its tensors on {fault.harness.options.device!r}."
    if not isinstance(fault.error, CompileError | DeviceError):
        advice += " If it cannot take such a call, refuse it with an ok.OpkitError."
    if layouts := [f"{name} is {layout}" for name, layout in fault.case.layouts.items()]:
        advice += f"\nHere {', '.join(layouts)}."
    outcome = replace(fault.outcome, error=fault.error)
    return fault.harness.raised(execute.cause_of(fault.error), advice, outcome)


def _candidate_calls(harness: Harness, example: Case | None) -> Iterator[Case]:
    """The example, or guesses. The last resort is for kernels that take channels-last alone."""
    tried = []
    plain = example and example.laid_out({})
    for case in generate.with_outs(harness, plain) if plain else generate.first_calls(harness):
        tried.append(case)
        yield case
    if example and example.layouts:
        yield from generate.with_outs(harness, example)
    for case in tried[:8]:
        if names := [name for name, array in case.arrays() if array.ndim > 3]:
            yield case.laid_out(dict.fromkeys([*names, *harness.info.outs], "channels-last"))


def _with_random_values(harness: Harness, example: Case) -> Case:
    """The example with random values if they are accepted, since ones hide most faults."""

    def finite(case: Case) -> bool:
        return all(np.isfinite(array).all() for array in harness.run(case).arrays)

    signed = example.changed(
        lambda name, a: (
            generate.random_values(harness.rng, a.shape, a.dtype)
            if name in harness.data and is_float(a)
            else a
        )
    )
    alike = example.changed(
        lambda name, a: generate.reshaped(harness, name, a, a.shape) if is_float(a) else a
    )
    return next(
        (case for case in (signed, alike) if harness.accepts(case) and finite(case)), example
    )


def _is_elementwise(harness: Harness, case: Case) -> bool:
    """Whether a result's element follows from the inputs' at its place, whatever the shape."""
    if harness.info.has_shape_arguments or not harness.data:
        return False
    flat = generate.shaped(harness, case, (64,))
    whole = harness.run(flat)
    if not whole.results or any(array.shape != (64,) for array in whole.arrays):
        return False
    order = np.random.default_rng(0).permutation(64)
    for part in (order.reshape(2, 1, 32), order[:32], order[32:]):
        found = harness.run(flat.on_all(np.take, part))
        if found.error or harness.mismatch(found, [array[part] for array in whole.arrays]):
            return False
    return True


def _choose_reference(
    harness: Harness, function: Callable[..., object], case: Case
) -> Exception | None:
    """Take the first way of calling it that agrees, or else the first that runs at all.

    Returns the error of the likeliest way if none does.
    """
    ways = ways_to_call(function, harness.info)
    running = [way for way in ways if way(case)]
    is_numpys = isinstance(function, np.ufunc) or "numpy" in libraries_named(function)
    if harness.info.is_pytorch and not is_numpys:  # NumPy's `x.var(0)` is not PyTorch's
        running = [way for way in running if way.kind == "torch"] or running
    for way in running:
        harness.reference = way
        expected = expected_by_reference(harness, case)
        if expected is not None and not harness.mismatch(harness.run(case), expected):
            return None
    harness.reference = next(iter(running), None)
    return None if running else ways[0].error or TypeError("it returns nothing")


def _classify(harness: Harness, case: Case) -> None:
    """Find out whether the operator is random, uninitialized or elementwise."""
    # Probe at a length that leaves no tail, since an unwritten tail would look random.
    longer = (generate.resized(harness, *found) for found in growable_axes(harness, case))
    probe = next(filter(harness.accepts, longer), case)
    if harness.info.is_uninitialized and not any(a.any() for a in harness.rerun(probe, 0).arrays):
        harness.unchecked["values"] = "it returns new memory as it is"
        harness.is_random = harness.returns_new_memory = True
    elif harness.varies(probe):
        harness.unchecked["values"] = "its results are random"
        harness.is_random = True
    try:
        harness.is_elementwise = _is_elementwise(harness, case)
    except FatalError:
        if not harness.from_example:  # or else these probes broke what the example says of shapes
            raise


def _rule_out_randomness(harness: Harness, case: Case) -> None:
    """If the reference is deterministic, results that vary are garbage or a race."""
    reference = harness.reference
    if (
        harness.is_random
        and not harness.returns_new_memory
        and reference
        and reference.is_deterministic(case)
    ):
        harness.is_random = False
        del harness.unchecked["values"]
