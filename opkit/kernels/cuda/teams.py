"""Sharing rows out among threads, for team.cuh, and launching the reductions of fold.cuh.

A row is the elements that go into one result. They need not be neighbours in memory.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opkit.core.descriptor import TensorDescriptor
from opkit.core.dtypes import DType, bool_, int64
from opkit.core.tensor import Tensor, new_tensor
from opkit.kernels.cuda.programs import THREADS, launch, stored, wide
from opkit.kernels.cuda.walks import pack_width
from opkit.kernels.walks import Ints, Walk, split, strides_of

_ENOUGH_BLOCKS = 4096  # a few rounds of what a large GPU runs at once
_LEAST_EACH = 16  # packs for a thread, below which a second launch does not pay
_MOST_EACH = 4096  # and above which a running sum in float32 drifts
_PARTIAL_WORDS = 3  # the largest Partial, in int64s


class Teams(NamedTuple):
    rows: Walk
    along: Walk
    along_x: bool
    width: int
    size: int  # threads in a team
    grid: int
    block: tuple[int, int]


def form_teams(rows: Walk, along: Walk, packed: dict[int, Tensor], most: int = THREADS) -> Teams:
    """`packed` holds the tensors that are read or written along a row, by operand.

    A team has `most` threads at most.
    """
    along_x = _step(along) <= _step(rows)
    # Of `rows`, only the first two operands can be such tensors.
    outer = rows._replace(axes=tuple(a._replace(strides=a.strides[:2]) for a in rows.axes))
    width = pack_width(along, packed, [outer]) if along_x else 1
    wanted = _power_of_two(along.size // (4 * width if width > 1 else 8))  # a batch for each
    # Teams that lie side by side must fill a warp, or its loads are scattered.
    size = min(wanted, most, THREADS if along_x else THREADS // min(_power_of_two(rows.size), 32))
    count = max(min(THREADS // size, _power_of_two(rows.size)), 32 // size)
    block = (size, count) if along_x else (count, size)
    return Teams(rows, along, along_x, width, size, -(-rows.size // count), block)


def _step(over: Walk) -> float:
    return abs(over.axes[0].strides[0]) or math.inf if over.axes else math.inf


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def fold(
    file: str,
    op: str,
    source: Tensor,
    axes: Sequence[int],
    outs: Sequence[Tensor],
    common: DType,
    option: float = 0,
    counts: bool = False,
    **settings: Any,
) -> None:
    """Reduce `axes` by the struct `op` of `file`, into one or two contiguous tensors.

    Elements are converted to `common` first. With `counts`, `op` gets their positions in the row.
    """
    lens: Ints = source.shape
    kept = [axis for axis in range(len(lens)) if axis not in axes]
    positions = _counting(lens, sorted(axes) if counts else [])
    rows = split(lens, axes, strides_of(source), _counting(lens, kept), folded=False)
    along = split(lens, axes, strides_of(source), positions, folded=True)
    # With rows enough to fill the device, a warp for each is best: it never waits at a barrier.
    most = max(_power_of_two(_ENOUGH_BLOCKS * THREADS // max(rows.size, 1)), 32)
    teams = form_teams(rows, along, {0: source}, most)
    each = along.size // (teams.size * teams.width)
    parts = max(min(_ENOUGH_BLOCKS // max(teams.grid, 1), each // _LEAST_EACH), each // _MOST_EACH)
    parts = min(max(parts, 1), 65535)
    first, second = outs[0], outs[-1]
    settings = {"Wide": wide(common), **settings, "Op": op, "has_second": len(outs) > 1}
    settings |= {"In": stored(source.dtype), "Source": source.dtype, "Common": common}
    settings |= {"Out": stored(first.dtype), "Second": stored(second.dtype), "width": teams.width}
    scratch = _new(source, int64, rows.size * parts * _PARTIAL_WORDS) if parts > 1 else None
    arguments = source, first, second, scratch, rows, along, teams.along_x, option
    index = launch(file, "fold", (teams.grid, parts), teams.block, *arguments, **settings)
    if scratch is not None:
        block = min(max(_power_of_two(parts), 32), THREADS)
        last = scratch, first, second, rows, parts, along.size, option
        launch(file, "fold_parts", rows.size, block, *last, Index=index, **settings)


def folding(file: str, op: str, **options: Any) -> Callable[..., None]:
    """`fold`, as the reduction pattern takes it."""
    return lambda source, axes, out, dtype: fold(file, op, source, axes, [out], dtype, **options)


def _counting(lens: Ints, axes: Sequence[int]) -> Ints:
    """The strides that number the elements of `axes` in order."""
    strides, count = [0] * len(lens), 1
    for axis in reversed(axes):
        strides[axis], count = count, count * lens[axis]
    return tuple(strides)


def _new(beside: Tensor, dtype: DType, length: int) -> Tensor:
    return new_tensor(TensorDescriptor(dtype, (length,)), beside.storage.device)


def finds(op: str, tensor: Tensor, common: DType, option: float = 0) -> bool:
    """Run a search of checks.cu. The host waits for the answer."""
    found = _new(tensor, bool_, 1)
    fold("checks.cu", op, tensor, range(tensor.ndim), [found], common, option)
    return bool(found)
