"""Quantization, in which an integer stands for `(integer - zero_point) * scale`, and Pack."""

import numpy as np

from opkit.core.conditions import known, require, wrap_axis
from opkit.core.dtypes import FLOATS, DType, float32, float64, int32, int64, uint8, widened
from opkit.core.errors import DTypeError, InvalidValueError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.graph.ir.fake_tensor import tensor_of
from opkit.graph.onnx.ops.common import Ints, is_meta_or_empty, padded, scalar, zeros
from opkit.graph.onnx.ops.conv import conv, with_bias
from opkit.graph.onnx.schemas import dtype_of
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten


def _is_single(parameter: Tensor) -> bool:
    return parameter.ndim == 0 or (parameter.ndim == 1 and known(parameter.shape[0] == 1))


def _broadcastable(parameter: Tensor, x: Tensor, axis: int, block: int, name: str) -> Tensor:
    """A scale or a zero point, in a shape that broadcasts to that of `x`."""
    if block < 0:
        raise InvalidValueError(f"'block_size' cannot be negative, found {block}.")
    if _is_single(parameter) and not (block and parameter.ndim == x.ndim):
        return parameter.reshape([])
    problem = f"{name!r} {parameter.shape} does not fit axis {axis} of {x.shape}."
    require(x.ndim > 0 and parameter.ndim == (x.ndim if block else 1), problem)
    axis = wrap_axis(axis, x.ndim, "axis")
    if not block:
        require((parameter.shape[0] == x.shape[axis]) | (parameter.shape[0] == 1), problem)
        return parameter.reshape(parameter.shape[0], *[1] * (x.ndim - axis - 1))
    for place, (found, length) in enumerate(zip(parameter.shape, x.shape, strict=True)):
        require(found == ((length + block - 1) // block if place == axis else length), problem)
    return aten.index_select(parameter, axis, aten.arange(x.shape[axis], device=x.device) // block)


def _saturated(scaled: Tensor, zero_point: Tensor | int, dtype: DType) -> Tensor:
    """Round, halves to even, and shift into the range of `dtype`. NaN becomes its lowest value."""
    limits = np.iinfo(dtype)
    shifted = aten.round(scaled.to(widened(scaled.dtype))) + zero_point
    shifted = aten.masked_fill(shifted, aten.isnan(shifted), limits.min)
    return aten.clamp(shifted, limits.min, limits.max).to(dtype)


@operator("QuantizeLinear", since=10)
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    given = uint8 if zero_point is None else zero_point.dtype
    dtype = dtype_of(output_dtype, "output_dtype") if output_dtype else given
    if dtype.kind not in "iu" or (zero_point is not None and dtype != given):
        raise DTypeError(f"'output_dtype' must be the zero point's {given}, found {dtype}.")
    working = dtype_of(precision, "precision") if precision else scale.dtype
    working = working if working in FLOATS else float32
    divisor = _broadcastable(scale, x, axis, block_size, "y_scale")
    shift = (
        0 if zero_point is None else _broadcastable(zero_point, x, axis, block_size, "y_zero_point")
    )
    if is_meta_or_empty(x.shape, x):
        return zeros(x.shape, x, dtype)
    return _saturated(x.to(working) / divisor.to(working), shift, dtype)


@operator("DequantizeLinear", since=10)
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = dtype_of(output_dtype, "output_dtype") if output_dtype else scale.dtype
    factor = _broadcastable(scale, x, axis, block_size, "x_scale")
    shift = (
        0 if zero_point is None else _broadcastable(zero_point, x, axis, block_size, "x_zero_point")
    )
    if is_meta_or_empty(x.shape, x):
        return zeros(x.shape, x, dtype)
    return ((x.to(int32) - shift).to(float32) * factor.to(float32)).to(dtype)


@operator("DynamicQuantizeLinear", since=11)
def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    values = padded(x.reshape([x.descriptor.numel]), [(0, 1)])  # the range always holds 0
    low, high = aten.amin(values, [0]), aten.amax(values, [0])
    scale = aten.masked_fill((high - low) / 255, high == low, 1)
    zero_point = _saturated(-low / scale, 0, uint8)
    return _saturated(x / scale, zero_point, uint8), scale, zero_point


def _matrix_parameter(parameter: Tensor, x: Tensor, axis: int, name: str) -> Tensor:
    """One value, or one for each row (`axis` -2) or column (-1), perhaps for each matrix."""
    if parameter.ndim < 2:
        return _broadcastable(parameter, x, axis, 0, name)
    problem = f"{name!r} {parameter.shape} does not fit {x.shape}."
    require(parameter.ndim <= x.ndim, problem)
    for place in range(-parameter.ndim, 0):
        length = 1 if place == -3 - axis else x.shape[place]
        require((parameter.shape[place] == length) | (parameter.shape[place] == 1), problem)
    return parameter


@operator("MatMulInteger", since=10)
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    # float64 holds every such sum exactly, and BLAS has no integers.
    a, b = a.to(float64), b.to(float64)
    a = a if a_zero_point is None else a - _matrix_parameter(a_zero_point, a, -2, "a_zero_point")
    b = b if b_zero_point is None else b - _matrix_parameter(b_zero_point, b, -1, "b_zero_point")
    return aten.matmul(a, b).to(int64).to(int32)


@operator("QLinearMatMul", since=10)
def quantized_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
) -> Tensor:
    sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    rows, columns = (
        _matrix_parameter(a_scale, a, -2, "a_scale"),
        _matrix_parameter(b_scale, b, -1, "b_scale"),
    )
    if min(a.ndim, b.ndim) == 1 and max(rows.ndim, columns.ndim) > (b.ndim > 1):
        raise UnsupportedError("with a vector, opkit needs one scale, or one for each column.")
    factor = rows.to(float32) * columns.to(float32)
    factor = factor / _matrix_parameter(y_scale, sums, -2, "y_scale").to(float32)
    shift = _matrix_parameter(y_zero_point, sums, -2, "y_zero_point")
    return _saturated(sums.to(float32) * factor, shift, y_zero_point.dtype)


@operator("ConvInteger", since=10)
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None = None,
    w_zero_point: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    x, w = x.to(float64), w.to(float64)
    x = x if x_zero_point is None else x - scalar(x_zero_point, "x_zero_point")
    w = w if w_zero_point is None else w - _broadcastable(w_zero_point, w, 0, 0, "w_zero_point")
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "strides": strides}
    return conv(x, w, None, auto_pad=auto_pad, group=group, pads=pads, **window).to(int64).to(int32)


@operator("QLinearConv", since=10)
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "strides": strides}
    sums = conv_integer(
        x, w, x_zero_point, w_zero_point, auto_pad=auto_pad, group=group, pads=pads, **window
    )
    sums = with_bias(sums, bias)
    factor = scalar(x_scale, "x_scale") * _broadcastable(w_scale, sums, 1, 0, "w_scale")
    scaled = sums.to(float32) * (factor / scalar(y_scale, "y_scale"))
    return _saturated(scaled, scalar(y_zero_point, "y_zero_point"), y_zero_point.dtype)


def _base_and_count(bits: int, radix: int, group_size: int) -> tuple[int, int]:
    """The base of Pack's codes and how many make one number, from `bits` or from `radix`."""
    if 1 <= bits <= 8 and not radix and not group_size:
        return 2**bits, 1
    if not bits and 2 <= radix <= 256 and 1 <= group_size < 63 and radix**group_size < 2**63:
        return radix, group_size
    raise InvalidValueError(
        "give 'bits' from 1 to 8, or else 'radix' from 2 to 256 and a positive 'group_size', "
        "with radix ** group_size below 2 ** 63."
    )


def _as_numbers(digits: Tensor, base: int, count: int) -> Tensor:
    """Every `count` digits on the last axis make a number, the least significant first."""
    *rows, length = digits.shape
    numbers = (length + count - 1) // count
    whole = padded(digits, [(0, numbers * count - length)])
    powers = tensor_of([base**place for place in range(count)], (count,), int64, digits.device)
    return aten.sum(aten.reshape(whole, [*rows, numbers, count]) * powers, [-1])


@operator("Pack", since=29)
def pack(
    x: Tensor,
    *,
    axis: int = -1,
    bits: int = 0,
    group_size: int = 0,
    output_type: int = 2,
    radix: int = 0,
) -> Tensor:
    """ONNX's body computes in uint32 even for bytes, and opkit has no such dtype."""
    if dtype_of(output_type, "output_type") != uint8:
        raise DTypeError(f"'output_type' must be uint8, found {dtype_of(output_type)}.")
    require(x.ndim > 0, "'X' needs an axis, found a scalar.")
    axis, (base, count) = wrap_axis(axis, x.ndim, "axis"), _base_and_count(bits, radix, group_size)
    numbers = _as_numbers(aten.transpose(x, axis, -1).to(int64), base, count)
    width = (base**count - 1).bit_length()
    stream = (aten.unsqueeze(numbers, -1) >> aten.arange(width, device=x.device)) & 1
    stream = aten.reshape(stream, [*numbers.shape[:-1], numbers.shape[-1] * width])
    return aten.transpose(_as_numbers(stream, 2, 8), axis, -1).to(uint8)
