"""Products of two matrices of bytes, uint8 or int8 in any mix, which are exact in int32.

`pack_integers` prepares the right matrix, so a compiled graph does that once for a weight.
"""

from pathlib import Path

import numpy as np

from opkit.backends import sources
from opkit.backends.launch import Buffer, Schedule
from opkit.core.conditions import require
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import BYTES, Array, float32, float64, int8, int32, int64, uint8
from opkit.core.errors import InvalidValueError
from opkit.kernels import DtypeRule, elementwise, general, interruptible, same
from opkit.kernels.aten.copy.copy import require_broadcasts_to
from opkit.kernels.aten.matmul import cpu as matmul
from opkit.kernels.cpu.launch import kernel, launch
from opkit.kernels.fused import library, linear
from opkit.kernels.fused.quantized.nbits import PANEL

_CPP = Path(__file__).with_suffix(".cpp")
_PACKING = _CPP.with_name("integer_packing.cpp")
_HEADER = sources.constant(_CPP.with_suffix(".h"), "header_words")


def _packed_lens(inner: Dim, columns: Dim) -> Shape:
    return -(-columns // PANEL), _HEADER + -(-inner // 4), PANEL


def _packed_shape(matrix: TensorDescriptor, zero_point: TensorDescriptor | None) -> Shape:
    require(len(matrix.lens) in (2, 3), f"'matrix' needs 2 or 3 axes, found shape {matrix.lens}.")
    *batch, inner, columns = matrix.lens
    if zero_point is not None:
        require_broadcasts_to(zero_point.lens, (*batch, 1, columns), "zero_point")
    return (*batch, *_packed_lens(inner, columns))


def _pack_on_cpu(
    schedule: Schedule, matrix: Buffer, zero_point: Buffer | None, out: Buffer
) -> None:
    batch, inner, columns = (1, *matrix.lens)[-3:]
    strides = (
        *(0, *matrix.strides)[-3:],
        *(zero_point.broadcast_strides(3) if zero_point else (0,) * 3),
    )
    arguments = matrix, zero_point, strides, matrix.dtype == int8, out, inner, columns
    launch(schedule, kernel(_PACKING, "pack_columns"), batch * out.lens[-3], *arguments, cost=8)


@general(
    library,
    "pack_integers(Tensor matrix, Tensor? zero_point) -> Tensor",
    same(BYTES, results=(int32,)),
    _packed_shape,
    optimized=_pack_on_cpu,
)
def pack_integers(matrix: Array, zero_point: Array | None) -> Array:
    """A right matrix, or a batch of them, with the axes (panel, line, column in the panel).

    The first line has the zero points, and the second the sums of the columns less their zero
    points. In each other line a word has four rows of a column. All are shifted into int8.
    """
    *batch, inner, columns = matrix.shape
    panels, lines, _ = map(int, _packed_lens(inner, columns))
    shift = 128 if matrix.dtype == uint8 else 0
    zeros = np.zeros((*batch, 1, columns), int32) + (0 if zero_point is None else zero_point)
    signed = np.zeros((*batch, columns, (lines - _HEADER) * 4), int8)
    signed[..., :inner] = matrix.swapaxes(-1, -2).view(int8) ^ np.int8(-shift)
    packed = np.zeros((*batch, lines, panels * PANEL), int32)
    packed[..., :1, :columns] = zeros - shift
    packed[..., 1:2, :columns] = matrix.sum(-2, int32, keepdims=True) - inner * zeros
    packed[..., _HEADER:, :columns] = signed.view(int32).swapaxes(-1, -2)
    return packed.reshape(*batch, lines, panels, PANEL).swapaxes(-2, -3)


def unpack_integers(packed: Array, inner: int, columns: int) -> tuple[Array, Array]:
    """The matrix in int8, and a row of its zero points."""
    *batch, panels, lines, _ = packed.shape
    by_column = packed.swapaxes(-1, -2).reshape(*batch, panels * PANEL, lines)[..., :columns, :]
    signed = np.ascontiguousarray(by_column[..., _HEADER:]).view(int8)[..., :inner]
    return signed.swapaxes(-1, -2), by_column[..., :1].swapaxes(-1, -2)


def _dtype(scale: TensorDescriptor | None) -> DtypeRule:
    floats = dict.fromkeys(("scale", "bias", "residual", "gate"), (float32,))
    result = int32 if scale is None else float32
    return same(BYTES, fixed={"packed": (int32,), **floats}, results=(result,))


def _shape(
    input: TensorDescriptor,
    zero_point: TensorDescriptor | None,
    packed: TensorDescriptor,
    columns: int,
    scale: TensorDescriptor | None,
    bias: TensorDescriptor | None,
    residual: TensorDescriptor | None,
    gate: TensorDescriptor | None,
    activation: str,
) -> Shape:
    shape = linear.result_shape(input, columns, bias, residual, gate, activation)
    batch = input.lens[:1] if len(packed.lens) == 4 and len(input.lens) == 3 else ()
    wanted = (*batch, *_packed_lens(input.lens[-1], columns))
    linear.require_shape(packed, wanted, "packed")
    if zero_point is not None:
        require_broadcasts_to(zero_point.lens, (*shape[:-1], 1), "zero_point")
    if scale is not None:
        require_broadcasts_to(scale.lens, (columns,), "scale")
    elif activation != "none" or any(each is not None for each in (bias, residual, gate)):
        raise InvalidValueError("the steps after the product work on floats, so they need 'scale'.")
    return shape


def _on_cpu(
    schedule: Schedule,
    input: Buffer,
    zero_point: Buffer | None,
    packed: Buffer,
    scale: Buffer | None,
    bias: Buffer | None,
    residual: Buffer | None,
    gate: Buffer | None,
    activation: str,
    alpha: float,
    beta: float,
    out: Buffer,
) -> None:
    left, packed = _packed_rows(schedule, input, zero_point), elementwise.dense(schedule, packed)
    epilogue = linear.epilogue_of(schedule, bias, residual, gate, activation, alpha, beta)
    out = out if packed.ndim == 4 else linear.as_rows(schedule, out)
    rows, columns = out.lens[-2:]
    launch(
        schedule,
        kernel(_CPP, "multiply_integers"),
        matmul.count_blocks(out),
        *(left, packed, out, rows, left.lens[1] - _HEADER, columns),
        *(scale, scale.broadcast_strides(1)[0] if scale else 0, *epilogue.arguments()),
        cost=6,
    )


def _packed_rows(schedule: Schedule, input: Buffer, zero_point: Buffer | None) -> Buffer:
    x = linear.as_rows(schedule, input)
    rows, inner = x.lens
    if zero_point is not None:
        zero_point = zero_point.expand((*input.lens[:-1], 1))
        zero_point = elementwise.flattened(schedule, zero_point, input.ndim)
    left = schedule.scratch(int32, (rows, _HEADER + -(-inner // 4)))
    zeros = zero_point, zero_point.strides[0] if zero_point else 0
    arguments = x, x.strides[0], x.dtype == int8, *zeros, left, inner
    launch(schedule, kernel(_PACKING, "pack_rows"), rows, *arguments)
    return left


@general(
    library,
    "linear_integers(Tensor input, Tensor? zero_point, Tensor packed, SymInt columns, "
    f"Tensor? scale=None, {linear.EPILOGUE}) -> Tensor",
    _dtype,
    _shape,
    optimized=_on_cpu,
)
def linear_integers(
    input: Array,
    zero_point: Array | None,
    packed: Array,
    columns: int,
    scale: Array | None,
    bias: Array | None,
    residual: Array | None,
    gate: Array | None,
    activation: str,
    alpha: float,
    beta: float,
) -> Array:
    """`(input - zero_point) @ matrix` in int32, for a matrix less its own zero points.

    With a `scale`, the sums become floats, and go on as in `fused::linear`.
    """
    matrix, zeros = unpack_integers(packed, input.shape[-1], columns)
    # float64 holds every such sum exactly, and BLAS has no integers.
    left = input.astype(float64) - (0 if zero_point is None else zero_point)
    right = matrix.astype(float64) - zeros
    sums: Array = interruptible.matmul(left[None], right)[0].astype(int64).astype(int32)
    if scale is None:
        return sums
    return linear.finish(
        sums.astype(float32) * scale, bias, residual, gate, activation, alpha, beta
    )
