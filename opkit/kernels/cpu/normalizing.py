"""Fitting softmax and the norms to a call."""

from collections.abc import Callable, Sequence
from typing import Any

from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.kernels.cpu import runs
from opkit.kernels.cpu.programs import kernel
from opkit.kernels.walks import Axis, Ints, Walk

_TILE_SIZE = 4096  # elements that stay in the first-level cache from pass to pass
_MOST_ROWS = 64  # as in normalization.cpp


def _cycles(walk: Walk) -> float:
    """For reading and for writing."""
    length, strides = walk.axes[0]
    return sum(runs.cycles(Axis(length, (step,))) for step in strides)


def fit_softmax(
    logarithm: bool, source: TensorDescriptor, axes: Sequence[int], out: TensorDescriptor
) -> Callable[..., object]:
    across, along = runs.rows_and_results(source, axes, out)
    by_columns = _cycles(across) < _cycles(along)
    # Wide tiles of columns read memory best, but one tile would keep only one thread busy.
    columns = min(max(across.size // 4, 128), runs.RUN_LENGTH // 2)
    most = columns if by_columns else max(runs.RUN_LENGTH // along.size, 1)
    count, width = runs.tiles(across, most)
    softmax = kernel("aten/softmax.cpp", "softmax", dtypes.widened(source.dtype))
    settings = runs.code(source.dtype), runs.packed(across), runs.packed(along), width
    return softmax.fit(count, source, out, *settings, by_columns, logarithm, cost=4)


def _fit_norm(
    operands: Sequence[Any], lens: Ints, rank: int, strides: Sequence[Ints], eps: float
) -> Callable[..., object]:
    """The first `rank` axes of `lens` tell the rows apart.

    `operands` are the input, weight, bias and three results. `strides` are those of the input,
    output, weight and bias, when seen in the shape `lens`.
    """
    source, mean = operands[0], operands[4]
    across = runs.walk_over(lens, range(rank), *strides, runs.counting(lens, range(rank)))
    along = runs.walk_over(lens, range(rank, len(lens)), *strides)
    normalize = kernel("aten/normalization.cpp", "normalize", dtypes.widened(source.dtype))
    codes = runs.code(source.dtype), runs.code(mean.dtype)
    walks = runs.packed(across), runs.packed(along)
    count, width = runs.tiles(across, min(max(_TILE_SIZE // along.axes[0].length, 1), _MOST_ROWS))
    return normalize.fit(count, *operands, *codes, *walks, width, float(eps), cost=2)


def fit_layer_norm(
    source: TensorDescriptor,
    count: int,
    parameters: Sequence[TensorDescriptor | None],
    eps: float,
    out: Sequence[TensorDescriptor],
) -> Callable[..., object]:
    """Over the last `count` axes."""
    rank = len(source.lens) - count
    shared = [(0,) * rank + (p.strides if p else (0,) * count) for p in parameters]
    strides = source.strides, out[0].strides, *shared
    return _fit_norm((source, *parameters, *out), source.lens, rank, strides, eps)


def fit_group_norm(
    source: TensorDescriptor,
    groups: int,
    parameters: Sequence[TensorDescriptor | None],
    eps: float,
    out: Sequence[TensorDescriptor],
) -> Callable[..., object]:
    """The channels, which are axis 1, become two axes: the groups, and the channels in one."""
    batch, channels, *image = source.lens
    size = channels // groups

    def grouped(strides: Ints) -> Ints:
        return (strides[0], strides[1] * size, *strides[1:])

    shared = [(0, p.strides[0] if p else 0, *[0] * len(image)) for p in parameters]
    strides = [grouped(each) for each in (source.strides, out[0].strides, *shared)]
    return _fit_norm((source, *parameters, *out), (batch, groups, size, *image), 2, strides, eps)
