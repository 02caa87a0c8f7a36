"""Optimized CPU matrix products: NumPy's BLAS, or matmul.cpp for many small products."""

import math
from pathlib import Path

import numpy as np

from opkit.backends import sources
from opkit.backends.launch import Buffer, Declined, NumpyLaunch, Schedule
from opkit.core import dtypes
from opkit.core.dtypes import Array
from opkit.kernels import elementwise, interruptible
from opkit.kernels.cpu.launch import KERNELS, kernel, launch

PANEL_BYTES = sources.constant(KERNELS / "cpu/tile.h", "panel_bytes")
_CPP = Path(__file__).with_name("matmul.cpp")
_MOST_INNER = sources.constant(_CPP, "most_inner")
_MOST_LEFT_BYTES = 1 << 17  # the left matrix is read once for each panel, so it must stay in L2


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
        raise Declined("the optimized kernel is built on BLAS, which has no integers")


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
    if _are_many_and_small(left, out):
        _multiply_small(schedule, left, right, out)
    else:
        left, right = _for_blas(schedule, left, "left"), _for_blas(schedule, right, "right")
        schedule.add(NumpyLaunch("BLAS matmul", (left, right, out), _blas))


def _blas(arrays: list[Array]) -> None:
    interruptible.matmul(*arrays)


def _for_blas(schedule: Schedule, matrices: Buffer, name: str) -> Buffer:
    """BLAS reads row-major and column-major matrices in place. Any other strides need a copy."""
    (rows, columns), (down, across) = matrices.lens[-2:], matrices.strides[-2:]
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        return matrices
    if (down == 1 or rows == 1) and (across >= rows or columns == 1):
        return matrices
    return elementwise.contiguous(schedule, matrices, name)


def _are_many_and_small(left: Buffer, out: Buffer) -> bool:
    rows, inner = left.lens[-2:]
    fits = inner <= _MOST_INNER and rows * inner * left.dtype.itemsize <= _MOST_LEFT_BYTES
    # With a row or two, copying the right matrix into panels would be most of the work.
    return fits and math.prod(out.lens[:-2]) > 1 and rows > 3 and out.lens[-1] > 3


def _multiply_small(schedule: Schedule, left: Buffer, right: Buffer, out: Buffer) -> None:
    outer, batch, rows, columns = (1, *out.lens)[-4:]
    inner = left.lens[-1]
    launch(
        schedule,
        kernel(_CPP, "small_products", out.dtype),
        outer * batch * math.ceil(columns * out.dtype.itemsize / PANEL_BYTES),
        *(left, right, out),
        sum((x.broadcast_strides(4) for x in (left, right, out)), ()),
        *(batch, rows, inner, columns),
        cost=1 + min(rows, inner, columns) / 4,
    )
