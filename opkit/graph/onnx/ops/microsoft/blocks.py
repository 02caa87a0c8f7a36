"""Weights of 2, 4 or 8 bits, with a scale for each block of them."""

from collections.abc import Sequence

from opkit.core.conditions import require, require_equal
from opkit.core.dims import Dim, product
from opkit.core.dtypes import BYTES, FLOATS, DType, float32, int32, int64, uint8
from opkit.core.errors import DTypeError, InvalidValueError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.graph.ir.fake_tensor import tensor_of
from opkit.graph.onnx.ops.common import axis_of, padded, require_one_of, require_shape
from opkit.graph.onnx.ops.microsoft.common import refuse, require_dtype, require_floats
from opkit.graph.onnx.table import operator
from opkit.kernels.typed import aten, fused

_FP4 = [sign * n / 12 for sign in (1, -1) for n in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
# Quantiles of the normal distribution, scaled to end at -1 and 1.
_NF4 = [
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]


@operator("com.microsoft.MatMulNBits")
def matmul_nbits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    g_idx: Tensor | None,
    bias: Tensor | None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Tensor:
    """`accuracy_level` lets a runtime round `A` to fewer bits. opkit always computes in float32."""
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"opkit's MatMulNBits takes 2, 4 or 8 'bits', found {bits!r}.")
    if weight_prepacked:
        raise UnsupportedError("opkit cannot read a weight that is packed for one kind of GPU.")
    _check_sizes(K, N, block_size)
    require_floats(A=a, scales=scales, bias=bias)
    require_dtype((uint8,), B=b)
    blocks = -(-K // block_size)
    codes, scales = _as(b, "B", N, blocks, block_size * bits // 8), _as(scales, "scales", N, blocks)
    zero_points = None if zero_points is None else _unpacked(zero_points, N, blocks, bits)
    require_shape(bias, [N], "bias")
    if g_idx is None:
        y = fused.matmul_nbits(a, codes, scales, zero_points, K, bits)
    else:  # it gives each column's block
        require_dtype((int32,), g_idx=g_idx)
        require(g_idx.ndim == 1 and g_idx.shape[0] >= K, f"'g_idx' needs {K} elements.")
        columns = _fields(aten.reshape(codes, [N, blocks * block_size * bits // 8]), bits)[:, :K]
        shifts = 1 << bits - 1 if zero_points is None else zero_points
        y = aten.linear(a.to(float32), _scaled(columns, scales, shifts, 1, g_idx[:K])).to(a.dtype)
    return y if bias is None else y + bias


def _check_sizes(K: int, N: int, block_size: int) -> None:
    if min(K, N) < 0 or block_size < 16 or block_size & (block_size - 1):
        raise InvalidValueError(
            "'K' and 'N' must be 0 or more, and 'block_size' a power of 2 from 16 up; "
            f"found {K}, {N} and {block_size}."
        )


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
    packed = _as(zero_points, "zero_points", rows, -(-blocks * bits // 8))
    return aten.slice(_fields(packed, bits), 1, 0, blocks)


def _fields(packed: Tensor, bits: int) -> Tensor:
    """A byte for each code on the last axis. The first lies in the lowest bits."""
    shifts = aten.arange(0, 8, bits, dtype=uint8, device=packed.device)
    fields = aten.unsqueeze(packed, -1) >> shifts & (1 << bits) - 1
    return aten.reshape(fields, [*packed.shape[:-1], packed.shape[-1] * (8 // bits)])


def _scaled(
    codes: Tensor, scales: Tensor, zero_points: Tensor | int, axis: int, blocks: Tensor
) -> Tensor:
    """In float32. `blocks` says to which block each place along `axis` belongs."""
    if isinstance(zero_points, Tensor):
        zero_points = aten.index_select(zero_points, axis, blocks)
    return (codes.to(float32) - zero_points) * aten.index_select(scales, axis, blocks).to(float32)


@operator("com.microsoft.MatMulBnb4")
def matmul_bnb4(
    a: Tensor,
    b: Tensor,
    absmax: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,  # it changes only the precision on a GPU
    transB: int = 1,
) -> Tensor:
    """bitsandbytes' format: a code is a place in a table, and a byte's high half comes first."""
    refuse("MatMulBnb4", **{"transB=0": not transB})
    require_floats(A=a, absmax=absmax)
    require_dtype((uint8,), B=b)
    require_one_of(quant_type, (0, 1), "quant_type")
    _check_sizes(K, N, block_size)
    count, table = N * K, tensor_of(_NF4 if quant_type else _FP4, (16,), float32, a.device)
    packed, blocks = _as(b, "B", -(-count // 2)), -(-count // block_size)
    codes = aten.reshape(aten.stack([packed >> 4, packed & 15], 1), [2 * packed.shape[0]])
    codes = padded(codes, [(0, blocks * block_size - codes.shape[0])])
    values = aten.reshape(aten.index_select(table, 0, codes.to(int32)), [blocks, block_size])
    flat = aten.reshape(values * _as(absmax, "absmax", blocks, 1), [blocks * block_size])
    return aten.linear(a.to(float32), aten.reshape(flat[:count], [N, K])).to(a.dtype)


@operator("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    narrow: Sequence[DType | None],
) -> Tensor:
    """`data` is int4 or uint4, or else bytes that hold codes along the last axis.

    Only the gathered rows are dequantized. As in the runtime, an index out of range gives zeros.
    """
    require_floats(scales=scales)
    require_dtype((int32, int64), indices=indices)
    require_dtype(BYTES if narrow else (uint8,), data=data, zero_points=zero_points)
    require_one_of(bits, (2, 4, 8), "bits")
    _check_sizes(0, 0, block_size)
    along, axis = axis_of(data, gather_axis), axis_of(data, quantize_axis)
    if not narrow and bits < 8 and not along < axis == data.ndim - 1:
        refuse("GatherBlockQuantized", **{"packed bytes with blocks on another axis": True})
    length = data.shape[axis] * (1 if narrow else 8 // bits)
    count = (length + block_size - 1) // block_size
    require_shape(scales, (*data.shape[:axis], count, *data.shape[axis + 1 :]), "scales")
    is_inside = (indices >= -data.shape[along]) & (indices < data.shape[along])
    rows = aten.masked_fill(indices, ~is_inside, 0)
    rows = aten.reshape(aten.where(rows < 0, rows + data.shape[along], rows), [rows.numel()])

    def codes_of(held: Tensor, picked: Tensor) -> Tensor:
        found = aten.index_select(held, along, picked)
        return found if narrow else _fields(found, bits)

    own = rows // block_size if along == axis else rows
    factors = aten.index_select(scales, along, own)
    shifts: Tensor | int = 0 if narrow else 1 << bits - 1
    if zero_points is not None:
        per_byte = 1 if narrow else 8 // bits
        require_shape(
            zero_points, (*scales.shape[:-1], -(-scales.shape[-1] // per_byte)), "zero_points"
        )
        shifts = aten.narrow(codes_of(zero_points, own), -1, 0, factors.shape[-1])
    codes = codes_of(data, rows)
    blocks = aten.arange(codes.shape[axis], device=data.device) // (
        1 if along == axis else block_size
    )
    y = _scaled(codes, factors, shifts, axis, blocks).to(scales.dtype)
    after = y.shape[along + 1 :]
    y = aten.reshape(y, [*y.shape[:along], *indices.shape, *after])
    return aten.where(aten.reshape(is_inside, [*indices.shape, *[1] * len(after)]), y, 0)
