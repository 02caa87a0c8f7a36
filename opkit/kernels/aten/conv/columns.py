"""`im2col` copies each window of an image into a column, and `col2im` adds the columns back.

They are PyTorch's `F.unfold` and `F.fold`, and each is the other's gradient.
"""

import numpy as np

from opkit.core.conditions import require, require_equal
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, product
from opkit.core.dtypes import FLOATS, Array, bool_
from opkit.core.tensor import Tensor
from opkit.kernels import general, same
from opkit.kernels.aten import ConcreteDescriptor, function_only, library
from opkit.kernels.aten.conv import windows
from opkit.kernels.aten.conv.windows import Slide, per_axis, require_count, window_count
from opkit.kernels.typed import aten

_WINDOW = "int[2] kernel_size, int[2] dilation, int[2] padding, int[2] stride"


def _slides(
    kernel_size: list[int], dilation: list[int], padding: list[int], stride: list[int]
) -> list[Slide[int]]:
    options = {"kernel_size": kernel_size, "dilation": dilation, "padding": padding}
    for name, values in (options | {"stride": stride}).items():
        require_count(values, 2, name)
    return windows.slides(per_axis(kernel_size, 2, "kernel_size", 1), stride, padding, dilation)


def _columns_shape(
    self: TensorDescriptor,
    kernel_size: list[int],
    dilation: list[int],
    padding: list[int],
    stride: list[int],
) -> Shape:
    along = _slides(kernel_size, dilation, padding, stride)
    windows.require_images(self, 2)
    *batch, channels, height, width = self.lens
    count = product(list(map(window_count, along, (height, width))))
    return (*batch, channels * kernel_size[0] * kernel_size[1], count)


def _image_gradient(
    grad: Tensor,
    self_shape: Shape,
    kernel_size: list[int],
    dilation: list[int],
    padding: list[int],
    stride: list[int],
) -> Tensor:
    return aten.col2im(grad, self_shape[-2:], kernel_size, dilation, padding, stride)


@general(
    library,
    f"im2col(Tensor self, {_WINDOW}) -> Tensor",
    same((bool_, *FLOATS)),
    _columns_shape,
    widens=False,
    grad={"self": _image_gradient},
)
def im2col(
    self: Array,
    kernel_size: list[int],
    dilation: list[int],
    padding: list[int],
    stride: list[int],
    result: ConcreteDescriptor,
) -> Array:
    along = _slides(kernel_size, dilation, padding, stride)
    counts = [int(count) for count in map(window_count, along, self.shape[-2:])]
    return windows.im2col(self, along, counts).reshape(result.lens)


def _image_shape(
    self: TensorDescriptor,
    output_size: list[Dim],
    kernel_size: list[int],
    dilation: list[int],
    padding: list[int],
    stride: list[int],
) -> Shape:
    along, taps = _slides(kernel_size, dilation, padding, stride), product([*kernel_size])
    require(len(self.lens) in (2, 3), f"'self' must have 2 or 3 axes, found shape {self.lens}.")
    *batch, rows, columns = self.lens
    require(
        (rows > 0) & (rows % taps == 0),
        f"the {rows} rows of 'self' must be a multiple of the {taps} elements of a window.",
    )
    for length in require_count(output_size, 2, "output_size"):
        require(length >= 0, f"'output_size' must not be negative, found {output_size}.")
    count = product(list(map(window_count, along, output_size)))
    require_equal(columns, count, f"the columns of 'self' and the windows in {output_size}")
    return (*batch, rows // taps, *output_size)


@general(
    library,
    f"col2im(Tensor self, SymInt[2] output_size, {_WINDOW}) -> Tensor",
    same((bool_, *FLOATS)),
    _image_shape,
    grad={
        "self": lambda grad, kernel_size, dilation, padding, stride: aten.im2col(
            grad, kernel_size, dilation, padding, stride
        )
    },
)
def col2im(
    self: Array,
    output_size: list[int],
    kernel_size: list[int],
    dilation: list[int],
    padding: list[int],
    stride: list[int],
    result: ConcreteDescriptor,
) -> Array:
    along = _slides(kernel_size, dilation, padding, stride)
    counts = [int(count) for count in map(window_count, along, output_size)]
    parts = np.reshape(self, (*result.lens[:-2], *kernel_size, *counts))
    return windows.col2im(parts, along, output_size)


function_only("col2im im2col")
