"""Operators that evaluate a formula at evenly spaced places: AffineGrid and the cosine windows."""

# mypy: warn-return-any=False

import math

from opkit.core.conditions import require
from opkit.core.dims import Dim, maximum
from opkit.core.dtypes import float64
from opkit.core.tensor import Tensor
from opkit.graph.contents import lengths
from opkit.graph.onnx.ops.arithmetic import scalar
from opkit.graph.onnx.ops.measuring import dtype_of
from opkit.graph.onnx.ops.picking import counting
from opkit.graph.onnx.ops.precision import as_float32, rounded_once
from opkit.graph.onnx.ops.shaping import given_shape
from opkit.graph.onnx.ops.table import aten, operator
from opkit.graph.onnx.ops.windows import expect

_HAMMING_ALPHA, _HAMMING_BETA = as_float32(0.54), as_float32(0.46)


def _centres(steps: Tensor, length: Dim, align_corners: int) -> Tensor:
    """Where pixels lie, from -1 to 1. A lone pixel that is aligned is at 1, as in ONNX Runtime."""
    span = maximum(length - 1, 1) if align_corners else length
    offset = span - 2 * (length - 1) if align_corners else 1 - length
    return (2 * steps + offset).to(float64) / span


@operator("AffineGrid", since=20)
@rounded_once
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    shape = given_shape(size, "size")
    require(len(shape) in (4, 5), f"'size' must be N, C, H, W or N, C, D, H, W; found {shape}.")
    image, rank = shape[2:], len(shape) - 2
    expect(theta, (shape[0], rank, rank + 1), "theta")
    batch = theta.shape[0]
    columns = aten.unbind(aten.reshape(theta, [batch, *[1] * rank, rank, rank + 1]), -1)
    grid = columns[-1]
    for axis, length in enumerate(image):  # a point is (x, y, z), so the last axis is the first
        steps = counting(length, axis + 1, rank + 2, theta.device)
        centres = _centres(steps, length, align_corners).to(theta.dtype)
        grid = grid + centres * columns[rank - 1 - axis]
    return grid


def _cosine_window(size: Tensor, periodic: int, dtype: int, *weights: float) -> Tensor:
    """`a - b cos(t) + c cos(2t)` over one turn. A symmetric window of one element is its peak."""
    (length,) = lengths(scalar(size, "size"), "size")
    require(length >= 0, f"'size' must not be negative, found {length}.")
    steps = aten.arange(length, dtype=float64, device=size.device)
    turns = steps / (length if periodic else length - 1)
    turns = aten.where(aten.isnan(turns), 0.5, turns)  # 0 / 0
    angles, (a, b, c) = 2 * math.pi * turns, weights
    return (a + c * aten.cos(2 * angles) - b * aten.cos(angles)).to(dtype_of(dtype))


@operator("HannWindow", since=17)
def hann_window(size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_window(size, periodic, output_datatype, 0.5, 0.5, 0)


@operator("BlackmanWindow", since=17)
def blackman_window(size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_window(size, periodic, output_datatype, 0.42, 0.5, 0.08)


@operator("HammingWindow", since=17)
def hamming_window(size: Tensor, *, output_datatype: int = 1, periodic: int = 1) -> Tensor:
    return _cosine_window(size, periodic, output_datatype, 25 / 46, 21 / 46, 0)


@operator("HammingWindow", since=29)
def hamming_window_with_weights(
    size: Tensor,
    *,
    alpha: float = _HAMMING_ALPHA,
    beta: float = _HAMMING_BETA,
    output_datatype: int = 1,
    periodic: int = 1,
) -> Tensor:
    return _cosine_window(size, periodic, output_datatype, alpha, beta, 0)
