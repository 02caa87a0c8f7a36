"""Recording the kernels that really run.

A trace sets a spare bit in the thread's included keys. Key sets with that bit route to recording
wrappers, and the others never meet one, so tracing costs nothing while it is off.
"""

import reprlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from opkit.core.blocks import block
from opkit.core.dims import Condition, SymDim
from opkit.core.keys import KEY_BITS, KeySet
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import Stack
from opkit.dispatch.local import local
from opkit.dispatch.schema import Schema
from opkit.dispatch.table import Entry

TRACED = 1 << max(KEY_BITS.values()).bit_length()
REDISPATCHED = TRACED << 1
FLAGS = TRACED | REDISPATCHED

_MOST_LINES = 60


@dataclass
class Call:
    """One kernel that ran. It keeps no tensor alive: arguments and result are kept as text."""

    op: str
    entry: Entry
    depth: int  # how many recorded kernels it ran inside
    redispatched: bool  # passed on by the kernel above, rather than called afresh
    arguments: str
    result: str = ""
    library: str | None = None  # the kernel library, where the kernel chose one

    @property
    def key(self) -> str:
        """The dispatch key that it ran on."""
        return self.entry.key

    def to_dict(self) -> dict[str, Any]:
        """As plain data."""
        fields = {name: value for name, value in vars(self).items() if name != "entry"}
        return fields | self.entry.to_dict()

    def __repr__(self) -> str:
        notes = [self.entry.source != self.key and self.entry.source, self.library]
        how = self.key + "".join(f" [{note}]" for note in notes if note)
        if self.redispatched:
            return f"redispatch to {how}"
        return f"{self.op}({self.arguments}) -> {self.result}  on {how}"


class Trace(list[Call]):
    """The kernels that ran, in the order in which they started."""

    def to_dict(self) -> dict[str, Any]:
        """As plain data."""
        return {"calls": [call.to_dict() for call in self]}

    def __repr__(self) -> str:
        top = min((call.depth for call in self), default=0)
        lines = ["  " * (call.depth - top) + repr(call) for call in self[:_MOST_LINES]]
        if len(self) > _MOST_LINES:
            lines.append(f"... and {len(self) - _MOST_LINES:,} more")
        return "\n".join(lines) or "no calls"


class _Tracer:
    def __init__(self) -> None:
        self.traces: list[Trace] = []
        self.running: list[Call] = []


tracers: set[_Tracer] = set()  # of all threads; while it is empty, redispatch asks none of them


@block
def trace() -> Iterator[Trace]:
    """Record every kernel that this thread runs inside the block."""
    state, calls = local.state, Trace()
    if state.tracer is None:
        state.tracer = _Tracer()
        tracers.add(state.tracer)
        state.included |= TRACED
        state.redispatch_flags = FLAGS
    tracer = state.tracer
    tracer.traces.append(calls)
    try:
        yield calls
    finally:
        tracer.traces = [other for other in tracer.traces if other is not calls]
        if not tracer.traces:
            tracers.discard(tracer)
            state.included &= ~TRACED
            state.tracer, state.redispatch_flags = None, 0


def recording(run: Callable[..., Any], entry: Entry, redispatched: bool) -> Callable[..., Any]:
    """Wrap a table entry's kernel so that it records itself."""

    def record(op: Any, keys: KeySet, stack: Stack) -> Any:
        tracer = local.state.tracer
        shown = arguments_text(op.schema, stack)
        call = Call(op.name, entry, len(tracer.running), redispatched, shown)
        for calls in tracer.traces:
            calls.append(call)
        tracer.running.append(call)
        try:
            result = run(op, keys, stack)
        except BaseException as error:
            call.result = f"raised {type(error).__name__}"
            raise
        finally:
            tracer.running.pop()
        call.result = summary(result)
        return result

    return record


def note_library(name: str) -> None:
    """Let a trace know which kernel library the running kernel is using."""
    tracer = local.state.tracer
    if tracer is not None and tracer.running:
        tracer.running[-1].library = name


def arguments_text(schema: Schema, stack: Stack) -> str:
    """A stack as a call would be written. Keyword-only arguments show unless at their default."""
    shown = []
    for argument, text in zip(schema.arguments, map(summary, stack), strict=False):
        if not argument.kwarg_only:
            shown.append(text)
        elif argument.default_text is None or text != summary(argument.default):
            shown.append(f"{argument.name}={text}")
    return ", ".join(shown)


def summary(value: object) -> str:
    """A value in a few characters: a tensor is its dtype and shape, such as float32[2, 3]."""
    if isinstance(value, Tensor):
        return f"{value.dtype}{list(value.shape)}" + f"@{value.device}" * (value.device != "cpu")
    if isinstance(value, list | tuple):
        items = ", ".join([*map(summary, value[:8]), *["..."] * (len(value) > 8)])
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if isinstance(value, dict):
        return f"dict of {len(value)}"
    if isinstance(value, str):
        return reprlib.repr(value)
    is_short = isinstance(value, int | float | complex | np.generic | np.dtype | SymDim | Condition)
    return str(value) if is_short or value is None else type(value).__name__
