"""Padding with a constant, the tensor's mirror image, copies of its edge, or its other end.

The widths are a pair (before, after) for each axis, starting from the last axis. A negative width
removes elements. In reflection and replication, those can still appear in the other side's padding.
"""

from collections.abc import Callable

import numpy as np

from opkit.backends.iterator import Ints
from opkit.backends.launch import Buffer, Schedule
from opkit.core.conditions import known, require
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, maximum, minimum
from opkit.core.dtypes import FLOATS, NUMBERS, Array, DType
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.kernels import composite, elementwise, general, same
from opkit.kernels.aten import ConcreteDescriptor, Scalar, function_only, library
from opkit.kernels.aten.conv.windows import Length, require_count, require_images, require_shape
from opkit.kernels.aten.copy.copy import scalar_array
from opkit.kernels.aten.resize.taps import copy_taps, resample_backward
from opkit.kernels.patterns.gradients import as_stored
from opkit.kernels.patterns.ordering import Order, image_order, requested_order
from opkit.kernels.typed import aten


def _pairs(pad: list[Length], rank: int) -> list[tuple[Length, Length]]:
    """A pair (before, after) for every axis, starting from the first axis."""
    if len(pad) % 2 or len(pad) > 2 * rank:
        raise InvalidValueError(f"'pad' must hold pairs for up to {rank} axes, found {pad}.")
    pairs: list[tuple[Length, Length]] = [(0, 0)] * rank
    for i in range(len(pad) // 2):
        pairs[-1 - i] = pad[2 * i], pad[2 * i + 1]
    return pairs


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


def _value(pad: list[int], value: Scalar, dtype: DType) -> Array:
    only_cuts = all(width <= 0 for width in pad)  # then `value` need not fit the dtype
    return scalar_array(0 if only_cuts else value, dtype, "value")


def _specialize(
    schedule: Schedule, self: Buffer, pad: list[int], value: Scalar, strided_out: Buffer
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
def constant_pad_nd(
    self: Array, pad: list[int], value: Scalar, result: ConcreteDescriptor
) -> Array:
    out = np.full(result.lens, _value(pad, value, result.dtype))
    source, target = [], []
    for length, (before, after) in zip(self.shape, _pairs(pad, self.ndim), strict=True):
        source.append(slice(max(-before, 0), length + min(after, 0)))
        target.append(slice(max(before, 0), before + length + min(after, 0)))
    out[(*target,)] = self[(*source,)]
    return out


EdgeRule = Callable[[Array, int], Array]  # maps indices that lie outside an axis into it


def _reflected(places: Array, length: int) -> Array:
    """The edge is the mirror, so it does not repeat: `a b c` becomes `c b a b c b a`."""
    last = length - 1
    reflected: Array = last - np.abs(last - np.abs(places))
    return reflected


def _replicated(places: Array, length: int) -> Array:
    return np.clip(places, 0, length - 1)


def _sources(rule: EdgeRule, lens: Ints, padding: list[int]) -> list[Array]:
    """For each spatial axis, the index in the input that each output element copies."""
    rank = len(padding) // 2
    return [
        rule(np.arange(-before, length + after), length)
        for length, (before, after) in zip(lens[-rank:], _pairs(padding, rank), strict=True)
    ]


def _edge_padded_shape(
    rule: EdgeRule, rank: int, self: TensorDescriptor, padding: list[Dim]
) -> Shape:
    require_images(self, rank)
    pairs = _pairs(require_count(padding, 2 * rank, "padding"), rank)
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
    """Define the operator and its backward operator. Each is the other's gradient."""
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
    def backward(grad_output: Array, padding: list[int], result: ConcreteDescriptor) -> Array:
        taps = list(map(copy_taps, _sources(rule, result.lens, padding)))
        return resample_backward(grad_output, taps, result.lens)


for _rank in (1, 2, 3):
    _define_edge_padding(f"reflection_pad{_rank}d", _reflected, _rank)
    _define_edge_padding(f"replication_pad{_rank}d", _replicated, _rank)


def _wrapped(self: Tensor, pad: list[Dim]) -> Tensor:
    """Each axis continues with its other end, as on a ring. Negative widths cut first."""
    for axis, (before, after) in enumerate(_pairs(pad, self.ndim)):
        if axis < self.ndim - len(pad) // 2:
            continue
        length = self.shape[axis] + minimum(before, 0) + minimum(after, 0)
        require(
            (before <= length) & (after <= length) & (length >= 0),
            f"'pad' ({before}, {after}) goes more than once around axis {axis}, of length "
            f"{self.shape[axis]}.",
        )
        kept = aten.narrow(self, axis, maximum(-before, 0), length)
        before, after = maximum(before, 0), maximum(after, 0)
        ends = aten.narrow(kept, axis, length - before, before), aten.narrow(kept, axis, 0, after)
        self = aten.cat([ends[0], kept, ends[1]], axis)
    return self


_MODES = ("constant", "reflect", "replicate", "circular")


@composite(
    library,
    'pad(Tensor self, SymInt[] pad, str mode="constant", float? value=None) -> Tensor',
    out=None,
)
def padded(self: Tensor, pad: list[Dim], mode: str, value: float | None) -> Tensor:
    if mode not in _MODES:
        raise InvalidValueError(f"'mode' must be one of {', '.join(_MODES)}; found {mode!r}.")
    if mode == "constant":
        return aten.constant_pad_nd(self, pad, 0 if value is None else value)
    if value:
        raise InvalidValueError(f"mode {mode!r} takes no 'value', found {value}.")
    rank = len(pad) // 2
    require(
        len(pad) in (2, 4, 6) and self.ndim - rank in (1, 2),
        f"mode {mode!r} pads 1 to 3 axes, after a channel axis and an optional batch axis; found "
        f"'pad' {pad} for shape {self.shape}.",
    )
    if mode == "circular":
        return _wrapped(self, pad)
    name = "reflection" if mode == "reflect" else "replication"
    result: Tensor = getattr(aten, f"{name}_pad{rank}d")(self, pad)
    return result


function_only(
    "constant_pad_nd pad reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d"
    " replication_pad2d replication_pad3d"
)
