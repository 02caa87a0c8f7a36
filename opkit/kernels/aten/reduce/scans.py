"""Scans: each result covers the elements up to its own place along an axis. And `diff`."""

from functools import partial

import numpy as np

from opkit.backends.launch import Buffer, Schedule
from opkit.core import dtypes
from opkit.core.conditions import require, require_same_shape, wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape, replaced
from opkit.core.dtypes import FLOATS, NUMBERS, Array, bool_, float64, int64
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.kernels import DtypeRule, composite, general, same
from opkit.kernels.aten import ConcreteDescriptor, library
from opkit.kernels.aten.reduce import cpu
from opkit.kernels.aten.reduce.min_max import VALUES_AND_INDICES, pair_out
from opkit.kernels.aten.reduce.reductions import accumulator
from opkit.kernels.aten.views.slice import require_an_axis
from opkit.kernels.patterns.gradients import wide, zeros
from opkit.kernels.patterns.reduction import reduced_axes
from opkit.kernels.typed import aten


def _scan_shape(self: TensorDescriptor, dim: int) -> Shape:
    wrap_axis(dim, len(self.lens))
    return self.lens


def _sums_from_the_end(grad: Tensor, dim: int) -> Tensor:
    return aten.flip(aten.cumsum(aten.flip(wide(grad), [dim]), dim), [dim])


def _cumsum_on_cpu(schedule: Schedule, self: Buffer, dim: int, out: Buffer) -> None:
    cpu.cumsum(schedule, self, reduced_axes(dim, self.ndim), out)


@general(
    library,
    "cumsum(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor",
    DtypeRule(NUMBERS, lifts_to=int64),
    _scan_shape,
    out_dtype="accumulator",
    in_place=True,
    widens=False,
    grad={"self": _sums_from_the_end},
    optimized=_cumsum_on_cpu,
)
def cumsum(self: Array, dim: int, result: ConcreteDescriptor) -> Array:
    array = np.atleast_1d(dtypes.cast(self, result.dtype))
    sums = np.cumsum(array, dim, dtype=accumulator(array))
    if self.ndim:
        sums += 0  # a sum starts from 0, which turns a leading -0.0 into 0.0
    return sums.reshape(self.shape)


def _cumprod_gradient(grad: Tensor, self: Tensor, dim: int) -> Tensor:
    """Each product that an element is in, divided by it. For a zero, they are made without it.

    After the second zero in a row, even the second derivatives are 0.
    """
    self = self.to(grad.dtype)
    is_zero = self == 0
    zeros_so_far = aten.cumsum(is_zero, dim)

    def products_of(factors: Tensor) -> Tensor:
        return _sums_from_the_end(grad * aten.cumprod(factors, dim), dim)

    found = aten.where(is_zero, 0, products_of(self) / aten.where(is_zero, 1, self))
    for count in (1, 2):
        is_it = is_zero & (zeros_so_far == count)
        found = aten.where(is_it, products_of(aten.where(is_it, 1, self)), found)
    return found


@general(
    library,
    "cumprod(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor",
    DtypeRule(NUMBERS, lifts_to=int64),
    _scan_shape,
    out_dtype="accumulator",
    in_place=True,
    widens=False,
    grad={"self": _cumprod_gradient},
)
def cumprod(self: Array, dim: int, result: ConcreteDescriptor) -> Array:
    array = np.atleast_1d(dtypes.cast(self, result.dtype))
    return np.cumprod(array, dim, dtype=accumulator(array)).reshape(self.shape)


def _logcumsumexp_gradient(grad: Tensor, self: Tensor, dim: int) -> Tensor:
    """The sum of `grad * exp(self - result)` over later results, in logarithms lest it overflow."""
    result = aten.logcumsumexp(self, dim)  # again, since a saved one may have only 16 bits

    def part(weights: Tensor) -> Tensor:
        is_absent = weights <= 0
        logs = aten.log(aten.where(is_absent, 1, weights)) - result
        logs = aten.where(is_absent, float(np.finfo(logs.dtype).min), logs)
        return aten.exp(self + aten.flip(aten.logcumsumexp(aten.flip(logs, [dim]), dim), [dim]))

    return part(grad) - part(-grad)


@general(
    library,
    "logcumsumexp(Tensor self, int dim) -> Tensor",
    same(FLOATS),
    _scan_shape,
    grad={"self": _logcumsumexp_gradient},
)
def logcumsumexp(self: Array, dim: int) -> Array:
    return np.logaddexp.accumulate(np.atleast_1d(self), dim, float64).reshape(self.shape)


def _running(extreme: np.ufunc, self: Array, dim: int) -> tuple[Array, Array]:
    """Unlike in `max`, the last of equal elements is chosen. A NaN beats every number."""
    array = np.moveaxis(np.atleast_1d(self), dim, -1)
    leads = (array == extreme.accumulate(array, -1)) | (array != array)
    indices = np.maximum.accumulate(np.where(leads, np.arange(array.shape[-1]), 0), -1)
    pair = np.take_along_axis(array, indices, -1), indices
    values, indices = (np.moveaxis(each, -1, dim).reshape(self.shape) for each in pair)
    return values, indices


def _running_gradient(grad: list[Tensor], result1: Tensor, dim: int) -> Tensor:
    return aten.scatter_add(zeros(result1.shape, grad[0]), dim, result1, grad[0])


for _name, _extreme in (("cummax", np.maximum), ("cummin", np.minimum)):
    general(
        library,
        f"{_name}(Tensor self, int dim) -> {VALUES_AND_INDICES}",
        same(results=(None, int64)),
        lambda self, dim: [_scan_shape(self, dim)] * 2,
        out=pair_out(f"{_name}.out", "Tensor self, int dim"),
        grad={"self": _running_gradient},
    )(partial(_running, _extreme))


@composite(
    library,
    "diff(Tensor self, int n=1, int dim=-1, Tensor? prepend=None, Tensor? append=None) -> Tensor",
    out_dtype="castable",
)
def diff(self: Tensor, n: int, dim: int, prepend: Tensor | None, append: Tensor | None) -> Tensor:
    """Each element less the one before it, `n` times over."""
    require_an_axis(self.descriptor)
    axis = wrap_axis(dim, self.ndim)
    if n < 0:
        raise InvalidValueError(f"'n' must not be negative, found {n}.")
    for name, part in (("prepend", prepend), ("append", append)):
        if part is not None:
            problem = f"'{name}' {part.shape} may differ from {self.shape} only on axis {axis}."
            require(part.ndim == self.ndim, problem)
            require_same_shape(replaced(part.shape, axis), replaced(self.shape, axis), problem)
    if n == 0:
        return aten.clone(self)
    if prepend is not None or append is not None:
        self = aten.cat([each for each in (prepend, self, append) if each is not None], axis)
    less, length = aten.logical_xor if self.dtype == bool_ else aten.sub, self.shape[axis]
    for _ in range(min(n, length + 1) if isinstance(length, int) else n):
        self = less(aten.slice(self, axis, 1), aten.slice(self, axis, 0, -1))
    return self
