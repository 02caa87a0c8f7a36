"""A few wrong elements in a weight. They are a fault even where no result shows them: no id may
select that row of an embedding, and the noise of quantization may drown one wrong code.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from opkit.core.dtypes import BYTES, FLOATS, Array, DType, float32
from opkit.graph.comparison.difference import Difference, Tolerance, widened
from opkit.graph.comparison.recording import Region
from opkit.graph.ir.nodes import CONSTANT, is_a

_SHORTEST = 16  # group of codes that share a scale
_FEW = 8  # codes out of order. With more, the weight was not simply rounded


def changed_weight(region: Region, theirs: Region, has_failed: bool) -> str:
    """What is wrong with a constant. If the region has not failed, only a few elements count."""
    ours, others = _constants(region), _constants(theirs)
    for name, own in ours.items():
        if name in others and (detail := _changed_elements(own, others[name], has_failed)):
            return f"In its constant {name!r}, {detail}"
    for whose, one, other in ("its", ours, others), ("the reference's", others, ours):
        originals = [x for x in other.values() if x.dtype in FLOATS]
        for name, codes in one.items():
            if codes.dtype in BYTES and _has_stray_code(codes, originals):
                return f"In {whose} constant {name!r}, a code is far from the weight it stands for."
    return ""


def rounded_constants(region: Region, theirs: Region, halves: Sequence[DType]) -> dict[str, DType]:
    """Its wide constants that are the other side's rounded to 16 bits, each with that dtype.

    An optimizer leaves such constants where it has folded the Cast of a half-precision weight.
    """
    if not halves:
        return {}
    originals = [x for x in _constants(theirs).values() if x.dtype == float32]
    return {
        name: half
        for name, own in _constants(region).items()
        if own.dtype == float32
        for other in originals
        if other.shape == own.shape and not np.array_equal(own, other)
        for half in halves
        if _is_rounding(own, other, half)
    }


def _is_rounding(own: Array, other: Array, half: DType) -> bool:
    """Converters keep tiny numbers from becoming 0, and huge ones from overflowing."""
    if not np.array_equal(own, own.astype(half)):
        return False
    is_ordinary = (np.abs(other) > 1e-4) & (np.abs(other) < 1e4)
    return np.array_equal(own[is_ordinary], other[is_ordinary].astype(half))


def _constants(region: Region) -> dict[str, Array]:
    return {n.name: region.run.array(n.outputs[0]) for n in region.nodes if is_a(n, CONSTANT)}


def _changed_elements(own: Array, other: Array, has_failed: bool) -> str | None:
    are_floats = {own.dtype, other.dtype} <= {*FLOATS}
    if own.shape != other.shape or not (are_floats or own.dtype == other.dtype):
        return None
    if own.dtype == other.dtype and np.array_equal(own, other):
        return None
    difference = Difference(own, other)
    allowed = difference.allowed(Tolerance(0.01, 1e-6) if are_floats else Tolerance(0))
    is_sparse = np.count_nonzero((difference.gaps > allowed) | difference.special) * 16 < own.size
    return difference.why_beyond(allowed) if has_failed or is_sparse else None


def _has_stray_code(codes: Array, weights: list[Array]) -> bool:
    """Whatever the scale and the zero point, rounding keeps the order of the weights that share
    them. So if the codes follow a weight's order but for a few steps back, those are wrong."""
    found = False
    for grouped, floats in (pair for each in weights for pair in _groupings(codes, each)):
        if np.count_nonzero(_steps(grouped[:_SHORTEST], floats[:_SHORTEST]) < 0) > _FEW:
            continue  # which spares sorting the whole of it
        steps = _steps(grouped, floats)
        if not (backward := np.count_nonzero(steps < 0)):
            return False
        is_ordered = backward <= _FEW and np.count_nonzero(steps > 0) > 50 * backward
        found |= bool(is_ordered and steps.min() < -1)
    return found


def _groupings(codes: Array, weight: Array) -> Iterator[tuple[Array, Array]]:
    """Both as matrices, in each usual way that puts the codes of one scale in a row."""
    if codes.ndim < 2 or codes.size < _SHORTEST:
        return
    if weight.size == 2 * codes.size:  # two to a byte
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)
    if weight.size != codes.size:
        return
    for floats in (weight, weight.T) if weight.ndim == 2 else (weight,):
        blocks = codes.reshape(-1, codes.shape[-1]), floats.reshape(-1, codes.shape[-1])
        filters = codes.reshape(len(codes), -1), floats.reshape(len(codes), -1)
        pairs = [blocks, (blocks[0].T, blocks[1].T), *[filters] * (codes.ndim > 2)]
        yield from (pair for pair in pairs if pair[0].shape[1] >= _SHORTEST)


def _steps(codes: Array, floats: Array) -> Array:
    """From each code to that of the next larger weight in its row. A scale may be negative."""
    ordered = np.take_along_axis(codes, np.argsort(widened(floats)), 1).astype(np.int16)
    steps = np.diff(ordered)
    return np.where(np.sign(steps).sum(1, keepdims=True) < 0, -steps, steps)
