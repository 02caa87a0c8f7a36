"""Losses over classes, which lie along axis 1, or along axis 0 of a single sample."""

import numpy as np

from opkit.core.conditions import known, require, require_same_shape
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, replaced
from opkit.core.dtypes import FLOATS, Array, int64, uint8
from opkit.core.errors import DTypeError, IndexingError, InvalidValueError
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import composite, general, same
from opkit.kernels.aten import function_only, library
from opkit.kernels.aten.losses.losses import MEAN, check_reduction, reduced
from opkit.kernels.patterns.dtype_rules import require_dtype
from opkit.kernels.patterns.gradients import wide
from opkit.kernels.typed import aten

_ARGUMENTS = (
    "Tensor self, Tensor target, Tensor? weight=None, int reduction=1, SymInt ignore_index=-100"
)


def _class_axis(self: Tensor, weight: Tensor | None) -> int:
    """The axis of the classes, after checking the scores and the classes' weights."""
    require_dtype(FLOATS, self=self)
    require(self.ndim > 0, "'self' needs an axis of classes, found a 0-dim tensor.")
    axis = min(self.ndim - 1, 1)
    if weight is not None:
        count = self.shape[axis]
        problem = f"'weight' must have shape ({count},), one for each class; found {weight.shape}."
        require_same_shape(weight.shape, (count,), problem)
    return axis


def _classes(self: Tensor, target: Tensor, axis: int) -> Tensor:
    """`target` as int64, with the shape of `self` less its class axis."""
    if target.dtype not in (int64, uint8):
        raise DTypeError(
            f"'target' holds class indices, so it must be int64 or uint8; found {target.dtype}.\n"
            "Convert with .to(dtype)."
        )
    shape = replaced(self.shape, axis)
    problem = f"'target' must have shape {shape}, for 'self' {self.shape}; found {target.shape}."
    if self.ndim == target.ndim == 1:  # PyTorch lets a single sample have a list of one class
        require(target.shape[0] == 1, problem)
        target = aten.view(target, [])
    require_same_shape(target.shape, shape, problem)
    return target.to(int64)


def _picked(self: Tensor, axis: int, classes: Tensor) -> Tensor:
    """Each sample's element for its class."""
    try:
        return aten.squeeze(aten.gather(self, axis, aten.unsqueeze(classes, axis)), axis)
    except IndexingError as error:
        raise IndexingError(
            f"'target' must hold classes from 0 to {self.shape[axis] - 1}, or 'ignore_index'.\n"
            f"{error}"
        ) from None


def _over_samples(
    losses: Tensor, weights: Tensor | None, is_ignored: Tensor, reduction: int
) -> Tensor:
    """Reduce the weighted losses. A mean divides by the weights of the samples that count."""
    losses = aten.masked_fill(losses, is_ignored, 0)  # not a product: an ignored loss may be NaN
    if reduction != MEAN:
        return reduced(losses, reduction)
    counted = ~is_ignored if weights is None else aten.masked_fill(weights, is_ignored, 0)
    return aten.sum(losses) / aten.sum(counted)


def _weights(weight: Tensor | None, classes: Tensor) -> Tensor | None:
    return None if weight is None else aten.index(wide(weight), [classes])


@composite(library, f"nll_loss({_ARGUMENTS}) -> Tensor")
def nll_loss(
    self: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: Dim
) -> Tensor:
    """Minus the log-probability that `self` gives to each sample's class."""
    require(self.ndim in (1, 2), f"'self' must be C or N, C; found {self.shape}. Use nll_loss_nd.")
    if weight is not None:
        require_dtype(FLOATS, self=self, weight=weight)
    check_reduction(reduction)
    axis = _class_axis(self, weight)
    classes = _classes(self, target, axis)
    is_ignored = classes == ignore_index
    classes = aten.masked_fill(classes, is_ignored, 0)
    losses = -wide(_picked(self, axis, classes))
    weights = _weights(weight, classes)
    losses = losses if weights is None else losses * weights
    return _over_samples(losses, weights, is_ignored, reduction).to(self.dtype)


@composite(library, f"nll_loss_nd({_ARGUMENTS}) -> Tensor", out=None)
def nll_loss_nd(
    self: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: Dim
) -> Tensor:
    """Each position on the axes after the classes is a sample of its own."""
    if self.ndim <= 2:
        return aten.nll_loss(self, target, weight, reduction, ignore_index)
    classes = _classes(self, target, 1)
    count = classes.descriptor.numel
    rows = aten.reshape(aten.permute(self, [0, *range(2, self.ndim), 1]), [count, self.shape[1]])
    losses = aten.nll_loss(rows, aten.reshape(classes, [count]), weight, reduction, ignore_index)
    return aten.view(losses, classes.shape) if losses.ndim else losses


def _weighted(log_probabilities: Tensor, weight: Tensor | None, axis: int) -> Tensor:
    if weight is None:
        return log_probabilities
    trailing = [1] * (log_probabilities.ndim - axis - 1)
    return log_probabilities * aten.reshape(weight, [*weight.shape, *trailing])


@composite(
    library, f"cross_entropy_loss({_ARGUMENTS}, float label_smoothing=0.) -> Tensor", out=None
)
def cross_entropy_loss(
    self: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: Dim,
    label_smoothing: float,
) -> Tensor:
    """`target` holds a class for each sample, or if it is floating, a probability for each class.

    Label smoothing spreads that share of each target evenly over all the classes.
    """
    if label_smoothing > 1:
        raise InvalidValueError(f"'label_smoothing' must be 1 at most, found {label_smoothing}.")
    axis = _class_axis(self, weight)
    log_probabilities = aten._log_softmax(self, axis, False)
    if target.dtype in FLOATS:
        _check_probabilities(self, target, ignore_index)
        terms = _weighted(log_probabilities, weight, axis)
        losses = -aten.sum(terms * target, [axis])
        if label_smoothing > 0:
            losses = losses * (1 - label_smoothing) - aten.mean(terms, [axis]) * label_smoothing
        return reduced(losses, reduction)
    loss = aten.nll_loss_nd(log_probabilities, target, weight, reduction, ignore_index)
    if not label_smoothing > 0:
        return loss
    classes = _classes(self, target, axis)
    is_ignored = classes == ignore_index
    weights = _weights(weight, aten.masked_fill(classes, is_ignored, 0))
    uniform = -aten.mean(_weighted(wide(log_probabilities), weight, axis), [axis])
    uniform = _over_samples(uniform, weights, is_ignored, reduction)
    return (wide(loss) * (1 - label_smoothing) + uniform * label_smoothing).to(loss.dtype)


def _check_probabilities(self: Tensor, target: Tensor, ignore_index: Dim) -> None:
    problem = (
        f"a floating 'target' holds probabilities, so it must have the shape of 'self', "
        f"{self.shape}; found {target.shape}.\nClass indices must be int64."
    )
    require_same_shape(target.shape, self.shape, problem)
    if known(ignore_index >= 0):
        raise InvalidValueError(
            f"'ignore_index' is {ignore_index}, but a floating 'target' holds no indices."
        )


def _one_hot_shape(self: TensorDescriptor, num_classes: int) -> tuple[Dim | None, ...]:
    if num_classes == -1:
        require(self.numel != 0, "'self' is empty, so 'num_classes' must be given.")
        return (*self.lens, None)
    if num_classes < 1:
        raise InvalidValueError(f"'num_classes' must be 1 or more, or -1; found {num_classes}.")
    return (*self.lens, num_classes)


@general(
    library,
    "one_hot(Tensor self, int num_classes=-1) -> Tensor",
    same((int64,)),
    _one_hot_shape,
    out=None,
    tags=[Tag.dynamic_output_shape],
)
def one_hot(self: Array, num_classes: int) -> Array:
    """With -1, there are as many classes as the largest index needs."""
    count = int(self.max(initial=0)) + 1 if num_classes == -1 else num_classes
    if (outside := self[(self < 0) | (self >= count)]).size:
        raise IndexingError(f"'self' must hold classes from 0 to {count - 1}, found {outside[0]}.")
    matches: Array = self[..., None] == np.arange(count)
    return matches


function_only("cross_entropy_loss nll_loss nll_loss_nd one_hot")
