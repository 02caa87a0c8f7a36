"""Optimized CPU matrix products: the launches of matmul.cpp and few_rows.cpp."""

import math
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from opkit.backends import sources
from opkit.backends.launch import Buffer, Declined, Schedule
from opkit.core import dtypes
from opkit.core.conditions import known
from opkit.core.dims import Dim
from opkit.core.dtypes import Array, DType
from opkit.kernels import elementwise
from opkit.kernels.cpu.launch import KERNELS, kernel, launch

PANEL_BYTES = sources.constant(KERNELS / "cpu/tile.h", "panel_bytes")
_CPP, _FEW_ROWS = (Path(__file__).with_name(f"{name}.cpp") for name in ("matmul", "few_rows"))
_BAND_ROWS, _STRIP_PANELS, _SLAB_DEPTH = (
    sources.constant(KERNELS / "cpu/bands.h", name)
    for name in ("band_rows", "strip_panels", "slab_depth")
)
_MOST_ROWS, _DOTTED_COLUMNS, _ADDED_COLUMNS = (
    sources.constant(_FEW_ROWS, name) for name in ("most_rows", "dotted_columns", "added_columns")
)
_LONG = 64  # a run of adjacent numbers that is worth a vector loop
_CACHED_BYTES = 1 << 19  # a matrix that stays in a core's own cache
Length = TypeVar("Length", int, Dim)


class Epilogue(NamedTuple):
    """`Epilogue` in cpu/epilogue.h. The residual and the gate are matrices with dense rows."""

    bias: Buffer | None = None
    residual: Buffer | None = None
    gate: Buffer | None = None
    activation: int = 0
    alpha: float = 0
    beta: float = 0

    def arguments(self) -> tuple[object, ...]:
        """As a kernel takes it, with a pitch after each matrix."""
        bias, residual, gate, *activation = self
        pitches = [matrix.strides[0] if matrix else 0 for matrix in (residual, gate)]
        return bias, residual, pitches[0], gate, pitches[1], *activation


def product(
    schedule: Schedule,
    left: Buffer,
    right: Buffer,
    out: Buffer,
    addend: Buffer | None = None,
    alpha: Array | float = 1,
    beta: Array | float = 0,
) -> None:
    """`out = alpha * left @ right + beta * addend`."""
    require_floats(out)
    left, right = elementwise.widened(schedule, left), elementwise.widened(schedule, right)
    sums = wide_result(schedule, out)
    if addend is not None and alpha == beta == 1 and sums is out and out.ndim == 2:
        residual = addend.expand(out.lens)
        if _has_dense_rows(residual) and not _streamed(left, right, out):
            _multiply_by_tiles(schedule, left, right, out, Epilogue(residual=residual))
            return
    multiply(schedule, left, right, sums)
    if addend is not None:
        add_scaled(schedule, sums, addend, out, alpha, beta)
    elif alpha != 1:  # adding -0 changes no number
        add_scaled(schedule, sums, schedule.constant(np.asarray(-0.0, out.dtype)), out, alpha)
    elif sums is not out:
        elementwise.copy(schedule, sums, out)


def require_floats(out: Buffer) -> None:
    """Decline a product of integers."""
    if out.dtype not in dtypes.FLOATS:
        raise Declined("the optimized kernel multiplies only floats")


def wide_result(schedule: Schedule, out: Buffer) -> Buffer:
    """The buffer to accumulate in: `out`, or float32 scratch memory if `out` has 16-bit floats."""
    wide = dtypes.widened(out.dtype)
    return out if wide == out.dtype else schedule.scratch(wide, out.lens, out.order)


def add_scaled(
    schedule: Schedule,
    x: Buffer,
    y: Buffer,
    out: Buffer,
    alpha: Array | float = 1,
    beta: Array | float = 1,
) -> None:
    """`out = x * alpha + y * beta`, where `out` may be `x`."""
    expression = "x * alpha + y * beta"
    elementwise.evaluate(schedule, out, expression, x.dtype, x=x, y=y, alpha=alpha, beta=beta)


def multiply(schedule: Schedule, left: Buffer, right: Buffer, out: Buffer) -> None:
    """Matrices of float32 or float64, with up to two batch axes. `out` has dense rows."""
    if operands := _streamed(left, right, out):
        _multiply_few_rows(schedule, *operands)
    else:
        _multiply_by_tiles(schedule, left, right, out, Epilogue())


def _streamed(left: Buffer, right: Buffer, out: Buffer) -> tuple[Buffer, Buffer, Buffer] | None:
    """The operands for few_rows.cpp, if it suits. Few columns are few rows of the transpose."""
    for a, b, c in ((left, right, out), map(_transposed, (right, left, out))):
        if known(c.lens[-2] <= _MOST_ROWS) and (_is_long(b, -2) or _is_long(b, -1)):
            return a, b, c
    return None


def _is_long(matrices: Buffer, axis: int) -> bool:
    return known(matrices.strides[axis] == 1) and known(matrices.lens[axis] >= _LONG)


def _multiply_few_rows(schedule: Schedule, left: Buffer, right: Buffer, out: Buffer) -> None:
    left, is_dotted = with_dense_rows(schedule, left, "left"), _is_long(right, -2)
    parts = -(-out.lens[-1] // (_DOTTED_COLUMNS if is_dotted else _ADDED_COLUMNS))
    function, count = kernel(_FEW_ROWS, "few_rows", out.dtype), math.prod(out.lens[:-2]) * parts
    launch(schedule, function, count, left, right, out, _layout(left, right, out), is_dotted)


def _multiply_by_tiles(
    schedule: Schedule, left: Buffer, right: Buffer, out: Buffer, epilogue: Epilogue
) -> None:
    nbytes = right.lens[-2] * right.lens[-1] * right.dtype.itemsize
    if not (known(out.lens[-2] > 2 * _BAND_ROWS) and known(nbytes > _CACHED_BYTES)):
        return _launch(schedule, left, right, out, epilogue, is_packed=False)
    # Each of many bands would gather the same slabs from afar, so they are packed beforehand.
    right = _without_repeats(right)
    lens = *right.lens[:-2], *packed_lens(right.lens[-2], right.lens[-1], right.dtype)
    panels = schedule.scratch(right.dtype, lens, name="panels")
    pack(schedule, right, panels)
    return multiply_packed(schedule, left, panels, out, epilogue)


def packed_lens(inner: Length, columns: Length, dtype: DType) -> tuple[Length, Length, int]:
    """The shape of a packed matrix: its panels, its rows, and the columns of a panel."""
    width = PANEL_BYTES // dtype.itemsize
    return -(-columns // width), inner, width


def pack(schedule: Schedule, right: Buffer, panels: Buffer) -> None:
    """Copy matrices with any strides into dense panels."""
    outer, batch, inner, columns = (1, 1, *right.lens)[-4:]
    count = outer * batch * -(-inner // _SLAB_DEPTH) * _strips(right)
    function = kernel(_CPP, "pack_panels", right.dtype)
    launch(schedule, function, count, right, panels, (batch, 0, inner, columns), _strides(right))


def multiply_packed(
    schedule: Schedule, left: Buffer, panels: Buffer, out: Buffer, epilogue: Epilogue
) -> None:
    """`multiply`, by matrices that `pack` has made."""
    _launch(schedule, left, panels, out, epilogue, is_packed=True)


def with_dense_rows(schedule: Schedule, matrices: Buffer, name: str = "") -> Buffer:
    """The matrices themselves, or a copy if the elements of a row are not adjacent."""
    if _has_dense_rows(matrices):
        return matrices
    return elementwise.contiguous(schedule, _without_repeats(matrices), name)


def _launch(
    schedule: Schedule,
    left: Buffer,
    right: Buffer,
    out: Buffer,
    epilogue: Epilogue,
    is_packed: bool,
) -> None:
    left, (rows, columns) = with_dense_rows(schedule, left, "left"), out.lens[-2:]
    first = right.view(right.lens[:-1], right.strides[:-1])  # each panel's first column
    layout = _layout(left, _transposed(first) if is_packed else right, out)
    # Each number is used about as often as the shortest length, of those that are fixed.
    fixed = [n for n in (rows, left.lens[-1], columns) if isinstance(n, int)]
    launch(
        schedule,
        kernel(_CPP, "multiply", out.dtype),
        count_blocks(out),
        *(left, right, out, layout, is_packed, *epilogue.arguments()),
        cost=1 + min(fixed, default=_BAND_ROWS) / 16,
    )


def count_blocks(out: Buffer) -> int:
    """The items of a launch that fills these matrices, in the blocks of cpu/bands.h."""
    return math.prod(out.lens[:-2]) * -(-out.lens[-2] // _BAND_ROWS) * _strips(out)


def _layout(left: Buffer, right: Buffer, out: Buffer) -> tuple[int, ...]:
    """`Layout` in batches.h."""
    batch, rows, columns = (1, *out.lens)[-3:]
    return batch, rows, left.lens[-1], columns, *_strides(left), *_strides(right), *_strides(out)


def _strips(matrices: Buffer) -> int:
    return -(-matrices.lens[-1] // (_STRIP_PANELS * PANEL_BYTES // matrices.dtype.itemsize))


def _strides(matrices: Buffer) -> tuple[int, ...]:
    """`Strides` in batches.h."""
    batch = matrices.view(matrices.lens[:-2], matrices.strides[:-2])
    return *batch.broadcast_strides(2), *matrices.strides[-2:]


def _has_dense_rows(matrices: Buffer) -> bool:
    return known(matrices.strides[-1] == 1) or known(matrices.lens[-1] == 1)


def _transposed(matrices: Buffer) -> Buffer:
    return matrices.permute(*range(matrices.ndim - 2), -1, -2)


def _without_repeats(matrices: Buffer) -> Buffer:
    """With one matrix along each batch axis that repeats it, so that it is copied only once."""
    for axis in range(matrices.ndim - 2):
        if known(matrices.strides[axis] == 0):
            matrices = matrices.narrow(axis, 0, 1)
    return matrices
