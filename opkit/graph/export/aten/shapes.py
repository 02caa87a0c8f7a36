"""Views and copies. An ONNX value has no strides, so a view is a copy like any other."""

from collections.abc import Mapping, Sequence

from opkit.core.conditions import known, wrap_axis
from opkit.core.dims import Dim, Shape, maximum, simplified
from opkit.core.dtypes import INTEGERS, int64
from opkit.core.errors import UnsupportedError
from opkit.core.storage import Storage
from opkit.core.tensor import Tensor
from opkit.graph.export.table import translates
from opkit.graph.export.terms import Input, Term, emit, node, term, vector, where
from opkit.kernels.typed import aten

_LAST = 2**63 - 1

translates("alias clone detach lift_fresh _to_copy fused::reorder")(lambda x: x)


def reshaped(x: Tensor | Term, shape: Shape) -> Term:
    """One symbolic length among positive ones is written as -1, which takes no nodes."""
    lens = [simplified(length) for length in shape]
    if sum(not (isinstance(length, int) and length > 0) for length in lens) == 1:
        lens = [length if isinstance(length, int) else -1 for length in lens]
    return node("Reshape", x, lens, allowzero=1)


@translates("view reshape squeeze")
def view(x: Tensor, result: Tensor) -> Tensor | Term:
    is_same = x.ndim == result.ndim and all(map(_are_equal, x.shape, result.shape))
    return x if is_same else reshaped(x, result.shape)


def _are_equal(a: Dim, b: Dim) -> bool:
    return known(a == b)


@translates("view.dtype")
def view_as_dtype(x: Tensor, result: Tensor) -> Tensor:
    are_integers = x.dtype in INTEGERS and result.dtype in INTEGERS
    if x.dtype != result.dtype and not (are_integers and x.dtype.itemsize == result.dtype.itemsize):
        raise UnsupportedError(f"opkit cannot write a view of {x.dtype} as {result.dtype} in ONNX.")
    return x


@translates("unsqueeze")
def unsqueeze(x: Tensor, dim: int) -> Term:
    return node("Unsqueeze", x, [wrap_axis(dim, x.ndim + 1)])


@translates("permute")
def permute(x: Tensor, dims: Sequence[int]) -> Tensor | Term:
    order = [wrap_axis(axis, x.ndim) for axis in dims]
    return x if order == sorted(order) else node("Transpose", x, perm=order)


@translates("transpose t")
def transpose(x: Tensor, dim0: int = 0, dim1: int = -1) -> Tensor | Term:
    a, b = wrap_axis(dim0, x.ndim), wrap_axis(dim1, x.ndim)
    return permute(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


@translates("expand")
def expand(x: Tensor, result: Tensor) -> Tensor | Term:
    old = (*[1] * (result.ndim - x.ndim), *x.shape)
    lens = [1 if known(a == b) else b for a, b in zip(old, result.shape, strict=True)]
    is_same = x.ndim == result.ndim and all(known(length == 1) for length in lens)
    return x if is_same else node("Expand", x, lens)


translates("copy")(lambda src, result: aten.expand(src, result.shape))


@translates("repeat")
def repeat(x: Tensor, repeats: Sequence[Dim]) -> Tensor | Term:
    x = aten.view(x, [*[1] * (len(repeats) - x.ndim), *x.shape])
    return node("Tile", x, repeats) if repeats else x


@translates("slice")
def slice_(x: Tensor, dim: int, start: Dim | None, end: Dim | None, step: Dim) -> Term:
    first, last = 0 if start is None else start, _LAST if end is None else end
    return node("Slice", x, [first], [last], [wrap_axis(dim, x.ndim)], [step])


@translates("narrow")
def narrow(x: Tensor, dim: int, start: Dim, length: Dim) -> Term:
    first = vector([start])
    if not known(start >= 0):
        first = where(first < 0, first + vector([x.shape[dim]]), first)
    return node("Slice", x, first, first + vector([length]), [dim])


@translates("select")
def select(x: Tensor, dim: int, index: Dim) -> Term:
    return node("Gather", x, term(index, int64), axis=wrap_axis(dim, x.ndim))


translates("unbind")(lambda x, dim, result: [select(x, dim, i) for i in range(len(result))])


@translates("split split_with_sizes")
def split(x: Tensor, dim: int, result: Sequence[Tensor]) -> list[Term]:
    lens = vector([part.shape[dim] for part in result])
    return emit("Split", [term(x), lens], [x.dtype] * len(result), axis=wrap_axis(dim, x.ndim))


@translates("cat")
def cat(tensors: Sequence[Tensor], dim: int, result: Tensor) -> Term:
    """aten passes over an empty vector among tensors of another rank."""
    parts = [term(each, result.dtype) for each in tensors if each.ndim == result.ndim]
    return node("Concat", *parts, axis=dim if result.ndim > 1 else 0)


translates("stack")(lambda tensors, dim: aten.cat([aten.unsqueeze(x, dim) for x in tensors], dim))


@translates("flip")
def flip(x: Tensor, dims: Sequence[int]) -> Tensor | Term:
    count = len(dims)
    if not (count and x.ndim):
        return x
    return node("Slice", x, [-1] * count, [-_LAST] * count, dims, [-1] * count)


def arange(length: Dim) -> Tensor:
    return aten.arange(length, device="meta")


def along(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """`x` at these places on one axis, which the index's axes replace."""
    return aten.index(x, [*[None] * wrap_axis(axis, x.ndim), index])


@translates("roll")
def roll(x: Tensor, shifts: Sequence[Dim], dims: Sequence[int]) -> Tensor:
    if not dims or not x.ndim:
        return aten.reshape(roll(aten.flatten(x), shifts[:1], [0]), x.shape)
    for shift, axis in zip(shifts, dims, strict=True):
        length = x.shape[axis]
        x = along(x, axis, aten.remainder(arange(length) - shift, maximum(length, 1)))
    return x


@translates("unfold")
def unfold(x: Tensor, dimension: int, size: int, step: int, result: Tensor) -> Tensor:
    if not x.ndim:
        return aten.expand(x, result.shape)
    axis = wrap_axis(dimension, x.ndim)
    places = aten.unsqueeze(arange(result.shape[axis]) * step, 1) + arange(size)
    return aten.movedim(along(x, axis, places), axis + 1, -1)


@translates("diagonal")
def diagonal(x: Tensor, offset: int, dim1: int, dim2: int, result: Tensor) -> Tensor:
    places, matrices = arange(result.shape[-1]), aten.movedim(x, [dim1, dim2], [-2, -1])
    flat = (places + max(-offset, 0)) * x.shape[dim2] + places + max(offset, 0)
    return along(aten.flatten(matrices, -2), -1, flat)


@translates("diag_embed")
def diag_embed(x: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    x = aten.constant_pad_nd(x, [max(offset, 0), max(-offset, 0)])
    places = arange(x.shape[-1])
    is_on = aten.unsqueeze(places, 1) + offset == places
    return aten.movedim(aten.masked_fill(aten.unsqueeze(x, -2), ~is_on, 0), [-2, -1], [dim1, dim2])


@translates("as_strided")
def as_strided(
    x: Tensor, result: Tensor, stride: Sequence[Dim], bases: Mapping[Storage, Tensor]
) -> Tensor:
    if (base := bases.get(x.storage)) is None:
        raise UnsupportedError("it reads its input's storage, whose layout ONNX does not keep.")
    memory = aten.flatten(aten.permute(base, base.descriptor.dim_order))
    places = aten.full([], result.offset, dtype=int64, device="meta")
    for length, step in zip(result.shape, stride, strict=True):
        places = aten.unsqueeze(places, -1) + arange(length) * step
    return along(memory, 0, places)


translates("tril")(lambda x, diagonal: node("Trilu", x, term(diagonal, int64), upper=0))
translates("triu")(lambda x, diagonal: node("Trilu", x, term(diagonal, int64), upper=1))


def _pads(x: Tensor, pad: Sequence[Dim]) -> Input:
    """aten lists a pair for each axis from the last. ONNX lists all the fronts, then the backs."""
    none = [0] * (x.ndim - len(pad) // 2)
    return [*none, *pad[::2][::-1], *none, *pad[1::2][::-1]]


@translates("constant_pad_nd")
def constant_pad(x: Tensor, pad: Sequence[Dim], value: float) -> Tensor | Term:
    is_same = all(known(width == 0) for width in pad)
    return x if is_same else node("Pad", x, _pads(x, pad), value)


def _edge_pad(x: Tensor, padding: Sequence[Dim], mode: str) -> Tensor | Term:
    if all(known(width >= 0) for width in padding):
        return node("Pad", x, _pads(x, padding), mode=mode)
    for axis, (front, back) in enumerate(zip(padding[::2], padding[1::2], strict=True), 1):
        last = x.shape[-axis] - 1
        places = arange(last + 1 + front + back) - front
        inside = aten.clamp(places, 0, last) if mode == "edge" else last - abs(last - abs(places))
        x = along(x, -axis, inside)
    return x


for _rank in (1, 2, 3):
    translates(f"reflection_pad{_rank}d")(lambda x, padding: _edge_pad(x, padding, "reflect"))
    translates(f"replication_pad{_rank}d")(lambda x, padding: _edge_pad(x, padding, "edge"))


@translates("pixel_shuffle")
def pixel_shuffle(x: Tensor, upscale_factor: int, result: Tensor) -> Tensor:
    split = [*result.shape[:-2], upscale_factor, upscale_factor, *x.shape[-2:]]
    return aten.reshape(aten.movedim(aten.reshape(x, split), [-4, -3], [-3, -1]), result.shape)


@translates("pixel_unshuffle")
def pixel_unshuffle(x: Tensor, downscale_factor: int, result: Tensor) -> Tensor:
    height, width = result.shape[-2:]
    split = [*x.shape[:-2], height, downscale_factor, width, downscale_factor]
    return aten.reshape(aten.movedim(aten.reshape(x, split), [-3, -1], [-4, -3]), result.shape)
