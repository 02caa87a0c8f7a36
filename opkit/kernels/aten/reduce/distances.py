"""The p-norm distances between rows: of two matrices (`cdist`), or within one (`pdist`).

All the differences at once would take rows x rows x features elements, so the kernels work on
blocks of rows, and the gradients on blocks of features.
"""

import math
from typing import Any

import numpy as np

from opkit.core.conditions import broadcast, known, require, require_equal
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, Truth, product
from opkit.core.dtypes import FLOATS, Array, float32, float64
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.kernels import DtypeRule, general, same
from opkit.kernels.aten import aten, library

_BLOCK = 1 << 17  # elements in a temporary, unless one step alone makes more
_FEW_ROWS = 25  # up to here, PyTorch finds a matrix product not worth its cancellation


def _blocks(length: Dim, size: Dim) -> list[slice]:
    """Slices that cover `length` steps, each of which makes `size` elements."""
    if not (isinstance(length, int) and isinstance(size, int) and length * size):
        return [slice(None)]
    step = max(_BLOCK // size, 1)
    return [slice(start, start + step) for start in range(0, length, step)]


def _norms(differences: Array, p: float) -> Any:
    """Along the last axis. It may overwrite its argument."""
    gaps = differences if p == 2 else np.abs(differences, out=differences)
    if p == math.inf:
        return gaps.max(-1, initial=0)
    if p == 0:
        return np.sign(gaps).sum(-1)  # how many features differ
    totals = np.vecdot(gaps, gaps) if p == 2 else (gaps**p).sum(-1)
    norms = totals ** (1 / p)
    # Powers leave the range long before the norm does. Those rows go again, with the largest at 1.
    is_lost = (totals < np.finfo(totals.dtype).tiny) | np.isinf(totals)
    if is_lost.any():
        rows = np.abs(gaps[is_lost])
        largest = rows.max(-1, initial=0)
        scale = np.where((largest > 0) & (largest < math.inf), largest, 1)
        norms[is_lost] = ((rows / scale[:, None]) ** p).sum(-1) ** (1 / p) * scale
    return norms


def _from_differences(x1: Array, x2: Array, p: float, shape: Any) -> Array:
    distances = np.empty(shape, x1.dtype)
    for rows in _blocks(shape[-2], distances[..., :1, :].size * x1.shape[-1]):
        distances[..., rows, :] = _norms(x1[..., rows, None, :] - x2[..., None, :, :], p)
    return distances


def _from_products(x1: Array, x2: Array) -> Any:
    """|a - b|² = |a|² - 2 a·b + |b|². That cancels for close rows, hence float64 and the clamp."""
    left, right = x1.astype(float64), x2.astype(float64).mT
    squares = -2 * left @ right
    squares += (left * left).sum(-1, keepdims=True)
    squares += (right * right).sum(-2, keepdims=True)
    return np.sqrt(np.maximum(squares, 0, out=squares), out=squares)


def _avoids_products(x1: Shape, x2: Shape, p: float, compute_mode: int | None) -> Truth:
    """Mode 1 asks for a matrix product, 2 for none, and 0 or None leaves it to the sizes."""
    if p != 2 or compute_mode in (1, 2):
        return p != 2 or compute_mode == 2
    return (x1[-2] <= _FEW_ROWS) & (x2[-2] <= _FEW_ROWS)


def _pull(grad: Tensor, x1: Tensor, x2: Tensor, distances: Tensor, p: float) -> Any:
    """The gradient for `x1`. Where a difference is 0 there is a kink, and PyTorch takes 0."""
    if p == 0:
        return None
    distances = aten.where(distances == 0, 1, distances)[..., None]
    parts = []
    for block in _blocks(x1.shape[-1], product(grad.shape)):
        differences = x1[..., :, None, block] - x2[..., None, :, block]
        if p == 2:
            slopes = differences / distances
        elif p == math.inf:
            slopes = aten.sign(differences) * (abs(differences) == distances)
        else:
            shares = aten.where(differences == 0, 1, abs(differences) / distances)
            slopes = aten.sign(differences) * shares ** (p - 1)
        parts.append(aten.sum(grad[..., None] * slopes, [-2]))
    return aten.cat(parts, -1)


def _require_norm(p: float) -> None:
    if not p >= 0:
        raise InvalidValueError(f"'p' must be 0 or more, found {p}.")


def _cdist_shape(
    x1: TensorDescriptor, x2: TensorDescriptor, p: float, compute_mode: int | None
) -> Shape:
    for name, x in (("x1", x1), ("x2", x2)):
        require(len(x.lens) >= 2, f"'{name}' needs rows and features, found shape {x.lens}.")
    require_equal(x1.lens[-1], x2.lens[-1], f"the features of 'x1' {x1.lens} and 'x2' {x2.lens}")
    _require_norm(p)
    if compute_mode not in (None, 0, 1, 2):
        raise InvalidValueError(f"'compute_mode' must be None, 0, 1 or 2, found {compute_mode}.")
    return (*broadcast(x1.lens[:-2], x2.lens[:-2]), x1.lens[-2], x2.lens[-2])


def _cdist_dtypes(
    x1: TensorDescriptor, x2: TensorDescriptor, p: float, compute_mode: int | None
) -> DtypeRule:
    """In PyTorch, only the matrix product takes 16-bit floats."""
    is_direct = known(_avoids_products(x1.lens, x2.lens, p, compute_mode))
    return same((float32, float64) if is_direct else FLOATS)


def _turned(matrices: Tensor) -> Any:
    return aten.transpose(matrices, -1, -2)


@general(
    library,
    "_cdist_forward(Tensor x1, Tensor x2, float p, int? compute_mode) -> Tensor",
    _cdist_dtypes,
    _cdist_shape,
    grad={
        "x1": lambda grad, x1, x2, result, p: _pull(grad, x1, x2, result, p),
        "x2": lambda grad, x1, x2, result, p: _pull(_turned(grad), x2, x1, _turned(result), p),
    },
)
def cdist(x1: Array, x2: Array, p: float, compute_mode: int | None, result: Any) -> Any:
    if _avoids_products(x1.shape, x2.shape, p, compute_mode):
        return _from_differences(x1, x2, p, result.lens)
    return _from_products(x1, x2)


def _pdist_shape(self: TensorDescriptor, p: float) -> Shape:
    require(len(self.lens) == 2, f"'self' must have 2 axes, found shape {self.lens}.")
    _require_norm(p)
    rows = self.lens[0]
    return (rows * (rows - 1) // 2,)


def _square(pairs: Tensor, rows: Dim) -> Any:
    """The symmetric matrix that has `pairs` above its diagonal, and 0 on it."""
    index = aten.arange(rows, device=pairs.device)
    zeros = aten.zeros([rows, rows], dtype=pairs.dtype, device=pairs.device)
    upper = aten.masked_scatter(zeros, index[:, None] < index, pairs)
    return upper + _turned(upper)


def _pdist_gradient(grad: Tensor, self: Tensor, result: Tensor, p: float) -> Any:
    rows = self.shape[0]
    return _pull(_square(grad, rows), self, self, _square(result, rows), p)


@general(
    library,
    "_pdist_forward(Tensor self, float p=2.) -> Tensor",
    same((float32, float64)),
    _pdist_shape,
    grad={"self": _pdist_gradient},
)
def pdist(self: Array, p: float) -> Any:
    """The pairs (0, 1), (0, 2), ... (1, 2), ...: what lies above the diagonal of `cdist`."""
    parts = []
    for rows in _blocks(len(self), self.size):
        distances = _norms(self[rows, None] - self[rows.start :], p)
        parts.append(distances[~np.tri(*distances.shape, dtype=np.bool)])
    return np.concatenate(parts)
