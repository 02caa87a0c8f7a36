"""Normalisation layers."""

from typing import Any

from opkit.core.conditions import require, wrap_axis
from opkit.core.dims import product
from opkit.core.dtypes import widened
from opkit.core.errors import UnsupportedError
from opkit.core.tensor import Tensor
from opkit.graph.contents import StandIn
from opkit.graph.onnx_dialect.measuring import dtype_of
from opkit.graph.onnx_dialect.table import aten, operator


def _wide(x: Tensor) -> Any:
    return x.to(widened(x.dtype))


def _moments(x: Tensor, axes: list[int]) -> tuple[Any, Any]:
    """The mean and the variance, with `axes` kept. The variance is of the population."""
    if not axes:
        return x, x - x
    mean = aten.mean(x, axes, True)
    centred = x - mean
    return mean, aten.mean(centred * centred, axes, True)


def _by_channel(vector: Tensor, x: Tensor, name: str) -> Any:
    fits = vector.ndim == 1 and vector.shape[0] == x.shape[1]
    require(fits, f"{name!r} must have shape ({x.shape[1]},), found {vector.shape}.")
    return aten.reshape(vector.to(x.dtype), [x.shape[1], *[1] * (x.ndim - 2)])


@operator("BatchNormalization", since=7)
def batch_normalization(
    x: Tensor,
    *parameters: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
) -> Any:
    if not spatial:
        raise UnsupportedError("opkit's BatchNormalization needs spatial=1.")
    converted = [parameter.to(widened(x.dtype)) for parameter in parameters]
    channelled = aten.unsqueeze(x, 1) if x.ndim == 1 else x
    y = aten._native_batch_norm_legit_no_training(channelled, *converted, momentum, epsilon)[0]
    return aten.squeeze(y, 1) if x.ndim == 1 else y


@operator("BatchNormalization", since=14)
def batch_normalization_that_trains(
    x: Tensor,
    *parameters: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Any:
    if not training_mode:
        return batch_normalization(x, *parameters, epsilon=epsilon)
    wide = _wide(aten.unsqueeze(x, 1) if x.ndim == 1 else x)
    require(wide.ndim >= 2, "'X' needs an axis, found a scalar.")
    moments = _moments(wide, [0, *range(2, wide.ndim)])
    found = [aten.reshape(moment, [wide.shape[1]]) for moment in moments]
    running = [
        (_wide(old) * momentum + new * (1 - momentum)).to(old.dtype)
        for old, new in zip(parameters[2:], found, strict=True)
    ]
    return batch_normalization(x, *parameters[:2], *found, epsilon=epsilon), *running


@operator("InstanceNormalization", since=6)
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Any:
    require(x.ndim >= 2, f"'input' needs the axes N and C, found shape {x.shape}.")
    wide = _wide(x)
    mean, variance = _moments(wide, list(range(2, x.ndim)))
    normal = (wide - mean) / aten.sqrt(variance + epsilon)
    return (normal * _by_channel(scale, wide, "scale") + _by_channel(bias, wide, "B")).to(x.dtype)


@operator("LayerNormalization", since=17)
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    """ONNX's body takes the variance as E[x²] - E[x]², which cancels when the mean is large."""
    wide = _wide(x)
    mean, variance = _moments(wide, list(range(wrap_axis(axis, x.ndim, "axis"), x.ndim)))
    inverse = aten.rsqrt(variance + epsilon)
    y = (wide - mean) * inverse * aten.expand(scale, x.shape)
    y = y if bias is None else y + aten.expand(bias, x.shape)
    return y.to(x.dtype), mean.to(dtype_of(stash_type)), inverse.to(dtype_of(stash_type))


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Any:
    require(p in (1, 2), f"'p' must be 1 or 2, found {p}.")
    wide, axes = _wide(x), [wrap_axis(axis, x.ndim, "axis")]
    total = aten.sum(aten.abs(wide) if p == 1 else wide * wide, axes, True)
    norm = total if p == 1 else aten.sqrt(total)
    return aten.where(norm == 0, 0, wide / norm).to(x.dtype)


@operator("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Any:
    require(x.ndim >= 2, f"'X' needs the axes N and C, found shape {x.shape}.")
    require(size > 0, f"'size' must be positive, found {size}.")
    if x.device == "meta" or not x.descriptor.numel:  # the pooling would want elements
        return StandIn(x.shape, x.dtype) if x.device == "meta" else x
    wide = _wide(x)
    # With the channels as the rows of one image, the mean over neighbouring channels is a pooling.
    rows = aten.reshape(wide * wide, [x.shape[0], 1, x.shape[1], product(x.shape[2:])])
    padded = aten.constant_pad_nd(rows, [0, 0, (size - 1) // 2, size // 2])
    mean = aten.reshape(aten.avg_pool2d(padded, [size, 1], [1, 1]), x.shape)
    return (wide / (bias + alpha * mean) ** beta).to(x.dtype)
