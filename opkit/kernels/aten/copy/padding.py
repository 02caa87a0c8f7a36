"""Padding. `pad` holds a pair (before, after) for each axis, starting from the last axis."""

from typing import Any

import numpy as np

from opkit.core.conditions import known, require
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, minimum
from opkit.core.dtypes import Array
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.kernels import general, same
from opkit.kernels.aten import aten, library
from opkit.kernels.aten.copy.copies import filler, fit_with
from opkit.kernels.cuda import elementwise
from opkit.kernels.patterns.ordering import Order, image_order, requested_order
from opkit.kernels.walks import window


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


def _on_cuda(self: Tensor, pad: list[int], value: Any, strided_out: Tensor) -> None:
    if any(width > 0 for width in pad):
        elementwise.fill(strided_out, filler(value, self.dtype, "value"))
    pairs = pairs_of(pad, self.ndim)
    kept = [n + min(a, 0) + min(b, 0) for n, (a, b) in zip(self.shape, pairs, strict=True)]

    def part(x: Tensor, sign: int) -> Tensor:
        steps = zip(pairs, x.strides, strict=True)
        return window(x, kept, x.strides, sum(max(sign * a, 0) * s for (a, _), s in steps))

    elementwise.copy(part(strided_out, 1), part(self, -1))


def _value(pad: list[int], value: Any, dtype: Any) -> Array:
    only_cuts = all(width <= 0 for width in pad)  # then `value` need not fit the dtype
    return filler(0 if only_cuts else value, dtype, "value")


def _fit(self: Any, pad: list[int], value: Any, out: Any) -> Any:
    pairs = pairs_of(pad, len(self.lens))
    return fit_with("copying.pad", self, pairs, _value(pad, value, out.dtype), out)


@general(
    library,
    "constant_pad_nd(Tensor self, SymInt[] pad, Scalar value=0) -> Tensor",
    same(),
    _padded,
    order=_order,
    widens=False,
    grad={"self": lambda grad, pad: aten.constant_pad_nd(grad, [-width for width in pad])},
    cuda=_on_cuda,
    optimized=_fit,
)
def constant_pad_nd(self: Array, pad: list[int], value: Any, result: Any) -> Array:
    out = np.full(result.lens, _value(pad, value, result.dtype))
    source, target = [], []
    for length, (before, after) in zip(self.shape, pairs_of(pad, self.ndim), strict=True):
        source.append(slice(max(-before, 0), length + min(after, 0)))
        target.append(slice(max(before, 0), before + length + min(after, 0)))
    out[(*target,)] = self[(*source,)]
    return out
