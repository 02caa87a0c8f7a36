"""ONNX's sequences: values that are lists of tensors, all of one dtype but of any shapes.

While a graph runs, such a value is a `TensorSequence`. The same class serves on "meta", where even
the number of tensors may be unknown. `SequenceShape` is what inference records about one.
"""

import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, cast

from opkit.core.conditions import fresh_dim, known
from opkit.core.devices import META
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import DType
from opkit.core.errors import DTypeError, UndecidedError
from opkit.core.locks import cached_property
from opkit.core.tensor import Tensor
from opkit.graph.ir.fake_tensor import FakeTensor, shape_of
from opkit.graph.ir.shapes import SEQUENCE, TensorShape

# What the shapes of some tensors have in common: None for a length, or a rank, that may differ.
Common: TypeAlias = tuple[Dim | None, ...] | None


@dataclass(frozen=True, eq=False)
class TensorSequence:
    """`items` is None only on "meta". Then `length` and `common` are all that is known."""

    dtype: DType
    length: Dim
    items: tuple[Tensor, ...] | None = None
    _common: Common = None

    @classmethod
    def of(cls, items: Iterable[Tensor], dtype: DType) -> Self:
        held = tuple(items)
        return cls(dtype, len(held), held)

    @property
    def common(self) -> Common:
        if self.items is None:
            return self._common
        return in_common([item.shape for item in self.items])

    def any_item(self) -> Tensor:
        """On "meta": a tensor that may be any one of them."""
        if (common := self.common) is None:
            raise UndecidedError("the tensors of its sequence have no known rank in common.")
        why = "the tensors of its sequence may differ in a length."
        return FakeTensor(tuple(fresh_dim(why) if n is None else n for n in common), self.dtype)

    def to(self, *, device: str) -> "TensorSequence":
        if not self.items or self.items[0].device == device:  # all are on one device
            return self
        if device == META.name:
            return cast(TensorSequence, as_fake(described(self)))
        return self.of((item.to(device=device) for item in self.items), self.dtype)

    def copies(self) -> list[Tensor]:
        """The form in which it leaves a graph."""
        if self.items is None:
            raise UndecidedError("the number of tensors in a sequence depends on data.")
        return [item.clone() for item in self.items]


def flattened(values: Iterable[Tensor | TensorSequence]) -> list[Tensor]:
    """The tensors among these values, and those that are known of the sequences among them."""
    return [
        x for each in values for x in ((each,) if isinstance(each, Tensor) else each.items or ())
    ]


def in_common(shapes: Sequence[Common]) -> Common:
    def of_two(a: Common, b: Common) -> Common:
        if a is None or b is None or len(a) != len(b):
            return None
        pairs = zip(a, b, strict=True)
        return tuple(
            m if m is not None and n is not None and known(m == n) else None for m, n in pairs
        )

    return functools.reduce(of_two, shapes) if shapes else None


def either(a: TensorSequence, b: TensorSequence, length: Dim) -> TensorSequence:
    """On "meta": a sequence of that length, each of whose tensors is like one of `a` or of `b`."""
    shapes = [each.common for each in (a, b) if not known(each.length == 0)]
    return TensorSequence(a.dtype, length, None, in_common(shapes)) if shapes else a


def require_same_type(a: object, b: object, what: str) -> None:
    """Require two tensors, or two sequences, of one dtype. `what` has a {} for each type."""
    if (first := _type_of(a)) != (second := _type_of(b)):
        raise DTypeError(what.format(first, second))


def _type_of(value: object) -> str:
    dtype = cast(Tensor, value).dtype
    return f"a sequence of {dtype}" if isinstance(value, TensorSequence) else str(dtype)


class SequenceShape(TensorShape):
    """Its one length is the number of tensors. `items` has their shapes, if each is known."""

    domain = SEQUENCE

    def __init__(
        self,
        length: Dim | str,
        dtype: object,
        common: Common,
        items: tuple[TensorShape, ...] | None = None,
    ) -> None:
        super().__init__([length], dtype)
        self.common, self.items = common, items

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"sequence_of": TensorShape(self.common).to_dict()["shape"]}

    @cached_property
    def key(self) -> Hashable:
        return self._key(), self.dtype, self.items is None, *(each.key for each in self.items or ())

    def _key(self) -> object:
        return self.domain, super()._key(), TensorShape(self.common)._key()

    def __repr__(self) -> str:
        text = f"sequence[{(self.dims or '?')[0]}] of {TensorShape(self.common, self.dtype)}"
        return text + " (on trust)" * self.on_trust


def described(value: Tensor | TensorSequence) -> TensorShape:
    """As `shape_of`, for a sequence too."""
    if isinstance(value, Tensor):
        return shape_of(value)
    items = None if value.items is None else tuple(map(shape_of, value.items))
    return SequenceShape(value.length, value.dtype, value.common, items)


def as_fake(shape: TensorShape) -> Tensor:
    """The "meta" value that a whole shape stands for. The interpreter treats both kinds alike."""
    dims = cast(Shape, shape.dims)
    if not isinstance(shape, SequenceShape):
        return FakeTensor(dims, shape.dtype, shape.contents)
    items = None if shape.items is None else tuple(map(as_fake, shape.items))
    return cast(Tensor, TensorSequence(cast(DType, shape.dtype), dims[0], items, shape.common))
