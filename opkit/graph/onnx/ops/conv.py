"""Conv, ConvTranspose and Col2Im."""

from opkit.core.conditions import known, require, require_equal
from opkit.core.dims import Dim, maximum, product
from opkit.core.errors import InvalidValueError, UnsupportedError
from opkit.core.shape_env import has_hints
from opkit.core.tensor import Tensor
from opkit.graph.onnx.ops.common import (
    Ints,
    is_meta_or_empty,
    padded,
    per_axis,
    rounded_once,
    shape_operand,
    upcast,
    zeros,
)
from opkit.graph.onnx.ops.sliding_window import WindowAxis, all_windows, window_axes
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten


def check_window(axes: list[WindowAxis], kernel_shape: Ints, weight: Tensor) -> None:
    for size, axis in zip(per_axis(kernel_shape, len(axes), "kernel_shape", 1), axes, strict=True):
        if kernel_shape:
            require_equal(size, axis.size, f"'kernel_shape' and the window of 'W' {weight.shape}")


def with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    require(bias.ndim == 1, f"'B' must have one axis, found shape {bias.shape}.")
    channels = require_equal(bias.shape[0], y.shape[1], "the length of 'B' and the output channels")
    return aten.add(y, aten.reshape(bias, [channels, *[1] * (y.ndim - 2)]))


def _convolved(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    axes: list[WindowAxis],
    padding: list[Dim],
    transposed: bool,
    group: int,
    output_padding: list[Dim] | None = None,
) -> Tensor:
    if len(axes) > 3:
        raise UnsupportedError(f"opkit convolves 1 to 3 axes, but 'X' has shape {x.shape}.")
    if group < 1:
        raise InvalidValueError(f"'group' must be 1 or more, found {group}.")
    strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    options = strides, padding, dilations, transposed, output_padding or [0], group
    if all(known(channels > 0) for channels in weight.shape[:2]):
        return aten.convolution(x, weight, bias, *options)
    # ONNX allows no channels at all, and aten does not, so each group gets a spare one.
    rest = [(0, 0)] * len(axes)
    x, weight = padded(x, [(0, group), *rest]), padded(weight, [(0, group), (0, 1), *rest])
    y = aten.convolution(x, weight, None, *options)
    return with_bias(padded(y, [(0, -group), *rest]), bias)


def _with_same_padding(axis: WindowAxis, auto_pad: str) -> WindowAxis:
    if isinstance(axis.length, int) or has_hints():
        return axis.with_same_padding(auto_pad, axis.span)
    return axis._replace(after=axis.span - 1)  # as many windows, with a simpler expression


def conv_axes(
    x: Tensor,
    weight: Tensor,
    auto_pad: str,
    kernel_shape: Ints,
    pads: Ints,
    strides: Ints,
    dilations: Ints,
) -> list[WindowAxis]:
    """The spatial axes of a convolution, with their padding."""
    axes = window_axes(x.shape, weight.shape[2:], auto_pad, pads, strides, dilations)
    check_window(axes, kernel_shape, weight)
    if auto_pad.startswith("SAME"):
        axes = [_with_same_padding(axis, auto_pad) for axis in axes]
    return axes


@operator("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    axes = conv_axes(x, weight, auto_pad, kernel_shape, pads, strides, dilations)
    padding = [axis.before for axis in axes]
    if not all(map(_aten_can_pad, axes)):
        x, padding = padded(x, [(axis.before, axis.after) for axis in axes]), [0]
    return _convolved(x, weight, bias, axes, padding, False, group)


def _aten_can_pad(axis: WindowAxis) -> bool:
    """aten pads both ends alike, and refuses an empty axis even if a window fits the padding."""
    has_input = known(2 * axis.before < axis.span) or known(axis.length > 0)
    return has_input and known(axis.before == axis.after) and known(axis.before >= 0)


@operator("ConvTranspose")
@rounded_once
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    axes = window_axes(x.shape, weight.shape[2:], auto_pad, pads, strides, dilations)
    check_window(axes, kernel_shape, weight)
    extras = per_axis(output_padding, len(axes), "output_padding", 0)
    if output_shape and len(output_shape) == x.ndim:  # old models name N and C too
        output_shape = output_shape[2:]
    wanted = per_axis(output_shape, len(axes), "output_shape", 1)
    spans = [
        _output_span(axis, extra, auto_pad, length if output_shape else None)
        for axis, extra, length in zip(axes, extras, wanted, strict=True)
    ]
    ends = list(map(_aten_padding, axes, spans))
    if all(known(axis.length > 0) for axis in axes) and all(ends):
        padding, extra = zip(*filter(None, ends), strict=True)
        y = _convolved(x, upcast(weight), None, axes, list(padding), True, group, list(extra))
        return with_bias(y, bias)
    # aten refuses an empty axis, and a zero at the end changes nothing that is kept.
    x = padded(x, [(0, int(not known(axis.length > 0))) for axis in axes])
    y = _convolved(x, upcast(weight), None, axes, [0], True, group)
    cuts = [(-start, start + n - full) for (start, n), full in zip(spans, y.shape[2:], strict=True)]
    return with_bias(padded(y, cuts), bias)


def _aten_padding(axis: WindowAxis, span: tuple[Dim, Dim]) -> tuple[Dim, Dim] | None:
    """The padding and the output padding with which aten gives just that span, if there are any."""
    start, length = span
    extra = length - ((axis.length - 1) * axis.stride + axis.span - 2 * start)
    fits = known(start >= 0) and known(extra >= 0) and known(extra < axis.stride)
    return (start, extra) if fits else None


def _output_span(
    axis: WindowAxis, extra: int, auto_pad: str, wanted: int | None
) -> tuple[Dim, Dim]:
    """The start and the length of ConvTranspose's output, within all that its windows cover."""
    if extra >= max(axis.stride, axis.dilation):
        raise InvalidValueError(
            f"'output_padding' must be less than the stride or the dilation, found {extra}."
        )
    full = (axis.length - 1) * axis.stride + axis.span + extra
    start, length = axis.before, full - axis.before - axis.after
    if wanted is not None or auto_pad.startswith("SAME"):
        total = maximum(full - (axis.length * axis.stride if wanted is None else wanted), 0)
        start = (total + (auto_pad != "SAME_UPPER")) // 2
        length = full - total if wanted is None else wanted
    require(length > 0, f"the padding leaves an output of length {length}.")
    problem = f"an axis of {axis.length} cannot spread to {length}."
    require(length <= full + max(axis.stride - 1 - extra, 0), problem)
    require((axis.length > 0) | ((extra == 0) & (length <= full)), problem)
    is_needed = isinstance(start, int) or has_hints()  # no shape depends on the start
    return start if is_needed else 0, length


@operator("Col2Im", since=18)
@rounded_once
def col2im(
    columns: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    require(columns.ndim == 3, f"'input' must have three axes, found shape {columns.shape}.")
    image = shape_operand(image_shape, "image_shape")
    block = shape_operand(block_shape, "block_shape")
    batch, rows, count = columns.shape
    axes, size = (
        window_axes((1, 1, *image), block, "NOTSET", pads, strides, dilations),
        product(block),
    )
    require(size > 0, f"'block_shape' {block} is empty.")
    require(rows % size == 0, f"axis 1 of 'input' {columns.shape} must hold blocks of {block}.")
    counts = [axis.room // axis.stride + 1 for axis in axes]
    require_equal(count, product(counts), f"the columns of 'input' and the blocks in {image}")
    shape = (batch, rows // size, *image)
    if is_meta_or_empty((*shape, count), columns):
        return zeros(shape, columns)
    # Unfolding an image of pixel indices tells which pixel each element of the columns is added to.
    pixels = int(product(image))
    numbers = aten.arange(pixels, device=columns.device).reshape(1, 1, *image)
    places = all_windows(numbers, axes, counts, pixels).reshape(count, size).t()
    parts = columns.reshape(batch, rows // size, size * count)
    spare = zeros((*shape[:2], pixels + 1), columns)  # the last takes what lands in the padding
    sums = aten.scatter_add(spare, 2, places.reshape(1, 1, -1).expand(parts.shape), parts)
    return aten.narrow(sums, 2, 0, pixels).reshape(shape)
