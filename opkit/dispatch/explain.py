"""Why a call goes where it goes, worked out with the call path's own functions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from opkit.backends.launch import Launch, Schedule
from opkit.core.errors import OpkitError
from opkit.core.keys import AUTOCAST_KEYS, BACKEND_KEYS, KeySet
from opkit.dispatch.binding import Stack, tensors_in
from opkit.dispatch.definition import Explainer, Reasons
from opkit.dispatch.library import missing_meta_kernel
from opkit.dispatch.local import local
from opkit.dispatch.lookup import resolve
from opkit.dispatch.operator import Operator, definition_fallbacks, refusal, winner
from opkit.dispatch.table import IMPLICIT, Entry
from opkit.dispatch.tracing import FLAGS, arguments_text

# Where a path ends. A BackendSelect kernel does go on, but only a definition's can be asked where.
_LAST_KEYS = ("Undefined", *BACKEND_KEYS, "BackendSelect")
_MOST_LAUNCHES_SHOWN = 6


@runtime_checkable
class Caster(Protocol):
    """Its kernels change the arguments' dtypes before they pass a call on, as autocast's do."""

    def preview(self, kernel: Callable[..., object], op: Operator, stack: Stack) -> Stack:
        """The stack that `kernel` would pass on. Only its tensors' descriptors are valid."""


@dataclass
class Explanation:
    """The decisions behind one call."""

    op: str
    call: str
    brought: dict[str, KeySet]  # by each tensor argument, and by "(thread)"
    masked: dict[str, str] = field(default_factory=dict)  # each key that cannot win, and why
    path: list[Entry] = field(default_factory=list)  # the winner, then where it passes the call
    library: str | None = None
    library_why: str | None = None
    dtype_why: str | None = None
    schedule: Schedule | None = None  # the launches that the kernel would run
    error: str | None = None  # what the call would raise, as far as the table and the rules tell

    @property
    def winner(self) -> Entry:
        """The entry that the call lands on first."""
        return self.path[0]

    @property
    def launches(self) -> list[Launch]:
        """What the kernel would launch, in order. Print one to see its buffers and parameters."""
        return list(self.schedule.launches) if self.schedule else []

    def to_dict(self) -> dict[str, Any]:
        """As plain data."""
        fields = {name: value for name, value in vars(self).items() if name != "schedule"}
        return fields | {
            "launches": list(map(repr, self.launches)),
            "brought": {name: list(keys) for name, keys in self.brought.items()},
            "masked": dict(self.masked),
            "path": [entry.to_dict() for entry in self.path],
        }

    def __repr__(self) -> str:
        more = len(self.launches) - _MOST_LAUNCHES_SHOWN
        sections = {
            "keys": [f"{name} brings {keys}" for name, keys in self.brought.items()],
            "masked": [f"{key}: {why}" for key, why in self.masked.items()],
            "winner": _steps(self.path[:1]),
            "then": _steps(self.path[1:]),
            "library": [f"{self.library}: {self.library_why}"] if self.library else [],
            "dtype": [self.dtype_why] if self.dtype_why else [],
            "launches": [launch.name for launch in self.launches[:_MOST_LAUNCHES_SHOWN]]
            + [f"... and {more:,} more"] * (more > 0),
            "refused": self.error.splitlines() if self.error else [],
        }
        lines = [f"{self.op}({self.call})"]
        for title, rows in sections.items():
            lines += [f"  {'' if i else title:9}{row}" for i, row in enumerate(rows)]
        return "\n".join(lines)


def _steps(entries: list[Entry]) -> list[str]:
    lines = []
    for entry in entries:
        lines.append(f"{entry.key}: {entry.why}")
        lines.append(f"  runs {entry.kernel}" if entry.kernel else "  the call fails here")
    return lines


def explain(op: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Say which kernel a call would run, and why. It runs nothing.

    The path assumes that each boxed kernel above a backend passes the call on, as opkit's own do.
    It ends at a plain kernel, which is given no keys to redispatch with.
    """
    operator, stack = resolve(op, args, kwargs)
    brought = _brought(operator, stack)
    explanation = Explanation(operator.name, arguments_text(operator.schema, stack), brought)
    union = 0
    for keys in brought.values():
        union |= keys
    allowed = KeySet(union & local.state.allowed)
    table = operator.table()
    for key in KeySet(union):
        if key not in allowed:
            by_default = ", as it is outside autocast" * (key in AUTOCAST_KEYS)
            explanation.masked[key] = f"excluded on this thread{by_default}"
        elif key not in allowed.reachable():
            explanation.masked[key] = "another argument's backend is higher"
        elif table[key].is_fallthrough:
            explanation.masked[key] = "its table entry is a fallthrough"
    _follow(operator, stack, allowed, explanation)
    return explanation


def _brought(op: Operator, stack: Stack) -> dict[str, KeySet]:
    brought: dict[str, KeySet] = {}
    for place in op.binder.tensor_places:
        name = op.schema.arguments[place].name
        for tensor in tensors_in(stack[place]):
            brought[name] = KeySet(brought.get(name, 0) | tensor.keys)
    return brought | {"(thread)": KeySet(local.state.included & ~FLAGS)}


def _follow(op: Operator, stack: Stack, keys: KeySet, explanation: Explanation) -> None:
    """Walk down the keys, from the winner to the kernel that does the work."""
    table, dtypes_known, dtype_steps = op.table(), True, []
    while True:
        entry = winner(table, keys)
        explanation.path.append(entry)
        kernel = None if entry.is_fallthrough else entry.kernel
        if kernel is None or kernel.function is missing_meta_kernel:
            explanation.error = str(refusal(op, entry, keys))
            return
        try:
            reasons = _ask(op, entry, stack)
        except OpkitError as error:
            if dtypes_known:
                explanation.error = str(error.within(op.name))
            return
        if isinstance(owner := getattr(kernel.function, "__self__", None), Caster):
            stack = owner.preview(kernel.function, op, stack)
            dtype_steps.append(f"{entry.key} passes on ({arguments_text(op.schema, stack)})")
        elif entry.key in AUTOCAST_KEYS:  # a user's own, so the rules below may see other dtypes
            dtypes_known = False
            dtype_steps.append(f"{kernel.name}, on {entry.key}, may cast the arguments first")
        if reasons.backend:
            keys = KeySet.of(reasons.backend)
        elif kernel.boxed and entry.source != IMPLICIT and entry.key not in _LAST_KEYS:
            keys = keys.below(entry.key)
        else:
            dtype_steps += [reasons.dtype] if reasons.dtype and dtypes_known else []
            explanation.dtype_why = "; ".join(dtype_steps) or None
            explanation.library, explanation.library_why = reasons.library, reasons.library_why
            explanation.schedule = reasons.schedule
            return


def _ask(op: Operator, entry: Entry, stack: Stack) -> Reasons:
    """A kernel that overrides a derived one has no reasons to give."""
    is_fallback = entry.kernel is definition_fallbacks.get(entry.key)  # the definition chose it
    for kernel in op.kernels if is_fallback else filter(None, [entry.kernel]):
        owner = getattr(kernel.function, "__self__", None)
        if kernel.is_derived and isinstance(owner, Explainer):
            return owner.explain(entry.key, stack)
    return Reasons()
