"""Pointwise operators and matrix products."""

import functools
from typing import Any

from opkit.core.conditions import require
from opkit.core.dtypes import FLOATS
from opkit.core.errors import UnsupportedError
from opkit.core.tensor import Tensor
from opkit.graph.onnx_dialect.table import aten, operator


def _same_as(aten_name: str) -> Any:
    return lambda *inputs: getattr(aten, aten_name)(*inputs)


for _name in ("Abs", "Exp", "IsNaN", "Log", "MatMul", "Neg", "Relu", "Sigmoid", "Sqrt", "Tanh"):
    operator(_name)(_same_as(_name.lower()))
for _name in ("Add", "Sub", "Mul"):
    operator(_name, since=7)(_same_as(_name.lower()))  # before that, broadcasting was not NumPy's


@operator("Div", since=7)
def div(a: Tensor, b: Tensor) -> Any:
    return aten.div(a, b) if a.dtype in FLOATS else aten.div(a, b, rounding_mode="trunc")


@operator("Sum", since=6)
def sum_(*terms: Tensor) -> Any:
    return functools.reduce(aten.add, terms)


@operator("IsInf", since=10)
def isinf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    if detect_negative and detect_positive:
        return aten.isinf(x)
    return aten.isinf(x) & (((x < 0) & bool(detect_negative)) | ((x > 0) & bool(detect_positive)))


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
