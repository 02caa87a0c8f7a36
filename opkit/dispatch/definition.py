"""What `explain` may ask of the objects whose methods are kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

from opkit.dispatch.binding import Stack
from opkit.dispatch.sites import Site


class Reasons(NamedTuple):
    """What a definition's kernel would decide for a call, and why."""

    dtype: str | None = None
    library: str | None = None
    library_why: str | None = None
    backend: str | None = None  # the key that a BackendSelect kernel would choose


class Definition(Protocol):
    """Its kernels are its bound methods. That is how `explain` knows them from an override."""

    site: Site

    def explain(self, key: str, stack: Stack) -> Reasons:
        """The decisions of the kernel on `key`, without running it."""


@runtime_checkable
class Caster(Protocol):
    """Its kernels change the arguments' dtypes before they pass a call on, as autocast's do."""

    def preview(self, kernel: Callable[..., Any], op: Any, stack: Stack) -> Stack:
        """The stack that `kernel` would pass on. Only its tensors' descriptors are valid."""
