"""What `check_op` gives back: a report if all is well, and otherwise an error with code."""

import textwrap
from dataclasses import dataclass

from opkit.backends.cpu.toolchain import find_zig
from opkit.core.errors import ArgumentError, ErrorCode, InvalidValueError, OpkitError
from opkit.testing.checker.runner import OverloadCheck

_LONGEST_SHOWN = 4000  # characters of code in a message
_PLAIN_KERNELS = ("the portable kernel", "the CPU kernel")  # not listed under `checked`


class CheckError(OpkitError, AssertionError):
    """An operator has a fault. `cause` names it, and the code in `reproduction` shows it."""

    code = ErrorCode.Internal

    def __init__(self, name: str, cause: str, detail: str, reproduction: str) -> None:
        shown = f"To reproduce:\n\n{textwrap.indent(reproduction, '    ')}"
        if len(reproduction) > _LONGEST_SHOWN:
            shown = "The case would not shrink. Its code is in this error's .reproduction."
        super().__init__(f"{name}: {cause}.\n{detail}\n{shown}")
        self.name = name
        self.cause = cause
        self.detail = detail
        self.reproduction = reproduction

    def __reduce__(self) -> tuple[object, ...]:
        return CheckError, (self.name, self.cause, self.detail, self.reproduction)


@dataclass(frozen=True, repr=False)
class CheckReport:
    """`checked` lists what held. `unchecked` maps what could not be tried to the reason.

    `ran` names the kernels that were seen to run. `not_run` names the others, which are in
    `unchecked` too. `notes` tells of what was seen and is worth knowing, but counts as no fault.
    """

    names: tuple[str, ...]
    calls: int
    checked: tuple[str, ...]
    unchecked: dict[str, str]
    ran: tuple[str, ...] = ()
    not_run: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        by_reason: dict[str, list[str]] = {}
        for topic, reason in self.unchecked.items():
            if topic not in self.not_run:
                by_reason.setdefault(reason, []).append(topic)
        lines = [f"Checked: {', '.join(self.checked)}."]
        lines += [f"Not checked: {', '.join(topics)} ({why})" for why, topics in by_reason.items()]
        lines += [f"Note: {note}" for note in self.notes]
        filled = [textwrap.fill(line, 100, subsequent_indent="  ") for line in lines]
        return "\n".join([f"{', '.join(self.names)}: {self._verdict()}.", *filled])

    def _verdict(self) -> str:
        if not self.not_run:
            return "no fault found"
        missed = "; ".join(f"{name} ({self.unchecked[name]})" for name in self.not_run)
        return f"NOT RUN: {missed}; no fault found in {', '.join(self.ran) or 'the calls that ran'}"


def make_report(checks: list[OverloadCheck], has_reference: bool) -> CheckReport:
    """Sum up a run that found no fault. It is an error if nothing could be checked."""
    done = [
        harness
        for check in checks
        if check.baseline
        for harness in check.harnesses
        if harness.accepted_dtypes or harness is check.baseline
    ]
    idle = [check.harnesses[0] for check in checks if not check.baseline]
    harnesses = [*done, *idle]
    if not done or (any(t.from_example for t in idle) and not any(t.from_example for t in done)):
        harness = next((each for each in idle if each.from_example), idle[0])
        name = harness.info.name
        tried = "refuses the example" if harness.from_example else "takes none of the made-up calls"
        raise InvalidValueError(
            f"check_op: nothing was checked, since {name} {tried}:\n{harness.unchecked[name]}\n"
            "It needs an example of a valid call: check_op(op, examples=[(a, b)])."
        )
    checked = {topic: None for harness in done for topic in harness.checked}
    unchecked = {
        t: why for harness in harnesses for t, why in harness.unchecked.items() if t not in checked
    }
    if any(check.has_cpp for check in checks) and not find_zig():
        unchecked["the addresses that C++ uses"] = "that needs the ziglang package"
    if not has_reference:
        unchecked["the formula itself"] = "there is no reference"
    elif not any(harness.reference for harness in done):
        raise ArgumentError(
            f"check_op: the reference takes the arguments of {done[0].info.name} neither as "
            f"NumPy arrays nor as tensors:\n{unchecked['the reference']}\nWrap it in a lambda."
        )
    elif "the reference" not in checked:
        unchecked.setdefault("the reference", "its results are of another number or kind")
    names = tuple(dict.fromkeys(harness.info.name for harness in done))
    ran, not_run = _kernels(checks)
    checked |= dict.fromkeys(name for name in ran if name not in _PLAIN_KERNELS)
    calls = sum(harness.calls for harness in harnesses)
    notes = tuple({topic: note for each in done for topic, note in each.notes.items()}.values())
    unchecked = not_run | unchecked
    return CheckReport(names, calls, tuple(checked), unchecked, ran, tuple(not_run), notes)


def _kernels(checks: list[OverloadCheck]) -> tuple[tuple[str, ...], dict[str, str]]:
    """The names of the kernels that ran, and of the others, each with the reason."""
    ran = {kernel for check in checks for harness in check.harnesses for kernel in harness.ran}
    kernels = {kernel: check for check in checks for kernel in check.coverage.kernels}
    alone = len({kernel.owner for kernel in kernels if not kernel.source}) == 1
    alone &= all(k.source or k.owner.partition(".")[0] in checks[0].info.name for k in kernels)
    not_run = {k.named(alone): check.why_not_run(k) for k, check in kernels.items() if k not in ran}
    for check in checks:  # of an overload with a catch-all kernel, all that shows is the calls
        if not check.coverage.kernels and not any(
            other.baseline for other in checks if other.info.function is check.info.function
        ):
            not_run[check.info.name] = check.harnesses[0].unchecked[check.info.name]
    names = [kernel.named(alone) for kernel in kernels if kernel in ran]
    others = [check.other_kernels() for check in checks]
    names += dict.fromkeys(name for seen, _ in others for name in seen)
    not_run |= {name: why for _, rest in others for name, why in rest.items() if name not in names}
    return tuple(names), not_run
