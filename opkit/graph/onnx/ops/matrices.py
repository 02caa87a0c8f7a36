"""Matrix products, and other operators on the last two axes."""

from typing import Any

from opkit.core.conditions import require, require_equal
from opkit.core.dims import product
from opkit.core.dtypes import FLOATS, float64
from opkit.core.errors import UnsupportedError
from opkit.core.tensor import Tensor
from opkit.graph.contents import StandIn
from opkit.graph.onnx.ops.arithmetic import same_as, scalar
from opkit.graph.onnx.ops.measuring import dtype_of
from opkit.graph.onnx.ops.picking import counting
from opkit.graph.onnx.ops.table import aten, operator

operator("MatMul")(same_as("matmul"))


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
) -> Any:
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
) -> Any:
    require(a.ndim > 0 and b.ndim == 2, f"'A' {a.shape} needs an axis, and 'B' {b.shape} two.")
    if a.ndim == 2:
        return gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    a = aten.transpose(a, -1, -2) if transA and a.ndim > 1 else a
    rows, columns = product(a.shape[:-1]), b.shape[0 if transB else 1]
    shape = (*a.shape[:-1], columns)
    c = None if c is None else aten.reshape(aten.expand(c, shape), [rows, columns])
    y = gemm(aten.reshape(a, [rows, a.shape[-1]]), b, c, alpha=alpha, beta=beta, transB=transB)
    return aten.reshape(y, shape)


def _diagonal_numbers(x: Tensor) -> Any:
    """0 on the main diagonal, positive above it."""
    return counting(x.shape[-1], 1, 2, x.device) - counting(x.shape[-2], 0, 2, x.device)


@operator("Trilu", since=14)
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Any:
    require(x.ndim >= 2, f"'input' needs two axes or more, found shape {x.shape}.")
    numbers, edge = _diagonal_numbers(x), 0 if k is None else scalar(k, "k")
    return aten.masked_fill(x, numbers < edge if upper else numbers > edge, 0)


@operator("EyeLike", since=9)
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Any:
    require(x.ndim == 2, f"'input' must be a matrix, found shape {x.shape}.")
    return (_diagonal_numbers(x) == k).to(x.dtype if dtype is None else dtype_of(dtype))


@operator("Det", since=11)
def det(x: Tensor) -> Any:
    """Gaussian elimination. Each turn takes away the first column, and the row with its pivot."""
    require(x.ndim >= 2, f"'X' needs two axes or more, found shape {x.shape}.")
    size = require_equal(x.shape[-2], x.shape[-1], "the last two lengths of 'X'")
    if x.device == "meta":
        return StandIn(x.shape[:-2], x.dtype)
    rest, result = x.to(float64), aten.ones([*x.shape[:-2], 1, 1], dtype=float64, device=x.device)
    for left in range(int(size), 0, -1):
        best = aten.argmax(aten.abs(rest[..., :1]), -2, True)
        row = aten.gather(rest, -2, aten.expand(best, [*x.shape[:-2], 1, left]))
        pivot = row[..., :1]
        result = result * aten.where(best == 0, pivot, -pivot)
        swapped = aten.where(counting(left, 0, 2, x.device) == best, rest[..., :1, :], rest)
        factors = swapped[..., 1:, :1] / aten.where(pivot == 0, 1, pivot)
        rest = swapped[..., 1:, 1:] - factors * row[..., 1:]
    return result[..., 0, 0].to(x.dtype)
