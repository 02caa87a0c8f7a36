"""Dispatch modes: Python objects that see every call, from the fallback of the Python key.

That key lies below autocast and autograd and above BackendSelect. So a mode sees the casts, the
backward pass and factories, and it sees a catch-all operator as the calls that its body makes.
"""

import threading
from typing import Any, Self

from opkit.core.dims import Dim
from opkit.core.errors import ArgumentError
from opkit.core.keys import AUTOCAST_KEYS, KeySet
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import Stack, tensors_in, unbox
from opkit.dispatch.library import builtin
from opkit.dispatch.local import exclude_keys, local
from opkit.dispatch.operator import Operator
from opkit.dispatch.tracing import summary
from opkit.transforms import costs

_PYTHON = KeySet.of("Python")
_ABOVE_PYTHON = ("ADInplaceOrView", "Autograd", *AUTOCAST_KEYS)


class DispatchMode:
    """Subclass it, override `dispatch`, and use an instance in a `with` block.

    Modes belong to the thread that enters them. The innermost sees a call first.
    """

    def dispatch(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the result of one call. Every argument is there, defaults included.

        This mode is off meanwhile, so `op(*args, **kwargs)` goes on to the next mode or the kernel.
        """
        return op(*args, **kwargs)

    def __enter__(self) -> Self:
        _set_modes((*_active.modes, self))
        return self

    def __exit__(self, *exception: object) -> None:
        # Its innermost entry is the last one, unless generators have interleaved their blocks.
        modes = _active.modes
        last = max((place for place, mode in enumerate(modes) if mode is self), default=len(modes))
        _set_modes(modes[:last] + modes[last + 1 :])

    def __repr__(self) -> str:
        return f"<mode {type(self).__name__}>"


class _Active(threading.local):
    modes: tuple[DispatchMode, ...] = ()  # the innermost is last


_active = _Active()


def _set_modes(modes: tuple[DispatchMode, ...]) -> None:
    """Calls carry the Python key only while there is a mode, so otherwise modes cost nothing."""
    _active.modes, state = modes, local.state
    state.included = state.included | _PYTHON if modes else state.included & ~_PYTHON


def run_mode(op: Operator, keys: KeySet, stack: Stack) -> object:
    modes = _active.modes
    if not modes:  # the key was included by hand
        return op.redispatch(keys.below("Python"), stack)
    _set_modes(modes[:-1])
    try:
        # The handler calls afresh, but the keys above have had their turn and must not get another.
        with exclude_keys(*_ABOVE_PYTHON):
            result = modes[-1].dispatch(op, *unbox(op.schema, stack))
    finally:
        _set_modes(modes)
    _check_result(modes[-1], op, result)
    return result


def _check_result(mode: DispatchMode, op: Operator, result: object) -> None:
    returns = op.schema.returns
    values = [result] if len(returns) == 1 else () if result is None else result
    tensor = Tensor if len(returns) == 1 else Tensor | None  # one of several may be masked
    if not (
        isinstance(values, tuple | list)
        and len(values) == len(returns)
        and all(
            isinstance(value, tensor) or wanted.type.kind != "Tensor"
            for value, wanted in zip(values, returns, strict=True)
        )
    ):
        wanted = ", ".join(str(each.type) for each in returns) or "None"
        found = "None" if result is None else type(result).__name__
        raise ArgumentError(
            f"{op.name}: {type(mode).__name__}.dispatch must return {wanted}, found {found}.\n"
            "To let the call through, return op(*args, **kwargs)."
        )


builtin.fallback(run_mode, "Python")


class LoggingMode(DispatchMode):
    """Keeps a line of text for each call in `lines`. It keeps no tensor alive."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def dispatch(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        defaults = {argument.name: summary(argument.default) for argument in op.schema.arguments}
        keywords = {name: summary(value) for name, value in kwargs.items()}
        changed = [f"{name}={text}" for name, text in keywords.items() if text != defaults[name]]
        call = f"{op.name}({', '.join([*map(summary, args), *changed])})"
        try:
            result = op(*args, **kwargs)
        except Exception as error:
            self.lines.append(f"{call} raised {type(error).__name__}")
            raise
        self.lines.append(f"{call} -> {summary(result)}")
        return result

    def __repr__(self) -> str:
        return "\n".join(self.lines) or "no calls"


class FlopCounterMode(DispatchMode):
    """Adds up the operations of each operator in `counts`, and of all in `total`.

    As in `torch.utils.flop_counter`, only products and convolutions count, at 2 for each
    multiply-add. It reads only shapes, so it works on "meta", and symbolic lengths give a formula.
    """

    def __init__(self) -> None:
        self.counts: dict[str, Dim] = {}

    def dispatch(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        name = op.schema.name
        if name in costs.PRODUCTS:
            count = costs.flops(op, costs.arguments_of(op, args, kwargs), tensors_in(result))
            self.counts[name] = self.counts.get(name, 0) + count
        return result

    @property
    def total(self) -> Dim:
        """The operations counted so far."""
        return sum(self.counts.values())

    def __repr__(self) -> str:
        rows = [*self.counts.items(), ("total", self.total)]
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:{width}}  {count} FLOPs" for name, count in rows)
