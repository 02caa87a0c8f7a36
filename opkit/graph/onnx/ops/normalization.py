"""Normalization layers.

opkit does not use ONNX's function bodies for them. Those compute a variance as E[x²] - E[x]², which
loses every digit when the mean is large, and they round float64 to `stash_type`. Here `stash_type`
can only raise the precision.
"""

from opkit.core.conditions import known, require, wrap_axis
from opkit.core.dims import Dim, product
from opkit.core.dtypes import float64, widened
from opkit.core.errors import InvalidValueError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.graph.onnx.ops.common import as_float32, is_meta_or_empty, rounded_once, upcast, zeros
from opkit.graph.onnx.ops.reductions import scaled_norm
from opkit.graph.onnx.schemas import dtype_of
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten

_EPSILON, _MVN_EPSILON = as_float32(1e-5), as_float32(1e-9)
_MOMENTUM, _LRN_ALPHA = as_float32(0.9), as_float32(1e-4)


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    return x.to(float64) if dtype_of(stash_type, "stash_type") == float64 else x


def _per_channel(vector: Tensor, length: Dim, rank: int, name: str) -> Tensor:
    """A vector in the shape that broadcasts along axis 1 of a tensor of this rank."""
    fits = vector.ndim == 1 and vector.shape[0] == length
    require(fits, f"{name!r} must have shape ({length},), found {vector.shape}.")
    return aten.reshape(upcast(vector), [length, *[1] * (rank - 2)])


def _scaled_and_shifted(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return x * _per_channel(scale, x.shape[1], x.ndim, "scale") + _per_channel(
        bias, x.shape[1], x.ndim, "B"
    )


def _standardized(x: Tensor, epsilon: float) -> Tensor:
    """Bring `x` to mean 0 and variance 1 over all axes but the first two."""
    if x.ndim == 2:
        return aten.squeeze(_standardized(aten.unsqueeze(x, 2), epsilon), 2)
    return aten.native_layer_norm(x, x.shape[2:], None, None, epsilon)[0]


@operator("BatchNormalization", since=7)
def batch_normalization(
    x: Tensor,
    *parameters: Tensor,
    epsilon: float = _EPSILON,
    momentum: float = _MOMENTUM,
    spatial: int = 1,
) -> Tensor:
    if not spatial:
        raise UnsupportedError("opkit's BatchNormalization needs spatial=1.")
    converted = [parameter.to(widened(x.dtype)) for parameter in parameters]
    channelled = aten.unsqueeze(x, 1) if x.ndim == 1 else x
    y = aten._native_batch_norm_legit_no_training(channelled, *converted, momentum, epsilon)[0]
    return aten.squeeze(y, 1) if x.ndim == 1 else y


@operator("BatchNormalization", since=14)
def batch_normalization_with_training(
    x: Tensor,
    *parameters: Tensor,
    epsilon: float = _EPSILON,
    momentum: float = _MOMENTUM,
    training_mode: int = 0,
) -> Tensor | tuple[Tensor, ...]:
    if not training_mode:
        return batch_normalization(x, *parameters, epsilon=epsilon)
    exact = (aten.unsqueeze(x, 1) if x.ndim == 1 else x).to(float64)
    require(exact.ndim >= 2, "'X' needs an axis, found a scalar.")
    variance, mean = aten.var_mean(exact, [0, *range(2, exact.ndim)], correction=0)
    running = [
        (old.to(float64) * momentum + new * (1 - momentum)).to(old.dtype)
        for old, new in zip(parameters[2:], (mean, variance), strict=True)
    ]
    y = batch_normalization(exact, *parameters[:2], mean, variance, epsilon=epsilon)
    return aten.reshape(y, x.shape).to(x.dtype), *running


@operator("InstanceNormalization", since=6)
@rounded_once
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = _EPSILON
) -> Tensor:
    require(x.ndim >= 2, f"'input' needs the axes N and C, found shape {x.shape}.")
    return _scaled_and_shifted(_standardized(x, epsilon), scale, bias)


def _in_groups(x: Tensor, groups: int) -> Tensor:
    """Reshape to (N, groups, elements of a group)."""
    require(x.ndim >= 2, f"'X' needs the axes N and C, found shape {x.shape}.")
    if groups < 1:
        raise InvalidValueError(f"'num_groups' must be 1 or more, found {groups}.")
    batch, channels, *rest = x.shape
    require(channels % groups == 0, f"the channels of {x.shape} do not make {groups} equal groups.")
    return aten.reshape(x, [batch, groups, product([channels // groups, *rest])])


@operator("GroupNormalization", since=18)
@rounded_once
def group_normalization_scaled_by_group(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int = 0, epsilon: float = _EPSILON
) -> Tensor:
    y = instance_normalization(_in_groups(x, num_groups), scale, bias, epsilon=epsilon)
    return aten.reshape(y, x.shape)


@operator("GroupNormalization", since=21)
@rounded_once
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
) -> Tensor:
    normal = _standardized(_in_groups(_stashed(x, stash_type), num_groups), epsilon)
    return _scaled_and_shifted(aten.reshape(normal, x.shape), scale, bias)


@operator("LayerNormalization", since=17)
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    require(x.ndim > 0, "'X' needs an axis, found a scalar.")
    stashed, row = upcast(_stashed(x, stash_type)), x.shape[wrap_axis(axis, x.ndim, "axis") :]
    given = [scale] if bias is None else [scale, bias]
    if all(each.ndim == len(row) for each in given) and all(
        known(a == b) for each in given for a, b in zip(each.shape, row, strict=True)
    ):
        weights = scale.to(stashed.dtype), None if bias is None else bias.to(stashed.dtype)
        y, mean, inverse = aten.native_layer_norm(stashed, row, *weights, epsilon)
    else:  # ONNX broadcasts them, and aten does not
        y, mean, inverse = aten.native_layer_norm(stashed, row, None, None, epsilon)
        y = y * aten.expand(scale, x.shape)
        y = y if bias is None else y + aten.expand(bias, x.shape)
    return y.to(x.dtype), mean.to(dtype_of(stash_type)), inverse.to(dtype_of(stash_type))


@operator("RMSNormalization", since=23)
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = 1
) -> Tensor:
    """The result has the dtype of `scale`."""
    require(x.ndim > 0, "'X' needs an axis, found a scalar.")
    exact, axes = x.to(float64), list(range(wrap_axis(axis, x.ndim, "axis"), x.ndim))
    root = aten.sqrt(aten.mean(exact * exact, axes, True) + epsilon)
    stashed = upcast(_stashed(x, stash_type))
    return (stashed / root.to(stashed.dtype) * aten.expand(scale, x.shape)).to(scale.dtype)


@operator("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    x: Tensor, *, axes: list[int] | None = None, epsilon: float = _MVN_EPSILON
) -> Tensor:
    """As in ONNX Runtime, the default is those of the axes 0, 2 and 3 that `x` has."""
    require(x.ndim > 0, "'X' needs an axis, found a scalar.")
    listed = [axis for axis in (0, 2, 3) if axis < x.ndim] if axes is None else axes
    chosen = sorted({wrap_axis(axis, x.ndim, "axes") for axis in listed or range(x.ndim)})
    exact = x.to(float64)
    centred = exact - aten.mean(exact, chosen, True)
    centred = centred - aten.mean(centred, chosen, True)  # the rounding error of the first mean
    deviation = aten.sqrt(aten.mean(centred * centred, chosen, True))
    return (centred / (deviation + epsilon)).to(x.dtype)


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    require(p in (1, 2), f"'p' must be 1 or 2, found {p}.")
    require(x.ndim > 0, "'input' needs an axis, found a scalar.")
    norm, unit = scaled_norm(x, [wrap_axis(axis, x.ndim, "axis")], p)
    return aten.where(norm == 0, 0, x.to(float64) / unit / norm).to(x.dtype)


@operator("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = _LRN_ALPHA, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    require(x.ndim >= 2, f"'X' needs the axes N and C, found shape {x.shape}.")
    require(size > 0, f"'size' must be positive, found {size}.")
    if is_meta_or_empty(x.shape, x):
        return zeros(x.shape, x)
    exact = x.to(float64)  # so that the squares cannot overflow
    # A sum of shifted slices suits any layout, and in a compiled graph it fuses with what follows.
    channels = x.shape[1]
    most = channels - 1 if isinstance(channels, int) else size  # farther on there is only padding
    before, after = min((size - 1) // 2, most), min(size // 2, most)
    squares = aten.constant_pad_nd(exact * exact, [0, 0] * (x.ndim - 2) + [before, after])
    slices = [aten.narrow(squares, 1, start, channels) for start in range(before + after + 1)]
    return (exact / (bias + alpha / size * sum(slices[1:], slices[0])) ** beta).to(x.dtype)
