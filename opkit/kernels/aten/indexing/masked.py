"""`nonzero`, `masked_select` and `masked_scatter`, which visit a mask's True elements in order.

The number of those elements depends on the data, so a shape rule gives it as None.
"""

import numpy as np

from opkit.core.conditions import broadcast
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape, product
from opkit.core.dtypes import Array, bool_, int64
from opkit.core.errors import ShapeError
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import DtypeRule, composite, general, same
from opkit.kernels.aten import function_only, library
from opkit.kernels.patterns.gradients import zeros
from opkit.kernels.typed import aten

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


@composite(library, "argwhere(Tensor self) -> Tensor", out=None, tags=[Tag.dynamic_output_shape])
def argwhere(self: Tensor) -> Tensor:
    return aten.nonzero(self)


@composite(
    library, "nonzero_numpy(Tensor self) -> Tensor[]", out=None, tags=[Tag.dynamic_output_shape]
)
def nonzero_numpy(self: Tensor) -> list[Tensor]:
    """A vector of coordinates for each axis."""
    return aten.unbind(aten.nonzero(aten.atleast_1d(self)), 1)


def _common_shape(self: TensorDescriptor, mask: TensorDescriptor) -> Shape:
    return broadcast(self.lens, mask.lens)


def _selected_shape(self: TensorDescriptor, mask: TensorDescriptor) -> tuple[None]:
    _common_shape(self, mask)
    return (None,)


def _selected_gradient(grad: Tensor, self_shape: Shape, mask: Tensor) -> Tensor:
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
def masked_select(self: Array, mask: Array) -> Array:
    self, mask = np.broadcast_arrays(self, mask)
    selected: Array = self[mask]
    return selected


def _source_gradient(grad: Tensor, mask: Tensor, source_shape: Shape) -> Tensor:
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
    """Where the mask is True, take the next element of the flattened `source`."""
    self, mask = np.broadcast_arrays(self, mask)
    count = np.count_nonzero(mask)
    if count > source.size:
        raise ShapeError(f"'mask' picks {count} elements, but 'source' has only {source.size}.")
    merged = self.copy()
    merged[mask] = source.ravel()[:count]
    return merged


function_only("nonzero_numpy")
