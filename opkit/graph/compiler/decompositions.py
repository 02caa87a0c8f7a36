"""Decompositions: calls that lowering writes as other calls, because those can be folded or fused.

Each returns None where the call is to stay as it is.
"""

from collections.abc import Callable

from opkit.core.conditions import known
from opkit.core.dtypes import bool_, float32, float64
from opkit.core.tensor import Tensor
from opkit.dispatch.lookup import ops
from opkit.dispatch.operator import Operator
from opkit.graph.compiler.fuse import results_of
from opkit.graph.ir.fake_tensor import is_from_constants
from opkit.kernels.patterns.ordering import is_laid_out_as
from opkit.kernels.typed import aten


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...] | None:
    """The kernel's own steps. The scale and shift fold, and the rest fuses with the activation."""
    given = [each for each in (x, weight, bias, mean, variance) if each is not None]
    if x.dtype not in (float32, float64) or any(each.dtype != x.dtype for each in given):
        return None
    if x.ndim < 2 or any(each.shape != (x.shape[1],) for each in given[1:]):
        return None

    def channels(vector: Tensor) -> Tensor:
        return aten.view(vector, [x.shape[1], *[1] * (x.ndim - 2)])

    scale = aten.reciprocal(aten.sqrt(variance + eps))
    scale = scale if weight is None else scale * weight
    shift = (0 if bias is None else bias) - mean * scale
    nothing = [aten.zeros([0], dtype=x.dtype) for _ in range(2)]
    return x * channels(scale) + channels(shift), *nothing


def _power(base: Tensor | float, exponent: Tensor | float) -> Tensor | None:
    """ONNX has no Square, so every exported layer norm raises to the constant power 2."""
    if not (isinstance(base, Tensor) and isinstance(exponent, Tensor)) or exponent.ndim:
        return None
    is_known = base.dtype == exponent.dtype == float32 and is_from_constants(exponent)
    return base * base if is_known and exponent.item() == 2 else None


def _cat(tensors: list[Tensor], dim: int = 0) -> Tensor | None:
    """Without its empty parts. A KV cache starts as one, and may be joined to it in every call."""
    parts = [each for each in tensors if not known(each.numel() == 0)]
    if not parts or len(parts) == len(tensors):
        return None
    joined = aten.alias(parts[0]) if len(parts) == 1 else aten.cat(parts, dim)
    return _if_like(joined, ops.aten.cat.default, tensors, dim)


def _index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor | None:
    """One slice, as a static KV cache gets. All layers then share a mask, and its index's check."""
    if x.dtype == bool_ or not x.ndim or not known(index.numel() == 1):
        return None
    results_of(ops.aten.index_copy.default, (x, dim, index, source), {})  # for its checks
    along = [length if axis == dim % x.ndim else 1 for axis, length in enumerate(x.shape)]
    nowhere, here = aten.zeros(along, dtype=bool_), aten.ones([1] * x.ndim, dtype=bool_)
    updated = aten.where.self(aten.index_copy(nowhere, dim, index, here), source, x)
    return _if_like(updated, ops.aten.index_copy.default, x, dim, index, source)


def _if_like(result: Tensor, op: Operator, *args: object) -> Tensor | None:
    """The result, if it has the dtype, lengths and strides that the call would give."""
    (wanted,) = results_of(op, args, {})
    is_alike = (result.dtype, result.ndim) == (wanted.dtype, wanted.ndim)
    return result if is_alike and is_laid_out_as(result.descriptor, wanted.descriptor) else None


DECOMPOSITIONS: dict[str, Callable[..., Tensor | tuple[Tensor, ...] | None]] = {
    "aten::_native_batch_norm_legit_no_training": _batch_norm,
    "aten::cat": _cat,
    "aten::index_copy": _index_copy,
    "aten::pow.Tensor_Tensor": _power,
}
