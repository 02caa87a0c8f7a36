"""Pooling along one axis, as pooling of an image with one row."""

from opkit.core.conditions import require
from opkit.core.dtypes import FLOATS
from opkit.core.tensor import Tensor
from opkit.kernels import composite
from opkit.kernels.aten import function_only, library
from opkit.kernels.aten.conv.windows import require_count
from opkit.kernels.patterns.dtype_rules import require_dtype
from opkit.kernels.typed import aten

_WINDOW = "Tensor self, int[1] kernel_size, int[1] stride=[], int[1] padding=[0]"
_MAX = f"{_WINDOW}, int[1] dilation=[1], bool ceil_mode=False"


def _image(self: Tensor) -> Tensor:
    require(self.ndim in (2, 3), f"'self' must be C, W or N, C, W; found {self.shape}.")
    return aten.unsqueeze(self, -2)


def _pair(of_rows: int, values: list[int], name: str) -> list[int]:
    return [of_rows, *require_count(values, 1, name)]


def _window(kernel_size: list[int], stride: list[int], padding: list[int]) -> list[list[int]]:
    return [
        _pair(1, kernel_size, "kernel_size"),
        _pair(1, stride or kernel_size, "stride"),
        _pair(0, padding, "padding"),
    ]


@composite(library, f"max_pool1d({_MAX}) -> Tensor", out=None)
def max_pool1d(
    self: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> Tensor:
    require_dtype(FLOATS, self=self)
    options = *_window(kernel_size, stride, padding), _pair(1, dilation, "dilation"), ceil_mode
    return aten.squeeze(aten.max_pool2d(_image(self), *options), -2)


@composite(library, f"max_pool1d_with_indices({_MAX}) -> (Tensor, Tensor)", out=None)
def max_pool1d_with_indices(
    self: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> tuple[Tensor, Tensor]:
    options = *_window(kernel_size, stride, padding), _pair(1, dilation, "dilation"), ceil_mode
    values, indices = aten.max_pool2d_with_indices(_image(self), *options)
    return aten.squeeze(values, -2), aten.squeeze(indices, -2)


@composite(
    library, f"avg_pool1d({_WINDOW}, bool ceil_mode=False, bool count_include_pad=True) -> Tensor"
)
def avg_pool1d(
    self: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
) -> Tensor:
    options = *_window(kernel_size, stride, padding), ceil_mode, count_include_pad
    return aten.squeeze(aten.avg_pool2d(_image(self), *options), -2)


@composite(library, "adaptive_avg_pool1d(Tensor self, int[1] output_size) -> Tensor")
def adaptive_avg_pool1d(self: Tensor, output_size: list[int]) -> Tensor:
    size = _pair(1, output_size, "output_size")
    return aten.squeeze(aten.adaptive_avg_pool2d(_image(self), size), -2)


function_only("adaptive_avg_pool1d avg_pool1d max_pool1d max_pool1d_with_indices")
