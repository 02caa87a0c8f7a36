"""The largest and smallest elements, and where they are.

NaN beats every number, in a minimum too, and among equals the first one wins.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opkit.backends.iterator import (
    Ints,
)
from opkit.backends.launch import Buffer, Schedule
from opkit.core.conditions import require, wrap_axis
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import FLOATS, NUMBERS, Array, DType, int64
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import general, interruptible, reduction, same
from opkit.kernels.aten import aten, library
from opkit.kernels.aten.reduce import cpu
from opkit.kernels.aten.reduce.reductions import spread
from opkit.kernels.cuda.reduce import reduce
from opkit.kernels.patterns.reduction import reduced_axes, reduced_shape

_CU = Path(__file__).with_suffix(".cu")
_VALUES_AND_INDICES = "(Tensor values, Tensor indices)"
_WRITTEN = "(Tensor(a!) values, Tensor(b!) indices)"


def _among_ties(grad: Tensor, self: Tensor, result: Tensor, dim: list[int]) -> Any:
    wins = self == spread(result, self.shape, dim)
    return spread(grad, self.shape, dim) * wins / aten.sum(wins, dim, True)


def _among_all_ties(grad: Tensor, self: Tensor, result: Tensor) -> Any:
    """Unlike in `amax`, NaNs tie with each other, and the losers get 0 whatever `grad` is."""
    wins = (self == result) | (self != self)
    return aten.where(wins, grad / aten.sum(wins), 0)


def _to_the_chosen(grad: Any, result1: Tensor, self_shape: Shape, dim: int) -> Any:
    """Only the elements that the indices name get a gradient, even if others are equal."""
    values, indices = grad[0], result1
    if indices.ndim < len(self_shape):
        values, indices = aten.unsqueeze(values, dim), aten.unsqueeze(indices, dim)
    zeros = aten.zeros(self_shape, dtype=values.dtype, device=values.device)
    return aten.scatter.src(zeros, dim, indices, values)


def _index(find: Callable[..., Any], array: Array, axes: tuple[int, ...]) -> Any:
    return find(array, axes[0] if len(axes) == 1 else None)  # over all axes: the flat index


def _pair_shapes(self: TensorDescriptor, dim: int, keepdim: bool) -> list[Shape]:
    axes = reduced_axes(dim, len(self.lens))
    return [reduced_shape(self.lens, axes, keepdim, needs_elements=True)] * 2


def _pair(find: Callable[..., Any], self: Array, dim: int, result: Any) -> tuple[Array, Array]:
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
        grad={"self": _among_ties},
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
        grad={"self": _among_all_ties},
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
        f"{_name}.dim(Tensor self, int dim, bool keepdim=False) -> {_VALUES_AND_INDICES}",
        same(results=(None, int64)),
        _pair_shapes,
        out=f"{_name}.dim_{_name}(Tensor self, int dim, bool keepdim=False, *,"
        f" Tensor(a!) {_name}, Tensor(b!) {_second_out}) -> {_WRITTEN}",
        grad={"self": _to_the_chosen},
        cuda=partial(_pair_on_cuda, _largest),
        optimized=partial(_pair_on_cpu, _largest),
        tags=[Tag.reduction],
    )(partial(_pair, _find))


def _top_shapes(self: TensorDescriptor, k: Dim, dim: int) -> list[Shape]:
    axis = wrap_axis(dim, len(self.lens))
    length = self.lens[axis] if self.lens else 1
    require(
        (k >= 0) & (k <= length),
        f"'k' must be from 0 to {length}, the length of axis {axis} of 'self'; found {k}.",
    )
    return [tuple(k if i == axis else n for i, n in enumerate(self.lens))] * 2


def _sort_keys(array: Array) -> Array:
    """Integers in the order of the values, with NaN above infinity, as a radix sort makes them."""
    if array.dtype not in FLOATS:
        return array
    bits = np.abs(array).view(f"i{array.itemsize}")  # a positive float's bits grow as it does
    keys = np.where(array < 0, -bits, bits)
    keys[np.isnan(array)] = np.iinfo(keys.dtype).max
    return keys


def _smallest(keys: Array, k: int) -> Any:
    """Where the k smallest of the last axis are, in order. Only those k are sorted."""
    if k == 0:
        return np.empty((*keys.shape[:-1], 0), int64)
    limit = np.partition(keys, k - 1)[..., k - 1 : k]
    below, level = keys < limit, keys == limit
    room = k - below.sum(-1, keepdims=True)
    chosen = below | (level & (level.cumsum(-1) <= room))
    places = np.nonzero(chosen)[-1].reshape(*keys.shape[:-1], k)
    order = np.argsort(np.take_along_axis(keys, places, -1), kind="stable")
    return np.take_along_axis(places, order, -1)


_TOP = "Tensor self, SymInt k, int dim=-1, bool largest=True, bool sorted=True"


@general(
    library,
    f"topk({_TOP}) -> {_VALUES_AND_INDICES}",
    same(NUMBERS, results=(None, int64)),
    _top_shapes,
    out=f"topk.values({_TOP}, *, Tensor(a!) values, Tensor(b!) indices) -> {_WRITTEN}",
    grad={"self": _to_the_chosen},
)
def topk(self: Array, k: int, dim: int, largest: bool) -> tuple[Any, Any]:
    """NaN is the largest value here. The results are sorted even where they need not be."""
    if self.ndim == 0:
        return self, 0
    keys = _sort_keys(np.moveaxis(self, dim, -1))
    # Not -keys, which would leave the lowest integer and the unsigned 0 where they are.
    indices = np.moveaxis(_smallest(~keys if largest else keys, k), -1, dim)
    return np.take_along_axis(self, indices, dim), indices
