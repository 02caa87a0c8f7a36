"""The ADInplaceOrView key: counting writes and noting views, as a schema's alias marks say.

It is a key of its own because both are needed even where the Autograd keys are excluded.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opkit.core.keys import KeySet, bits_below
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import Binder, Stack, tensors_in
from opkit.dispatch.local import local
from opkit.dispatch.operator import Operator
from opkit.dispatch.schema import Type
from opkit.transforms.autograd.nodes import track_view

_BELOW = bits_below("ADInplaceOrView")
BOTH_KEYS = KeySet.of("Autograd", "ADInplaceOrView")
_NEITHER = ~BOTH_KEYS


@dataclass(frozen=True, slots=True)
class Roles:
    """What a schema says of its tensor arguments, by their places."""

    tensors: tuple[int, ...]
    written: tuple[int, ...]
    viewed: int | None  # the one that the results are views of
    has_aliases: bool
    has_out: bool


@functools.lru_cache(maxsize=4096)
def roles_of(binder: Binder) -> Roles:
    arguments, returns = binder.schema.arguments, binder.schema.returns
    tensors = tuple(place for place, each in enumerate(arguments) if _holds_tensors(each.type))
    written = tuple(place for place in tensors if arguments[place].type.is_written)
    viewed = None
    if any(_is_view(each.type) for each in returns):
        viewed = next((place for place in tensors if _is_view(arguments[place].type)), None)
    has_out = any(arguments[place].kwarg_only for place in written)
    return Roles(tensors, written, viewed, bool(written) or viewed is not None, has_out)


def _holds_tensors(type_: Type) -> bool:
    return type_.kind == "Tensor" or any(map(_holds_tensors, type_.items))


def _is_view(type_: Type) -> bool:
    return type_.leaf.alias is not None and not type_.is_written


def redispatch_unrecorded(op: Operator, keys: int, stack: Stack) -> Any:
    """Pass a call on. What its kernel calls in turn is that kernel's own business."""
    state = local.state
    allowed = state.allowed
    state.allowed = allowed & _NEITHER
    try:
        return op.redispatch(keys, stack)
    finally:
        state.allowed = allowed


def note_aliases(roles: Roles, stack: Stack, result: Any) -> None:
    """After a call, count its writes and tie its views to their base."""
    for place in roles.written:
        value = stack[place]
        for tensor in (value,) if type(value) is Tensor else tensors_in(value):
            tensor.storage.version += 1
    if roles.viewed is not None:
        for parent in _tensors(stack[roles.viewed]):
            for tensor in _tensors(result):
                if is_view_of(tensor, parent):
                    track_view(tensor, parent)


def _tensors(value: Any) -> Sequence[Tensor]:
    return (value,) if type(value) is Tensor else tensors_in(value)


def is_view_of(tensor: Tensor, parent: Tensor) -> bool:
    return (
        tensor is not parent and tensor.storage is parent.storage and tensor.dtype == parent.dtype
    )


def in_place_or_view(op: Operator, keys: KeySet, stack: Stack) -> Any:
    if local.state.allowed & BOTH_KEYS:
        result = redispatch_unrecorded(op, keys & _BELOW, stack)
    else:  # the Autograd kernel above has excluded both already
        result = op.redispatch(keys & _BELOW, stack)
    note_aliases(roles_of(op.binder), stack, result)
    return result
