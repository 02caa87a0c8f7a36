"""Padding with a constant, with the tensor's mirror image, or with copies of its edge.

The widths are a pair (before, after) for each axis, starting from the last axis. A negative width
removes elements. In reflection and replication, those can still appear in the other side's padding.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkit.backends.launch import Buffer, Schedule
from opkit.core.conditions import known, require
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, minimum
from opkit.core.dtypes import FLOATS, NUMBERS, Array
from opkit.core.errors import InvalidValueError
from opkit.kernels import elementwise, general, same
from opkit.kernels.aten import aten, library
from opkit.kernels.aten.conv.windows import exactly, require_images, require_shape
from opkit.kernels.aten.copy.copy import filler
from opkit.kernels.aten.resize.taps import copying, returned
from opkit.kernels.patterns.gradients import as_stored
from opkit.kernels.patterns.ordering import Order, image_order, requested_order


def _pairs(pad: list[Any], rank: int) -> list[tuple[Any, Any]]:
    """A pair for every axis, in the axes' own order."""
    if len(pad) % 2 or len(pad) > 2 * rank:
        raise InvalidValueError(f"'pad' must hold pairs for up to {rank} axes, found {pad}.")
    return [(0, 0)] * (rank - len(pad) // 2) + [*zip(pad[::2], pad[1::2], strict=True)][::-1]


def _constant_padded_shape(self: TensorDescriptor, pad: list[Dim]) -> Shape:
    pairs = list(zip(self.lens, _pairs(pad, len(self.lens)), strict=True))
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
    kept, pairs = self, _pairs(pad, self.ndim)
    for axis, (before, after) in enumerate(pairs):
        kept = kept.narrow(axis, max(-before, 0), self.lens[axis] + min(before, 0) + min(after, 0))
    befores = tuple(max(before, 0) for before, _ in pairs)
    elementwise.pad(schedule, kept, strided_out, befores, _value(pad, value, self.dtype))


@general(
    library,
    "constant_pad_nd(Tensor self, SymInt[] pad, Scalar value=0) -> Tensor",
    same(),
    _constant_padded_shape,
    order=_order,
    widens=False,
    grad={"self": lambda grad, pad: aten.constant_pad_nd(grad, [-width for width in pad])},
    cuda=_specialize,
    optimized=_specialize,
)
def constant_pad_nd(self: Array, pad: list[int], value: Any, result: Any) -> Array:
    out = np.full(result.lens, _value(pad, value, result.dtype))
    source, target = [], []
    for length, (before, after) in zip(self.shape, _pairs(pad, self.ndim), strict=True):
        source.append(slice(max(-before, 0), length + min(after, 0)))
        target.append(slice(max(before, 0), before + length + min(after, 0)))
    out[(*target,)] = self[(*source,)]
    return out


EdgeRule = Callable[[Array, int], Array]  # brings places that lie outside an axis back into it


def _reflected(places: Array, length: int) -> Any:
    """The edge is the mirror, so it does not repeat: `a b c` becomes `c b a b c b a`."""
    last = length - 1
    return last - np.abs(last - np.abs(places))


def _replicated(places: Array, length: int) -> Array:
    return np.clip(places, 0, length - 1)


def _sources(rule: EdgeRule, lens: Any, padding: list[int]) -> list[Array]:
    """For each spatial axis, the input place that each output place copies."""
    rank = len(padding) // 2
    return [
        rule(np.arange(-before, length + after), length)
        for length, (before, after) in zip(lens[-rank:], _pairs(padding, rank), strict=True)
    ]


def _edge_padded_shape(
    rule: EdgeRule, rank: int, self: TensorDescriptor, padding: list[Dim]
) -> Shape:
    require_images(self, rank)
    pairs = _pairs(exactly(padding, 2 * rank, "padding"), rank)
    lens = []
    for length, (before, after) in zip(self.lens[-rank:], pairs, strict=True):
        if rule is _reflected:
            require(
                (before < length) & (after < length),
                f"'padding' ({before}, {after}) must be less than the length {length} of its axis "
                f"in 'self' {self.lens}.\nOne reflection reaches no further; pad in several steps.",
            )
        lens.append(length + before + after)
        require(lens[-1] >= 0, f"'padding' {padding} cuts more than 'self' {self.lens} has.")
    require(sum(lens) > 0, f"'padding' {padding} leaves nothing of 'self' {self.lens}.")
    return (*self.lens[:-rank], *lens)


def _define_edge_padding(name: str, rule: EdgeRule, rank: int) -> None:
    """The operator and its backward operator. Both are linear, so each is the other's gradient."""
    arguments = f"Tensor self, SymInt[{2 * rank}] padding"

    def backward_shape(
        grad_output: TensorDescriptor, self: TensorDescriptor, padding: list[Dim]
    ) -> Shape:
        require_shape(grad_output, _edge_padded_shape(rule, rank, self, padding), "grad_output")
        return self.lens

    @general(
        library,
        f"{name}({arguments}) -> Tensor",
        same(NUMBERS),
        lambda self, padding: _edge_padded_shape(rule, rank, self, padding),
        order=lambda self: image_order(self),
        widens=False,
        grad=as_stored(
            self=lambda grad, self, padding: getattr(aten, f"{name}_backward")(grad, self, padding)
        ),
    )
    def forward(self: Array, padding: list[int]) -> Array:
        for axis, sources in enumerate(_sources(rule, self.shape, padding), -rank):
            self = self.take(sources, axis)
        return self

    @general(
        library,
        f"{name}_backward(Tensor grad_output, {arguments}) -> Tensor",
        same(FLOATS),
        backward_shape,
        order=lambda self: image_order(self),
        out=f"{name}_backward.grad_input(Tensor grad_output, {arguments}, *,"
        " Tensor(a!) grad_input) -> Tensor(a!)",
        grad={
            "grad_output": lambda grad, padding: getattr(aten, name)(grad, padding),
            "self": lambda: None,
        },
    )
    def backward(grad_output: Array, padding: list[int], result: Any) -> Array:
        taps = list(map(copying, _sources(rule, result.lens, padding)))
        return returned(grad_output, taps, result.lens)


for _rank in (1, 2, 3):
    _define_edge_padding(f"reflection_pad{_rank}d", _reflected, _rank)
    _define_edge_padding(f"replication_pad{_rank}d", _replicated, _rank)
