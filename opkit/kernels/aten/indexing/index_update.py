"""Updating whole slices by their indices, the reverse of `index_select`: add, copy and fill."""

import numpy as np

from opkit.core.conditions import require, require_same_shape, wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape, replaced
from opkit.core.dtypes import Array, bool_, int64
from opkit.core.tensor import Tensor
from opkit.kernels import composite, general, same
from opkit.kernels.aten import Scalar, library
from opkit.kernels.aten.copy.copy import scalar_array
from opkit.kernels.aten.indexing.gather_scatter import INDEX_DTYPES, require_inside
from opkit.kernels.numbers import require_fits
from opkit.kernels.patterns.dtype_rules import require_dtype
from opkit.kernels.patterns.gradients import wide
from opkit.kernels.typed import aten


def _updated_shape(
    self: TensorDescriptor, dim: int, index: TensorDescriptor, source: TensorDescriptor
) -> Shape:
    axis = wrap_axis(dim, len(self.lens))
    require(len(index.lens) <= 1, f"'index' may have one axis at most, found shape {index.lens}.")
    wanted = replaced(self.lens, axis, index.numel)
    problem = f"'source' must have shape {wanted}, a slice for each index; found {source.lens}."
    require_same_shape(source.lens or (1,), wanted, problem)
    return self.lens


def _added_shape(
    self: TensorDescriptor, dim: int, index: TensorDescriptor, source: TensorDescriptor
) -> Shape:
    both = f"'self' has shape {self.lens} and 'source' {source.lens}"
    require(len(self.lens) == len(source.lens), f"{both}, but their ranks must be equal.")
    return _updated_shape(self, dim, index, source)


def _slices(target: Array, dim: int, index: Array) -> Array:
    """A view with the indexed axis first, once the indices are checked."""
    target = np.atleast_1d(target)
    require_inside(index, target.shape[dim], "index", dim % target.ndim)
    return target.swapaxes(dim, 0)


def _source_gradient(grad: Tensor, dim: int, index: Tensor, source_shape: Shape) -> Tensor:
    return aten.reshape(aten.index_select(aten.atleast_1d(grad), dim, index), source_shape)


@general(
    library,
    "index_add(Tensor self, int dim, Tensor index, Tensor source, *, Scalar alpha=1) -> Tensor",
    same(fixed={"index": INDEX_DTYPES}),
    _added_shape,
    in_place=True,
    grad={
        "self": lambda grad: grad,
        "source": lambda grad, dim, index, source_shape, alpha: (
            wide(_source_gradient(grad, dim, index, source_shape)) * alpha
        ),
    },
)
def index_add(self: Array, dim: int, index: Array, source: Array, alpha: Scalar) -> Array:
    sums, terms = self.copy(), np.atleast_1d(source * scalar_array(alpha, self.dtype, "alpha"))
    np.add.at(_slices(sums, dim, index), index.ravel(), terms.swapaxes(dim, 0))
    return sums


@general(
    library,
    "index_copy(Tensor self, int dim, Tensor index, Tensor source) -> Tensor",
    same(fixed={"index": (int64,)}),
    _updated_shape,
    in_place=True,
    widens=False,
    grad={
        "self": lambda grad, dim, index: aten.index_fill(grad, dim, index, 0),
        "source": _source_gradient,
    },
)
def index_copy(self: Array, dim: int, index: Array, source: Array) -> Array:
    """Where an index repeats, the last one wins."""
    merged = self.copy()
    _slices(merged, dim, index)[index.ravel()] = np.atleast_1d(source).swapaxes(dim, 0)
    return merged


def index_fill(self: Tensor, dim: int, index: Tensor, value: Tensor | Scalar) -> Tensor:
    """By way of a mask, so that `value` gets the gradient of a repeated index only once."""
    require_dtype((int64,), index=index)
    require(index.ndim <= 1, f"'index' may have one axis at most, found shape {index.shape}.")
    if isinstance(value, Tensor):
        require(not value.ndim, f"'value' must be 0-dim, found shape {value.shape}.")
        value = value.to(self)
    else:
        require_fits(value, self.dtype, "value")
        value = aten.new_full(self, [], value)
    axis, lens = wrap_axis(dim, self.ndim), self.shape or (1,)
    mask = aten.new_zeros(self, [lens[axis]], dtype=bool_)
    mask = aten.index_put(mask, [index], aten.new_ones(mask, []))
    along = [length if other == axis else 1 for other, length in enumerate(self.shape)]
    return aten.where.self(aten.view(mask, along), value, self)


for _kind in ("Scalar", "Tensor"):
    composite(
        library,
        f"index_fill.int_{_kind}(Tensor self, int dim, Tensor index, {_kind} value) -> Tensor",
        out=f"int_{_kind}_out",
        in_place=True,
    )(index_fill)
