"""Operators that read or write at given indices, or find indices: Gather, Scatter, TopK and others.

In ONNX, a negative index counts from the end of its axis.
"""

from typing import Any

from opkit.core.conditions import fresh_dim, require, require_equal, wrap_axis
from opkit.core.dims import Dim, replaced
from opkit.core.dtypes import FLOATS, bool_, float64, int64
from opkit.core.errors import DTypeError, InvalidValueError
from opkit.core.tensor import Tensor
from opkit.graph.ir.fake_tensor import FakeTensor, ends_of, is_small, lengths, partial_elements
from opkit.graph.onnx.ops.common import counting, expect, one_axis, scalar, wide
from opkit.graph.onnx.ops.table import aten, operator

_COMBINERS = {"mul": "mul", "max": "maximum", "min": "minimum"}


@operator("Gather")
def gather(data: Tensor, indices: Tensor, *, axis: int = 0) -> Any:
    axis = one_axis(data, axis)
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
        problem = f"the indices {ends[0]} to {ends[1]} reach outside axis {axis} of {data.shape}."
        require(((ends[0] >= -length) & (ends[1] < length)) | (count == 0), problem)
    flat = aten.reshape(indices, [count])
    picked = aten.index_select(data, axis, aten.where(flat < 0, flat + length, flat))
    return aten.reshape(picked, replaced(data.shape, axis, *indices.shape))


def _element_places(data: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    """Each index stands for its own place, but for its value along `axis`."""
    both = f"'indices' has shape {indices.shape} and 'data' {data.shape}"
    require(indices.ndim == data.ndim > 0, f"{both}, but they need the same rank, 1 or more.")
    axis, places = wrap_axis(axis, data.ndim, "axis"), []
    for other, (length, limit) in enumerate(zip(indices.shape, data.shape, strict=True)):
        if other != axis:
            require(length <= limit, f"{both}, but it must not be the longer on axis {other}.")
        places.append(indices if other == axis else counting(length, other, data.ndim, data.device))
    return places


def _tuple_places(data: Tensor, indices: Tensor, batch: int = 0) -> list[Tensor]:
    """The last axis of `indices` holds one index for each of the first axes after the batch."""
    both = f"'indices' has shape {indices.shape} and 'data' {data.shape}"
    require(0 <= batch < min(data.ndim, indices.ndim), f"{both}, but each needs over {batch} axes.")
    require(indices.shape[-1] <= data.ndim - batch, f"{both}, which has too few axes for that.")
    places = []
    for axis in range(batch):
        length = require_equal(data.shape[axis], indices.shape[axis], "the batch lengths")
        places.append(counting(length, axis, indices.ndim - 1, data.device))
    return places + [aten.select(indices, -1, k) for k in range(int(indices.shape[-1]))]


def _all_of(data: Tensor, indices: Tensor) -> tuple[Any, list[Tensor]]:
    """An index of no elements names the whole of `data`: the only place on one more axis."""
    return aten.unsqueeze(data, 0), [
        aten.zeros(indices.shape[:-1], dtype=int64, device=data.device)
    ]


@operator("GatherElements", since=11)
def gather_elements(data: Tensor, indices: Tensor, *, axis: int = 0) -> Any:
    return aten.index(data, _element_places(data, indices, axis))


@operator("GatherND", since=11)
def gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Any:
    places = _tuple_places(data, indices, batch_dims)
    require(len(places) > batch_dims, "the last axis of 'indices' must not be empty.")
    return aten.index(data, places)


@operator("Scatter", since=9)
@operator("ScatterElements", since=11)
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Any:
    expect(updates, indices.shape, "updates")
    return _scattered(data, _element_places(data, indices, axis), updates, reduction)


@operator("ScatterND", since=11)
def scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Any:
    places = _tuple_places(data, indices)
    expect(updates, (*indices.shape[:-1], *data.shape[len(places) :]), "updates")
    if not places:
        return _scattered(*_all_of(data, indices), updates, reduction)[0]
    return _scattered(data, places, updates, reduction)


@operator("TensorScatter", since=24)
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Any:
    require(mode in ("linear", "circular"), f"'mode' must be linear or circular, found {mode!r}.")
    axis = wrap_axis(axis, cache.ndim, "axis")
    require(axis > 0 and update.ndim == cache.ndim, "both tensors need a batch axis before 'axis'.")
    room, length = cache.shape[axis], update.shape[axis]
    expect(update, (*cache.shape[:axis], length, *cache.shape[axis + 1 :]), "update")
    require(length <= room, f"'update' has length {length}, but the cache only {room}.")
    places = [counting(update.shape[a], a, axis + 1, cache.device) for a in range(axis + 1)]
    if starts is not None:
        expect(starts, cache.shape[:1], "write_indices")
        at = places[axis] + aten.reshape(starts, [cache.shape[0], *[1] * axis])
        if cache.device != "meta" and bool(aten.any(starts < 0)):
            raise InvalidValueError("'write_indices' must not be negative.")
        places[axis] = at % room if mode == "circular" else at
    return aten.index_put(cache, places, update)


def _scattered(data: Tensor, places: list[Tensor], updates: Tensor, reduction: str) -> Any:
    kinds = ("none", "add", "mean", *_COMBINERS)
    require(reduction in kinds, f"'reduction' must be one of {kinds}, found {reduction!r}.")
    if reduction == "none":
        return aten.index_put(data, places, updates)
    if reduction == "add":
        return aten.index_put(wide(data), places, wide(updates), True).to(data.dtype)
    if reduction == "mean":
        return _scattered_mean(data, places, updates)
    if data.device == "meta":
        return FakeTensor(data.shape, data.dtype)
    combine = getattr(aten, _COMBINERS[reduction])
    serial = aten.reshape(aten.arange(data.descriptor.numel, device=data.device), data.shape)
    targets, flat = aten.reshape(aten.index(serial, places), [-1]), aten.reshape(data, [-1])
    order = ascending(targets)
    targets, values = targets[order], wide(aten.reshape(updates, [-1]))[order]
    # Updates of one target are neighbours now. Each takes in twice as many of them every turn.
    step = 1
    while bool(aten.any(same := targets[:-step] == targets[step:])):
        merged = aten.where(same, combine(values[:-step], values[step:]), values[:-step])
        values, step = aten.cat([merged, values[-step:]]), 2 * step
    is_first = targets != aten.constant_pad_nd(targets, [1, 0], -1)[:-1]
    targets, values = targets[is_first], values[is_first]
    combined = combine(flat[targets], values).to(data.dtype)
    return aten.reshape(aten.index_put(flat, [targets], combined), data.shape)


def _scattered_mean(data: Tensor, places: list[Tensor], updates: Tensor) -> Any:
    if data.dtype == bool_:
        raise DTypeError("the reduction 'mean' needs numbers, found bool.")
    widest = float64 if data.dtype in FLOATS else int64
    data_, updates_ = data.to(widest), updates.to(widest)
    counts = aten.index_put(aten.full_like(data_, 1), places, aten.full_like(updates_, 1), True)
    if widest == float64:
        return (aten.index_put(data_, places, updates_, True) / counts).to(data.dtype)
    # Divided before they are added, since the sum may not fit where the mean does.
    shares = aten.index(counts, places)
    wholes = aten.index_put(data_ // counts, places, updates_ // shares, True)
    rests = aten.index_put(data_ % counts, places, updates_ % shares, True)
    return (wholes + rests // counts).to(data.dtype)


@operator("OneHot", since=9)
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Any:
    (count,) = lengths(scalar(depth, "depth"), "depth")
    require(count > 0, f"'depth' must be positive, found {count}.")
    expect(values, (2,), "values")
    axis = wrap_axis(axis, indices.ndim + 1, "axis")
    chosen = aten.unsqueeze(indices.to(int64), axis)
    classes = counting(count, axis, chosen.ndim, chosen.device)
    return aten.where((chosen == classes) | (chosen == classes - count), values[1], values[0])


@operator("Compress", since=9)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Any:
    """ONNX Runtime ignores the part of `condition` that is too long."""
    if axis is None:
        x, axis = aten.reshape(x, [x.descriptor.numel]), 0
    require(x.ndim > 0, "'input' needs an axis, found a scalar.")
    axis = wrap_axis(axis, x.ndim, "axis")
    flat = aten.reshape(condition, [condition.descriptor.numel])
    return aten.index_select(x, axis, aten.nonzero(aten.slice(flat, 0, 0, x.shape[axis]))[:, 0])


@operator("NonZero", since=9)
def non_zero(x: Tensor) -> Any:
    return aten.t(aten.nonzero(x if x.ndim else aten.unsqueeze(x, 0)))  # as in ONNX Runtime


@operator("TopK")
def top_k(x: Tensor, *, k: Dim, axis: int = -1, largest: int = 1) -> Any:
    require(x.ndim > 0, "'X' needs an axis, found a scalar.")
    return aten.topk(x, k, wrap_axis(axis, x.ndim, "axis"), bool(largest))


@operator("TopK", since=10)
def top_k_by_input(
    x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> Any:
    return top_k(x, k=lengths(scalar(k, "K"), "K")[0], axis=axis, largest=largest)


def ascending(keys: Tensor) -> Any:
    """The order that sorts a vector. Equal keys stay as they were."""
    return aten.topk(keys, keys.shape[0], 0, False)[1]


@operator("Unique", since=11)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1, device: str) -> Any:
    if axis is None:
        x, axis = aten.reshape(x, [x.descriptor.numel]), 0
    require(x.ndim > 0, "'X' needs an axis, found a scalar.")
    axis = wrap_axis(axis, x.ndim, "axis")
    if device == "meta":
        count = fresh_dim("how many elements differ depends on the data.")
        firsts = counts = FakeTensor((count,), int64)
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        return FakeTensor(shape, x.dtype), firsts, FakeTensor((x.shape[axis],), int64), counts
    firsts, groups = _groups(aten.permute(x, [axis, *(a for a in range(x.ndim) if a != axis)]))
    if not sorted:
        order = ascending(firsts)
        firsts, groups = firsts[order], ascending(order)[groups]
    counts = aten.scatter_add(aten.full_like(firsts, 0), 0, groups, aten.full_like(groups, 1))
    return aten.index_select(x, axis, firsts), firsts, groups, counts


def _groups(x: Tensor) -> tuple[Any, Any]:
    """Where each distinct slice first is, in ascending order, and which of them each slice is."""
    order = aten.arange(x.shape[0], device=x.device)
    if not x.shape[0]:
        return order, order
    rows = aten.reshape(x.to(int64) if x.dtype == bool_ else x, [x.shape[0], -1])
    for column in reversed(aten.unbind(rows, 1)):  # the last sort decides first
        order = order[ascending(column[order])]
    this, before = rows[order[1:]], rows[order[:-1]]
    differs = (this != before) & ~(aten.isnan(this) & aten.isnan(before))
    starts = aten.constant_pad_nd(aten.any(differs, 1), [1, 0], True)
    return order[starts], (aten.cumsum(starts, 0) - 1)[ascending(order)]
