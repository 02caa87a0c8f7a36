"""Operators that go through a mask in order. Only the data can tell how many elements it picks."""

from typing import Any

import numpy as np

from opkit.core.conditions import broadcast
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape, product
from opkit.core.dtypes import Array, bool_, int64
from opkit.core.errors import ShapeError
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import DtypeRule, general, same
from opkit.kernels.aten import aten, library
from opkit.kernels.aten.indexing.gather_scatter import zeros

_MASKED = same(fixed={"mask": (bool_,)})


@general(
    library,
    "nonzero(Tensor self) -> Tensor",
    DtypeRule(results=(int64,)),
    lambda self: (None, len(self.lens)),
    order=lambda: (1, 0),  # as in PyTorch: each coordinate's column is contiguous
    grad={},
    tags=[Tag.dynamic_output_shape],
)
def nonzero(self: Array) -> Array:
    return np.argwhere(self)


def _common_shape(self: TensorDescriptor, mask: TensorDescriptor) -> Shape:
    return broadcast(self.lens, mask.lens)


def _selected_shape(self: TensorDescriptor, mask: TensorDescriptor) -> tuple[None]:
    _common_shape(self, mask)
    return (None,)


def _selected_gradient(grad: Tensor, self_shape: Shape, mask: Tensor) -> Any:
    return aten.masked_scatter(zeros(self_shape, grad), mask, grad)


@general(
    library,
    "masked_select(Tensor self, Tensor mask) -> Tensor",
    _MASKED,
    _selected_shape,
    widens=False,
    grad={"self": _selected_gradient},
    tags=[Tag.dynamic_output_shape],
)
def masked_select(self: Array, mask: Array) -> Any:
    self, mask = np.broadcast_arrays(self, mask)
    return self[mask]


def _source_gradient(grad: Tensor, mask: Tensor, source_shape: Shape) -> Any:
    used = aten.masked_select(grad, mask)
    padded = aten.constant_pad_nd(used, [0, product(source_shape) - used.shape[0]])
    return aten.reshape(padded, source_shape)


@general(
    library,
    "masked_scatter(Tensor self, Tensor mask, Tensor source) -> Tensor",
    _MASKED,
    _common_shape,
    in_place=True,
    widens=False,
    grad={
        "self": lambda grad, mask: aten.where(mask, zeros((), grad), grad),
        "source": _source_gradient,
    },
)
def masked_scatter(self: Array, mask: Array, source: Array) -> Array:
    """The True places take the elements of `source` one after another, whatever its shape."""
    self, mask = np.broadcast_arrays(self, mask)
    count = np.count_nonzero(mask)
    if count > source.size:
        raise ShapeError(f"'mask' picks {count} elements, but 'source' has only {source.size}.")
    merged = self.copy()
    merged[mask] = source.ravel()[:count]
    return merged
