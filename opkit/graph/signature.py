"""What a graph's model says about its inputs and values, beyond what the nodes say.

All of it goes by name, and passes keep names, so a rewritten graph shares its source's signature.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from opkit.core.dtypes import DType
from opkit.graph.shapes import TensorShape


class Guard(NamedTuple):
    """A condition on the inputs under which the graph was traced, as a Python expression.

    `sources` gives the input and axis of each name in it. With no axis, the input is an int.
    """

    holds: str
    sources: Mapping[str, tuple[str, int | None]]
    input: str  # the last one that it reads, and the one that is blamed


class Fixed(NamedTuple):
    """An input of the model that is a constant in the graph. It may be given only as `value`."""

    why: str
    value: object = NotImplemented  # which nothing equals


class Declared(NamedTuple):
    """What a file says that a value is. A length is a number, a name, or None."""

    dtype: DType | None
    dims: tuple[int | str | None, ...] | None


@dataclass(frozen=True)
class Signature:
    guards: tuple[Guard, ...] = ()
    strides: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # that inputs must have
    fixed: Mapping[str, Fixed] = field(default_factory=dict)
    defaults: Mapping[str, TensorShape] = field(default_factory=dict)  # constants that may be fed
    declared: Mapping[str, Declared] = field(default_factory=dict)

    def without_defaults(self) -> Self:
        """For a graph that builds on the elements of every constant."""
        why = Fixed("lowering has built its default into the graph. Use the graph from before.")
        fixed = {**self.fixed, **dict.fromkeys(self.defaults, why)}
        return replace(self, fixed=fixed, defaults={})
