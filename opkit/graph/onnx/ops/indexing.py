"""Operators that read or write at given indices, or find indices: Gather, Scatter, TopK and others.

In ONNX, a negative index counts from the end of its axis.
"""

from opkit.core.conditions import fresh_dim, require, require_equal, wrap_axis
from opkit.core.dims import Dim, replaced
from opkit.core.dtypes import FLOATS, bool_, float64, int64
from opkit.core.errors import DTypeError, InvalidValueError
from opkit.core.tensor import Tensor
from opkit.graph.ir.fake_tensor import FakeTensor, ends_of, is_small, lengths, partial_elements
from opkit.graph.onnx.ops.common import (
    arange_along,
    aten_op,
    axis_of,
    require_shape,
    scalar,
    upcast,
)
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten

_COMBINERS = {"mul": "mul", "max": "maximum", "min": "minimum"}


@operator("Gather")
def gather(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(data, axis)
    length = data.shape[axis]
    found = partial_elements(indices, "indices") if is_small(indices.shape) else ()
    for index in (index for index in found if index is not None):
        problem = f"index {index} is outside axis {axis} of {data.shape}."
        require((index < length) & (index >= -length), problem)
    if not indices.ndim and found[0] is not None:
        return aten.select(data, axis, found[0])
    count = indices.descriptor.numel
    require((length > 0) | (count == 0), f"axis {axis} of {data.shape} has nothing to gather.")
    if ends := ends_of(indices):
        problem = (
            f"the indices {ends.low} to {ends.high} reach outside axis {axis} of {data.shape}."
        )
        require(((ends.low >= -length) & (ends.high < length)) | (count == 0), problem)
    flat = aten.reshape(indices, [count])
    picked = aten.index_select(data, axis, aten.where(flat < 0, flat + length, flat))
    return aten.reshape(picked, replaced(data.shape, axis, *indices.shape))


def _element_indices(data: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    """An index tensor for each axis: `indices` along `axis`, and each element's own elsewhere."""
    both = f"'indices' has shape {indices.shape} and 'data' {data.shape}"
    require(indices.ndim == data.ndim > 0, f"{both}, but they need the same rank, 1 or more.")
    axis, index = wrap_axis(axis, data.ndim, "axis"), []
    for other, (length, limit) in enumerate(zip(indices.shape, data.shape, strict=True)):
        if other != axis:
            require(length <= limit, f"{both}, but it must not be the longer on axis {other}.")
        index.append(
            indices if other == axis else arange_along(length, other, data.ndim, data.device)
        )
    return index


def _nd_indices(data: Tensor, indices: Tensor, batch: int = 0) -> list[Tensor]:
    """The last axis of `indices` holds one index for each of the first axes after the batch."""
    both = f"'indices' has shape {indices.shape} and 'data' {data.shape}"
    require(0 <= batch < min(data.ndim, indices.ndim), f"{both}, but each needs over {batch} axes.")
    require(indices.shape[-1] <= data.ndim - batch, f"{both}, which has too few axes for that.")
    index = []
    for axis in range(batch):
        length = require_equal(data.shape[axis], indices.shape[axis], "the batch lengths")
        index.append(arange_along(length, axis, indices.ndim - 1, data.device))
    return index + [aten.select(indices, -1, k) for k in range(int(indices.shape[-1]))]


def _whole_tensor_index(data: Tensor, indices: Tensor) -> tuple[Tensor, list[Tensor]]:
    """An empty index tuple selects all of `data`, which is index 0 of a new first axis."""
    return aten.unsqueeze(data, 0), [
        aten.zeros(indices.shape[:-1], dtype=int64, device=data.device)
    ]


@operator("GatherElements", since=11)
def gather_elements(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return aten.index(data, _element_indices(data, indices, axis))


@operator("GatherND", since=11)
def gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    index = _nd_indices(data, indices, batch_dims)
    require(len(index) > batch_dims, "the last axis of 'indices' must not be empty.")
    return aten.index(data, index)


@operator("Scatter", since=9)
@operator("ScatterElements", since=11)
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    require_shape(updates, indices.shape, "updates")
    return _scattered(data, _element_indices(data, indices, axis), updates, reduction)


@operator("ScatterND", since=11)
def scatter_nd(
    data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    index = _nd_indices(data, indices)
    require_shape(updates, (*indices.shape[:-1], *data.shape[len(index) :]), "updates")
    if not index:
        return _scattered(*_whole_tensor_index(data, indices), updates, reduction)[0]
    return _scattered(data, index, updates, reduction)


@operator("TensorScatter", since=24)
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    require(mode in ("linear", "circular"), f"'mode' must be linear or circular, found {mode!r}.")
    axis = wrap_axis(axis, cache.ndim, "axis")
    require(axis > 0 and update.ndim == cache.ndim, "both tensors need a batch axis before 'axis'.")
    room, length = cache.shape[axis], update.shape[axis]
    require_shape(update, (*cache.shape[:axis], length, *cache.shape[axis + 1 :]), "update")
    require(length <= room, f"'update' has length {length}, but the cache only {room}.")
    index = [arange_along(update.shape[a], a, axis + 1, cache.device) for a in range(axis + 1)]
    if starts is not None:
        require_shape(starts, cache.shape[:1], "write_indices")
        at = index[axis] + aten.reshape(starts, [cache.shape[0], *[1] * axis])
        if cache.device != "meta" and bool(aten.any(starts < 0)):
            raise InvalidValueError("'write_indices' must not be negative.")
        index[axis] = at % room if mode == "circular" else at
    return aten.index_put(cache, index, update)


def _scattered(data: Tensor, index: list[Tensor], updates: Tensor, reduction: str) -> Tensor:
    kinds = ("none", "add", "mean", *_COMBINERS)
    require(reduction in kinds, f"'reduction' must be one of {kinds}, found {reduction!r}.")
    if reduction == "none":
        return aten.index_put(data, index, updates)
    if reduction == "add":
        return aten.index_put(upcast(data), index, upcast(updates), True).to(data.dtype)
    if reduction == "mean":
        return _scattered_mean(data, index, updates)
    if data.device == "meta":
        return FakeTensor(data.shape, data.dtype)
    combine = aten_op(_COMBINERS[reduction])
    serial = aten.reshape(aten.arange(data.descriptor.numel, device=data.device), data.shape)
    targets, flat = aten.reshape(aten.index(serial, index), [-1]), aten.reshape(data, [-1])
    order = argsort(targets)
    targets, values = targets[order], upcast(aten.reshape(updates, [-1]))[order]
    # Updates of one target are neighbours now. Each step combines twice as many of them.
    step = 1
    while bool(aten.any(same := targets[:-step] == targets[step:])):
        merged = aten.where(same, combine(values[:-step], values[step:]), values[:-step])
        values, step = aten.cat([merged, values[-step:]]), 2 * step
    is_first = targets != aten.constant_pad_nd(targets, [1, 0], -1)[:-1]
    targets, values = targets[is_first], values[is_first]
    combined = combine(flat[targets], values).to(data.dtype)
    return aten.reshape(aten.index_put(flat, [targets], combined), data.shape)


def _scattered_mean(data: Tensor, index: list[Tensor], updates: Tensor) -> Tensor:
    if data.dtype == bool_:
        raise DTypeError("the reduction 'mean' needs numbers, found bool.")
    widest = float64 if data.dtype in FLOATS else int64
    data_, updates_ = data.to(widest), updates.to(widest)
    counts = aten.index_put(aten.full_like(data_, 1), index, aten.full_like(updates_, 1), True)
    if widest == float64:
        return (aten.index_put(data_, index, updates_, True) / counts).to(data.dtype)
    # Divide before adding, since the sum could overflow where the mean does not.
    shares = aten.index(counts, index)
    wholes = aten.index_put(data_ // counts, index, updates_ // shares, True)
    rests = aten.index_put(data_ % counts, index, updates_ % shares, True)
    return (wholes + rests // counts).to(data.dtype)


@operator("OneHot", since=9)
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    (count,) = lengths(scalar(depth, "depth"), "depth")
    require(count > 0, f"'depth' must be positive, found {count}.")
    require_shape(values, (2,), "values")
    axis = wrap_axis(axis, indices.ndim + 1, "axis")
    chosen = aten.unsqueeze(indices.to(int64), axis)
    classes = arange_along(count, axis, chosen.ndim, chosen.device)
    return aten.where((chosen == classes) | (chosen == classes - count), values[1], values[0])


@operator("Compress", since=9)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    """ONNX Runtime ignores the part of `condition` that is too long."""
    if axis is None:
        x, axis = aten.reshape(x, [x.descriptor.numel]), 0
    require(x.ndim > 0, "'input' needs an axis, found a scalar.")
    axis = wrap_axis(axis, x.ndim, "axis")
    flat = aten.reshape(condition, [condition.descriptor.numel])
    return aten.index_select(x, axis, aten.nonzero(aten.slice(flat, 0, 0, x.shape[axis]))[:, 0])


@operator("NonZero", since=9)
def non_zero(x: Tensor) -> Tensor:
    return aten.t(aten.nonzero(x if x.ndim else aten.unsqueeze(x, 0)))  # as in ONNX Runtime


@operator("TopK")
def top_k(x: Tensor, *, k: Dim, axis: int = -1, largest: int = 1) -> tuple[Tensor, Tensor]:
    require(x.ndim > 0, "'X' needs an axis, found a scalar.")
    return aten.topk(x, k, wrap_axis(axis, x.ndim, "axis"), bool(largest))


@operator("TopK", since=10)
def top_k_by_input(
    x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    return top_k(x, k=lengths(scalar(k, "K"), "K")[0], axis=axis, largest=largest)


def argsort(keys: Tensor) -> Tensor:
    """The indices that sort a vector in ascending order. The sort is stable."""
    return aten.topk(keys, keys.shape[0], 0, False)[1]


@operator("Unique", since=11)
def unique(
    x: Tensor, *, axis: int | None = None, sorted: int = 1, device: str
) -> tuple[Tensor, ...]:
    if axis is None:
        x, axis = aten.reshape(x, [x.descriptor.numel]), 0
    require(x.ndim > 0, "'X' needs an axis, found a scalar.")
    axis = wrap_axis(axis, x.ndim, "axis")
    if device == "meta":
        count = fresh_dim("how many elements differ depends on the data.")
        each = FakeTensor((count,), int64)
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        return FakeTensor(shape, x.dtype), each, FakeTensor((x.shape[axis],), int64), each
    firsts, groups = _unique_slices(
        aten.permute(x, [axis, *(a for a in range(x.ndim) if a != axis)])
    )
    if not sorted:
        order = argsort(firsts)
        firsts, groups = firsts[order], argsort(order)[groups]
    counts = aten.scatter_add(aten.full_like(firsts, 0), 0, groups, aten.full_like(groups, 1))
    return aten.index_select(x, axis, firsts), firsts, groups, counts


def _unique_slices(x: Tensor) -> tuple[Tensor, Tensor]:
    """The index of each distinct slice's first occurrence, sorted by value, and the inverse."""
    order = aten.arange(x.shape[0], device=x.device)
    if not x.shape[0]:
        return order, order
    rows = aten.reshape(x.to(int64) if x.dtype == bool_ else x, [x.shape[0], -1])
    for column in reversed(aten.unbind(rows, 1)):  # a radix sort, from the last column on
        order = order[argsort(column[order])]
    this, before = rows[order[1:]], rows[order[:-1]]
    differs = (this != before) & ~(aten.isnan(this) & aten.isnan(before))
    starts = aten.constant_pad_nd(aten.any(differs, 1), [1, 0], True)
    return order[starts], (aten.cumsum(starts, 0) - 1)[argsort(order)]
