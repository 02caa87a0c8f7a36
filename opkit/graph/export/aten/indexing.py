"""Gathering, scattering and searching, and the operators whose shapes depend on data."""

from collections.abc import Sequence

from opkit.core.conditions import fresh_dim, known, wrap_axis
from opkit.core.dims import Dim, replaced
from opkit.core.dtypes import FLOATS, bool_, float64, int64, uint8
from opkit.core.promotion import result_type
from opkit.core.tensor import Tensor
from opkit.graph.export.aten.reductions import sort_key
from opkit.graph.export.aten.shapes import along, arange, reshaped
from opkit.graph.export.builder import builder
from opkit.graph.export.table import translates
from opkit.graph.export.terms import Term, emit, node, term, traced
from opkit.kernels.typed import aten

_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}

translates("embedding")(lambda weight, indices: node("Gather", weight, indices))


@translates("index_select")
def index_select(x: Tensor, dim: int, index: Tensor) -> Term:
    if not x.ndim:
        return term(x)
    return node("Gather", x, aten.atleast_1d(index), axis=wrap_axis(dim, x.ndim))


@translates("gather")
def gather(x: Tensor, dim: int, index: Tensor) -> Term:
    if known(index.descriptor.numel == 0):
        return node("Expand", term(0, x.dtype), index.shape)
    found = node("GatherElements", aten.atleast_1d(x), aten.atleast_1d(index), axis=dim)
    return found if index.ndim else reshaped(found, ())


@translates("nonzero")
def nonzero(x: Tensor) -> Term:
    found = node("Transpose", emit("NonZero", [term(aten.atleast_1d(x), bool_)], [int64])[0])
    return found if x.ndim else node("Slice", found, [0], [0], [1])


@translates("index")
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor | Term:
    by_axis: dict[int, Tensor] = {}
    axis = 0
    for each in indices:
        is_mask = each is not None and each.dtype in (bool_, uint8)
        for part in aten.nonzero_numpy(each) if is_mask else [each]:
            by_axis |= {} if part is None else {axis: part}
            axis += 1
    axes, parts = [*by_axis], [part.to(int64) for part in by_axis.values()]
    if len(axes) == 1:
        return node("Gather", x, parts[0], axis=axes[0])
    others = [axis for axis in range(x.ndim) if axis not in axes]
    places = aten.stack(aten.broadcast_tensors(parts), -1)
    found = node("GatherND", aten.permute(x, [*axes, *others]), places)
    block = places.ndim - 1
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0  # where adjacent axes' block goes
    order = [
        *range(block, block + first),
        *range(block),
        *range(block + first, block + len(others)),
    ]
    return found if order == sorted(order) else node("Transpose", found, perm=order)


@translates("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = map(aten.flatten, aten.broadcast_tensors([x, mask]))
    return aten.index(x, [mask])


@translates("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = aten.broadcast_tensors([x, mask])
    places = aten.cumsum(aten.flatten(mask), 0) * aten.flatten(mask)  # from 1, and 0 outside
    taken = along(aten.constant_pad_nd(aten.flatten(source), [1, 0]), 0, places)
    return aten.where(mask, aten.view(taken, x.shape), x)


def _scattered(x: Tensor, dim: int, index: Tensor, src: Tensor, reduction: str = "none") -> Tensor:
    """ONNX wants `src` in the shape of `index`, where aten lets it be larger."""
    if known(index.descriptor.numel == 0):
        return x
    index = aten.atleast_1d(index)
    src = aten.expand(src, index.shape) if not src.ndim else src
    for axis, length in enumerate(index.shape):
        src = src if known(src.shape[axis] == length) else aten.slice(src, axis, 0, length)
    found = node("ScatterElements", aten.atleast_1d(x), index, src, axis=dim, reduction=reduction)
    return traced(found if x.ndim else reshaped(found, ()), x.shape)


translates("scatter.src")(lambda x, dim, index, src: _scattered(x, dim, index, src))
translates("scatter_add")(lambda x, dim, index, src: _scattered(x, dim, index, src, "add"))


@translates("scatter.value")
def scatter_value(x: Tensor, dim: int, index: Tensor, value: float) -> Tensor:
    return _scattered(x, dim, index, traced(term(value, x.dtype), ()))


@translates("scatter_reduce", widens=True)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool
) -> Tensor:
    if not include_self:  # each place that is written starts from what changes nothing
        neutral = {"sum": 0, "mean": 0, "prod": 1}.get(reduce)
        x = _scattered(x, dim, index, src if neutral is None else aten.full_like(src, neutral))
    found = _scattered(x, dim, index, src, _REDUCTIONS[reduce])
    if reduce in ("amax", "amin") and x.dtype in FLOATS:
        nans = _scattered(aten.isnan(x), dim, index, aten.isnan(src), "max")
        return aten.masked_fill(found, nans, float("nan"))
    if reduce != "mean":
        return found
    own, ones = aten.full_like(x, include_self, dtype=int64), aten.ones_like(src, dtype=int64)
    counts = aten.clamp(_scattered(own, dim, index, ones, "add"), 1)
    return aten.div(found, counts, rounding_mode=None if x.dtype in FLOATS else "floor")


def _slices(x: Tensor, dim: int, index: Tensor, source: Tensor, reduction: str = "none") -> Tensor:
    """`source` has one slice of `x` for each element of `index`."""
    rank, count = max(x.ndim, 1), index.descriptor.numel
    axis = wrap_axis(dim, rank)
    source = aten.reshape(source, replaced(x.shape or (1,), axis, count)).to(x.dtype)
    places = aten.expand(aten.reshape(index, replaced((1,) * rank, axis, count)), source.shape)
    return _scattered(x, axis, places, source, reduction)


translates("index_copy")(lambda x, dim, index, source: _slices(x, dim, index, source))


@translates("index_add", widens=True)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float) -> Tensor:
    return _slices(x, dim, index, source if alpha == 1 else source * alpha, "add")


@translates("select_scatter")
def select_scatter(x: Tensor, src: Tensor, dim: int, index: Dim) -> Tensor:
    return _slices(x, dim, aten.select(arange(x.shape[dim]), 0, index), src)


@translates("slice_scatter")
def slice_scatter(
    x: Tensor, src: Tensor, dim: int, start: Dim | None, end: Dim | None, step: Dim
) -> Tensor:
    return _slices(x, dim, aten.slice(arange(x.shape[dim]), 0, start, end, step), src)


@translates("index_put")
def index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    """Indexing the elements' own numbers says where each value goes."""
    places = aten.index(aten.view(arange(x.descriptor.numel), x.shape), indices)
    lens = values.shape[max(values.ndim - places.ndim, 0) :]
    spread = node("Expand", aten.reshape(values, lens).to(x.dtype), node("Shape", places))
    flat = aten.flatten(places)
    updates = traced(node("Reshape", spread, [-1]), flat.shape)
    found = _scattered(aten.flatten(x), 0, flat, updates, "add" if accumulate else "none")
    return aten.view(found, x.shape)


@translates("one_hot")
def one_hot(x: Tensor, num_classes: int) -> Tensor:
    count = _as_length(aten.amax(x) + 1) if num_classes == -1 else num_classes
    return aten.unsqueeze(x, -1) == arange(count)


def _as_length(count: Tensor) -> Dim:
    """A new symbol for the number that a 0-dim tensor holds."""
    length = fresh_dim()
    builder().lengths[str(length)] = node("Reshape", term(count, int64), [1]).name
    return length


@translates("bincount")
def bincount(x: Tensor, weights: Tensor | None, minlength: Dim, result: Tensor) -> Tensor:
    x = x.to(int64)
    count = _as_length(aten.amax(aten.constant_pad_nd(x + 1, [0, 1], minlength)))
    amounts = aten.ones_like(x) if weights is None else weights.to(result.dtype)
    return _scattered(aten.zeros([count], dtype=result.dtype, device="meta"), 0, x, amounts, "add")


@translates("repeat_interleave")
def repeat_interleave(repeats: Tensor, output_size: Dim | None) -> Tensor:
    """The index goes up by one wherever a run ends."""
    count = _as_length(aten.sum(repeats)) if output_size is None else output_size
    ends, none = aten.cumsum(repeats, 0), aten.zeros([count + 1], dtype=int64, device="meta")
    return aten.slice(
        aten.cumsum(_scattered(none, 0, ends, aten.ones_like(ends), "add"), 0), 0, 0, count
    )


@translates("histc", widens=True)
def histc(x: Tensor, bins: int, min: float, max: float) -> Tensor:
    x = aten.flatten(x)
    low, high = (aten.full([], end, dtype=x.dtype, device="meta") for end in (min, max))
    if min == max and not known(x.shape[0] == 0):
        low, high = aten.amin(x), aten.amax(x)
    low, high = low - (is_point := (low == high).to(x.dtype)), high + is_point
    is_inside = (x >= low) & (x <= high)
    places = aten.where(is_inside, (x - low) * bins / (high - low), 0).to(int64)
    none = aten.zeros([bins], dtype=int64, device="meta")
    return _scattered(none, 0, aten.clamp(places, 0, bins - 1), is_inside.to(int64), "add")


@translates("isin")
def isin(elements: Tensor, test_elements: Tensor, invert: bool) -> Tensor:
    tests = aten.flatten(test_elements) if test_elements.ndim else test_elements
    found = aten.any(aten.unsqueeze(elements, -1) == tests, -1)
    return ~found if invert else found


@translates("searchsorted")
def searchsorted(sorted_sequence: Tensor, x: Tensor, right: bool, side: str | None) -> Tensor:
    """The number of elements that come before each value, whatever their order."""
    dtype = result_type(sorted_sequence, x)
    keys, wanted = (traced(sort_key(each.to(dtype)), each.shape) for each in (sorted_sequence, x))
    row, values = aten.unsqueeze(keys, -2) if keys.ndim > 1 else keys, aten.unsqueeze(wanted, -1)
    return aten.sum(row <= values if right or side == "right" else row < values, -1)


@translates("_unique2")
def unique(x: Tensor, result: Sequence[Tensor]) -> list[Tensor | Term]:
    """By sorting, since ONNX Runtime's Unique loses its way at a NaN."""
    ordered, order = aten.sort(aten.flatten(x))
    values, runs, counts = _runs(ordered, 0)
    return [values, *_optional(term(_scattered(runs, 0, order, runs)), term(counts), result)]


@translates("unique_dim")
def unique_slices(x: Tensor, dim: int, result: Sequence[Tensor]) -> list[Term]:
    key, axis = term(x, float64 if x.dtype in FLOATS else int64), wrap_axis(dim, x.ndim)
    values, _, inverse, counts = emit("Unique", [key], [key.dtype, *[int64] * 3], axis=axis)
    return [values, *_optional(inverse, counts, result)]


@translates("unique_consecutive")
def unique_consecutive(x: Tensor, dim: int | None, result: Sequence[Tensor]) -> list[Tensor | Term]:
    x, axis = (aten.flatten(x), 0) if dim is None or not x.ndim else (x, wrap_axis(dim, x.ndim))
    values, runs, counts = _runs(x, axis)
    return [values, *_optional(term(runs), term(counts), result)]


def _runs(x: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """Of the runs of equal slices: the first of each, the run of each slice, and their lengths."""
    others = [each for each in range(x.ndim) if each != axis]
    starts = aten.any.dims(x != aten.roll(x, [1], [axis]), others) | (arange(x.shape[axis]) == 0)
    runs = aten.cumsum(starts, 0) - 1
    return along(x, axis, starts), runs, aten.bincount(runs)


def _optional(inverse: Term, counts: Term, result: Sequence[Tensor]) -> list[Term]:
    """What the call does not ask for is an empty vector."""
    nothing = node("Slice", counts, [0], [0])
    is_absent = [each.ndim == 1 and known(each.shape[0] == 0) for each in result[1:]]
    inverse = nothing if is_absent[0] else reshaped(inverse, result[1].shape)
    return [inverse, nothing if is_absent[1] else counts]
