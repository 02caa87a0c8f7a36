"""Quantization, in which an integer stands for `(integer - zero_point) * scale`, and Pack."""

from ml_dtypes import iinfo

from opkit.core.conditions import broadcast, known, require, require_equal, wrap_axis
from opkit.core.devices import CPU, META
from opkit.core.dims import Dim, product
from opkit.core.dtypes import FLOATS, DType, float32, float64, int32, int64, uint8
from opkit.core.errors import DTypeError, InvalidValueError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.graph.ir.fake_tensor import tensor_of
from opkit.graph.onnx.narrow_types import NARROW, held_in
from opkit.graph.onnx.ops.common import Ints, is_meta_or_empty, padded, scalar, zeros
from opkit.graph.onnx.ops.conv import conv, conv_axes, with_bias
from opkit.graph.onnx.ops.sliding_window import WindowAxis, unfolded
from opkit.graph.onnx.schemas import dtype_of
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten, fused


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


def _zero_point(
    given: Tensor | None, x: Tensor, axis: int, block: int, name: str, dtype: DType
) -> Tensor:
    return zeros([], x, dtype) if given is None else _broadcastable(given, x, axis, block, name)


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
    if (narrow := NARROW.get(output_dtype)) is not None:
        dtype = held_in(narrow)
    else:
        dtype = dtype_of(output_dtype, "output_dtype") if output_dtype else given
    if dtype.kind not in "iu" or (zero_point is not None and dtype != given):
        raise DTypeError(f"'output_dtype' must be the zero point's {given}, found {dtype}.")
    working = dtype_of(precision, "precision") if precision else scale.dtype
    working = working if working in FLOATS else float32
    divisor = _broadcastable(scale, x, axis, block_size, "y_scale")
    shift = _zero_point(zero_point, x, axis, block_size, "y_zero_point", dtype)
    if is_meta_or_empty(x.shape, x):
        return zeros(x.shape, x, dtype)
    y = fused.saturate(x.to(working) / divisor.to(working), shift)
    return y if narrow is None else aten.clamp(y, iinfo(narrow).min, iinfo(narrow).max)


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
    shift = _zero_point(zero_point, x, axis, block_size, "x_zero_point", x.dtype)
    if is_meta_or_empty(x.shape, x):
        return zeros(x.shape, x, dtype)
    if x.dtype == int32:  # float32 would round it before the subtraction
        return ((x - shift).to(float32) * factor.to(float32)).to(dtype)
    return fused.dequantize(x, factor.to(float32), shift).to(dtype)


@operator("DynamicQuantizeLinear", since=11)
def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    values = x
    if is_meta_or_empty(x.shape, x):  # aten finds no extremes among no elements
        values = padded(x.reshape([x.descriptor.numel]), [(0, 1)])
    # The range always holds 0.
    low, high = aten.clamp(aten.amin(values), None, 0), aten.clamp(aten.amax(values), 0)
    scale = aten.masked_fill((high - low) / 255, high == low, 1)
    zero_point = fused.saturate(-low / scale, zeros([], x, uint8))
    return fused.saturate(x / scale, zero_point), scale, zero_point


def matrix_parameter(parameter: Tensor, x: Tensor, axis: int, name: str) -> Tensor:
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
    require(a.ndim > 0 and b.ndim > 0, f"'A' {a.shape} and 'B' {b.shape} both need an axis.")
    of_a = None if a_zero_point is None else matrix_parameter(a_zero_point, a, -2, "a_zero_point")
    of_b = None if b_zero_point is None else matrix_parameter(b_zero_point, b, -1, "b_zero_point")
    if b.ndim == 1:
        require(of_b is None or of_b.ndim == 0, f"a vector 'B' {b.shape} has one zero point.")
        return aten.squeeze(_product(a, of_a, aten.unsqueeze(b, 1), of_b), -1)
    if a.ndim == 1 and b.ndim > 2:
        return aten.squeeze(_product(aten.unsqueeze(a, 0), of_a, b, of_b), -2)
    return _product(a, of_a, b, of_b)


def _product(a: Tensor, of_a: Tensor | None, b: Tensor, of_b: Tensor | None) -> Tensor:
    """`(a - of_a) @ (b - of_b)` in int32, where `b` is a matrix, or both have batch axes."""
    require_equal(a.shape[-1], b.shape[-2], f"the inner lengths of 'A' {a.shape} and 'B' {b.shape}")
    if a.storage.device not in (CPU, META):  # float64 holds every such sum exactly
        return (
            aten.matmul(_centred(a, of_a, float64), _centred(b, of_b, float64)).to(int64).to(int32)
        )
    columns = b.shape[-1]
    if b.ndim == 2:  # one tall product
        if of_a is not None and of_a.ndim:
            of_a = aten.reshape(aten.expand(of_a, [*a.shape[:-1], 1]), [product(a.shape[:-1]), 1])
        tall = aten.reshape(a, [product(a.shape[:-1]), a.shape[-1]])
        sums = fused.linear_integers(tall, of_a, fused.pack_integers(b, of_b), columns)
        return aten.view(sums, [*a.shape[:-1], columns])
    batch, rows = broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2]

    def stacked(x: Tensor | None, *size: Dim) -> Tensor | None:
        if x is None or x.ndim == 0:
            return x
        return aten.reshape(aten.expand(x, [*batch, *size]), [product(batch), *size])

    packed = fused.pack_integers(stacked(b, *b.shape[-2:]), stacked(of_b, 1, columns))
    sums = fused.linear_integers(stacked(a, *a.shape[-2:]), stacked(of_a, rows, 1), packed, columns)
    return aten.view(sums, [*batch, rows, columns])


def _centred(x: Tensor, zero_point: Tensor | None, dtype: DType) -> Tensor:
    return x.to(dtype) if zero_point is None else x.to(dtype) - zero_point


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
        matrix_parameter(a_scale, a, -2, "a_scale"),
        matrix_parameter(b_scale, b, -1, "b_scale"),
    )
    if min(a.ndim, b.ndim) == 1 and max(rows.ndim, columns.ndim) > (b.ndim > 1):
        raise UnsupportedError("with a vector, opkit needs one scale, or one for each column.")
    factor = rows.to(float32) * columns.to(float32)
    factor = factor / matrix_parameter(y_scale, sums, -2, "y_scale").to(float32)
    shift = matrix_parameter(y_zero_point, sums, -2, "y_zero_point")
    return fused.saturate(sums.to(float32) * factor, shift)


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
    of_x = None if x_zero_point is None else scalar(x_zero_point, "x_zero_point")
    of_w = None if w_zero_point is None else _broadcastable(w_zero_point, w, 0, 0, "w_zero_point")
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "strides": strides}
    taps = product(w.shape[1:])
    # A depthwise filter would fill one lane of the integer product. float32 holds its short sum.
    is_short = group > 1 and known(taps * 255 * 255 <= 2**24) and w.shape[1:2] == (1,)
    if is_short or x.storage.device is not CPU or 0 in (*x.shape, *w.shape):
        exact = float32 if is_short else float64
        x, w = _centred(x, of_x, exact), _centred(w, of_w, exact)
        sums = conv(x, w, None, auto_pad=auto_pad, group=group, pads=pads, **window)
        return sums.to(int32) if is_short else sums.to(int64).to(int32)
    axes = conv_axes(x, w, auto_pad, kernel_shape, pads, strides, dilations)
    return _convolved(x, of_x, w, of_w, axes, group)


def _convolved(
    x: Tensor,
    of_x: Tensor | None,
    w: Tensor,
    of_w: Tensor | None,
    axes: list[WindowAxis],
    group: int,
) -> Tensor:
    """The integer product of each group's windows and filters. Channels go last, for speed."""
    if group < 1:
        raise InvalidValueError(f"'group' must be 1 or more, found {group}.")
    filters, channels = w.shape[:2]
    require_equal(
        x.shape[1], channels * group, f"the channels of 'X' and 'W' {w.shape} in {group} groups"
    )
    require(filters % group == 0, f"the {filters} filters do not divide into {group} groups.")
    rank, taps, counts = len(axes), product(w.shape[1:]), [a.room // a.stride + 1 for a in axes]
    found = aten.permute(x, [0, *range(2, rank + 2), 1])
    if not all(known(axis.before == 0) and known(axis.after == 0) for axis in axes):
        # The border stands for 0, so it holds the zero point. Bytes wrap around, there and back.
        widths = [*((axis.before, axis.after) for axis in axes), (0, 0)]
        found = padded(found, widths) if of_x is None else padded(found - of_x, widths) + of_x
    found = found.contiguous()
    for place, axis in enumerate(axes, 1):
        require(axis.room >= 0, f"a window of {axis.span} does not fit an axis of {axis.length}.")
        found = unfolded(found, axis, place)
    images, sizes = (x.shape[0], *counts), w.shape[2:]
    found = aten.view(found, [*images, group, channels, *sizes])
    order = rank + 1, *range(rank + 1), *range(rank + 3, 2 * rank + 3), rank + 2
    windows = aten.reshape(aten.permute(found, order), [group, product(images), taps])
    columns = aten.reshape(aten.permute(w, [0, *range(2, rank + 2), 1]), [group, -1, taps])
    of_w = of_w if of_w is None or of_w.ndim == 0 else aten.reshape(of_w, [group, 1, -1])
    sums = _product(windows, of_x, aten.transpose(columns, 1, 2), of_w)
    sums = aten.reshape(aten.transpose(sums, 0, 1), [*images, filters])
    return aten.permute(sums, [0, rank + 1, *range(1, rank + 1)])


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
    return fused.saturate(scaled, scalar(y_zero_point, "y_zero_point"))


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
