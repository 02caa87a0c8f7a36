"""Operators on 8-bit integers. Most dequantize, compute in float32, and quantize again."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import NamedTuple, Self

from opkit.core.conditions import known, require, wrap_axis
from opkit.core.dims import product
from opkit.core.dtypes import BYTES, DType, float32, float64, int16
from opkit.core.errors import GraphError
from opkit.core.tensor import Tensor
from opkit.graph.onnx.narrow_types import code_of_narrow
from opkit.graph.onnx.ops import quantization
from opkit.graph.onnx.ops.common import Ints, as_float32, scalar, zeros
from opkit.graph.onnx.ops.microsoft.common import INT32, require_dtype, require_floats
from opkit.graph.onnx.ops.pooling import average_pool, global_average_pool, max_pool
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten, fused

_LEAK = as_float32(0.01)


def checked_parameters(
    scale: Tensor, zero_point: Tensor | None, dtype: DType
) -> tuple[Tensor, Tensor]:
    require_dtype((float32,), scale=scale)
    require_dtype((dtype,), zero_point=zero_point)
    shift = zeros([], scale, dtype) if zero_point is None else scalar(zero_point, "zero_point")
    return scalar(scale, "scale"), shift


def dequantized(x: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    """With one scale and one zero point for the whole tensor."""
    require_dtype(BYTES, input=x)
    return quantization.dequantize(x, *checked_parameters(scale, zero_point, x.dtype))


def _quantized(y: Tensor, scale: Tensor, zero_point: Tensor | None, dtype: DType) -> Tensor:
    return quantization.quantize(y, *checked_parameters(scale, zero_point, dtype))


@operator("com.microsoft.QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    *,
    axis: int = 1,
    narrow: Sequence[DType | None],
) -> Tensor:
    require_floats(x=x, y_scale=scale)
    code = code_of_narrow(narrow[2]) if narrow[2:] else 0
    return quantization.quantize(x, scale, zero_point, axis=axis, output_dtype=code)


@operator("com.microsoft.DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    *,
    axis: int = 1,
    narrow: Sequence[DType | None],  # any that it is given are read right
) -> Tensor:
    require_floats(x_scale=scale)
    require_dtype((*BYTES, int16, *INT32), x=x, x_zero_point=zero_point)
    return quantization.dequantize(x, scale, zero_point, axis=axis)


class _Quantized(NamedTuple):
    """An operand of QLinearAdd or QLinearMul, all in float32."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor

    @classmethod
    def of(cls, x: Tensor, scale: Tensor, zero_point: Tensor | None) -> Self:
        return cls(
            *(each.to(float32) for each in (x, *checked_parameters(scale, zero_point, x.dtype)))
        )


def _multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """With one rounding, as a processor's fused instruction has."""
    return (a.to(float64) * b.to(float64) + c.to(float64)).to(float32)


def _sum(a: _Quantized, b: _Quantized, scale: Tensor, zero_point: Tensor) -> Tensor:
    spans = zip_longest(a.codes.shape[::-1], b.codes.shape[::-1], fillvalue=1)
    innermost = next((pair for pair in spans if not all(known(n == 1) for n in pair)), (0, 0))
    a, b = (b, a) if known(innermost[0] == 1) else (a, b)  # one that repeats goes second
    of_a, of_b = a.scale / scale, b.scale / scale
    fixed = zero_point - _multiply_add(of_a, a.zero_point, of_b * b.zero_point)
    return _multiply_add(a.codes, of_a, _multiply_add(b.codes, of_b, fixed))


def _product(a: _Quantized, b: _Quantized, scale: Tensor, zero_point: Tensor) -> Tensor:
    centred = (a.codes - a.zero_point) * (b.codes - b.zero_point)
    return centred * (a.scale * b.scale / scale) + zero_point


def _binary(
    name: str, function: Callable[[_Quantized, _Quantized, Tensor, Tensor], Tensor]
) -> None:
    """Scales often have simple ratios, so many results are ties, and the order of the steps shows.

    The order here is that of the runtime on x86.
    """

    @operator(f"com.microsoft.{name}")
    def binary(
        a: Tensor,
        a_scale: Tensor,
        a_zero_point: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero_point: Tensor | None,
        c_scale: Tensor,
        c_zero_point: Tensor | None,
    ) -> Tensor:
        require_dtype(BYTES, A=a, B=b)
        operands = _Quantized.of(a, a_scale, a_zero_point), _Quantized.of(b, b_scale, b_zero_point)
        scale, shift = checked_parameters(c_scale, c_zero_point, a.dtype)
        return fused.saturate(function(*operands, scale, shift.to(float32)), zeros([], a))


_binary("QLinearAdd", _sum)
_binary("QLinearMul", _product)


@operator("com.microsoft.QLinearSigmoid")
def sigmoid(
    x: Tensor, x_scale: Tensor, x_zero: Tensor | None, y_scale: Tensor, y_zero: Tensor | None
) -> Tensor:
    return _quantized(aten.sigmoid(dequantized(x, x_scale, x_zero)), y_scale, y_zero, x.dtype)


@operator("com.microsoft.QLinearLeakyRelu")
def leaky_relu(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None,
    *,
    alpha: float = _LEAK,
) -> Tensor:
    y = aten.leaky_relu(dequantized(x, x_scale, x_zero), alpha)
    return _quantized(y, y_scale, y_zero, x.dtype)


@operator("com.microsoft.QLinearSoftmax")
def softmax(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    opset: int,
    axis: int = -1,
) -> Tensor:
    """`opset` is that of the Softmax. The runtime rounds the inverse of `y_scale` down."""
    real, axis = dequantized(x, x_scale, x_zero), wrap_axis(axis, x.ndim, "axis")
    if opset < 13:
        real = aten.reshape(real, [*x.shape[:axis], product(x.shape[axis:])])
    scale, shift = checked_parameters(y_scale, y_zero, x.dtype)
    y = aten.reshape(aten._softmax(real, axis, False), x.shape)
    return fused.saturate(y * aten.floor(1 / scale), shift)


@operator("com.microsoft.QLinearWhere")
def where(
    condition: Tensor,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    y: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    z_scale: Tensor,
    z_zero: Tensor,
) -> Tensor:
    require_dtype(BYTES, X=x, Y=y)
    z = aten.where(condition, dequantized(x, x_scale, x_zero), dequantized(y, y_scale, y_zero))
    return _quantized(z, z_scale, z_zero, x.dtype)


@operator("com.microsoft.QLinearConcat")
def concat(y_scale: Tensor, y_zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    if not inputs or len(inputs) % 3:
        raise GraphError("each of its tensors must be followed by a scale and a zero point.")
    parts = list(map(dequantized, inputs[::3], inputs[1::3], inputs[2::3]))
    return _quantized(aten.cat(parts, axis), y_scale, y_zero, inputs[0].dtype)


def _channels_first(x: Tensor, is_last: int) -> Tensor:
    require(x.ndim > 2, f"'X' needs a batch, channels and an image, found shape {x.shape}.")
    return aten.permute(x, [0, x.ndim - 1, *range(1, x.ndim - 1)]) if is_last else x


def _channels_back(y: Tensor, is_last: int) -> Tensor:
    return aten.permute(y, [0, *range(2, y.ndim), 1]) if is_last else y


@operator("com.microsoft.QLinearGlobalAveragePool")
def quantized_global_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    channels_last: int = 0,
) -> Tensor:
    y = global_average_pool(dequantized(_channels_first(x, channels_last), x_scale, x_zero))
    return _quantized(_channels_back(y, channels_last), y_scale, y_zero, x.dtype)


@operator("com.microsoft.QLinearAveragePool")
def quantized_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    y = average_pool(
        dequantized(_channels_first(x, channels_last), x_scale, x_zero),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return _quantized(_channels_back(y, channels_last), y_scale, y_zero, x.dtype)


@operator("com.microsoft.NhwcMaxPool")
def channels_last_max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    y = max_pool(
        _channels_first(x, 1),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        dilations=dilations,
        pads=pads,
        strides=strides,
        outputs=1,
    )
    return _channels_back(y if isinstance(y, Tensor) else y[0], 1)


@operator("com.microsoft.QLinearConv")
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None,
    *,
    auto_pad: str = "NOTSET",
    channels_last: int = 0,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    require_dtype(BYTES, x=x, x_zero_point=x_zero)
    require_dtype(BYTES, w=w, w_zero_point=w_zero)
    operands = _channels_first(x, channels_last), x_scale, x_zero, w, w_scale, w_zero
    y = quantization.quantized_conv(
        *operands,
        y_scale,
        y_zero,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return _channels_back(y, channels_last)
