"""What the dispatcher may ask of an operator that was derived from a definition."""

from typing import NamedTuple, Protocol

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
