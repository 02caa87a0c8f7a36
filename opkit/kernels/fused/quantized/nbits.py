"""Floats times weights of 8, 4 or 2 bits, which are never expanded in memory.

`matmul_nbits` is what a graph holds. It takes the layout of blocks.py, and is written as two calls,
`pack_nbits` and `linear_nbits`, so a compiled graph packs once.
"""

from pathlib import Path

import numpy as np

from opkit.backends.launch import Buffer, Schedule
from opkit.core.conditions import require, require_equal
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, product
from opkit.core.dtypes import Array, bfloat16, float16, float32, int8, int32, uint8
from opkit.core.errors import DTypeError, InvalidValueError
from opkit.core.tensor import Tensor
from opkit.kernels import DtypeRule, composite, elementwise, general, interruptible, same
from opkit.kernels.aten.matmul import cpu as matmul
from opkit.kernels.cpu.launch import kernel, launch
from opkit.kernels.fused import library, linear
from opkit.kernels.fused.quantized.blocks import SMALLEST_BLOCK
from opkit.kernels.typed import aten, fused

PANEL = matmul.PANEL_BYTES // 4  # columns, each with a word in a line
_CPP = Path(__file__).with_suffix(".cpp")
_AT_ONCE = 1 << 18  # the weights that the NumPy kernel expands at a time


def check_format(bits: int, block_size: Dim) -> None:
    if bits not in (2, 4, 8):
        raise InvalidValueError(f"'bits' must be 2, 4 or 8, found {bits}.")
    problem = (
        f"a block must hold a positive multiple of {SMALLEST_BLOCK} codes, found {block_size}."
    )
    require((block_size > 0) & (block_size % SMALLEST_BLOCK == 0), problem)


@composite(
    library,
    "matmul_nbits(Tensor input, Tensor codes, Tensor scales, Tensor? zero_points, "
    "int in_features, int bits) -> Tensor",
)
def matmul_nbits(
    input: Tensor,
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    in_features: int,
    bits: int,
) -> Tensor:
    """`input @ ((codes - zero_points) * scales).T`, in float32, rounded to the input's dtype."""
    if input.dtype not in (float32, float16, bfloat16):
        raise DTypeError(f"'input' must be float32, float16 or bfloat16, found {input.dtype}.")
    require(input.ndim > 0, "'input' needs an axis of features, found a 0-dim tensor.")
    require(codes.ndim == 3, f"'codes' must have 3 axes, found shape {codes.shape}.")
    require_equal(
        input.shape[-1], in_features, f"the last length of {input.shape} and the weight's"
    )
    columns, blocks, block_bytes = codes.shape
    block_size = block_bytes * 8 // max(bits, 1)
    zero_points = None if zero_points is None else zero_points.to(float32)
    rows = aten.reshape(codes, [columns, blocks * block_bytes])
    packed = fused.pack_nbits(rows, scales.to(float32), zero_points, bits, block_size)
    x = aten.reshape(input.to(float32), [product(input.shape[:-1]), in_features])
    y = fused.linear_nbits(x, packed, bits, block_size, columns)
    return aten.view(y, [*input.shape[:-1], columns]).to(input.dtype)


def _packed_shape(
    codes: TensorDescriptor,
    scales: TensorDescriptor,
    zero_points: TensorDescriptor | None,
    bits: int,
    block_size: int,
) -> Shape:
    check_format(bits, block_size)
    require(len(codes.lens) == 2, f"'codes' must have 2 axes, found shape {codes.lens}.")
    if codes.dtype == int8 and (bits != 8 or zero_points is None):
        raise DTypeError("'codes' must be uint8, unless they have 8 bits and zero points.")
    wanted = codes.lens[0], -(-codes.lens[1] * 8 // (block_size * bits))
    linear.require_shape(scales, wanted, "scales")
    linear.require_shape(zero_points, wanted, "zero_points")
    header = 1 if zero_points is None else 2
    return -(-wanted[0] // PANEL), wanted[1], header + block_size * bits // 32, PANEL


@general(
    library,
    "pack_nbits(Tensor codes, Tensor scales, Tensor? zero_points, int bits, int block_size) "
    "-> Tensor",
    same((float32,), fixed={"codes": (uint8, int8)}, results=(int32,)),
    _packed_shape,
)
def pack_nbits(
    codes: Array, scales: Array, zero_points: Array | None, result: TensorDescriptor
) -> Array:
    """The weight in the order in which the kernel reads it: (panel, block, line, column).

    A line has a word for each column of the panel. A block's first line holds the bits of its
    scales, the next those of its zero points if there are any, and the rest its codes.
    """
    if codes.dtype == int8 and zero_points is not None:
        codes, zero_points = codes.view(uint8) ^ 128, zero_points + 128
    panels, blocks, lines, _ = map(int, result.lens)
    header = [each[..., None].view(int32) for each in (scales, zero_points) if each is not None]
    length = lines - len(header)
    whole = _grown(codes, (len(codes), blocks * length * 4))
    words = np.ascontiguousarray(whole).view(int32).reshape(len(codes), blocks, length)
    packed, start = np.empty((panels, blocks, lines, PANEL), int32), 0
    for part in (*header, words):
        count = part.shape[2]
        part = _grown(part, (panels * PANEL, blocks, count)).reshape(panels, PANEL, blocks, count)
        packed[:, :, start : start + count] = part.transpose(0, 2, 3, 1)
        start += count
    return packed


def _grown(array: Array, shape: tuple[int, ...]) -> Array:
    """With zeros at the end of each axis."""
    extra = [(0, new - old) for new, old in zip(shape, array.shape, strict=True)]
    return array if array.shape == shape else np.pad(array, extra)


def _unpacked(packed: Array, bits: int, block_size: int) -> Array:
    """Panels as a matrix of floats."""
    panels, blocks, lines, _ = packed.shape
    header = lines - block_size * bits // 32
    shifts = np.arange(0, 32, bits, dtype=int32)[:, None]
    codes = packed[:, :, header:, None] >> shifts & (1 << bits) - 1
    codes = codes.reshape(panels, blocks, block_size, PANEL).astype(float32)
    zero_points = packed[:, :, 1:2].view(float32) if header > 1 else 1 << bits - 1
    weights: Array = (codes - zero_points) * packed[:, :, :1].view(float32)
    return weights.transpose(1, 2, 0, 3).reshape(blocks * block_size, panels * PANEL)


def _shape(
    input: TensorDescriptor,
    packed: TensorDescriptor,
    bits: int,
    block_size: int,
    columns: int,
    bias: TensorDescriptor | None,
    residual: TensorDescriptor | None,
    gate: TensorDescriptor | None,
    activation: str,
) -> Shape:
    check_format(bits, block_size)
    shape = linear.result_shape(input, columns, bias, residual, gate, activation)
    lines = block_size * bits // 32 + 1
    lines += len(packed.lens) == 4 and packed.lens[2] == lines + 1
    wanted = -(-columns // PANEL), -(-input.lens[-1] // block_size), lines, PANEL
    linear.require_shape(packed, wanted, "packed")
    return shape


def _on_cpu(
    schedule: Schedule,
    input: Buffer,
    packed: Buffer,
    bits: int,
    block_size: int,
    bias: Buffer | None,
    residual: Buffer | None,
    gate: Buffer | None,
    activation: str,
    alpha: float,
    beta: float,
    out: Buffer,
) -> None:
    x, packed = linear.as_rows(schedule, input), elementwise.dense(schedule, packed)
    epilogue = linear.epilogue_of(schedule, bias, residual, gate, activation, alpha, beta)
    (rows, inner), columns = x.lens, out.lens[-1]
    launch(
        schedule,
        kernel(_CPP, "multiply_nbits", bits),
        matmul.count_blocks(linear.as_rows(schedule, out)),
        *(x, x.strides[0], packed, block_size, packed.lens[2] - block_size * bits // 32),
        *(out, rows, inner, columns, *epilogue.arguments()),
        cost=64 / bits,
    )


@general(
    library,
    f"linear_nbits(Tensor input, Tensor packed, int bits, int block_size, int columns, "
    f"{linear.EPILOGUE}) -> Tensor",
    DtypeRule((float32,), promotes=False, fixed={"packed": (int32,)}),
    _shape,
    optimized=_on_cpu,
)
def linear_nbits(
    input: Array,
    packed: Array,
    bits: int,
    block_size: int,
    columns: int,
    bias: Array | None,
    residual: Array | None,
    gate: Array | None,
    activation: str,
    alpha: float,
    beta: float,
) -> Array:
    """`fused::linear`, by a weight that `pack_nbits` has made."""
    inner = input.shape[-1]
    sums = np.empty((*input.shape[:-1], len(packed) * PANEL), float32)
    step = max(_AT_ONCE // (PANEL * max(inner, 1)), 1)
    for first in range(0, len(packed), step):
        weights = _unpacked(packed[first : first + step], bits, block_size)[:inner]
        part = interruptible.matmul(input[None], weights)[0]
        sums[..., first * PANEL : (first + step) * PANEL] = part
    return linear.finish(sums[..., :columns], bias, residual, gate, activation, alpha, beta)
