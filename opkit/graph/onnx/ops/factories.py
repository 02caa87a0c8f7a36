"""Operators that make a tensor from a few numbers: ConstantOfShape, Range and cosine windows."""

import math

from opkit.core import dtypes
from opkit.core.conditions import fresh_dim, known, require
from opkit.core.dims import Dim, maximum
from opkit.core.dtypes import float64
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.graph.inference.element_rules import as_ratio
from opkit.graph.ir.fake_tensor import contents_of, lengths, unknown_length
from opkit.graph.ir.nodes import Constant
from opkit.graph.ir.shapes import Element, Ratio
from opkit.graph.onnx.ops.common import as_float32, scalar, shape_operand
from opkit.graph.onnx.schemas import dtype_of
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten

_HAMMING_ALPHA, _HAMMING_BETA = as_float32(0.54), as_float32(0.46)


@operator("ConstantOfShape", since=9)
def constant_of_shape(shape: Tensor, *, value: Constant | None = None) -> Tensor:
    number, dtype = (0, "float32") if value is None else (value.tensor.item(), value.tensor.dtype)
    return aten.full(shape_operand(shape, "input"), number, dtype=dtype, device=shape.device)


@operator("Range", since=11)
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    operands = {"start": start, "limit": limit, "delta": delta}
    for name, tensor in operands.items():
        require(tensor.descriptor.numel == 1, f"{name!r} is one number, not shape {tensor.shape}.")
        operands[name] = aten.reshape(tensor, [])
    count = _steps({name: contents_of(tensor)[0] for name, tensor in operands.items()})
    opmath = dtypes.widened(start.dtype)
    steps = aten.arange(count, dtype=opmath, device=start.device)
    return (steps * operands["delta"].to(opmath) + operands["start"].to(opmath)).to(start.dtype)


def _steps(given: dict[str, Element]) -> Dim:
    if missing := [name for name, element in given.items() if element is None]:
        return unknown_length(missing[0])
    start, limit, delta = given.values()
    if isinstance(start, float) and isinstance(limit, float) and isinstance(delta, float):
        if delta == 0 or not abs((limit - start) / delta) < 2**63:
            raise InvalidValueError(f"a range from {start} to {limit} by {delta} has no end.")
        return max(math.ceil((limit - start) / delta), 0)
    ratios = [ratio for ratio in map(as_ratio, given.values()) if ratio and ratio.is_exact]
    if len(ratios) < len(given):
        return fresh_dim("its length depends on how floats are rounded.")
    return _exact_steps(*ratios)


def _exact_steps(start: Ratio, limit: Ratio, delta: Ratio) -> Dim:
    """`ceil((limit - start) / delta)` in integers, which may be symbolic."""
    span = (limit.top * start.bottom - start.top * limit.bottom) * delta.bottom
    step = delta.top * start.bottom * limit.bottom
    require(step != 0, "'delta' cannot be 0.")
    if known(step < 0):
        span, step = -span, -step
    return maximum((span + step - 1) // step if known(step > 0) else -(-span // step), 0)


def _cosine_window(size: Tensor, periodic: int, dtype: int, *weights: float) -> Tensor:
    """`a - b cos(t) + c cos(2t)` over one period. A symmetric window of length 1 holds its peak."""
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
