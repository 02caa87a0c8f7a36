"""What the dispatcher knows of operators that are derived from a definition, and their tags."""

import enum
from typing import NamedTuple, Protocol, runtime_checkable

from opkit.backends.launch import Schedule
from opkit.dispatch.binding import Stack
from opkit.dispatch.sites import Site


class Tag(enum.Enum):
    """A fact about an operator that its schema does not tell. The names follow `torch.Tag`."""

    pointwise = "each result depends only on the inputs' elements at the same index"
    reduction = "it reduces the axes that `dim` names"
    view = "it returns a view of its first argument, and moves no data"
    data_movement = "each result is one of its inputs' elements, unchanged"
    dynamic_output_shape = "the shape of a result may depend on the inputs' elements"
    nondeterministic_seeded = "it draws random numbers"
    uninitialized = "it does not write its result"
    reads_storage = "it depends on its input's strides and storage, and not just on its elements"
    maybe_aliasing_or_mutating = (
        "it may return or write to an argument that its schema does not mark"
    )
    pure = "the same inputs always give the same results, and nothing else happens"

    def __repr__(self) -> str:
        return f"Tag.{self.name}"


class Definition(Protocol):
    """The one place from which an operator's overloads and kernels come. See kernels/patterns."""

    site: Site
    tags: frozenset[Tag]


class Reasons(NamedTuple):
    """What a definition's kernel would decide for a call, and why."""

    dtype: str | None = None
    library: str | None = None
    library_why: str | None = None
    schedule: Schedule | None = None
    backend: str | None = None  # the key that a BackendSelect kernel would choose


@runtime_checkable
class Explainer(Protocol):
    """An object whose methods are derived kernels, and which `explain` may ask about a call."""

    def explain(self, key: str, stack: Stack) -> Reasons:
        """The decisions of the kernel on `key`, without running it."""
