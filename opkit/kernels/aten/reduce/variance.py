"""Variance."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opkit.backends.launch import Buffer, Schedule
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.dims import Shape
from opkit.core.dtypes import FLOATS, Array, float64
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import general, same
from opkit.kernels.aten import aten, library
from opkit.kernels.aten.reduce import cpu
from opkit.kernels.aten.reduce.reductions import reduced_count, shared, spread, total
from opkit.kernels.cuda.reduce import reduce
from opkit.kernels.numbers import number_array
from opkit.kernels.patterns.reduction import reduced_axes, reduced_shape


class Moments(NamedTuple):
    """The statistics are float64, and keep the reduced axes.

    `variance` and `centred` are those of the input times `scale`, which is 1 unless it is huge.
    """

    mean: Array
    variance: Array  # of the population: divided by `size`
    centred: Array  # a new array: the input less its mean
    size: int
    scale: Array | float = 1.0

    def corrected(self, correction: Any) -> Any:
        """The variance when divided by `size - correction`; a sample's has a correction of 1."""
        factor = self.size / np.fmax(self.size - np.float64(correction), 0)
        return self.variance * factor / self.scale / self.scale

    def rstd(self, eps: float) -> Array:
        """What brings `centred` to a variance of 1."""
        return 1 / np.sqrt(self.variance + eps * self.scale * self.scale)


def moments(array: Array, axes: tuple[int, ...]) -> Moments:
    """Where the squares overflow, it starts again with the values scaled down by a power of 2."""
    found = _in_two_passes(array, axes)
    if np.isfinite(found.variance).all():
        return found
    scale = np.where(
        np.isfinite(found.variance), 1, 2.0 ** (-526 if array.dtype == float64 else -72)
    )
    found = _in_two_passes(array * scale.astype(array.dtype), axes)
    return found._replace(mean=found.mean / scale, scale=scale)


def _in_two_passes(array: Array, axes: tuple[int, ...]) -> Moments:
    """The one-pass E[x²] - E[x]² loses every digit when the mean is large."""
    size = math.prod(array.shape[axis] for axis in axes)

    def average(values: Array) -> Any:
        return total(values, axes) / size

    mean = average(array)
    rounded = mean.astype(array.dtype)
    centred = array - rounded
    variance = average(centred * centred)
    # Far from 0, the mean's rounding error is not small beside the spread. One more pass finds it.
    if (is_far := 16 * variance < mean * mean).any():
        rest = np.where(is_far, average(centred), 0)
        centred -= rest.astype(array.dtype)
        mean, variance = np.where(is_far, rounded + rest, mean), average(centred * centred)
    return Moments(mean, variance, centred, size)


def _shape(self: TensorDescriptor, dim: list[int] | None, keepdim: bool) -> Shape:
    return reduced_shape(self.lens, reduced_axes(dim, len(self.lens)), keepdim)


def _variance_gradient(grad: Tensor, self: Tensor, dim: list[int] | None, correction: Any) -> Any:
    # As a tensor, since a symbolic count cannot lose a fraction.
    count = aten.full([], reduced_count(self.shape, dim), dtype=float64, device=grad.device)
    freedom = aten.relu(count - (1 if correction is None else correction))
    centred = self - aten.mean(self, dim, True)
    return spread(grad, self.shape, dim) * centred * (2 / freedom)


def _both_gradients(grad: Any, self: Tensor, dim: list[int] | None, correction: Any) -> Any:
    of_variance, of_mean = grad
    if of_variance is None:
        return shared(of_mean, self.shape, dim)
    found = _variance_gradient(of_variance, self, dim, correction)
    return found if of_mean is None else found + shared(of_mean, self.shape, dim)


def _specialize(
    schedule: Schedule,
    self: Buffer,
    dim: list[int] | None,
    out: Buffer | tuple[Buffer, Buffer],
    correction: float | None = None,
    unbiased: bool = True,
) -> None:
    outs, axes = [out] if isinstance(out, Buffer) else out, reduced_axes(dim, self.ndim)
    option = int(unbiased) if correction is None else number_array(correction).item()
    if schedule.device is CPU:
        cpu.variance(schedule, self, axes, option, *outs)
    else:
        file = Path(__file__).with_suffix(".cu")
        reduce(schedule, file, "Variance", self, axes, outs, self.dtype, option)


_ARGUMENTS = "Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool keepdim=False"


@general(
    library,
    f"var_mean.correction({_ARGUMENTS}) -> (Tensor, Tensor)",
    same(FLOATS),
    lambda self, dim, keepdim: [_shape(self, dim, keepdim)] * 2,
    out="correction_out",
    grad={"self": _both_gradients},
    cuda=_specialize,
    optimized=_specialize,
    tags=[Tag.reduction],
)
def var_mean(self: Array, dim: list[int] | None, correction: Any, result: Any) -> tuple[Any, Any]:
    found = moments(self.astype(float64, copy=False), reduced_axes(dim, self.ndim))
    variance = found.corrected(1 if correction is None else number_array(correction))
    return variance.reshape(result.lens), found.mean.reshape(result.lens)


general(
    library,
    f"var.correction({_ARGUMENTS}) -> Tensor",
    same(FLOATS),
    _shape,
    out="correction_out",
    out_dtype="castable",
    grad={"self": _variance_gradient},
    cuda=_specialize,
    optimized=_specialize,
    tags=[Tag.reduction],
)(lambda self, dim, correction, result: var_mean(self, dim, correction, result)[0])

general(
    library,
    "var.dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False) -> Tensor",
    same(FLOATS),
    _shape,
    out_dtype="castable",
    grad={
        "self": lambda grad, self, dim, unbiased: _variance_gradient(grad, self, dim, int(unbiased))
    },
    cuda=_specialize,
    optimized=_specialize,
    tags=[Tag.reduction],
)(lambda self, dim, unbiased, result: var_mean(self, dim, unbiased, result)[0])
