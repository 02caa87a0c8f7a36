"""`scatter_reduce`: the elements that land on one place are summed, multiplied or compared."""

from functools import partial

import numpy as np

from opkit.core.conditions import known
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import FLOATS, Array, bool_, int64
from opkit.core.errors import DTypeError, InvalidValueError
from opkit.core.tensor import Tensor
from opkit.kernels import DtypeRule, general
from opkit.kernels.aten import library
from opkit.kernels.aten.indexing.gather_scatter import (
    flat_positions,
    indexed_dtypes,
    padded_to,
    scatter_shape,
    used_part,
)
from opkit.kernels.typed import aten

_REDUCERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    **dict.fromkeys(("amax", "max"), np.maximum),
    **dict.fromkeys(("amin", "min"), np.minimum),
}


def _dtypes(self: TensorDescriptor, index: TensorDescriptor, reduce: str) -> DtypeRule:
    if reduce not in _REDUCERS:
        raise InvalidValueError(
            f"'reduce' must be 'sum', 'prod', 'mean', 'amax' or 'amin', found {reduce!r}."
        )
    if reduce == "mean" and self.dtype == bool_:
        raise DTypeError("'self' must be a number to have a mean, found bool.")
    return indexed_dtypes(index)


def _slopes(
    self: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, own: Tensor, result: Tensor
) -> tuple[Tensor, Tensor]:
    """How much each element of `self` and of `src` moves the result that it goes into.

    `own` says which elements of `self` take part.
    """

    def at_index(whole: Tensor) -> Tensor:
        return aten.gather(whole, dim, index)

    def count(of_self: Tensor, of_src: Tensor) -> Tensor:
        return aten.scatter_add(of_self.to(int64), dim, index, of_src.to(int64))

    if reduce == "prod":
        is_zero = src == 0
        factors, zeros = aten.where(is_zero, 1, src), aten.where(is_zero, src, 0)
        product = partial(aten.scatter_reduce, dim=dim, index=index, reduce="prod")
        whole = at_index(product(aten.where(own, self, 1), src=factors))
        other_zeros = at_index(count(aten.zeros_like(own), is_zero)) - is_zero.to(int64)
        # As in the gradient of `prod`, a lone other zero stays a factor for the second derivative.
        lone_zero = at_index(aten.scatter_add(aten.zeros_like(self), dim, index, zeros)) - zeros
        others = whole / factors * aten.where(other_zeros == 0, 1, lone_zero * (other_zeros == 1))
        return own * product(aten.ones_like(self), src=src), others
    counted = aten.ones_like(src, dtype=bool_)
    if reduce == "sum":
        return own, counted
    if reduce != "mean":  # equal winners share the gradient
        own, counted = own & (self == result), src == at_index(result)
    sharers = count(own, counted).to(self.dtype)
    return own / sharers, counted / at_index(sharers)


def _gradient(
    of_src: bool,
    grad: Tensor,
    self: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    reduce: str,
    include_self: bool,
    result: Tensor,
) -> Tensor | None:
    if known(index.descriptor.numel == 0):
        return None if of_src else grad
    index, used = aten.atleast_1d(index), aten.atleast_1d(src)
    for axis, length in enumerate(index.shape):
        used = aten.narrow(used, axis, 0, length)
    own = aten.ones_like(self, dtype=bool_)
    own = own if include_self else aten.scatter.value(own, dim, index, False)
    slopes = _slopes(self, dim, index, used, reduce, own, result)
    if of_src:
        return padded_to(src.shape, aten.gather(grad, dim, index) * slopes[1])
    return grad * slopes[0]


_ARGUMENTS = "Tensor self, int dim, Tensor index, Tensor src, str reduce, *, bool include_self=True"


@general(
    library,
    f"scatter_reduce.two({_ARGUMENTS}) -> Tensor",
    _dtypes,
    scatter_shape,
    out="two_out",
    in_place=True,
    grad={"self": partial(_gradient, False), "src": partial(_gradient, True)},
)
def scatter_reduce(
    self: Array, dim: int, index: Array, src: Array, reduce: str, include_self: bool
) -> Array:
    if not index.size:
        return self
    flat, reducer = self.flatten(), _REDUCERS[reduce]
    positions, values = flat_positions(self.shape, dim, index), used_part(src, index)
    if not include_self:  # a maximum has no neutral start, but any of its own values will do
        flat[positions] = values if reducer.identity is None else reducer.identity
    reducer.at(flat, positions, values)
    if reduce == "mean":
        counts = np.maximum(np.bincount(positions, minlength=flat.size) + include_self, 1)
        flat = flat / counts if flat.dtype in FLOATS else flat // counts
    return flat.reshape(self.shape)
