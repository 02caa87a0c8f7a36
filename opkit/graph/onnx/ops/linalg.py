"""Linear algebra: MatMul, Gemm, Trilu, EyeLike, Det and Einsum."""

import re
from collections.abc import Sequence
from typing import TypeAlias

from opkit.core.conditions import broadcast, require, require_equal
from opkit.core.dims import Dim, product
from opkit.core.dtypes import FLOATS, float64, widened
from opkit.core.errors import InvalidValueError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.graph.ir.fake_tensor import FakeTensor, wants_only_shapes
from opkit.graph.onnx.ops.common import arange_along, aten_op, scalar
from opkit.graph.onnx.schemas import dtype_of
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten

Labels: TypeAlias = list[str]  # one for each axis
Operand: TypeAlias = tuple[Tensor, Labels]

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"

operator("MatMul")(aten_op("matmul"))


@operator("Gemm", since=7)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require(a.ndim == b.ndim == 2, f"'A' {a.shape} and 'B' {b.shape} must be matrices.")
    if a.dtype not in FLOATS and (alpha % 1 or beta % 1):
        raise UnsupportedError("opkit's Gemm of integers needs a whole 'alpha' and 'beta'.")
    if c is None:
        c, beta = aten.zeros([], dtype=a.dtype, device=a.device), 0
    left, right = aten.t(a) if transA else a, aten.t(b) if transB else b
    return aten.addmm(c, left, right, beta=beta, alpha=alpha)


@operator("Gemm", since=29)
def gemm_of_any_rank(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require(a.ndim > 0 and b.ndim == 2, f"'A' {a.shape} needs an axis, and 'B' {b.shape} two.")
    if a.ndim == 2:
        return gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    a = aten.transpose(a, -1, -2) if transA and a.ndim > 1 else a
    rows, columns = product(a.shape[:-1]), b.shape[0 if transB else 1]
    shape = (*a.shape[:-1], columns)
    c = None if c is None else aten.reshape(aten.expand(c, shape), [rows, columns])
    y = gemm(aten.reshape(a, [rows, a.shape[-1]]), b, c, alpha=alpha, beta=beta, transB=transB)
    return aten.reshape(y, shape)


def _diagonal_offsets(x: Tensor) -> Tensor:
    """Each element's diagonal: 0 is the main one, and those above it are positive."""
    return arange_along(x.shape[-1], 1, 2, x.device) - arange_along(x.shape[-2], 0, 2, x.device)


@operator("Trilu", since=14)
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    require(x.ndim >= 2, f"'input' needs two axes or more, found shape {x.shape}.")
    numbers, edge = _diagonal_offsets(x), 0 if k is None else scalar(k, "k")
    return aten.masked_fill(x, numbers < edge if upper else numbers > edge, 0)


@operator("EyeLike", since=9)
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    require(x.ndim == 2, f"'input' must be a matrix, found shape {x.shape}.")
    return (_diagonal_offsets(x) == k).to(x.dtype if dtype is None else dtype_of(dtype))


@operator("Det", since=11)
def det(x: Tensor) -> Tensor:
    """Gaussian elimination. Each step removes the first column and the row that holds its pivot."""
    require(x.ndim >= 2, f"'X' needs two axes or more, found shape {x.shape}.")
    size = require_equal(x.shape[-2], x.shape[-1], "the last two lengths of 'X'")
    if x.device == "meta":
        return FakeTensor(x.shape[:-2], x.dtype)
    rest, result = x.to(float64), aten.ones([*x.shape[:-2], 1, 1], dtype=float64, device=x.device)
    for left in range(int(size), 0, -1):
        best = aten.argmax(aten.abs(rest[..., :1]), -2, True)
        row = aten.gather(rest, -2, aten.expand(best, [*x.shape[:-2], 1, left]))
        pivot = row[..., :1]
        result = result * aten.where(best == 0, pivot, -pivot)
        swapped = aten.where(arange_along(left, 0, 2, x.device) == best, rest[..., :1, :], rest)
        factors = swapped[..., 1:, :1] / aten.where(pivot == 0, 1, pivot)
        rest = swapped[..., 1:, 1:] - factors * row[..., 1:]
    return result[..., 0, 0].to(x.dtype)


def _labels(term: str, dots: int) -> Labels:
    """The axes of an ellipsis are numbered from its end, as broadcasting aligns them."""
    before, ellipsis, after = term.partition("...")
    return [*before, *(str(-n) for n in range(dots if ellipsis else 0, 0, -1)), *after]


def _parsed(equation: str, inputs: Sequence[Tensor]) -> tuple[list[Labels], Labels]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(inputs) or not all(re.fullmatch(_TERM, t) for t in (*terms, right)):
        raise InvalidValueError(f"{equation!r} is no equation for {len(inputs)} inputs.")
    labelled, most = [], 0
    for term, tensor in zip(terms, inputs, strict=True):
        dots = tensor.ndim - len(term.replace("...", ""))
        labelled.append(_labels(term, dots))
        require(len(labelled[-1]) == tensor.ndim, f"{term!r} does not fit shape {tensor.shape}.")
        most = max(most, dots)
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    result = _labels(right, most)
    if len(set(result)) < len(result) or not all(c in left for c in right if c.isalpha()):
        raise InvalidValueError(f"in {equation!r}, a letter of the output repeats or is new.")
    return labelled, result


@operator("Einsum", since=12)
def einsum(*inputs: Tensor, equation: str, device: str) -> Tensor:
    """The equation becomes diagonals, sums and batched matrix products, from left to right."""
    labelled, result = _parsed(equation, inputs)
    lengths: dict[str, Dim] = {}
    for tensor, labels in zip(inputs, labelled, strict=True):
        for label, length in zip(labels, tensor.shape, strict=True):
            require_equal(tensor.shape[labels.index(label)], length, f"the lengths of {label!r}")
            (lengths[label],) = broadcast((lengths.get(label, 1),), (length,))
    if wants_only_shapes(device):
        return FakeTensor(tuple(lengths[label] for label in result), inputs[0].dtype)
    first, *rest = (_prepared(*pair, lengths) for pair in zip(inputs, labelled, strict=True))
    while rest:
        second = rest.pop(0)
        wanted = [*result, *(label for _, labels in rest for label in labels)]
        first = _contracted(first, second, wanted, lengths)
    return _arranged(first, [result], lengths, flatten=False).to(inputs[0].dtype)


def _prepared(x: Tensor, labels: Labels, lengths: dict[str, Dim]) -> Operand:
    """Take the diagonal for each repeated label, and broadcast every axis to its full length."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        a, b = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        x = aten.diagonal(x, 0, a, b)
        labels = [*labels[:a], *labels[a + 1 : b], *labels[b + 1 :], repeated[0]]
    return aten.expand(x.to(widened(x.dtype)), [lengths[label] for label in labels]), labels


def _arranged(
    operand: Operand, groups: list[Labels], lengths: dict[str, Dim], flatten: bool = True
) -> Tensor:
    """Sum over the labels that no group names, and put the other axes in the order of `groups`.

    With `flatten`, each group becomes one axis.
    """
    x, labels = operand
    order = [label for group in groups for label in group]
    if others := [axis for axis, label in enumerate(labels) if label not in order]:
        x, labels = aten.sum(x, others, dtype=x.dtype), [each for each in labels if each in order]
    x = aten.permute(x, [labels.index(label) for label in order])
    sizes = [product([lengths[label] for label in group]) for group in groups]
    return aten.reshape(x, sizes) if flatten else x


def _contracted(a: Operand, b: Operand, wanted: Labels, lengths: dict[str, Dim]) -> Operand:
    """The product of two operands, summed over the labels that are not `wanted` afterwards."""
    batch = [label for label in a[1] if label in b[1] and label in wanted]
    inner = [label for label in a[1] if label in b[1] and label not in wanted]
    rows = [label for label in a[1] if label not in b[1] and label in wanted]
    columns = [label for label in b[1] if label not in a[1] and label in wanted]
    left = _arranged(a, [batch, rows, inner], lengths)
    right = _arranged(b, [batch, inner, columns], lengths)
    labels = batch + rows + columns
    return aten.reshape(aten.bmm(left, right), [lengths[label] for label in labels]), labels
