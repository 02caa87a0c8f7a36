"""Operators on 8-bit integers. Most dequantize, compute in float32, and quantize again."""

from collections.abc import Sequence

from opkit.core.conditions import require, wrap_axis
from opkit.core.dims import product
from opkit.core.dtypes import DType, float32, int16
from opkit.core.errors import GraphError
from opkit.core.tensor import Tensor
from opkit.graph.onnx.narrow_types import code_of_narrow
from opkit.graph.onnx.ops import quantization, rnn
from opkit.graph.onnx.ops.common import Ints, as_float32, require_shape, scalar, zeros
from opkit.graph.onnx.ops.microsoft.common import BYTES, INT32, require_dtype, require_floats
from opkit.graph.onnx.ops.pooling import average_pool, global_average_pool, max_pool
from opkit.graph.onnx.ops.quantization import matmul_integer, matrix_parameter, quantize_dynamically
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten, fused

_LEAK = as_float32(0.01)


def _parameters(scale: Tensor, zero_point: Tensor | None, dtype: DType) -> tuple[Tensor, Tensor]:
    require_dtype((float32,), scale=scale)
    require_dtype((dtype,), zero_point=zero_point)
    shift = zeros([], scale, dtype) if zero_point is None else scalar(zero_point, "zero_point")
    return scalar(scale, "scale"), shift


def dequantized(x: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    """With one scale and one zero point for the whole tensor."""
    require_dtype(BYTES, input=x)
    return quantization.dequantize(x, *_parameters(scale, zero_point, x.dtype))


def _quantized(y: Tensor, scale: Tensor, zero_point: Tensor | None, dtype: DType) -> Tensor:
    return quantization.quantize(y, *_parameters(scale, zero_point, dtype))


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


def _binary(name: str) -> None:
    @operator(f"com.microsoft.QLinear{name}")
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
        operands = dequantized(a, a_scale, a_zero_point), dequantized(b, b_scale, b_zero_point)
        return _quantized(getattr(aten, name.lower())(*operands), c_scale, c_zero_point, a.dtype)


_binary("Add")
_binary("Mul")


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
    scale, shift = _parameters(y_scale, y_zero, x.dtype)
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
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "strides": strides}
    y = quantization.quantized_conv(
        *operands, y_scale, y_zero, bias, auto_pad=auto_pad, group=group, pads=pads, **window
    )
    return _channels_back(y, channels_last)


def _integer_sums(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    require_dtype(BYTES, A=a, a_zero_point=a_zero)
    require_dtype(BYTES, B=b, b_zero_point=b_zero)
    return matmul_integer(a, b, a_zero, b_zero)


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None,
    b_zero: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """The optimizer may swap the two scales, so either may be the one for each column."""
    require_floats(a_scale=a_scale, b_scale=b_scale, bias=bias)
    sums = _integer_sums(a, b, a_zero, b_zero)
    y = sums.to(float32) * aten.expand(a_scale.to(float32) * b_scale.to(float32), sums.shape)
    require_shape(bias, sums.shape[-1:], "bias")
    return (y if bias is None else y + bias).to(a_scale.dtype)


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None, bias: Tensor | None
) -> Tensor:
    require_dtype((float32,), A=a)
    codes, scale, zero_point = quantize_dynamically(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero_point, b_zero, bias)


@operator("com.microsoft.QGemm")
def quantized_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None,
    y_scale: Tensor | None,
    y_zero: Tensor | None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    """`c` is added to the integer sums. Without `y_scale`, the result is float32."""
    require(a.ndim == b.ndim == 2, f"'A' {a.shape} and 'B' {b.shape} must be matrices.")
    require_dtype(INT32, C=c)
    require_dtype((float32,), a_scale=a_scale, b_scale=b_scale, y_scale=y_scale)
    a, b = aten.t(a) if transA else a, aten.t(b) if transB else b
    sums = _integer_sums(a, b, scalar(a_zero, "a_zero_point"), b_zero)
    sums = sums if c is None else sums + aten.expand(c, sums.shape)
    factor = alpha * scalar(a_scale, "a_scale") * matrix_parameter(b_scale, b, -1, "b_scale")
    if y_scale is None and y_zero is None:
        return sums.to(float32) * factor
    if y_scale is None or y_zero is None:
        raise GraphError("it takes 'y_scale' and 'y_zero_point' together, or neither.")
    scale, shift = _parameters(y_scale, y_zero, a.dtype)
    return fused.saturate(sums.to(float32) * (factor / scale), shift)


def _lstm_weight(codes: Tensor, scale: Tensor, zero_point: Tensor, name: str) -> Tensor:
    """As LSTM takes it. It has a scale for each direction, or for each of that one's columns."""
    require_dtype(BYTES, **{name: codes, f"{name}_zero_point": zero_point})
    require(codes.ndim == 3, f"{name!r} needs 3 axes, found shape {codes.shape}.")
    directions, _, columns = codes.shape
    shape = (directions, columns) if scale.ndim == 2 else (directions,)
    require_shape(scale, shape, f"{name}_scale")
    require_shape(zero_point, shape, f"{name}_zero_point")
    scale, zero_point = (aten.reshape(each, [directions, 1, -1]) for each in (scale, zero_point))
    return aten.transpose(fused.dequantize(codes, scale, zero_point), 1, 2)


@operator("com.microsoft.DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lens: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    *,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
    activations: Sequence[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> list[Tensor]:
    """An LSTM that rounds its input, and its state at each step, to 8 bits before the products."""
    require_dtype((float32,), X=x, B=bias, initial_h=initial_h, initial_c=initial_c, P=peepholes)
    require_dtype(INT32, sequence_lens=lens)
    weights = _lstm_weight(w, w_scale, w_zero, "W"), _lstm_weight(r, r_scale, r_zero, "R")
    cell = rnn.lstm_of(input_forget)._replace(
        rounded=lambda each: fused.dequantize(*quantize_dynamically(each))
    )
    initial = {"initial_h": initial_h, "initial_c": initial_c}
    options = activation_alpha, activation_beta, activations, clip, direction, hidden_size, 0
    return rnn.layer(cell, (x, *weights, bias, lens, peepholes), initial, *options)
