"""Operators that spread each input element over a window of a larger image."""

from typing import Any

from opkit.core.conditions import require
from opkit.core.dims import Dim, maximum
from opkit.core.tensor import Tensor
from opkit.graph.onnx_dialect.table import aten, operator
from opkit.graph.onnx_dialect.windows import Ints, _axes, _column, _option, _padded


@operator("ConvTranspose")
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
) -> Any:
    axes = _axes(x, weight.shape[2:], "NOTSET", pads, strides, dilations)
    extras = _option(output_padding, len(axes), "output_padding", 0)
    widths: list[tuple[Dim, Dim]] = []
    for place, (axis, extra) in enumerate(zip(axes, extras, strict=True)):
        full = (axis.length - 1) * axis.stride + axis.span
        before, length = axis.before, full + extra - axis.before - axis.after
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[place - len(axes)] if output_shape else axis.length * axis.stride
            total = maximum(full + extra - wanted, 0)
            before = (total + (auto_pad != "SAME_UPPER")) // 2
            length = wanted if output_shape else full + extra - total
        require(length > 0, f"the padding leaves an output of length {length}.")
        widths.append((-before, length + before - full))
    steps, gaps = _column(axes, "stride"), _column(axes, "dilation")
    y = _padded(aten.convolution(x, weight, None, steps, [0], gaps, True, [0], group), widths)
    return y if bias is None else y + aten.reshape(bias, [y.shape[1], *[1] * len(axes)])
