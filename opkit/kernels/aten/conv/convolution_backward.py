"""The three gradients of a convolution, as one operator. `output_mask` says which are wanted."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from opkit.backends.iterator import Ints
from opkit.core.conditions import known
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import FLOATS, Array
from opkit.core.tensor import Tensor
from opkit.kernels import general, same
from opkit.kernels.aten import library
from opkit.kernels.aten.conv.convolution import OPTIONS, batches, convolve, output_shape
from opkit.kernels.aten.conv.windows import Slide, im2col, require_count, require_shape, slides
from opkit.kernels.patterns.ordering import image_order
from opkit.kernels.typed import aten


def _shapes(
    grad_output: TensorDescriptor,
    input: TensorDescriptor,
    weight: TensorDescriptor,
    stride: list[Dim],
    padding: list[Dim],
    dilation: list[Dim],
    transposed: bool,
    output_padding: list[Dim],
    groups: Dim,
    output_mask: list[bool],
) -> list[Shape | None]:
    options = stride, padding, dilation, transposed, output_padding, groups
    require_shape(grad_output, output_shape(input, weight, None, *options), "grad_output")
    channels = weight.lens[1] * groups if transposed else weight.lens[0]
    shapes = input.lens, weight.lens, (channels,)
    wanted = zip(shapes, require_count(output_mask, 3, "output_mask"), strict=True)
    return [shape if is_wanted else None for shape, is_wanted in wanted]


def _weight_gradient(
    images: Array, outputs: Array, along: list[Slide[int]], groups: int, lens: Ints
) -> Array:
    """A weight multiplies one element of every window, so its gradient sums over the windows."""
    total = np.zeros(lens, images.dtype)
    if images.size and outputs.size:
        for part in batches(images, outputs, total, groups):
            rows = outputs[part].reshape(len(outputs[part]), groups, lens[0] // groups, -1)
            columns = im2col(images[part], along, outputs.shape[2:])
            columns = columns.reshape(len(rows), groups, -1, rows.shape[3])
            total += (rows @ columns.mT).sum(0).reshape(lens)
    return total


def _second_order(
    place: int,
    grad: Sequence[Tensor | None],
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    stride: list[Dim],
    padding: list[Dim],
    dilation: list[Dim],
    transposed: bool,
    output_padding: list[Dim],
    groups: Dim,
) -> Tensor | None:
    """The gradient for the argument at `place`. The operator is linear in each of the three."""
    options = stride, padding, dilation, transposed, output_padding, groups
    of_input, of_weight, of_bias = grad
    terms = []
    if place == 0:
        for x, w in ((of_input, weight), (input, of_weight)):
            if x is not None and w is not None:
                terms.append(aten.convolution(x, w, None, *options))
        if of_bias is not None and not known(input.shape[1] == 0):
            per_channel = aten.reshape(of_bias, [*of_bias.shape, *[1] * (input.ndim - 2)])
            terms.append(aten.expand(per_channel, grad_output.shape))
    else:
        x, w = (input, of_weight) if place == 1 else (of_input, weight)
        if x is not None and w is not None:
            mask = [place == 1, place == 2, False]
            found = aten.convolution_backward(grad_output, x, w, None, *options, mask)
            terms.append(found[place - 1])
    return sum(terms[1:], terms[0]) if terms else None


@general(
    library,
    "convolution_backward(Tensor grad_output, Tensor input, Tensor weight, SymInt[]? bias_sizes,"
    f" {OPTIONS}, bool[3] output_mask) -> (Tensor, Tensor, Tensor)",
    same(FLOATS),
    _shapes,
    order=lambda input, weight: image_order(input, weight),
    grad={
        name: partial(_second_order, place)
        for place, name in enumerate(("grad_output", "input", "weight"))
    },
)
def convolution_backward(
    grad_output: Array,
    input: Array,
    weight: Array,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    groups: int,
    output_mask: list[bool],
) -> list[Array | None]:
    along = slides(weight.shape[2:], stride, padding, dilation)
    found: list[Array | None] = [None] * 3
    if output_mask[0]:  # a convolution and the transposed one are each other's gradient
        found[0] = convolve(grad_output, weight, along, not transposed, groups, input.shape)
    if output_mask[1]:
        images, outputs = (grad_output, input) if transposed else (input, grad_output)
        found[1] = _weight_gradient(images, outputs, along, groups, weight.shape)
    if output_mask[2]:
        channels = weight.shape[1] * groups if transposed else len(weight)
        sums = grad_output.sum((0, *range(2, input.ndim)), np.float64)
        found[2] = sums if grad_output.size else np.zeros(channels)
    return found
