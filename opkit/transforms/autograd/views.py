"""Views and in-place operators: keeping gradients right when tensors share memory.

The kernel on the ADInplaceOrView key counts writes and ties each view to its base, as the schema's
alias marks say. It has a key of its own because both are needed even where autograd is excluded.

A write through a view becomes part of the base's history (`CopySlices`). Every other view of that
base then has a stale edge, and gets a new one when it is next used (`AsStridedBackward`).
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opkit.core.conditions import known
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, maximum, minimum, typical
from opkit.core.keys import KeySet, bits_below
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import Binder, Stack, tensors_in
from opkit.dispatch.local import local
from opkit.dispatch.operator import Operator
from opkit.dispatch.schema import Type
from opkit.kernels.patterns.gradients import wide
from opkit.kernels.typed import aten
from opkit.transforms.autograd.grad_mode import recording
from opkit.transforms.autograd.nodes import (
    AutogradError,
    AutogradMeta,
    Edge,
    Node,
    autograd_meta,
    edge_to,
)

_BELOW = bits_below("ADInplaceOrView")
BOTH_KEYS = KeySet.of("Autograd", "ADInplaceOrView")
_NEITHER = ~BOTH_KEYS


@dataclass(frozen=True, slots=True)
class AliasInfo:
    """What a schema says of its tensor arguments, by their positions."""

    tensors: tuple[int, ...]
    written: tuple[int, ...]
    viewed: int | None  # the one that the results are views of
    has_aliases: bool
    has_out: bool


@functools.lru_cache(maxsize=4096)
def alias_info(binder: Binder) -> AliasInfo:
    arguments, returns = binder.schema.arguments, binder.schema.returns
    tensors = tuple(place for place, each in enumerate(arguments) if _holds_tensors(each.type))
    written = tuple(place for place in tensors if arguments[place].type.is_written)
    viewed = None
    if any(_is_view(each.type) for each in returns):
        viewed = next((place for place in tensors if _is_view(arguments[place].type)), None)
    has_out = any(arguments[place].kwarg_only for place in written)
    return AliasInfo(tensors, written, viewed, bool(written) or viewed is not None, has_out)


def _holds_tensors(type_: Type) -> bool:
    return type_.kind == "Tensor" or any(map(_holds_tensors, type_.items))


def _is_view(type_: Type) -> bool:
    return type_.leaf.alias is not None and not type_.is_written


def redispatch_below_autograd(op: Operator, keys: int, stack: Stack) -> object:
    """Redispatch without Autograd and ADInplaceOrView, so that nested calls are not recorded."""
    state = local.state
    allowed = state.allowed
    state.allowed = allowed & _NEITHER
    try:
        return op.redispatch(keys, stack)
    finally:
        state.allowed = allowed


def track_aliases(aliases: AliasInfo, stack: Stack, result: object) -> None:
    """After a call, count its writes and tie its views to their base."""
    for place in aliases.written:
        value = stack[place]
        for tensor in (value,) if type(value) is Tensor else tensors_in(value):
            tensor.storage.version += 1
    if aliases.viewed is not None:
        for parent in _tensors(stack[aliases.viewed]):
            for tensor in _tensors(result):
                if is_view_of(tensor, parent):
                    track_view(tensor, parent)


def _tensors(value: object) -> Sequence[Tensor]:
    return (value,) if type(value) is Tensor else tensors_in(value)


def is_view_of(tensor: Tensor, parent: Tensor) -> bool:
    return (
        tensor is not parent and tensor.storage is parent.storage and tensor.dtype == parent.dtype
    )


def in_place_or_view(op: Operator, keys: KeySet, stack: Stack) -> object:
    """The kernel on the ADInplaceOrView key."""
    if local.state.allowed & BOTH_KEYS:
        result = redispatch_below_autograd(op, keys & _BELOW, stack)
    else:  # the Autograd kernel above has excluded both already
        result = op.redispatch(keys & _BELOW, stack)
    track_aliases(alias_info(op.binder), stack, result)
    return result


def track_view(view: Tensor, parent: Tensor) -> None:
    """Tie `view` to the base of `parent`, whose memory it shares.

    This is needed even if neither requires a gradient: `view.add_(x)` may give the base one later.
    """
    above = parent.autograd
    is_root = above is None or above.base is None
    view.autograd = history = AutogradMeta()
    history.base = base = parent if is_root else above.base
    history.base_edge = base.autograd and base.autograd.edge
    history.follows_base = recording.enabled and (is_root or above.follows_base)


def gradient_edge(tensor: Tensor) -> Edge | None:
    """Where the tensor's gradient goes, or None if it requires none."""
    history: AutogradMeta | None = tensor.autograd
    if history is None:
        return None
    if history.follows_base and (base := history.base) is not None:
        latest = base.autograd and base.autograd.edge
        if latest is not history.base_edge:
            history.edge = latest and edge_to(AsStridedBackward([latest], base, tensor), 0, tensor)
            history.base_edge = latest
    elif history.edge is not None and history.edge.descriptor is not tensor.descriptor:
        history.edge = history.edge._replace(descriptor=tensor.descriptor)  # resized as an `out`
    return history.edge


def base_of(tensor: Tensor) -> Tensor:
    """The base of a view, or else the tensor itself."""
    base: Tensor | None = tensor.autograd and tensor.autograd.base
    return tensor if base is None else base


def check_inplace(tensor: Tensor, place: str) -> None:
    """Refuse a write that the graph has no way to record. `place` names operator and argument."""
    owner = base_of(tensor)
    edge = gradient_edge(owner)
    if edge is not None and edge.node is owner.autograd.accumulator:
        what = "a leaf" if owner is tensor else "a view of a leaf"
        raise AutogradError(
            f"{place} is {what} that requires a gradient, so it cannot be changed in place.\n"
            "To update a parameter, use `with ok.no_grad():`. Otherwise change a .clone() of it."
        )
    if owner is not tensor and (
        not tensor.autograd.follows_base or (edge and not gradient_edge(tensor))
    ):
        raise AutogradError(
            f"{place} is a view that was made while gradients were off, and is now changed in "
            "place while they are on.\nMake the view and change it both inside no_grad, or both "
            "outside."
        )


def rebase_history(tensor: Tensor, edge: Edge) -> None:
    """After a write, make `edge` the history of the tensor, or of that part of its base."""
    owner = base_of(tensor)
    if owner is not tensor:
        edge = edge_to(CopySlices([gradient_edge(owner), edge], owner, tensor), 0, owner)
    autograd_meta(owner).edge = edge


class _Geometry(NamedTuple):
    """Where a tensor lies in the buffer."""

    descriptor: TensorDescriptor
    offset: Dim


class _SharedMemory(Node):
    """A gradient between two tensors that share memory, worked out from their strides alone.

    A flat buffer stands for the storage. A gradient is added into it through one tensor's strides,
    and read out through the other's.
    """

    def __init__(self, edges: Sequence[Edge | None], base: Tensor, view: Tensor) -> None:
        super().__init__(edges)
        # as_strided can reach outside its base, so the buffer spans both.
        starts = [tensor.offset + tensor.descriptor.lowest_offset for tensor in (base, view)]
        first = minimum(*starts)
        ends = starts[0] + base.descriptor.element_space, starts[1] + view.descriptor.element_space
        self.length = maximum(*ends) - first
        self.base = _Geometry(base.descriptor, base.offset - first)
        self.view = _Geometry(view.descriptor, view.offset - first)

    def scatter(self, grad: Tensor, place: _Geometry) -> Tensor:
        if self.base.descriptor.overlaps_itself or self.view.descriptor.overlaps_itself:
            grad = wide(grad)  # sums in 16 bits would overflow; the engine rounds the result
        buffer = aten.zeros([self.length], dtype=grad.dtype, device=grad.device)
        _add_into(_window(buffer, place), grad)
        return buffer

    def gather(self, buffer: Tensor) -> Tensor:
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


def _window(buffer: Tensor, place: _Geometry) -> Tensor:
    descriptor, offset = place
    if all(typical(stride) >= 0 for stride in descriptor.strides):
        return aten.as_strided(buffer, descriptor.lens, descriptor.strides, offset)
    # NumPy arrays bring negative strides, which no operator makes.
    descriptor = TensorDescriptor(buffer.dtype, descriptor.lens, strides=descriptor.strides)
    window = Tensor(descriptor, buffer.storage, offset, "static")
    track_view(window, buffer)
    window.autograd.base_edge = None  # so that its edge is worked out from the buffer's
    return window


def _add_into(window: Tensor, grad: Tensor) -> None:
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
    for index in range(int(window.shape[shortest])):
        _add_into(aten.select(window, shortest, index), aten.select(grad, shortest, index))
