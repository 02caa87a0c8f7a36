"""Adaptive pooling: the caller gives the size of the result, and the windows follow from it."""

import numpy as np

from opkit.backends.launch import Buffer, Schedule
from opkit.core.conditions import known, require
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import FLOATS, Array
from opkit.core.tensor import Tensor
from opkit.kernels import composite, general, same
from opkit.kernels.aten import ConcreteDescriptor, function_only, library
from opkit.kernels.aten.conv.windows import require_count, require_shape
from opkit.kernels.aten.pooling import cpu
from opkit.kernels.aten.pooling.pooling import launch_pooling
from opkit.kernels.aten.resize.taps import Taps, resample, resample_backward, window_taps
from opkit.kernels.patterns.gradients import as_stored
from opkit.kernels.patterns.ordering import image_order
from opkit.kernels.typed import aten


def _average_taps(length: int, count: int) -> Taps:
    """Cut the axis into equal parts and round each outwards, so that neighbours may overlap."""
    cuts = np.arange(count) * length
    starts, ends = cuts // count, -(-(cuts + length) // count)
    taps = window_taps(starts, ends - starts)
    return taps._replace(weights=1 / (ends - starts)[taps.targets])


def _shape(self: TensorDescriptor, output_size: list[Dim]) -> Shape:
    require(len(self.lens) in (3, 4), f"'self' must be C, H, W or N, C, H, W; found {self.lens}.")
    for length in self.lens[-2:]:
        require(length > 0, f"'self' {self.lens} has an empty spatial axis.")
    for length in require_count(output_size, 2, "output_size"):
        require(length >= 0, f"'output_size' must not be negative, found {output_size}.")
    return (*self.lens[:-2], *output_size)


def _on_cuda(schedule: Schedule, self: Buffer, out: Buffer) -> None:
    launch_pooling(schedule, "adaptive_avg_pool", self, (out,), out.lens[-2:])


@general(
    library,
    "_adaptive_avg_pool2d(Tensor self, SymInt[2] output_size) -> Tensor",
    same(FLOATS),
    _shape,
    order=lambda self: image_order(self),
    grad=as_stored(self=lambda grad, self: aten._adaptive_avg_pool2d_backward(grad, self)),
    cuda=_on_cuda,
    optimized=cpu.adaptive_avg_pool,
)
def adaptive_avg_pool2d(self: Array, output_size: list[int]) -> Array:
    return resample(self, list(map(_average_taps, self.shape[-2:], output_size)), output_size)


def _backward_shape(grad_output: TensorDescriptor, self: TensorDescriptor) -> Shape:
    require_shape(grad_output, _shape(self, [1, 1, *grad_output.lens][-2:]), "grad_output")
    return self.lens


@general(
    library,
    "_adaptive_avg_pool2d_backward(Tensor grad_output, Tensor self) -> Tensor",
    same(FLOATS),
    _backward_shape,
    order=lambda self: image_order(self),
    grad={
        "grad_output": lambda grad, grad_output_shape: aten._adaptive_avg_pool2d(
            grad, grad_output_shape[-2:]
        ),
        "self": lambda: None,
    },
)
def adaptive_avg_pool2d_backward(grad_output: Array, result: ConcreteDescriptor) -> Array:
    taps = list(map(_average_taps, result.lens[-2:], grad_output.shape[-2:]))
    return resample_backward(grad_output, taps, result.lens)


@composite(library, "adaptive_avg_pool2d(Tensor self, SymInt[2] output_size) -> Tensor")
def pool_or_average(self: Tensor, output_size: list[Dim]) -> Tensor:
    """A result of one pixel is a plain mean, which has the faster kernels."""
    is_global = len(output_size) == 2 and all(known(length == 1) for length in output_size)
    if is_global and self.ndim in (3, 4):
        return aten.mean(self, [-2, -1], True)
    return aten._adaptive_avg_pool2d(self, output_size)


function_only("adaptive_avg_pool2d")
