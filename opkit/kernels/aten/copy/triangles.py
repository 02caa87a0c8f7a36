"""Triangles and diagonals of matrices: keeping them, making them, and their indices."""

from collections.abc import Callable
from functools import partial

import numpy as np

from opkit.core.conditions import require, wrap_axes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import NUMBERS, Array, DType, float32
from opkit.core.tensor import Tensor
from opkit.kernels import DtypeRule, composite, general, same
from opkit.kernels.aten import ConcreteDescriptor, library
from opkit.kernels.aten.copy.copy import OPTIONS
from opkit.kernels.aten.factories.factories import INT64_OPTIONS, factory
from opkit.kernels.patterns.dtype_rules import require_dtype
from opkit.kernels.typed import aten


def _matrices_shape(self: TensorDescriptor) -> Shape:
    require(len(self.lens) >= 2, f"'self' must have at least 2 axes, found shape {self.lens}.")
    return self.lens


def _triangle(keeps: Callable[..., Array], self: Array, diagonal: int) -> Array:
    if not self.size:
        return self
    rows, columns = np.indices(self.shape[-2:], sparse=True)
    # Not a product with the mask: NaN times 0 is NaN.
    return np.where(keeps(columns - rows, int(diagonal)), self, np.zeros((), self.dtype))


for _name, _keeps in (("tril", np.less_equal), ("triu", np.greater_equal)):
    general(
        library,
        f"{_name}(Tensor self, SymInt diagonal=0) -> Tensor",
        same(),
        _matrices_shape,
        in_place=True,
        widens=False,
        grad={"self": lambda grad, diagonal, name=_name: getattr(aten, name)(grad, diagonal)},
    )(partial(_triangle, _keeps))


def _columns(is_lower: bool, row: int, col: int, offset: int) -> tuple[Array, Array]:
    """In each row, the triangle's first column and how many it has."""
    edge = np.arange(row) + max(-row, min(offset, col))
    first = np.zeros_like(edge) if is_lower else edge.clip(0, col)
    return first, (edge + 1).clip(0, col) if is_lower else col - first


def _indices_shape(is_lower: bool, row: int, col: int, offset: int) -> Shape:
    require(min(row, col) >= 0, f"'row' and 'col' must not be negative, found {row} and {col}.")
    return 2, int(_columns(is_lower, row, col, offset)[1].sum())


def _indices(is_lower: bool, row: int, col: int, offset: int) -> Array:
    first, counts = _columns(is_lower, row, col, offset)
    rows = np.repeat(np.arange(row), counts)
    earlier = counts.cumsum() - counts
    return np.stack([rows, np.arange(len(rows)) + (first - earlier)[rows]])


for _name in ("tril", "triu"):
    factory(
        f"{_name}_indices",
        "int row, int col, int offset=0",
        out=None,
        dtype=DtypeRule(NUMBERS, operands=()),
        shape=partial(_indices_shape, _name == "tril"),
        options=INT64_OPTIONS,
    )(partial(_indices, _name == "tril"))


def _embedded_shape(self: TensorDescriptor, offset: int, dim1: int, dim2: int) -> Shape:
    require(bool(self.lens), "'self' must have an axis, found a 0-dim tensor.")
    lens = list(self.lens[:-1])
    for axis in sorted(wrap_axes([dim1, dim2], len(self.lens) + 1, "dim1' or 'dim2")):
        lens.insert(axis, self.lens[-1] + abs(offset))
    return tuple(lens)


@general(
    library,
    "diag_embed(Tensor self, int offset=0, int dim1=-2, int dim2=-1) -> Tensor",
    same(),
    _embedded_shape,
    widens=False,
    grad={"self": lambda grad, offset, dim1, dim2: aten.diagonal(grad, offset, dim1, dim2)},
)
def diag_embed(self: Array, offset: int, dim1: int, dim2: int, result: ConcreteDescriptor) -> Array:
    matrices, places = np.zeros(result.lens, self.dtype), np.arange(self.shape[-1])
    rows, columns = places + max(-offset, 0), places + max(offset, 0)
    np.moveaxis(matrices, (dim1, dim2), (-2, -1))[..., rows, columns] = self
    return matrices


@composite(library, "diag(Tensor self, int diagonal=0) -> Tensor")
def diag(self: Tensor, diagonal: int) -> Tensor:
    """A matrix from a vector, or a vector from a matrix."""
    require(self.ndim in (1, 2), f"'self' must have 1 or 2 axes, found shape {self.shape}.")
    return aten.diag_embed(self, diagonal) if self.ndim == 1 else aten.diagonal_copy(self, diagonal)


@composite(library, "diagflat(Tensor self, int offset=0) -> Tensor", out=None)
def diagflat(self: Tensor, offset: int) -> Tensor:
    return aten.diag_embed(aten.flatten(self), offset)


@composite(library, "trace(Tensor self) -> Tensor")
def trace(self: Tensor) -> Tensor:
    require_dtype(NUMBERS, self=self)
    require(self.ndim == 2, f"'self' must be a matrix, found shape {self.shape}.")
    return aten.sum(aten.diagonal(self))


@composite(
    library,
    f"eye.m(SymInt n, SymInt m, *, {OPTIONS}) -> Tensor",
    out="eye.m_out(SymInt n, SymInt m, *, Tensor(a!) out) -> Tensor(a!)",
    out_dtype="accumulator",
)
@composite(
    library,
    f"eye(SymInt n, *, {OPTIONS}) -> Tensor",
    out="eye.out(SymInt n, *, Tensor(a!) out) -> Tensor(a!)",
    out_dtype="accumulator",
)
def eye(
    n: Dim, dtype: DType | None, device: str | None, pin_memory: bool | None, m: Dim | None = None
) -> Tensor:
    lens = {"n": n, "m": n if m is None else m}
    for name, length in lens.items():
        require(length >= 0, f"'{name}' must not be negative, found {length}.")
    rows, columns = (aten.arange(k, device=device, pin_memory=pin_memory) for k in lens.values())
    return (aten.unsqueeze(rows, 1) == columns).to(float32 if dtype is None else dtype)
