"""Losses that compare each element with its target, and the `reduction` that all losses take.

16-bit floats are computed in float32 and rounded at the end, so a long sum does not overflow.
"""

import numpy as np

from opkit.core import dtypes
from opkit.core.conditions import require_same_shape
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape
from opkit.core.dtypes import FLOATS, Array, DType, float64
from opkit.core.errors import DTypeError, InvalidValueError
from opkit.core.promotion import promote
from opkit.core.tensor import Tensor
from opkit.kernels import composite, general, same
from opkit.kernels.aten import function_only, library
from opkit.kernels.aten.copy.copy import require_broadcasts_to
from opkit.kernels.patterns.dtype_rules import require_dtype
from opkit.kernels.patterns.gradients import wide
from opkit.kernels.typed import aten

NONE, MEAN, SUM = range(3)  # the values of `reduction`
_PAIR = "Tensor self, Tensor target"


def check_reduction(reduction: int) -> None:
    if reduction not in (NONE, MEAN, SUM):
        raise InvalidValueError(
            f"'reduction' must be 0 (none), 1 (mean) or 2 (sum); found {reduction}."
        )


def reduced(losses: Tensor, reduction: int) -> Tensor:
    """The losses themselves, their mean or their sum."""
    check_reduction(reduction)
    if reduction == NONE:
        return losses
    return aten.mean(losses) if reduction == MEAN else aten.sum(losses)


def promoted_float(**tensors: Tensor) -> DType:
    """The dtype that the tensors promote to, which must be a floating one."""
    dtype = promote(tensor.descriptor for tensor in tensors.values()).dtype
    if dtype not in FLOATS:
        names = " or ".join(map(repr, tensors))
        raise DTypeError(
            f"{names} must be {dtypes.names(FLOATS)}, found {dtype}.\nConvert with .to(dtype)."
        )
    return dtype


def _errors(self: Tensor, target: Tensor) -> tuple[Tensor, DType]:
    """The differences, in the dtype to compute in, and the dtype of the loss."""
    dtype = promoted_float(self=self, target=target)
    compute = dtypes.widened(dtype)
    return self.to(compute) - target.to(compute), dtype


@composite(library, f"mse_loss({_PAIR}, int reduction=1) -> Tensor", out_dtype="castable")
def mse_loss(self: Tensor, target: Tensor, reduction: int) -> Tensor:
    errors, dtype = _errors(self, target)
    return reduced(errors * errors, reduction).to(dtype)


@composite(library, f"l1_loss({_PAIR}, int reduction=1) -> Tensor", out=None)
def l1_loss(self: Tensor, target: Tensor, reduction: int) -> Tensor:
    if self.dtype not in FLOATS and target.dtype not in FLOATS:  # PyTorch allows it here alone
        return reduced(abs(self - target), reduction)
    errors, dtype = _errors(self, target)
    return reduced(abs(errors), reduction).to(dtype)


def _huber(errors: Tensor, delta: float) -> Tensor:
    """Half the square up to `delta`, and its tangent beyond. No large error is ever squared."""
    near = aten.clamp(errors, -delta, delta)
    return near * (errors - near / 2)


@composite(library, f"huber_loss({_PAIR}, int reduction=1, float delta=1.) -> Tensor")
def huber_loss(self: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    if not delta > 0:
        raise InvalidValueError(f"'delta' must be more than 0, found {delta}.")
    errors, dtype = _errors(self, target)
    return reduced(_huber(errors, delta), reduction).to(dtype)


@composite(
    library,
    f"smooth_l1_loss({_PAIR}, int reduction=1, float beta=1.) -> Tensor",
    out_dtype="castable",
)
def smooth_l1_loss(self: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    if not beta >= 0:
        raise InvalidValueError(f"'beta' must be 0 or more, found {beta}.")
    errors, dtype = _errors(self, target)
    return reduced(_huber(errors, beta) / beta if beta else abs(errors), reduction).to(dtype)


@composite(
    library, f"kl_div({_PAIR}, int reduction=1, *, bool log_target=False) -> Tensor", out=None
)
def kl_div(self: Tensor, target: Tensor, reduction: int, log_target: bool) -> Tensor:
    """`self` holds logarithms of probabilities, and so does `target` with `log_target`."""
    require_dtype(FLOATS, self=self)
    require_dtype(FLOATS, target=target)
    x, t = wide(self), wide(target)
    if log_target:
        losses = aten.exp(t) * (t - x)
    else:  # 0 log 0 is 0
        losses = t * (aten.log(aten.masked_fill(t, t == 0, 1)) - x)
    return reduced(losses, reduction).to(promoted_float(self=self, target=target))


def _binary_shape(
    self: TensorDescriptor,
    target: TensorDescriptor,
    weight: TensorDescriptor | None,
    reduction: int,
) -> Shape:
    check_reduction(reduction)
    problem = f"'target' must have the shape of 'self', {self.lens}; found {target.lens}."
    require_same_shape(target.lens, self.lens, problem)
    if weight is not None:
        require_broadcasts_to(weight.lens, self.lens, "weight")
    return self.lens if reduction == NONE else ()


def _per_element(grad: Tensor, self: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    """The gradient of each element's loss, before it was weighted and reduced."""
    grad = grad / self.descriptor.numel if reduction == MEAN else grad
    return grad if weight is None else grad * weight


def _probability_gradient(
    grad: Tensor, self: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    """PyTorch's limit on the divisor keeps this finite at 0 and 1."""
    slope = (self - target) / aten.clamp((1 - self) * self, 1e-12)
    return _per_element(grad, self, weight, reduction) * slope


@general(
    library,
    f"binary_cross_entropy({_PAIR}, Tensor? weight=None, int reduction=1) -> Tensor",
    same(FLOATS, operands=("self", "target")),
    _binary_shape,
    grad={
        "self": _probability_gradient,
        "target": lambda grad, self, weight, reduction: (
            _per_element(grad, self, weight, reduction) * -aten.logit(self)
        ),
    },
)
def binary_cross_entropy(self: Array, target: Array, weight: Array | None, reduction: int) -> Array:
    """It has a kernel of its own because it must read the elements to refuse them."""
    for name, array in (("self", self), ("target", target)):
        if (outside := array[~((array >= 0) & (array <= 1))]).size:
            raise InvalidValueError(
                f"'{name}' must hold probabilities, from 0 to 1; found {outside[0]}.\n"
                "For raw scores, use binary_cross_entropy_with_logits."
            )
    # The logarithms stop at -100, so a certain and wrong answer has a finite loss.
    x = self.astype(float64)
    losses = (target - 1) * np.maximum(np.log1p(-x), -100) - target * np.maximum(np.log(x), -100)
    weighted: Array = losses if weight is None else losses * weight
    if reduction == NONE:
        return weighted
    return np.asarray(weighted.sum() / (weighted.size if reduction == MEAN else 1))


@composite(
    library,
    f"binary_cross_entropy_with_logits({_PAIR}, Tensor? weight=None, Tensor? pos_weight=None,"
    " int reduction=1) -> Tensor",
)
def binary_cross_entropy_with_logits(
    self: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, reduction: int
) -> Tensor:
    """As in PyTorch, the loss has the shape and the dtype of `target`."""
    require_dtype(FLOATS, self=self)
    require_dtype(FLOATS, target=target)
    for name, tensor in (("self", self), ("weight", weight), ("pos_weight", pos_weight)):
        if tensor is not None:
            require_broadcasts_to(tensor.shape, target.shape, name)
    x, t = wide(self), wide(target)
    positive = t if pos_weight is None else t * pos_weight
    losses = (t - 1) * aten.log_sigmoid(-x) - positive * aten.log_sigmoid(x)
    return reduced(losses if weight is None else losses * weight, reduction).to(target.dtype)


function_only(
    "binary_cross_entropy binary_cross_entropy_with_logits huber_loss kl_div l1_loss mse_loss"
    " smooth_l1_loss"
)
