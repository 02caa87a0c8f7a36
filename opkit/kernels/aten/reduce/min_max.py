"""min, max, amin, amax, aminmax, argmin and argmax.

A NaN is chosen over every number, in a minimum too. Among equal elements the first is chosen.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from opkit.backends.iterator import Ints
from opkit.backends.launch import Buffer, Schedule
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape
from opkit.core.dtypes import NUMBERS, Array, DType, int64
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import composite, general, interruptible, reduction, same
from opkit.kernels.aten import ConcreteDescriptor, library
from opkit.kernels.aten.reduce import cpu
from opkit.kernels.aten.reduce.reductions import sum_gradient
from opkit.kernels.cuda.reduce import reduce
from opkit.kernels.patterns.reduction import reduced_axes, reduced_shape
from opkit.kernels.typed import aten

_CU = Path(__file__).with_suffix(".cu")
VALUES_AND_INDICES = "(Tensor values, Tensor indices)"
_WRITTEN = "(Tensor(a!) values, Tensor(b!) indices)"


def pair_out(name: str, arguments: str) -> str:
    """The schema of an `out=` overload that writes values and their indices."""
    star = "" if "*" in arguments else "*, "
    return f"{name}({arguments}, {star}{_WRITTEN[1:]} -> {_WRITTEN}"


def _amax_gradient(grad: Tensor, self: Tensor, result: Tensor, dim: list[int]) -> Tensor:
    wins = self == sum_gradient(result, self.shape, dim)
    return sum_gradient(grad, self.shape, dim) * wins / aten.sum(wins, dim, True)


def gradient_among_ties(grad: Tensor, self: Tensor, result: Tensor) -> Tensor:
    """Unlike in `amax`, NaNs tie with each other, and the losers get 0 whatever `grad` is."""
    wins = (self == result) | (self != self)
    return aten.where(wins, grad / aten.sum(wins), 0)


def gradient_by_indices(
    grad: Sequence[Tensor], result1: Tensor, self_shape: Shape, dim: int
) -> Tensor:
    """Only the elements that the indices name get a gradient, even if others are equal."""
    values, indices = grad[0], result1
    if indices.ndim < len(self_shape):
        values, indices = aten.unsqueeze(values, dim), aten.unsqueeze(indices, dim)
    zeros = aten.zeros(self_shape, dtype=values.dtype, device=values.device)
    return aten.scatter.src(zeros, dim, indices, values)


def _index(find: Callable[..., Array], array: Array, axes: tuple[int, ...]) -> Array:
    return find(array, axes[0] if len(axes) == 1 else None)  # over all axes: the flat index


def pair_shapes(self: TensorDescriptor, dim: int, keepdim: bool) -> list[Shape]:
    axes = reduced_axes(dim, len(self.lens))
    return [reduced_shape(self.lens, axes, keepdim, needs_elements=True)] * 2


def _pair(
    find: Callable[..., Array], self: Array, dim: int, result: ConcreteDescriptor
) -> tuple[Array, Array]:
    array = np.atleast_1d(self)
    indices = find(array, dim, keepdims=True)
    values = np.take_along_axis(array, indices, dim)
    return values.reshape(result.lens), indices.reshape(result.lens)


def _value_on_cpu(
    largest: bool, schedule: Schedule, self: Buffer, axes: Ints, out: Buffer, dtype: DType
) -> None:
    cpu.extreme(schedule, largest, self, axes, out)


def _index_on_cpu(
    largest: bool, schedule: Schedule, self: Buffer, axes: Ints, out: Buffer, dtype: DType
) -> None:
    cpu.extreme(schedule, largest, self, axes, None, out)


def _pair_on_cpu(
    largest: bool, schedule: Schedule, self: Buffer, dim: int, out: tuple[Buffer, Buffer]
) -> None:
    cpu.extreme(schedule, largest, self, reduced_axes(dim, self.ndim), *out)


def _on_cuda(
    op: str, largest: bool, schedule: Schedule, self: Buffer, axes: Ints, out: Buffer, dtype: DType
) -> None:
    reduce(schedule, _CU, op, self, axes, [out], dtype, counts=op != "Value", largest=largest)


def _pair_on_cuda(
    largest: bool, schedule: Schedule, self: Buffer, dim: int, out: tuple[Buffer, Buffer]
) -> None:
    axes = reduced_axes(dim, self.ndim)
    reduce(
        schedule, _CU, "ValueAndIndex", self, axes, out, self.dtype, counts=True, largest=largest
    )


for _name, _reduce, _find, _second_out in (
    # "max_values" is PyTorch's name, though it holds the indices.
    ("max", partial(interruptible.reduce, np.maximum), np.argmax, "max_values"),
    ("min", partial(interruptible.reduce, np.minimum), np.argmin, "min_indices"),
):
    _largest = _name == "max"
    reduction(
        library,
        f"a{_name}(Tensor self, int[1] dim=[], bool keepdim=False) -> Tensor",
        same(),
        _reduce,
        needs_elements=True,
        grad={"self": _amax_gradient},
        cuda=partial(_on_cuda, "Value", _largest),
        optimized=partial(_value_on_cpu, _largest),
    )
    reduction(
        library,
        f"{_name}(Tensor self) -> Tensor",
        same(),
        _reduce,
        needs_elements=True,
        out="unary_out",
        out_dtype="castable",
        grad={"self": gradient_among_ties},
        cuda=partial(_on_cuda, "Value", _largest),
        optimized=partial(_value_on_cpu, _largest),
    )
    reduction(
        library,
        f"arg{_name}(Tensor self, int? dim=None, bool keepdim=False) -> Tensor",
        same(NUMBERS, results=(int64,)),
        partial(_index, _find),
        needs_elements=True,
        grad={},
        cuda=partial(_on_cuda, "IndexAlone", _largest),
        optimized=partial(_index_on_cpu, _largest),
    )
    general(
        library,
        f"{_name}.dim(Tensor self, int dim, bool keepdim=False) -> {VALUES_AND_INDICES}",
        same(results=(None, int64)),
        pair_shapes,
        out=f"{_name}.dim_{_name}(Tensor self, int dim, bool keepdim=False, *,"
        f" Tensor(a!) {_name}, Tensor(b!) {_second_out}) -> {_WRITTEN}",
        grad={"self": gradient_by_indices},
        cuda=partial(_pair_on_cuda, _largest),
        optimized=partial(_pair_on_cpu, _largest),
        tags=[Tag.reduction],
    )(partial(_pair, _find))


@composite(
    library,
    "aminmax(Tensor self, *, int? dim=None, bool keepdim=False) -> (Tensor min, Tensor max)",
    out="aminmax.out(Tensor self, *, int? dim=None, bool keepdim=False, Tensor(a!) min,"
    " Tensor(b!) max) -> (Tensor(a!) min, Tensor(b!) max)",
)
def aminmax(self: Tensor, dim: int | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    axes = [] if dim is None else [dim]
    return aten.amin(self, axes, keepdim), aten.amax(self, axes, keepdim)
