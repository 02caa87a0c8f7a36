"""The calling thread's dispatch state, which bound steps know nothing of."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opkit.core.tensor import Tensor
from opkit.dispatch.local import ThreadState, local
from opkit.dispatch.tracing import TRACED
from opkit.transforms.autograd.grad_mode import recording

_PLAIN = ThreadState()


def needs_dispatcher(tensors: Sequence[Tensor]) -> bool:
    """Whether autograd, autocast or a mode wants to see each call."""
    state = local.state
    if state.included & ~TRACED != _PLAIN.included or state.allowed & ~_PLAIN.allowed:
        return True
    return recording.enabled and any(t.autograd is not None and t.requires_grad for t in tensors)


@contextmanager
def undisturbed() -> Iterator[None]:
    """The compiler's own calls are no business of the caller's traces, modes or autocast."""
    outer, local.state = local.state, ThreadState()
    try:
        yield
    finally:
        local.state = outer
