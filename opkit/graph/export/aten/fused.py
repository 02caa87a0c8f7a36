"""The compiler's fused operators, taken apart again.

Packing suits opkit's kernels alone, so a packed weight is written as the weight that it was.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from opkit.core.creation import from_numpy
from opkit.core.dtypes import Array, bool_, float32, int8, int16, int32, uint8
from opkit.core.errors import UnsupportedError
from opkit.core.tensor import Tensor
from opkit.graph.export.aten.shapes import arange
from opkit.graph.export.builder import builder
from opkit.graph.export.table import formula, translates
from opkit.graph.export.terms import Term, Traced, emit, node, stored, term, traced, where
from opkit.kernels.fused.convolution import unpack_filters
from opkit.kernels.fused.quantized.integer import unpack_integers
from opkit.kernels.typed import aten, fused

Arguments: TypeAlias = Mapping[str, Any]

_RUNTIME_BLOCKS = (16, 32, 64, 128, 256)  # the sizes that ONNX Runtime's MatMulNBits takes
_MICROSOFT = "com.microsoft"


def _packed(result: Tensor, *operands: Tensor | None) -> Traced:
    packed = traced(None, result)
    packed.packed_from = operands
    return packed


translates("fused::pack_matrix")(lambda matrix, result: _packed(result, matrix))
translates("fused::pack_filters")(lambda weight, result: _packed(result, weight))
translates("fused::winograd_filters")(lambda result: _packed(result))
translates("fused::pack_integers")(
    lambda matrix, zero_point, result: _packed(result, matrix, zero_point)
)
translates("fused::pack_nbits")(
    lambda codes, scales, zero_points, result: _packed(result, codes, scales, zero_points)
)


def _unpacked(
    packed: Traced, unpack: Callable[[Array], Sequence[Array | None]]
) -> Sequence[Tensor]:
    """What was packed: the operands of the packing node, or else new weights."""
    if packed.packed_from is None:
        if packed.weight is None:
            raise UnsupportedError("its packed weight is no constant, and no node here packs it.")
        parts = unpack(packed.weight.read().numpy())
        packed.packed_from = [None if x is None else stored(from_numpy(x)) for x in parts]
    return packed.packed_from


def _finished(sums: Tensor, arguments: Arguments) -> Tensor:
    """The epilogue, which the linear operators and the convolution share."""
    activation, alpha, beta = (arguments[name] for name in ("activation", "alpha", "beta"))
    for addend in (arguments["bias"], arguments["residual"]):
        sums = sums if addend is None else sums + addend
    if activation == "clamp":
        sums = aten.relu(sums) if (alpha, beta) == (0, math.inf) else aten.clamp(sums, alpha, beta)
    elif activation == "leaky_relu":
        sums = aten.leaky_relu(sums, alpha)
    elif activation == "gelu_tanh":
        sums = aten.gelu(sums, approximate="tanh")
    elif activation != "none":
        sums = getattr(aten, activation)(sums)
    gate: Tensor | None = arguments.get("gate")
    return sums if gate is None else sums * gate


@translates("fused::linear")
def linear(x: Tensor, panels: Traced, columns: int, arguments: Arguments) -> Tensor:
    def unpack(packed: Array) -> list[Array]:
        count, inner, width = packed.shape
        return [packed.swapaxes(0, 1).reshape(inner, count * width)[:, :columns]]

    return _finished(x @ _unpacked(panels, unpack)[0], arguments)


@translates("fused::linear_integers")
def linear_integers(
    x: Tensor, zero_point: Tensor | None, packed: Traced, columns: int, arguments: Arguments
) -> Tensor:
    unpack = functools.partial(unpack_integers, inner=int(x.shape[-1]), columns=columns)
    matrix, zeros = _unpacked(packed, unpack)
    left, right = (
        each.to(int32) if zero is None else each.to(int32) - zero
        for each, zero in ((x, zero_point), (matrix, zeros))
    )
    sums, scale = left @ right, arguments["scale"]
    return sums if scale is None else _finished(sums.to(float32) * scale, arguments)


@translates("fused::linear_nbits")
def linear_nbits(
    x: Tensor, packed: Traced, bits: int, block_size: int, columns: int, arguments: Arguments
) -> Tensor:
    blocks, size = packed.shape[1], block_size * bits // 8

    def unpack(array: Array) -> list[Array | None]:
        rows = array.transpose(0, 3, 1, 2).reshape(-1, *array.shape[1:3])[:columns]
        header = rows.shape[-1] - size // 4
        scales, *zeros = (rows[..., line].view(float32) for line in range(header))
        codes = np.ascontiguousarray(rows[..., header:]).view(uint8)
        return [codes, scales, zeros[0] if zeros else None]

    codes, scales, zeros = _unpacked(packed, unpack)
    if codes.dtype == int8:
        codes, zeros = (codes.to(int16) + 128).to(uint8), zeros + 128
    if codes.ndim == 2:
        codes = aten.constant_pad_nd(codes, [0, blocks * size - codes.shape[1]])
        codes = aten.reshape(codes, [columns, blocks, size])
    return _finished(fused.matmul_nbits(x, codes, scales, zeros, x.shape[-1], bits), arguments)


@translates("fused::matmul_nbits", widens=True)
def matmul_nbits(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    in_features: int,
    bits: int,
) -> Tensor | Term:
    """ONNX Runtime's operator where it serves, and otherwise the weight is expanded."""
    columns, blocks, size = codes.shape
    block_size = size * 8 // bits
    if zero_points is None and block_size in _RUNTIME_BLOCKS and x.ndim > 1:
        builder().opsets.setdefault(_MICROSOFT, 1)
        options = {"K": in_features, "N": columns, "bits": bits, "block_size": block_size}
        inputs = [term(x), term(codes), term(scales, float32)]
        return emit("MatMulNBits", inputs, [float32], domain=_MICROSOFT, **options)[0]
    steps = aten.unsqueeze(codes, -1) >> (arange(8 // bits) * bits) & (1 << bits) - 1
    steps = aten.reshape(steps, [columns, blocks, block_size]).to(float32)
    middle = 1 << bits - 1 if zero_points is None else aten.unsqueeze(zero_points, -1)
    weight = aten.flatten((steps - middle) * aten.unsqueeze(scales, -1), 1)
    return aten.linear(x, aten.slice(weight, 1, 0, in_features))


formula("fused::dequantize")(lambda codes, scale, zero_point: (codes - zero_point) * scale)


@translates("fused::saturate", widens=True)
def saturate(scaled: Tensor, zero_point: Tensor) -> Term:
    limits, whole = np.iinfo(zero_point.dtype), node("Round", scaled) + zero_point
    return where(whole > limits.min, node("Min", whole, limits.max), limits.min)


@translates("fused::convolution")
def convolution(
    x: Tensor, filters: Traced, channels: int, transposed: bool, groups: int, arguments: Arguments
) -> Tensor:
    (weight,) = _unpacked(filters, lambda a: [unpack_filters(a, channels, transposed, groups)])
    names = "bias", "stride", "padding", "dilation", "transposed", "output_padding", "groups"
    sums = aten.convolution(x, weight, *(arguments[name] for name in names))
    return _finished(sums, {**arguments, "bias": None})


translates("fused::rms_norm")(lambda x, weight, eps: aten.rms_norm(x, x.shape[-1:], weight, eps))


@translates("fused::attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    is_causal: bool,
    past_key: Tensor | None,
    past_value: Tensor | None,
    cleared: Tensor | None,
    zeroes_nan: bool,
) -> Tensor:
    def for_each_head(*parts: Tensor | None) -> Tensor:
        given = [each for each in parts if each is not None]
        return aten.cat(
            [aten.repeat_interleave(x, query.shape[1] // x.shape[1], 1) for x in given], 2
        )

    scores = query @ aten.mT(for_each_head(past_key, key)) * scale
    if mask is not None:
        scores = aten.where(mask, scores, -math.inf) if mask.dtype == bool_ else scores + mask
    if is_causal:
        is_later = aten.unsqueeze(arange(scores.shape[2]), 1) < arange(scores.shape[3])
        scores = aten.masked_fill(scores, is_later, -math.inf)
    weights = aten._softmax(scores, -1, False)
    weights = aten.masked_fill(weights, aten.isnan(weights), 0) if zeroes_nan else weights
    result = weights @ for_each_head(past_value, value)
    return result if cleared is None else aten.masked_fill(result, cleared, 0)
