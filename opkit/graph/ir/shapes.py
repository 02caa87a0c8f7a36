"""What inference knows about a value: its shape, its domain, and the assumptions behind them.

Domains are loco's. Outside the tensor domain, axes have names but no layout: a convolution takes a
feature map, whether that was NCHW or NHWC as a tensor. Only the nodes that encode and decode know a
layout, so no other node needs a version for each.
"""

import copy
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

from opkit.core import dtypes
from opkit.core.conditions import known
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, SymDim, Truth, apply, as_shape, identity
from opkit.core.errors import ArgumentError, ShapeError, UndecidedError
from opkit.core.locks import cached_property
from opkit.core.shape_env import has_hints


class Assumption(NamedTuple):
    """What inference takes for granted about named lengths, such as that float32 holds one exactly.

    It is not a condition: where it fails the model still runs, but with other lengths than the
    inferred ones. So every shape that rests on it carries it, and `graph.at` refuses those sizes.
    `holds` is a Python expression, and `why` completes the sentence in the report.
    """

    holds: str
    why: str


class AssumingDim(SymDim):
    """A length that carries its shape's assumptions, since `graph.at` may be given it alone."""

    __slots__ = ("assumes",)

    def __init__(self, dim: SymDim, assumes: tuple[Assumption, ...]) -> None:
        super().__init__(dim.expr)
        self.assumes = assumes


_collected = ContextVar[dict[Assumption, None] | None]("collected", default=None)


def assume(condition: Truth, why: str) -> None:
    """In a shape rule: the results are right only where `condition` holds."""
    if has_hints():  # a program gets a guard in place of an assumption
        if not condition:
            raise UndecidedError(f"its lengths follow no formula, {why}")
        return
    solved = condition if isinstance(condition, bool) else apply("solve", condition)
    if solved is not True:
        pass_on([Assumption(str(solved), why)])


def pass_on(assumptions: Iterable[Assumption]) -> None:
    """Add them to those of the node that is being inferred, if there is one."""
    if (collected := _collected.get()) is not None:
        collected.update(dict.fromkeys(assumptions))


@contextmanager
def collect_assumptions() -> Iterator[dict[Assumption, None]]:
    """The assumptions that are made inside the block, in order."""
    collected: dict[Assumption, None] = {}
    token = _collected.set(collected)
    try:
        yield collected
    finally:
        _collected.reset(token)


@dataclass(frozen=True, eq=False)
class Ratio:
    """A floating-point element that depends on named lengths: `top / bottom`."""

    top: Dim
    bottom: int

    @property
    def is_exact(self) -> bool:
        """Whether binary floats hold it without rounding."""
        return self.bottom & (self.bottom - 1) == 0


Element: TypeAlias = Dim | float | Ratio | None
Contents: TypeAlias = tuple[Element, ...]


class Ends(NamedTuple):
    """The least and the greatest element of a range of integers, if it is not empty.

    While it stays evenly spaced, `steps` says by how much it grows along each axis.
    """

    low: Dim
    high: Dim
    steps: tuple[int, ...] | None = None


class TensorShape:
    """Dimensions, and optionally a dtype. Shapes are equal when their dimensions are.

    A dimension is an int, a name, an expression over names, or None if unknown. `dims` itself is
    None if even the rank is unknown. `contents` holds the elements of a small tensor, since in ONNX
    one value's elements are often another's shape.
    """

    domain: ClassVar[str] = "tensor"
    ends: Ends | None = None
    narrow: dtypes.DType | None = None  # the type of 4 or 2 bits that its bytes stand for
    on_trust = False  # whether it rests on a shape that a file stores, and that nothing checked
    _assumes: tuple[Assumption, ...] = ()  # at sizes that break one, the lengths are others

    def __init__(
        self,
        dims: Sequence[Dim | str | None] | None,
        dtype: object = None,
        *,
        contents: Contents | None = None,
    ) -> None:
        self.dims = None if dims is None else _as_dims(dims)
        self.dtype = None if dtype is None else dtypes.tensor_dtype(dtype)
        self.contents = contents

    def to_dict(self) -> dict[str, Any]:
        """As plain data. A symbolic dimension is a Python expression, as text."""
        dims = self.dims and [dim if isinstance(dim, int | None) else str(dim) for dim in self.dims]
        return {
            "dtype": self._dtype_name(),
            "shape": None if dims is None else list(dims),
            **({"on_trust": True} if self.on_trust else {}),
        }

    def _dtype_name(self) -> str | None:
        dtype = self.dtype if self.narrow is None else self.narrow
        return None if dtype is None else dtype.name

    def with_dims(self, dims: Sequence[Dim | None]) -> Self:
        """A copy with other lengths."""
        other = copy.copy(self)
        other.dims = _as_dims(dims)
        vars(other).pop("key", None)
        return other

    @cached_property
    def key(self) -> Hashable:
        """All of it as plain data, for caches."""
        ends = self.ends and (_elements_key(self.ends[:2]), self.ends.steps)
        return self._key(), self.dtype, _elements_key(self.contents), ends

    def _key(self) -> object:
        return self.dims and tuple(None if dim is None else identity(dim) for dim in self.dims)

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, TensorShape) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        dims = ["..."] if self.dims is None else ["?" if d is None else str(d) for d in self.dims]
        text = f"{self._dtype_name() or 'tensor'}[{', '.join(dims)}]"
        return text + " (on trust)" * self.on_trust


class NoShape(NamedTuple):
    """What a rule may return in place of None, to have its reason in the report."""

    why: str


def symbols(shape: TensorShape | None) -> list[str]:
    """The names in its lengths, axis by axis."""
    dims = shape.dims if shape else None
    return [name for dim in dims or () if isinstance(dim, SymDim) for name in sorted(dim.symbols)]


def _elements_key(elements: Any) -> Hashable:
    return elements and tuple(
        [(identity(e.top), e.bottom) if type(e) is Ratio else identity(e) for e in elements]
    )


def _as_dims(dims: Any) -> tuple[Dim | None, ...]:
    if type(dims) is tuple and all(type(dim) is int and dim >= 0 for dim in dims):
        return dims
    if not isinstance(dims, Sequence) or isinstance(dims, str | bytes):
        raise ArgumentError(f"dims must be a sequence of ints, names or None, found {dims!r}.")
    given = as_shape([dim for dim in dims if dim is not None], "dims")
    if any(known(dim < 0) for dim in given):
        raise ShapeError(f"a length cannot be negative, found {dims}.\nName one that may vary.")
    lengths = iter(given)
    return tuple(None if dim is None else next(lengths) for dim in dims)


TENSOR, FEATURE, FILTER, DEPTHWISE_FILTER = "tensor", "feature", "filter", "depthwise_filter"
BIAS, MATRIX = "bias", "matrix"
NUMBER = "number"  # not loco's: a length or another Python number, which aten calls take as such
SEQUENCE = "sequence"  # nor this: a list of tensors, as ONNX has

# The order in which `dims` lists them, and in which a running graph holds them.
AXES = {
    FEATURE: ("count", "depth", "height", "width"),
    FILTER: ("count", "depth", "height", "width"),
    DEPTHWISE_FILTER: ("multiplier", "depth", "height", "width"),
    BIAS: ("length",),
    MATRIX: ("height", "width"),
}


class NamedShape(TensorShape):
    """A shape whose axes are attributes, as in `shape.height`."""

    axes: ClassVar[tuple[str, ...]]

    def __getattr__(self, name: str) -> Any:
        if name not in self.axes:
            raise AttributeError(f"a {self.domain} has {', '.join(self.axes)}, but no {name!r}")
        return self.dims and self.dims[self.axes.index(name)]

    def _key(self) -> object:
        return self.domain, super()._key()

    def __reduce__(self) -> tuple[object, ...]:
        return in_domain, (TensorShape(self.dims, self.dtype), self.domain)

    def __repr__(self) -> str:
        named = (f"{axis}={dim}" for axis, dim in zip(self.axes, self.dims or (), strict=False))
        return f"{self.dtype} {self.domain}[{', '.join(named)}]"


_CLASSES = {
    domain: type(f"{domain.title()}Shape", (NamedShape,), {"domain": domain, "axes": axes})
    for domain, axes in AXES.items()
}


def in_domain(shape: TensorShape, domain: str | None) -> TensorShape:
    """The same lengths and dtype, as a shape of that domain."""
    return _CLASSES[domain](shape.dims, shape.dtype) if domain in _CLASSES else shape


def dense_descriptor(shape: TensorShape | None) -> TensorDescriptor | None:
    """A contiguous descriptor for the shape, if its dtype and all its lengths are known."""
    if shape is None or shape.dtype is None or shape.dims is None or shape.domain == SEQUENCE:
        return None
    lens = [dim for dim in shape.dims if dim is not None]
    return TensorDescriptor(shape.dtype, lens) if len(lens) == len(shape.dims) else None
