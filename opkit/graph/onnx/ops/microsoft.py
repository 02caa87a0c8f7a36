"""Operators of ONNX Runtime's domain `com.microsoft`. ONNX has no schema for them, so each checks
its own inputs and attributes.
"""

from opkit.core.conditions import require, require_equal
from opkit.core.dims import Dim, product
from opkit.core.dtypes import FLOATS, uint8
from opkit.core.errors import DTypeError, GraphError, InvalidValueError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.graph.onnx.ops.common import require_shape
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten, fused


@operator("com.microsoft.MatMulNBits")
def matmul_nbits(
    a: Tensor | None = None,
    b: Tensor | None = None,
    scales: Tensor | None = None,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *others: Tensor | None,
    K: int | None = None,
    N: int | None = None,
    block_size: int | None = None,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """`accuracy_level` lets a runtime round `A` to fewer bits. opkit always computes in float32."""
    if a is None or b is None or scales is None or others:
        raise GraphError("it takes 'A', 'B' and 'scales', and up to three more inputs.")
    if not (isinstance(K, int) and isinstance(N, int) and isinstance(block_size, int)):
        raise GraphError("it needs the integer attributes 'K', 'N' and 'block_size'.")
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"opkit's MatMulNBits takes 2, 4 or 8 'bits', found {bits!r}.")
    if g_idx is not None:
        raise UnsupportedError("opkit's MatMulNBits takes no 'g_idx'. Quantize without reordering.")
    if weight_prepacked:
        raise UnsupportedError("opkit cannot read a weight that is packed for one kind of GPU.")
    if min(K, N) < 0 or block_size < 16 or block_size & (block_size - 1):
        raise InvalidValueError(
            "'K' and 'N' must be 0 or more, and 'block_size' a power of 2 from 16 up; "
            f"found {K}, {N} and {block_size}."
        )
    for name, given, dtype in (
        ("B", b, uint8),
        ("scales", scales, a.dtype),
        ("bias", bias, a.dtype),
    ):
        if given is not None and given.dtype != dtype:
            raise DTypeError(f"{name!r} must be {dtype}, found {given.dtype}.")
    blocks = -(-K // block_size)
    codes, scales = _as(b, "B", N, blocks, block_size * bits // 8), _as(scales, "scales", N, blocks)
    zero_points = None if zero_points is None else _unpacked(zero_points, N, blocks, bits)
    require_shape(bias, [N], "bias")
    y = fused.matmul_nbits(a, codes, scales, zero_points, K, bits)
    return y if bias is None else y + bias


def _as(tensor: Tensor, name: str, *shape: Dim) -> Tensor:
    """An operand in its proper shape. Older files have it flat."""
    what = (
        f"the elements of {name!r} {tensor.shape} and of the {shape} that the attributes call for"
    )
    require_equal(tensor.descriptor.numel, product(shape), what)
    require(tensor.ndim > 0, f"{name!r} needs an axis, found a 0-dim tensor.")
    return aten.reshape(tensor, shape)


def _unpacked(zero_points: Tensor, rows: int, blocks: int, bits: int) -> Tensor:
    """A number for each block. Integers are packed as the codes are, in whole bytes a row."""
    if zero_points.dtype in FLOATS:
        return _as(zero_points, "zero_points", rows, blocks)
    if zero_points.dtype != uint8:
        raise DTypeError(f"'zero_points' must be uint8 or floats, found {zero_points.dtype}.")
    row_bytes = -(-blocks * bits // 8)
    shifts = aten.arange(0, 8, bits, dtype=uint8, device=zero_points.device)
    fields = _as(zero_points, "zero_points", rows, row_bytes, 1) >> shifts & (1 << bits) - 1
    return aten.slice(aten.reshape(fields, [rows, row_bytes * 8 // bits]), 1, 0, blocks)
