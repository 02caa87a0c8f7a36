"""Checking every kernel of one overload.

The plainest kernel that takes a call goes through all the stages, and is then the *baseline*. Each
other kernel gets a trial on the device and the library that reach it, and is compared with that.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from opkit.core.devices import DEVICES, as_device
from opkit.core.errors import CompileError, DeviceError
from opkit.dispatch.binding import BAD_RETURN
from opkit.kernels import libraries
from opkit.testing.checker import comparing, running, size_checks, stages, starts
from opkit.testing.checker.cases import Case
from opkit.testing.checker.coverage import Kernel, Watcher
from opkit.testing.checker.generating import data_arguments
from opkit.testing.checker.memory_checks import check_memory
from opkit.testing.checker.meta_checks import check_meta
from opkit.testing.checker.shrinking import hold, shrunk_fault
from opkit.testing.checker.subjects import Subject
from opkit.testing.checker.trial import Fault, Finding, Options, Trial

_LEFT_OUT = "ok.kernel_library('portable') is in force"


class OverloadCheck:
    def __init__(
        self,
        subject: Subject,
        options: Options,
        example: Case | None,
        reference: Callable[..., object] | None,
        may_compile: bool,
    ) -> None:
        self.subject = subject
        self.options = options
        self.example = example
        self.reference = reference
        self.may_compile = may_compile
        self.watcher = Watcher(subject.function)
        self.trials: list[Trial] = []
        self.baseline: Trial | None = None
        self._main = Case({})  # the baseline's call

    def run(self, earlier: Sequence["OverloadCheck"]) -> None:
        """Raises a Finding at the first fault."""
        try:
            self._find_baseline()
            if self.baseline:
                self._compare_the_rest(self.baseline, earlier)
        except Fault as fault:
            raise _finding(shrunk_fault(fault)) from None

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
        is_likely = key == "CUDA" and self.watcher.may_launch_cuda
        return is_likely or any(kernel.key == key for kernel in self.watcher.kernels)

    def _other_devices(self) -> list[str]:
        """One for each further key that has a kernel. "sim" comes before "cuda"."""
        chosen = {as_device(self.options.device).key: self.options.device}
        for device in DEVICES.values():
            chosen.setdefault(device.key, device.name)
        return [name for key, name in chosen.items() if key != "CPU" and self._has(key)]

    def _run_stages(self, device: str) -> bool:
        """Whether it takes any call there."""
        options = self.options._replace(device=device)
        trial = Trial(self.subject, options, self.watcher, from_example=self.example is not None)
        self.trials.append(trial)
        try:
            case = _working_call(trial, self.example)
        except (Fault, Finding) as failure:
            if device != "cpu" or not self._wants_a_gpu(failure):
                raise
            self.watcher.may_launch_cuda = True
            trial.unchecked[self.subject.name] = f"it does not run on {device!r}"
            return False
        if case is None:
            return False
        trial.data = data_arguments(trial, case)
        main = case if self.example is None else starts.telling(trial, case)
        starts.learn_kind(trial, main)
        if self.reference and (error := starts.choose_reference(trial, self.reference, main)):
            trial.unchecked["the reference"] = f"it raises {running.described(error)}"
        starts.doubt_randomness(trial, main)
        for stage in stages.STAGES:
            stage(trial, main)
        if main is not case:
            stages.ordinary(trial, case)
        self.baseline, self._main = trial, main
        return True

    def _wants_a_gpu(self, failure: Fault | Finding) -> bool:
        """Whether code that fails its first call on the CPU may never have been meant for it."""
        op = self.subject.op
        if op and op.table()["CPU"].source == "CPU":
            return False
        if isinstance(failure, Fault):
            return isinstance(failure.error, DeviceError)
        return failure.cause == "crash" and self._has("CUDA")

    def _compare_the_rest(self, baseline: Trial, earlier: Sequence["OverloadCheck"]) -> None:
        others = {k for c in earlier if c.subject is not self.subject for k in c.watcher.kernels}
        briefly = bool(self.watcher.kernels) and self.watcher.kernels.keys() <= others
        is_native = any(kernel.is_native for kernel in baseline.ran)
        if is_native or (baseline.targets and not self._has_optimized()):
            comparing.compare(baseline, self._main, briefly)
        elif not briefly:
            size_checks.check_sizes(baseline, self._main, size_checks.NUMPY)
        if self._has_optimized() and not self._why_not_optimized():
            self._compare(baseline.beside("cpu", "optimized"), briefly)
        for device in self._other_devices():
            is_wanted = self.may_compile or device != "sim" or device == self.options.device
            if is_wanted and device != baseline.options.device:
                self._compare(baseline.beside(device, "portable"), briefly)

    def _has_optimized(self) -> bool:
        return any(kernel.kind == "optimized" for kernel in self.watcher.kernels)

    def _compare(self, trial: Trial, briefly: bool) -> None:
        self.trials.append(trial)
        try:
            comparing.compare(trial, self._main, briefly)
        except Fault as fault:
            # Code that serves every device may have been written with only the CPU in mind.
            op = self.subject.op
            is_own = op and op.table()[as_device(trial.options.device).key].source == trial.kind
            if is_own or trial.typed or not isinstance(fault.error, DeviceError):
                raise
            trial.refusal = fault.error

    def _why_not_optimized(self) -> str | None:
        if not self.may_compile:
            return _LEFT_OUT
        with libraries.kernel_library("optimized"):
            library, why = libraries.choose(1)
        return None if library == "optimized" else why

    def why_not_run(self, kernel: Kernel) -> str:
        """The reason, for a kernel that no trial has seen run."""
        trials = [
            trial for trial in self.trials if as_device(trial.options.device).key == kernel.key
        ]
        if trials and (why := trials[0].unchecked.get(self.subject.name)):
            return f"it takes none of the calls: {why}".rstrip(".")
        if self.baseline is None:
            return "the operator takes none of the calls"
        if kernel.key == "CPU" and kernel.is_native and (why := self._why_not_optimized()):
            return why
        if not trials:
            return _LEFT_OUT if kernel.key == "CUDA" else f"no device has the key {kernel.key}"
        if error := trials[-1].refusal:
            return f"no call reached it: {running.described(error).splitlines()[0]}".rstrip(".")
        return "it was passed over in every call; give an example that reaches it"


def _working_call(trial: Trial, example: Case | None) -> Case | None:
    first = None
    for case in starts.attempts(trial, example):
        if trial.accepts(case):
            return case
        first = first or case
        hold(trial, [case], check_memory)
        if case is first:  # a shape rule that is always wrong makes every call fail
            hold(trial, [case], check_meta)
    outcome = trial.run(first or Case({}))
    assert outcome.error is not None
    if example and running.manner(outcome.error) == "crash":
        raise trial.raised("crash", "That is on the example itself.", outcome)
    if f"{trial.subject.name}: {BAD_RETURN}" in str(outcome.error):  # no example would help
        raise trial.raised("crash", "A kernel returns what its schema says, `out` too.", outcome)
    trial.unchecked[trial.subject.name] = running.described(outcome.error)
    return None


def _finding(fault: Fault) -> Finding:
    advice = f"That is with its tensors on {fault.trial.options.device!r}."
    if not isinstance(fault.error, CompileError | DeviceError):
        advice += " If it cannot take such a call, refuse it with an ok.OpkitError."
    if layouts := [f"{name} is {layout}" for name, layout in fault.case.layouts.items()]:
        advice += f"\nHere {', '.join(layouts)}."
    outcome = replace(fault.outcome, error=fault.error)
    return fault.trial.raised(running.cause_of(fault.error), advice, outcome)
