"""Normalisation, softmax and dropout, as they behave outside training."""

from typing import Any

from opkit.core.conditions import require, wrap_axis
from opkit.core.dims import product
from opkit.core.dtypes import widened
from opkit.core.errors import UnsupportedError
from opkit.core.tensor import Tensor
from opkit.graph.onnx_dialect.shaping import flatten
from opkit.graph.onnx_dialect.table import aten, operator


@operator("BatchNormalization", since=7)
def batch_normalization(
    x: Tensor,
    *parameters: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Any:
    if training_mode or not spatial:
        raise UnsupportedError("opkit's BatchNormalization needs training_mode=0 and spatial=1.")
    converted = [parameter.to(widened(x.dtype)) for parameter in parameters]
    channelled = aten.unsqueeze(x, 1) if x.ndim == 1 else x
    y = aten._native_batch_norm_legit_no_training(channelled, *converted, momentum, epsilon)[0]
    return aten.squeeze(y, 1) if x.ndim == 1 else y


@operator("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Any:
    require(x.ndim >= 2, f"'X' needs the axes N and C, found shape {x.shape}.")
    wide = x.to(widened(x.dtype))
    # With the channels as the rows of one image, the mean over neighbouring channels is a pooling.
    rows = aten.reshape(wide * wide, [x.shape[0], 1, x.shape[1], product(x.shape[2:])])
    padded = aten.constant_pad_nd(rows, [0, 0, (size - 1) // 2, size // 2])
    mean = aten.reshape(aten.avg_pool2d(padded, [size, 1], [1, 1]), x.shape)
    return (wide / (bias + alpha * mean) ** beta).to(x.dtype)


def _softmax_operators(name: str, aten_name: str) -> None:
    @operator(name, since=13)
    def along_one_axis(x: Tensor, *, axis: int = -1) -> Any:
        return getattr(aten, aten_name)(x, wrap_axis(axis, x.ndim, "axis"), False)

    @operator(name)
    def over_all_axes_from(x: Tensor, *, axis: int = 1) -> Any:
        rows = flatten(x, axis=wrap_axis(axis, x.ndim, "axis"))
        return aten.reshape(along_one_axis(rows), x.shape)


_softmax_operators("Softmax", "_softmax")
_softmax_operators("LogSoftmax", "_log_softmax")


def _mask(data: Tensor, value: int, dtype: object) -> Any:
    return aten.expand(aten.full([], value, dtype=dtype, device=data.device), data.shape)


# Before opset 12, ONNX leaves the mask undefined outside training. ONNX Runtime gives zeros.
@operator("Dropout", since=7)
def dropout(data: Tensor, *, ratio: float = 0.5) -> Any:
    return data, _mask(data, 0, data.dtype)


@operator("Dropout", since=10)
def dropout_with_bool_mask(data: Tensor, *, ratio: float = 0.5) -> Any:
    return data, _mask(data, 0, "bool")


@operator("Dropout", since=12)
def dropout_by_inputs(
    data: Tensor, ratio: Tensor | None = None, training: Tensor | None = None, *, seed: int = 0
) -> Any:
    drops = data.device != "meta" and training is not None and bool(training)
    if drops and (ratio is None or float(ratio)):
        raise UnsupportedError("opkit's Dropout needs training_mode to be false.")
    return data, _mask(data, 1, "bool")
