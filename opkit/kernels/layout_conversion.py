"""Moving data between MIOpen's layouts. It is written over operators, so runs on any device."""

from typing import Any

from opkit.core.descriptor import TensorDescriptor
from opkit.core.errors import ArgumentError, ShapeError
from opkit.core.layouts import Layout, as_layout
from opkit.core.tensor import Tensor
from opkit.dispatch.lookup import ops


def to_layout(x: Tensor, layout: str, *, source: str | None = None) -> Tensor:
    """A copy of `x` whose memory is in `layout`.

    In a plain layout a tensor keeps its logical shape, and its strides tell the rest. In a
    vectorised one it is a 5-D view, such as (N, C/4, H, W, 4); name that layout in `source`.
    """
    if not isinstance(x, Tensor):
        raise ArgumentError(f"to_layout needs a Tensor, found {type(x).__name__}.")
    target = as_layout(layout)
    logical = x if source is None else _logical(x, as_layout(source))
    wanted = TensorDescriptor(x.dtype, logical.shape, layout=layout)  # checks the rank and C
    if target.vector_length == 1:
        in_memory_order = _packed(_permuted(logical, target.logical, target.letters))
        return _permuted(in_memory_order, target.letters, target.logical)
    n, c, h, w = wanted.shape
    lanes = ops.aten.view(logical, (n, c // target.vector_length, target.vector_length, h, w))
    return _packed(_permuted(lanes, "NCcHW", target.letters + "c"))


def _permuted(x: Tensor, axes: str, wanted: str) -> Tensor:
    """A view of `x`, whose axes have the letters `axes`, with them in the order `wanted`."""
    view: Tensor = ops.aten.permute(x, [axes.index(letter) for letter in wanted])
    return view


def _packed(x: Tensor) -> Tensor:
    copy: Tensor = ops.aten.clone(x, memory_format="contiguous")
    return copy


def _logical(x: Tensor, source: Layout) -> Any:
    if source.vector_length == 1:
        return x
    if x.ndim != 5 or x.shape[-1] != source.vector_length:
        raise ShapeError(
            f"data in {source.name} is held as ({', '.join(source.letters)}, "
            f"{source.vector_length}), with C counting vectors; found shape {x.shape}."
        )
    lanes = _permuted(x, source.letters + "c", "NCcHW")
    n, blocks, length, h, w = lanes.shape
    return ops.aten.reshape(lanes, (n, blocks * length, h, w))
