"""Picking whole slices by their numbers: `index_select`, and `embedding`, which picks rows."""

from typing import Any

import numpy as np

from opkit.core.conditions import require, wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import Array, int64
from opkit.core.tensor import Tensor, host_array
from opkit.kernels import general, same
from opkit.kernels.aten import aten, library
from opkit.kernels.aten.copies import fit_with
from opkit.kernels.aten.gathering import (
    INDEX_DTYPES,
    pick,
    require_inside,
    require_inside_on_cuda,
    zeros,
)
from opkit.kernels.patterns.gradients import wide
from opkit.kernels.walks import coordinate, strides_of


def _selected_shape(self: TensorDescriptor, dim: int, index: TensorDescriptor) -> Shape:
    axis = wrap_axis(dim, len(self.lens))
    require(len(index.lens) <= 1, f"'index' may have one axis at most, found shape {index.lens}.")
    if not self.lens:
        require(index.numel == 1, f"a 0-dim 'self' takes one index, found shape {index.lens}.")
        return ()
    return (*self.lens[:axis], index.numel, *self.lens[axis + 1 :])


def _selected_gradient(grad: Tensor, self_shape: Shape, dim: int, index: Tensor) -> Any:
    if not self_shape:
        return grad
    indices = [*[None] * (dim % len(self_shape)), aten.reshape(index, [index.descriptor.numel])]
    return aten.index_put(zeros(self_shape, grad), indices, grad, True)


def _select_on_cuda(self: Tensor, dim: int, index: Tensor, out: Tensor) -> None:
    strides, axis = list(strides_of(self) or (0,)), dim % max(self.ndim, 1)
    require_inside_on_cuda(index, (self.shape or (1,))[axis], "index", axis)
    stride, strides[axis] = strides[axis], 0
    steps = coordinate(axis, out.ndim, strides_of(index, 1)[0])
    pick(out, index, steps, self, tuple(strides[: out.ndim]), stride)


def _fit(table: Any, axis: int, index: Any, out: Any, name: str) -> Any:
    launch = fit_with("copying.take", table, axis, index, out)
    unsigned, half = np.dtype(f"u{index.dtype.itemsize}"), 1 << 8 * index.dtype.itemsize - 1

    def checked(table: Tensor, index: Tensor, out: Tensor) -> None:
        places, length = host_array(index), int(table.shape[axis])
        # Read as unsigned, a negative index is too large, so one pass finds both kinds.
        if np.maximum.reduce(places.view(unsigned), None) >= min(length, half):
            require_inside(places, length, name, axis)
        launch(table, index, out)

    return checked if launch else None


def _fit_select(self: Any, dim: int, index: Any, out: Any) -> Any:
    return _fit(self, dim % max(len(self.lens), 1), index, out, "index")


@general(
    library,
    "index_select(Tensor self, int dim, Tensor index) -> Tensor",
    same(fixed={"index": INDEX_DTYPES}),
    _selected_shape,
    widens=False,
    grad={"self": _selected_gradient},
    cuda=_select_on_cuda,
    optimized=_fit_select,
)
def index_select(self: Array, dim: int, index: Array, result: Any) -> Array:
    self = np.atleast_1d(self)
    require_inside(index, self.shape[dim], "index", dim % self.ndim)
    return np.take(self, index.ravel(), dim).reshape(result.lens)


def _embedded_shape(weight: TensorDescriptor, indices: TensorDescriptor) -> Shape:
    require(len(weight.lens) == 2, f"'weight' must have 2 axes, found shape {weight.lens}.")
    return (*indices.lens, weight.lens[1])


def _embedding_gradient(
    grad: Tensor, weight_shape: Shape, indices: Any, padding_idx: Dim, scale_grad_by_freq: bool
) -> Any:
    """It is dense, whatever `sparse` says: opkit has no sparse tensors."""
    if scale_grad_by_freq:
        counts = aten.zeros(weight_shape[:1], dtype=int64, device=grad.device)
        one = aten.ones([], dtype=int64, device=grad.device)
        counts = aten.index_put(counts, [indices], one, True)
        grad = aten.div(wide(grad), aten.unsqueeze(aten.index(counts, [indices]), -1))
    grad = aten.where(aten.unsqueeze(indices == padding_idx, -1), zeros((), grad), grad)
    return aten.index_put(zeros(weight_shape, grad), [indices], grad, True)


def _embed_on_cuda(weight: Tensor, indices: Tensor, out: Tensor) -> None:
    require_inside_on_cuda(indices, weight.shape[0], "indices", 0)
    row, column = strides_of(weight)
    pick(out, indices, (*strides_of(indices), 0), weight, coordinate(-1, out.ndim, column), row)


@general(
    library,
    "embedding(Tensor weight, Tensor indices, SymInt padding_idx=-1,"
    " bool scale_grad_by_freq=False, bool sparse=False) -> Tensor",
    same(fixed={"indices": INDEX_DTYPES}),
    _embedded_shape,
    widens=False,
    grad={"weight": _embedding_gradient},
    cuda=_embed_on_cuda,
    optimized=lambda weight, indices, out: _fit(weight, 0, indices, out, "indices"),
)
def embedding(weight: Array, indices: Array) -> Array:
    """The other arguments change only the gradient."""
    require_inside(indices, len(weight), "indices", 0)
    return weight[indices]
