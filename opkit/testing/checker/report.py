"""What `check_op` gives back: a report if all is well, and otherwise an error with code."""

import textwrap
from dataclasses import dataclass
from typing import Any

from opkit.core.errors import ErrorCode, OpkitError

_LONGEST_SHOWN = 4000  # characters of code in a message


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

    def __reduce__(self) -> tuple[Any, ...]:
        return CheckError, (self.name, self.cause, self.detail, self.reproduction)


@dataclass(frozen=True, repr=False)
class CheckReport:
    """`checked` lists what held. `unchecked` maps what could not be tried to the reason.

    `ran` names the kernels that were seen to run. `not_run` names the others, which are in
    `unchecked` too.
    """

    names: tuple[str, ...]
    calls: int
    checked: tuple[str, ...]
    unchecked: dict[str, str]
    ran: tuple[str, ...] = ()
    not_run: tuple[str, ...] = ()

    def __repr__(self) -> str:
        by_reason: dict[str, list[str]] = {}
        for topic, reason in self.unchecked.items():
            if topic not in self.not_run:
                by_reason.setdefault(reason, []).append(topic)
        lines = [f"Checked: {', '.join(self.checked)}."]
        lines += [f"Not checked: {', '.join(topics)} ({why})" for why, topics in by_reason.items()]
        filled = [textwrap.fill(line, 100, subsequent_indent="  ") for line in lines]
        return "\n".join([f"{', '.join(self.names)}: {self._verdict()}.", *filled])

    def _verdict(self) -> str:
        if not self.not_run:
            return "no fault found"
        missed = "; ".join(f"{name} ({self.unchecked[name]})" for name in self.not_run)
        return f"NOT RUN: {missed}; no fault found in {', '.join(self.ran) or 'the calls that ran'}"
