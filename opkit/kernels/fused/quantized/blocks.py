"""Weights that are quantized in blocks, in the layout of ONNX Runtime's MatMulNBits.

A weight has a row for each output. A row is cut into blocks, each with a scale of its own:

    codes        uint8[rows, blocks, bytes in a block]; the first code of a byte is its low bits
    scales       float[rows, blocks]
    zero_points  float[rows, blocks], or None for the middle code: 128 at 8 bits, and 8 at 4
"""

import numpy as np

from opkit.core.conditions import require
from opkit.core.dtypes import Array, DType, float32, uint8
from opkit.core.tensor import Tensor
from opkit.kernels import composite
from opkit.kernels.fused import library
from opkit.kernels.typed import aten, fused

SMALLEST_BLOCK = 16  # codes. At 2 bits they fill one word of 32 bits
_AT_ONCE = 1 << 17  # elements: few enough for every pass over them to find them in the cache


def quantize_blocks(weight: Array, bits: int, block_size: int) -> tuple[Array, Array] | None:
    """The codes and the scales of a matrix, or None if it holds an infinity or NaN."""
    rows, length = weight.shape
    blocks, step = -(-length // block_size), max(_AT_ONCE // length, 16)
    codes = np.empty((rows, blocks, block_size * bits // 8), uint8)
    scales = np.empty((rows, blocks), float32)
    for part in (slice(start, start + step) for start in range(0, rows, step)):
        padded = np.zeros((len(weight[part]), blocks * block_size), float32)
        padded[:, :length] = weight[part]
        if not np.isfinite(padded).all():
            return None
        found, scales[part] = _nearest_codes(padded.reshape(-1, blocks, block_size), bits)
        codes[part] = found if bits == 8 else found[..., 0::2] | found[..., 1::2] << 4
    return codes, scales


def _nearest_codes(blocks: Array, bits: int) -> tuple[Array, Array]:
    """Four bits reach from -8 to 7 steps. The scale's sign turns the longer side to the extreme."""
    middle = 1 << bits - 1
    low, high = blocks.min(-1), blocks.max(-1)
    extreme, other = np.where(high > -low, high, low), np.minimum(high, -low)
    # The other side must come within half a step of its last code, too.
    steps = np.maximum(abs(extreme) / middle, other / (middle - 0.5))
    scales = np.copysign(np.maximum(steps, np.finfo(float32).smallest_subnormal), -extreme)
    codes = np.rint(blocks / scales[..., None]) + middle
    return codes.clip(0, 2 * middle - 1).astype(uint8), np.where(extreme == 0, 0, scales)


@composite(
    library, "dequantize_rows(Tensor codes, Tensor scales, int length, ScalarType dtype) -> Tensor"
)
def dequantize_rows(codes: Tensor, scales: Tensor, length: int, dtype: DType) -> Tensor:
    """Rows of 8-bit codes as floats, cut to `length`. It serves the lookups in a tied embedding."""
    problem = f"'codes' {codes.shape} and 'scales' {scales.shape} must both have an axis."
    require(codes.ndim == scales.ndim > 0, problem)
    blocks = aten.reshape(codes, [*scales.shape, codes.shape[-1] // scales.shape[-1]])
    middle = aten.full([], 128, dtype=uint8, device=codes.device)
    rows = aten.reshape(fused.dequantize(blocks, aten.unsqueeze(scales, -1), middle), codes.shape)
    return aten.slice(rows, -1, 0, length).contiguous().to(dtype)
