"""Gradients between tensors that share memory, worked out from strides alone.

A flat buffer stands for the storage. A gradient is added into it through one tensor's strides,
and read out through the other's.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from opkit.core.conditions import known
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, maximum, minimum, typical
from opkit.core.tensor import Tensor
from opkit.dispatch.lookup import ops
from opkit.kernels.patterns.gradients import wide
from opkit.transforms.autograd.nodes import Edge, Node, track_view

aten = ops.aten


class _Place(NamedTuple):
    """Where a tensor lies in the buffer."""

    descriptor: TensorDescriptor
    offset: Dim


class _SharedMemory(Node):
    def __init__(self, edges: Sequence[Edge | None], base: Tensor, view: Tensor) -> None:
        super().__init__(edges)
        # as_strided can reach outside its base, so the buffer spans both.
        starts = [tensor.offset + tensor.descriptor.lowest_offset for tensor in (base, view)]
        first = minimum(*starts)
        ends = starts[0] + base.descriptor.element_space, starts[1] + view.descriptor.element_space
        self.length = maximum(*ends) - first
        self.base = _Place(base.descriptor, base.offset - first)
        self.view = _Place(view.descriptor, view.offset - first)

    def scatter(self, grad: Tensor, place: _Place) -> Any:
        if self.base.descriptor.overlaps_itself or self.view.descriptor.overlaps_itself:
            grad = wide(grad)  # there are sums and counts to come; the engine rounds the result
        buffer = aten.zeros([self.length], dtype=grad.dtype, device=grad.device)
        _add_into(_window(buffer, place), grad)
        return buffer

    def gather(self, buffer: Tensor) -> Any:
        """The base's gradient. Where several of its elements are one in memory, they share it."""
        grad = _window(buffer, self.base)
        if not self.base.descriptor.overlaps_itself:
            return grad
        ones = aten.ones(grad.shape, dtype=grad.dtype, device=grad.device)
        return grad / _window(self.scatter(ones, self.base), self.base)


class AsStridedBackward(_SharedMemory):
    """From any view to its base, whichever operators made the view."""

    def backward(self, grads: dict[int, Tensor], wanted: list[bool]) -> list[Tensor]:
        return [self.gather(self.scatter(grads[0], self.view))]


class CopySlices(_SharedMemory):
    """A base after a write through its view. The edges are the old base and the written values."""

    def backward(self, grads: dict[int, Tensor], wanted: list[bool]) -> list[Tensor]:
        buffer = self.scatter(grads[0], self.base)
        window = _window(buffer, self.view)
        of_written = aten.clone(window)
        aten.fill_(window, 0)  # what was overwritten has no effect any more
        return [self.gather(buffer), of_written]


def _window(buffer: Tensor, place: _Place) -> Any:
    descriptor, offset = place
    if all(typical(stride) >= 0 for stride in descriptor.strides):
        return aten.as_strided(buffer, descriptor.lens, descriptor.strides, offset)
    # NumPy arrays bring negative strides, which no operator makes.
    descriptor = TensorDescriptor(buffer.dtype, descriptor.lens, strides=descriptor.strides)
    window = Tensor(descriptor, buffer.storage, offset, "static")
    track_view(window, buffer)
    window.autograd.base_edge = None  # so that its edge is worked out from the buffer's
    return window


def _add_into(window: Any, grad: Any) -> None:
    """`window += grad`, in parts if the window reaches an element more than once."""
    if not window.descriptor.overlaps_itself:
        aten.add_(window, grad)
        return
    axes = [axis for axis, length in enumerate(window.shape) if typical(length) > 1]
    for axis in axes:
        if known(window.strides[axis] == 0):
            _add_into(aten.select(window, axis, 0), aten.sum(grad, axis))
            return
    shortest = min(axes, key=lambda axis: typical(window.shape[axis]))
    for index in range(window.shape[shortest]):
        _add_into(aten.select(window, shortest, index), aten.select(grad, shortest, index))
