"""Matrix products, normalization, distances and losses."""

import functools
from collections.abc import Sequence

from opkit.core.conditions import known, wrap_axis
from opkit.core.dims import Dim, product
from opkit.core.dtypes import float32
from opkit.core.tensor import Tensor
from opkit.graph.export.aten.shapes import along, reshaped
from opkit.graph.export.table import translates
from opkit.graph.export.terms import Term, emit, node, term
from opkit.kernels.typed import aten


@translates("matmul")
def matmul(x: Tensor, other: Tensor) -> Term:
    """ONNX Runtime leaves the product with a vector unwritten if the inner length is 0."""
    left = x if x.ndim > 1 else aten.unsqueeze(x, 0)
    found = node("MatMul", left, other if other.ndim > 1 else aten.unsqueeze(other, 1))
    rank = max(x.ndim, other.ndim, 2)
    added = [axis for axis, each in ((rank - 2, x), (rank - 1, other)) if each.ndim == 1]
    return node("Squeeze", found, added) if added else found


translates("mm bmm")(lambda x, mat2: matmul(x, mat2))
translates("mv")(lambda x, vec: matmul(x, vec))
translates("dot")(lambda x, tensor: matmul(x, tensor))


def _added(x: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Term:
    found = matmul(a, b) if alpha == 1 else matmul(a, b) * alpha
    return found if beta == 0 else found + (term(x) if beta == 1 else term(x) * beta)


translates("addmm", True)(lambda x, mat1, mat2, beta, alpha: _added(x, mat1, mat2, beta, alpha))
translates("addmv", True)(lambda x, mat, vec, beta, alpha: _added(x, mat, vec, beta, alpha))
translates("baddbmm", True)(
    lambda x, batch1, batch2, beta, alpha: _added(x, batch1, batch2, beta, alpha)
)


@translates("linear", widens=True)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Term:
    found = matmul(x, aten.t(weight))
    return found if bias is None else found + bias


def _softmax(op_type: str, x: Tensor, dim: int) -> Term:
    found = node(op_type, aten.atleast_1d(x), axis=wrap_axis(dim, x.ndim))
    return found if x.ndim else reshaped(found, ())


translates("_softmax", widens=True)(functools.partial(_softmax, "Softmax"))


@translates("_log_softmax", widens=True)
def log_softmax(x: Tensor, dim: int) -> Term:
    """ONNX Runtime's kernel for float64 turns NaN into a number."""
    if x.dtype == float32 or not x.ndim:
        return _softmax("LogSoftmax", x, dim)
    axes = [wrap_axis(dim, x.ndim)]
    shifted = term(x) - node("ReduceMax", x, axes)
    return shifted - node("Log", node("ReduceSum", node("Exp", shifted), axes))


def _standardized(x: Tensor, axes: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    variance, mean = aten.var_mean(x, axes, correction=0, keepdim=True)
    rstd = aten.rsqrt(variance + eps)
    return (x - mean) * rstd, mean, rstd


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, lens: Sequence[Dim]) -> Tensor:
    x = x if weight is None else x * aten.reshape(weight, lens)
    return x if bias is None else x + aten.reshape(bias, lens)


def _channels(x: Tensor) -> list[Dim]:
    return [x.shape[1], *[1] * (x.ndim - 2)]


@translates("native_layer_norm", widens=True)
def layer_norm(
    x: Tensor, normalized_shape: list[Dim], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Sequence[Tensor | Term]:
    axis = x.ndim - len(normalized_shape)
    if x.dtype == float32 and known(product(normalized_shape) > 0):
        scale = aten.ones(normalized_shape, device="meta") if weight is None else weight
        inputs = [term(each) for each in (x, scale, bias) if each is not None]
        return emit("LayerNormalization", inputs, [float32] * 3, axis=axis, epsilon=float(eps))
    unit, mean, rstd = _standardized(x, [*range(axis, x.ndim)], eps)
    return _affine(unit, weight, bias, normalized_shape), mean, rstd


@translates("native_group_norm", widens=True)
def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, group: int, eps: float
) -> tuple[Tensor, ...]:
    groups = aten.reshape(x, [x.shape[0], group, product(x.shape[1:]) // group])
    unit, mean, rstd = _standardized(groups, [2], eps)
    found = _affine(aten.reshape(unit, x.shape), weight, bias, _channels(x))
    return found, aten.squeeze(mean, 2), aten.squeeze(rstd, 2)


@translates(
    "_native_batch_norm_legit _native_batch_norm_legit_no_training "
    "_native_batch_norm_legit_functional",
    widens=True,
)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    training: bool = False,
) -> Sequence[Tensor | Term]:
    running = [each for each in (running_mean, running_var) if each is not None]
    if not training:
        scale = aten.ones_like(running[0]) if weight is None else weight
        shift = aten.zeros_like(running[0]) if bias is None else bias
        vectors = [aten.flatten(each) for each in (scale, shift, *running)]
        nothing = aten.zeros([0], device="meta")
        if x.dtype == float32:  # `epsilon` is one
            return (
                node("BatchNormalization", x, *vectors, epsilon=float(eps)),
                nothing,
                nothing,
                *running,
            )
        scale = vectors[0] * aten.rsqrt(vectors[3] + eps)
        found = _affine(x, scale, vectors[1] - vectors[2] * scale, _channels(x))
        return found, nothing, nothing, *running
    axes = [0, *range(2, x.ndim)]
    unit, mean, rstd = _standardized(x, axes, eps)
    batch = aten.flatten(mean), aten.var(x, axes, correction=1)
    updated = [
        (1 - momentum) * old + momentum * new for old, new in zip(running, batch, strict=False)
    ]
    return _affine(unit, weight, bias, _channels(x)), batch[0], aten.flatten(rstd), *updated


@translates("_cdist_forward")
def cdist(x1: Tensor, x2: Tensor, p: float) -> Tensor:
    return _lengths(aten.unsqueeze(x1, -2) - aten.unsqueeze(x2, -3), p)


@translates("_pdist_forward")
def pdist(x: Tensor, p: float) -> Tensor:
    pairs = aten.nonzero_numpy(aten.triu(aten.ones([x.shape[0]] * 2, device="meta"), 1))
    return _lengths(along(x, 0, pairs[0]) - along(x, 0, pairs[1]), p)


def _lengths(gaps: Tensor, p: float) -> Tensor:
    """The added 0 changes no norm, and gives that of nothing a value."""
    return aten.linalg_vector_norm(aten.constant_pad_nd(gaps, [0, 1]), p, [-1])


@translates("binary_cross_entropy", widens=True)
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    right, wrong = (aten.clamp(each, -100) for each in (aten.log(x), aten.log1p(-x)))
    losses = (target - 1) * wrong - target * right
    losses = losses if weight is None else losses * weight
    return (losses, aten.mean(losses), aten.sum(losses))[reduction]
