"""Calls that lowering writes as other calls, since those fold or fuse."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from opkit.core.dtypes import Array, float32, float64
from opkit.core.tensor import Tensor
from opkit.dispatch.lookup import ops
from opkit.dispatch.operator import Operator

aten = ops.aten

Elements: TypeAlias = Callable[[Any], Array | None]  # those of a constant; None for anything else


def _batch_norm(args: Sequence[Any], elements: Elements) -> Any:
    """The kernel's own steps. Scale and shift fold, and the rest joins the activation's loop."""
    x, weight, bias, mean, variance, _, eps = args
    given = [each for each in (x, weight, bias, mean, variance) if each is not None]
    if x.dtype not in (float32, float64) or any(each.dtype != x.dtype for each in given):
        return None
    if x.ndim < 2 or any(each.shape != (x.shape[1],) for each in given[1:]):
        return None

    def channels(vector: Tensor) -> Any:
        return aten.view(vector, [x.shape[1], *[1] * (x.ndim - 2)])

    scale = aten.reciprocal(aten.sqrt(variance + eps))
    scale = scale if weight is None else scale * weight
    shift = (0 if bias is None else bias) - mean * scale
    nothing = [aten.zeros([0], dtype=x.dtype) for _ in range(2)]
    return x * channels(scale) + channels(shift), *nothing


def _power(args: Sequence[Any], elements: Elements) -> Any:
    """ONNX has no square, so every exported layer norm raises to a constant 2."""
    base, exponent = args
    if not (isinstance(base, Tensor) and isinstance(exponent, Tensor)) or exponent.ndim:
        return None
    is_square = base.dtype == exponent.dtype == float32 and elements(exponent) == 2
    return base * base if is_square else None


_DECOMPOSITIONS = {
    "aten::_native_batch_norm_legit_no_training": _batch_norm,
    "aten::pow.Tensor_Tensor": _power,
}


def decomposed(op: Operator, args: Sequence[Any], elements: Elements) -> Any:
    """The result by way of other calls, or None if the call is to stay."""
    rule = _DECOMPOSITIONS.get(op.name)
    return rule(args, elements) if rule else None
