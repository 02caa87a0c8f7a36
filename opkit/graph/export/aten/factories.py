"""Tensors made from numbers. A random one has the same distribution, but the runtime's numbers."""

from collections.abc import Callable, Mapping

from onnx import helper

from opkit.core.dims import Dim
from opkit.core.dtypes import FLOATS, float32, float64, int64, widened
from opkit.core.tensor import Tensor
from opkit.graph.export.aten.functions import log, log1p
from opkit.graph.export.aten.shapes import arange
from opkit.graph.export.table import translates
from opkit.graph.export.terms import Number, Term, node, term, traced, where
from opkit.kernels.typed import aten


def filled(value: Number, result: Tensor) -> Term:
    element = term(value, result.dtype)
    return node("Expand", element, result.shape) if result.ndim else element


translates("zeros empty empty_permuted empty_strided")(lambda result: filled(0, result))
translates("ones")(lambda result: filled(1, result))
translates("full full_like")(lambda fill_value, result: filled(fill_value, result))
translates("scalar_tensor")(lambda s, result: filled(s, result))
translates("fill")(lambda value, result: filled(value, result))


@translates("arange")
def range_(result: Tensor, start: Dim | float = 0, step: Dim | float = 1) -> Term:
    """ONNX's Range would count the elements in floats, and add up its steps' rounding errors."""
    places = node("Range", term(0), term(result.shape[0]), 1)
    places = places.to(float64) if result.dtype in FLOATS else places
    places = places if isinstance(step, int) and step == 1 else places * step
    return places if isinstance(start, int) and start == 0 else places + start


@translates("linspace logspace")
def linspace(
    start: Number, end: Number, steps: int, result: Tensor, base: float | None = None
) -> Term:
    first, last = (term(each, result.dtype).to(float64) for each in (start, end))
    places, step = term(arange(steps), float64), (last - first) / max(steps - 1, 1)
    found = where(
        places < max(steps // 2, 1), first + step * places, last - step * (steps - 1 - places)
    )
    return found if base is None else node("Pow", term(base, float64), found)


def _triangle(keep: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def indices(row: int, col: int, offset: int) -> Tensor:
        return aten.t(aten.nonzero(keep(aten.ones([row, col], device="meta"), offset)))

    return indices


translates("tril_indices")(_triangle(aten.tril))
translates("triu_indices")(_triangle(aten.triu))


def _draw(op_type: str, like: Tensor) -> Term:
    dtype = widened(like.dtype) if like.dtype in FLOATS else float64
    zeros = node("Expand", term(0, float32), like.shape)
    return node(op_type, zeros, gives=dtype, dtype=helper.np_dtype_to_tensor_dtype(dtype))


def _uniform(like: Tensor) -> Term:
    return _draw("RandomUniformLike", like)


@translates("rand rand_like")
def rand(result: Tensor) -> Term:
    """Rounding to 16 bits must not give 1."""
    drawn = _uniform(result).to(result.dtype)
    return drawn if result.dtype.itemsize > 2 else where(drawn < 1, drawn, 0)


@translates("randn randn_like normal")
def normal(result: Tensor, mean: Number = 0, std: Number = 1) -> Term:
    return _draw("RandomNormalLike", result) * std + mean


@translates("uniform")
def uniform(result: Tensor, arguments: Mapping[str, float]) -> Term:
    return _uniform(result) * (arguments["to"] - arguments["from"]) + arguments["from"]


@translates("randint randint_like")
def randint(result: Tensor, high: Dim, low: Dim = 0) -> Term:
    return node("Floor", _uniform(result).to(float64) * (high - low)).to(int64) + low


translates("exponential")(lambda result, lambd: -log1p(-_uniform(result)) / lambd)
translates("bernoulli.Tensor")(lambda result, p: _uniform(result) < p)
translates("randperm")(lambda result: aten.argsort(traced(_uniform(result), result.shape)))


@translates("native_dropout", widens=True)
def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Term, Term]:
    p = 0 if train is False else p
    kept = _uniform(x) >= p
    return term(x) * kept.to(x.dtype) * (1 / (1 - p) if p < 1 else 0), kept


@translates("multinomial", widens=True)
def multinomial(x: Tensor, num_samples: Dim, replacement: bool) -> Tensor:
    """Each outcome waits for an exponential time at its own rate, and the first to come wins."""
    if replacement:
        x = aten.expand(aten.unsqueeze(x, -2), [*x.shape[:-1], num_samples, x.shape[-1]])
    speeds = traced(term(x) / -log(_uniform(x)), x.shape)
    return aten.argmax(speeds, -1) if replacement else aten.topk(speeds, num_samples)[1]
