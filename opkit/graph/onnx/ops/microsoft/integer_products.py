"""Matrix products of 8-bit integers, and an LSTM over such weights."""

from collections.abc import Sequence

from opkit.core.conditions import require
from opkit.core.dtypes import BYTES, float32
from opkit.core.errors import GraphError
from opkit.core.tensor import Tensor
from opkit.graph.onnx.ops import rnn
from opkit.graph.onnx.ops.common import require_shape, scalar
from opkit.graph.onnx.ops.microsoft.common import INT32, require_dtype, require_floats
from opkit.graph.onnx.ops.microsoft.quantized import checked_parameters
from opkit.graph.onnx.ops.quantization import matmul_integer, matrix_parameter, quantize_dynamically
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten, fused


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
    scale, shift = checked_parameters(y_scale, y_zero, a.dtype)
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
