"""Vector norms and `logsumexp`. Both scale their terms, which would overflow before the result."""

import math

import numpy as np

from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape
from opkit.core.dtypes import FLOATS, Array, DType, float64
from opkit.core.errors import DTypeError
from opkit.core.promotion import promote_types
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import INT_TO_FLOAT, DtypeRule, composite, general, reduction, same
from opkit.kernels.aten import ConcreteDescriptor, function_only, library
from opkit.kernels.aten.reduce.reductions import sum_gradient, total
from opkit.kernels.patterns.reduction import reduced_axes, reduced_shape
from opkit.kernels.typed import aten


def _logsumexp(array: Array, axes: tuple[int, ...]) -> Array:
    largest = array.max(axes, keepdims=True, initial=-np.inf)
    shift = np.where(np.isfinite(largest), largest, 0)
    found: Array = np.log(total(np.exp(array - shift), axes)) + shift
    return found


def _logsumexp_gradient(grad: Tensor, self: Tensor, dim: list[int]) -> Tensor:
    """A softmax. The result is computed again, since a saved one may have only 16 bits."""
    return sum_gradient(grad, self.shape, dim) * aten.exp(self - aten.logsumexp(self, dim, True))


reduction(
    library,
    "logsumexp(Tensor self, int[1] dim, bool keepdim=False) -> Tensor",
    INT_TO_FLOAT,
    _logsumexp,
    out_dtype="castable",
    grad={"self": _logsumexp_gradient},
)


def _norm_dtypes(self: TensorDescriptor, dtype: DType | None) -> DtypeRule:
    if dtype is not None and not (
        self.dtype in FLOATS and promote_types(self.dtype, dtype) == dtype
    ):
        raise DTypeError(
            f"'self' must be floating and 'dtype' as wide or wider, found {self.dtype} and {dtype}."
        )
    return same(FLOATS)


def _norm_shape(self: TensorDescriptor, ord: float, dim: list[int] | None, keepdim: bool) -> Shape:
    axes = reduced_axes(dim, len(self.lens))
    return reduced_shape(self.lens, axes, keepdim, needs_elements=ord < 0 or ord == math.inf)


def _norm_gradient(grad: Tensor, self: Tensor, ord: float, dim: list[int] | None) -> Tensor | None:
    """It is undefined where an element or the norm is 0, and PyTorch takes 0 there."""
    if ord == 0:
        return None
    self, grad = self.to(grad.dtype), sum_gradient(grad, self.shape, dim)
    if ord == 1:
        return grad * aten.sign(self)
    norm = aten.linalg_vector_norm(self, ord, dim, True)
    if math.isinf(ord):
        wins = (abs(self) == norm) | (self != self)
        return grad * aten.sign(self) * wins / aten.sum(wins, dim, True)
    is_flat = norm == 0
    shares = aten.where(is_flat, 0, self / aten.where(is_flat, 1, norm))
    if ord == 2:
        return grad * shares
    return grad * aten.sign(shares) * aten.where(shares == 0, 1, abs(shares)) ** (ord - 1)


@general(
    library,
    "linalg_vector_norm(Tensor self, Scalar ord=2, int[1]? dim=None, bool keepdim=False, *,"
    " ScalarType? dtype=None) -> Tensor",
    _norm_dtypes,
    _norm_shape,
    grad={"self": _norm_gradient},
    tags=[Tag.reduction],
)
def vector_norm(
    self: Array, ord: float, dim: list[int] | None, result: ConcreteDescriptor
) -> Array:
    axes, sizes = reduced_axes(dim, self.ndim), np.asarray(np.abs(self, dtype=float64))
    if ord in (0, 1):
        return total(sizes if ord else np.asarray(sizes != 0, float64), axes).reshape(result.lens)
    if ord == 2 and self.dtype != float64:  # float64 holds the square of any narrower float
        return np.sqrt(total(sizes * sizes, axes)).reshape(result.lens)
    extreme, start = (np.max, 0.0) if ord > 0 else (np.min, np.inf)
    norms = extreme(sizes, axes, keepdims=True, initial=start)
    if not math.isinf(ord):
        scale = np.where((norms > 0) & (norms < np.inf), norms, 1)
        norms = total((sizes / scale) ** ord, axes) ** (1 / ord) * scale
    return np.reshape(norms, result.lens)


def norm(
    self: Tensor,
    p: float | None,
    dim: list[int] | None = None,
    keepdim: bool = False,
    dtype: DType | None = None,
) -> Tensor:
    """The older name. Its `dtype` may also be narrower than the input's."""
    return aten.linalg_vector_norm(self.to(dtype=dtype), 2 if p is None else p, dim, keepdim)


for _overload, _arguments, _out in (
    ("Scalar", "Scalar p=2", "Scalar_out"),
    ("ScalarOpt_dtype", "Scalar? p, *, ScalarType dtype", "ScalarOpt_dtype_out"),
    ("ScalarOpt_dim", "Scalar? p, int[1] dim, bool keepdim=False", "out"),
    (
        "ScalarOpt_dim_dtype",
        "Scalar? p, int[1] dim, bool keepdim, *, ScalarType dtype",
        "dtype_out",
    ),
):
    composite(library, f"norm.{_overload}(Tensor self, {_arguments}) -> Tensor", out=_out)(norm)


function_only("linalg_vector_norm")
