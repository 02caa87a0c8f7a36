"""Padding. `pad` holds a pair (before, after) for each axis, starting from the last axis."""

from typing import Any

import numpy as np

from opkit.backends.launch import Buffer, Schedule
from opkit.core.conditions import known, require
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, minimum
from opkit.core.dtypes import Array
from opkit.core.errors import InvalidValueError
from opkit.kernels import elementwise, general, same
from opkit.kernels.aten import aten, library
from opkit.kernels.aten.copy.copies import filler
from opkit.kernels.patterns.ordering import Order, image_order, requested_order


def pairs_of(pad: list[Any], rank: int) -> list[tuple[Any, Any]]:
    """A pair for every axis, in the axes' own order."""
    if len(pad) % 2 or len(pad) > 2 * rank:
        raise InvalidValueError(f"'pad' must hold pairs for up to {rank} axes, found {pad}.")
    return [(0, 0)] * (rank - len(pad) // 2) + [*zip(pad[::2], pad[1::2], strict=True)][::-1]


def _padded(self: TensorDescriptor, pad: list[Dim]) -> Shape:
    pairs = list(zip(self.lens, pairs_of(pad, len(self.lens)), strict=True))
    for axis, (length, (before, after)) in enumerate(pairs):
        require(
            length + minimum(before, 0) + minimum(after, 0) >= 0,
            f"'pad' {pad} cuts more from axis {axis} than its length of {length}.",
        )
    return tuple(length + before + after for length, (before, after) in pairs)


def _order(self: TensorDescriptor, pad: list[Dim]) -> Order:
    only_cuts = all(known(width <= 0) for width in pad)
    return requested_order(self, "preserve") if only_cuts else image_order(self)


def _value(pad: list[int], value: Any, dtype: Any) -> Array:
    only_cuts = all(width <= 0 for width in pad)  # then `value` need not fit the dtype
    return filler(0 if only_cuts else value, dtype, "value")


def _specialize(
    schedule: Schedule, self: Buffer, pad: list[int], value: Any, strided_out: Buffer
) -> None:
    kept, pairs = self, pairs_of(pad, self.ndim)
    for axis, (before, after) in enumerate(pairs):
        kept = kept.narrow(axis, max(-before, 0), self.lens[axis] + min(before, 0) + min(after, 0))
    befores = tuple(max(before, 0) for before, _ in pairs)
    elementwise.pad(schedule, kept, strided_out, befores, _value(pad, value, self.dtype))


@general(
    library,
    "constant_pad_nd(Tensor self, SymInt[] pad, Scalar value=0) -> Tensor",
    same(),
    _padded,
    order=_order,
    widens=False,
    grad={"self": lambda grad, pad: aten.constant_pad_nd(grad, [-width for width in pad])},
    cuda=_specialize,
    optimized=_specialize,
)
def constant_pad_nd(self: Array, pad: list[int], value: Any, result: Any) -> Array:
    out = np.full(result.lens, _value(pad, value, result.dtype))
    source, target = [], []
    for length, (before, after) in zip(self.shape, pairs_of(pad, self.ndim), strict=True):
        source.append(slice(max(-before, 0), length + min(after, 0)))
        target.append(slice(max(before, 0), before + length + min(after, 0)))
    out[(*target,)] = self[(*source,)]
    return out
