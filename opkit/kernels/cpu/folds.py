"""Fitting fold.h to a call: by rows or by columns, in what tiles, and in how many parts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.dtypes import DType, int64
from opkit.core.tensor import Tensor, new_tensor
from opkit.kernels.cpu import runs
from opkit.kernels.cpu.programs import kernel
from opkit.kernels.walks import Axis, Ints, Walk

_LINE_BYTES = 2048  # of a line in the buffer, which holds eight
_GROUP_LENGTH = 256  # short lines are grouped up to this
_TILE_SIZE = 1 << 13  # elements in a tile of short rows
_ENOUGH_ITEMS = 64  # to keep the threads evenly busy
_LEAST_PART = 100_000  # elements; below that, a second launch costs more than threads gain
_PARTIAL_WORDS = 3  # the largest Partial, in int64s


class Op(NamedTuple):
    """A struct in a C++ file, with the settings that its constructor takes."""

    file: str
    name: str  # with {} for `compute`
    compute: DType
    bits: int = 0
    option: float = 0.0
    has_position: bool = False
    cost: float = 1.0


class _Cuts(NamedTuple):
    """The second half of `FoldPlan`."""

    width: int
    group: int
    parts: int
    part_size: int


def _group(across: Walk, along: Walk) -> int:
    """How many lines pass for one: 1 unless they are short and adjacent. 0 to go by rows."""
    line, row = across.axes[0], along.axes[0]
    group = 1
    if row.strides[0] == line.length * line.strides[0] and line.length > 1:
        group = max(min(_GROUP_LENGTH // line.length // 8 * 8, row.length // 256 * 8), 1)
    by_columns = runs.cycles(Axis(line.length * group, line.strides)) < runs.cycles(row)
    return group if by_columns else 0


def _cut(across: Walk, along: Walk, compute: DType, converts: bool) -> tuple[int, _Cuts]:
    group = _group(across, along)
    if not group:
        most = max(_TILE_SIZE // along.axes[0].length, 1)
    elif converts or across.axes[0].strides[0] != 1:
        most = _LINE_BYTES // compute.itemsize
    else:
        most = runs.RUN_LENGTH
    count, width = runs.tiles(across, min(most, runs.RUN_LENGTH))
    wanted = min(_ENOUGH_ITEMS // count, along.size * width // _LEAST_PART)
    parts = 1 << max(wanted.bit_length() - 1, 0)  # a power of two goes evenly into threads
    part_size = -(-along.size // (parts * 64)) * 64
    return count, _Cuts(width, group, -(-along.size // part_size), part_size)


def _reversed(lens: Ints, strides: Ints, axes: Sequence[int]) -> tuple[int, Ints]:
    """Where to start, and the strides, so as to walk `axes` from their ends."""
    start = sum(strides[axis] * (lens[axis] - 1) for axis in axes)
    return start, tuple(-step if axis in axes else step for axis, step in enumerate(strides))


def fit_fold(
    op: Op,
    source: TensorDescriptor,
    axes: Sequence[int],
    first: TensorDescriptor | None,
    second: TensorDescriptor | None = None,
    seen_as: tuple[DType, DType] | None = None,
) -> Callable[..., object]:
    """What folds `axes` by `op`, when given the input and the results, which are contiguous.

    `seen_as` gives other dtypes, of the same sizes, for the input and the first result.
    """
    lens: Ints = source.lens
    kept = runs.other_axes(axes, len(lens))
    # Walk in the direction of memory, except where "the first of equals" depends on the direction.
    free = kept if op.has_position else range(len(lens))
    backwards = [axis for axis in free if source.strides[axis] < 0]
    start, strides = _reversed(lens, source.strides, backwards)
    out_start, out_strides = _reversed(lens, runs.counting(lens, kept), backwards)
    across = runs.walk_over(lens, kept, strides, out_strides)
    along = runs.walk_over(
        lens, axes, strides, runs.counting(lens, axes if op.has_position else ())
    )
    dtype, out_dtype = seen_as or (source.dtype, (first or source).dtype)
    count, cuts = _cut(across, along, op.compute, dtype != op.compute)

    plan = (start, out_start, runs.code(dtype), runs.code(out_dtype), *cuts, op.bits)
    settings = plan, runs.packed(across), runs.packed(along), float(op.option)
    fit = kernel(op.file, "fold", op.name.format(f"ok::{op.compute.name}")).fit
    if cuts.parts == 1:
        return fit(count, source, first, second, None, *settings, False, cost=op.cost)

    scratch = TensorDescriptor(int64, (count * cuts.parts * cuts.width * _PARTIAL_WORDS,))
    take_in = fit(count * cuts.parts, source, None, None, scratch, *settings, False, cost=op.cost)
    join = fit(count, None, first, second, scratch, *settings, True, cost=0.1)

    def in_parts(tensor: Tensor, *outs: Tensor) -> None:
        partials = new_tensor(scratch, CPU)
        take_in(tensor, partials)
        join(*outs, partials)

    return in_parts
