"""Padding with the tensor's own elements: its mirror image, or its outermost ones over and over.

`padding` holds a pair (before, after) for each spatial axis, starting from the last axis. A
negative width cuts, but what is cut can still show in the other side's padding.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opkit.core.conditions import require
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import FLOATS, NUMBERS, Array
from opkit.kernels import general, same
from opkit.kernels.aten import aten, library
from opkit.kernels.aten.conv.windows import exactly, require_images, require_shape
from opkit.kernels.aten.copy.padding import pairs_of
from opkit.kernels.aten.resize.resampling import copying, returned
from opkit.kernels.patterns.gradients import as_stored
from opkit.kernels.patterns.ordering import image_order

Fold = Callable[[Array, int], Array]  # brings places that lie outside an axis back into it


def _reflected(places: Array, length: int) -> Any:
    """The edge is the mirror, so it does not repeat: `a b c` becomes `c b a b c b a`."""
    last = length - 1
    return last - np.abs(last - np.abs(places))


def _replicated(places: Array, length: int) -> Array:
    return np.clip(places, 0, length - 1)


def _sources(fold: Fold, lens: Any, padding: list[int]) -> list[Array]:
    """For each spatial axis, the input place that each output place copies."""
    rank = len(padding) // 2
    return [
        fold(np.arange(-before, length + after), length)
        for length, (before, after) in zip(lens[-rank:], pairs_of(padding, rank), strict=True)
    ]


def _padded(fold: Fold, rank: int, self: TensorDescriptor, padding: list[Dim]) -> Shape:
    require_images(self, rank)
    pairs = pairs_of(exactly(padding, 2 * rank, "padding"), rank)
    lens = []
    for length, (before, after) in zip(self.lens[-rank:], pairs, strict=True):
        if fold is _reflected:
            require(
                (before < length) & (after < length),
                f"'padding' ({before}, {after}) must be less than the length {length} of its axis "
                f"in 'self' {self.lens}.\nOne reflection reaches no further; pad in several steps.",
            )
        lens.append(length + before + after)
        require(lens[-1] >= 0, f"'padding' {padding} cuts more than 'self' {self.lens} has.")
    require(sum(lens) > 0, f"'padding' {padding} leaves nothing of 'self' {self.lens}.")
    return (*self.lens[:-rank], *lens)


def _define(name: str, fold: Fold, rank: int) -> None:
    """The operator and its backward operator. Both are linear, so each is the other's gradient."""
    arguments = f"Tensor self, SymInt[{2 * rank}] padding"

    def backward_shape(
        grad_output: TensorDescriptor, self: TensorDescriptor, padding: list[Dim]
    ) -> Shape:
        require_shape(grad_output, _padded(fold, rank, self, padding), "grad_output")
        return self.lens

    @general(
        library,
        f"{name}({arguments}) -> Tensor",
        same(NUMBERS),
        lambda self, padding: _padded(fold, rank, self, padding),
        order=lambda self: image_order(self),
        widens=False,
        grad=as_stored(
            self=lambda grad, self, padding: getattr(aten, f"{name}_backward")(grad, self, padding)
        ),
    )
    def forward(self: Array, padding: list[int]) -> Array:
        for axis, sources in enumerate(_sources(fold, self.shape, padding), -rank):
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
        taps = list(map(copying, _sources(fold, result.lens, padding)))
        return returned(grad_output, taps, result.lens)


for _rank in (1, 2, 3):
    _define(f"reflection_pad{_rank}d", _reflected, _rank)
    _define(f"replication_pad{_rank}d", _replicated, _rank)
