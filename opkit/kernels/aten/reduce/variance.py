"""`var`, `std` and their `_mean` forms, and the statistics that the normalization kernels use."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opkit.backends.launch import Buffer, Schedule
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.dims import Shape
from opkit.core.dtypes import FLOATS, Array, float64
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import composite, general, same
from opkit.kernels.aten import ConcreteDescriptor, function_only, library
from opkit.kernels.aten.reduce import cpu
from opkit.kernels.aten.reduce.reductions import mean_gradient, reduced_count, sum_gradient, total
from opkit.kernels.cuda.reduce import reduce
from opkit.kernels.numbers import number_array
from opkit.kernels.patterns.dtype_rules import require_dtype
from opkit.kernels.patterns.reduction import reduced_axes, reduced_shape
from opkit.kernels.typed import aten


class Moments(NamedTuple):
    """The statistics are float64, and keep the reduced axes.

    `variance` and `centred` are those of the input times `scale`, which is 1 unless it is huge.
    """

    mean: Array
    variance: Array  # of the population: divided by `size`
    centred: Array  # a new array: the input less its mean
    size: int
    scale: Array | float = 1.0

    def corrected(self, correction: Array | float) -> Array:
        """The variance when divided by `size - correction`; a sample's has a correction of 1."""
        factor = self.size / np.fmax(self.size - np.float64(correction), 0)
        variance: Array = self.variance * factor / self.scale / self.scale
        return variance

    def rstd(self, eps: float) -> Array:
        """The reciprocal standard deviation, by which `centred` gets a variance of 1."""
        return 1 / np.sqrt(self.variance + eps * self.scale * self.scale)


def moments(array: Array, axes: tuple[int, ...]) -> Moments:
    """The mean and variance over `axes`. If squares overflow, it retries on a scaled input."""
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

    def average(values: Array) -> Array:
        return total(values, axes) / size

    mean = average(array)
    rounded = mean.astype(array.dtype)
    centred = array - rounded
    variance = average(centred * centred)
    # When the mean is far from 0, its rounding error is not small compared with the standard
    # deviation. One more pass measures that error.
    if (is_far := 16 * variance < mean * mean).any():
        rest = np.where(is_far, average(centred), 0)
        centred -= rest.astype(array.dtype)
        mean, variance = np.where(is_far, rounded + rest, mean), average(centred * centred)
    return Moments(mean, variance, centred, size)


def _shape(self: TensorDescriptor, dim: list[int] | None, keepdim: bool) -> Shape:
    return reduced_shape(self.lens, reduced_axes(dim, len(self.lens)), keepdim)


def _variance_gradient(
    grad: Tensor, self: Tensor, dim: list[int] | None, correction: float | None
) -> Tensor:
    # The count is a tensor, since a symbolic int cannot have a fractional correction subtracted.
    count = aten.full([], reduced_count(self.shape, dim), dtype=float64, device=grad.device)
    degrees_of_freedom = aten.relu(count - (1 if correction is None else correction))
    centred = self - aten.mean(self, dim, True)
    return sum_gradient(grad, self.shape, dim) * centred * (2 / degrees_of_freedom)


def _var_mean_gradient(
    grad: Sequence[Tensor | None], self: Tensor, dim: list[int] | None, correction: float | None
) -> Tensor:
    of_variance, of_mean = grad
    if of_variance is None:
        assert of_mean is not None  # a formula is called only if some result has a gradient
        return mean_gradient(of_mean, self.shape, dim)
    found = _variance_gradient(of_variance, self, dim, correction)
    return found if of_mean is None else found + mean_gradient(of_mean, self.shape, dim)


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
    grad={"self": _var_mean_gradient},
    cuda=_specialize,
    optimized=_specialize,
    tags=[Tag.reduction],
)
def var_mean(
    self: Array, dim: list[int] | None, correction: float | None, result: ConcreteDescriptor
) -> tuple[Array, Array]:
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


def _statistics(
    name: str,
    self: Tensor,
    dim: list[int] | None = None,
    correction: float | None = None,
    unbiased: bool = True,
    keepdim: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Any overload of the four, written over `var.correction` and `var_mean.correction`."""
    options = {
        "correction": int(unbiased) if correction is None else correction,
        "keepdim": keepdim,
    }
    if name.startswith("var"):
        return (aten.var if name == "var" else aten.var_mean)(self, dim, **options)
    require_dtype(FLOATS, self=self)
    # A variance overflows its dtype long before its root does.
    variance, mean = aten.var_mean(self.to(float64), dim, **options)
    is_flat = variance == 0  # the root has no slope there, and PyTorch takes 0
    root = aten.where(is_flat, 0, aten.sqrt(aten.where(is_flat, 1, variance))).to(self.dtype)
    return root if name == "std" else (root, mean.to(self.dtype))


_ONE, _BOTH = "Tensor", "(Tensor, Tensor)"
_ALONG = "Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False"
_WHOLE = "Tensor self, bool unbiased=True"
for _name, _overload, _returns, _out in (
    ("std", f".correction({_ARGUMENTS})", _ONE, "correction_out"),
    ("std", f".dim({_ALONG})", _ONE, "out"),
    ("std", f"({_WHOLE})", _ONE, None),
    ("std_mean", f".correction({_ARGUMENTS})", _BOTH, "correction_out"),
    ("std_mean", f".dim({_ALONG})", _BOTH, None),
    ("std_mean", f"({_WHOLE})", _BOTH, None),
    ("var", f"({_WHOLE})", _ONE, None),
    ("var_mean", f".dim({_ALONG})", _BOTH, None),
    ("var_mean", f"({_WHOLE})", _BOTH, None),
):
    composite(
        library,
        f"{_name}{_overload} -> {_returns}",
        out=_out,
        out_dtype="castable" if _returns == _ONE else "exact",
    )(partial(_statistics, _name))


function_only("std_mean var_mean")
