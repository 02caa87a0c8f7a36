"""The part of a call's key set that comes from its thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opkit.core.blocks import block
from opkit.core.keys import AUTOCAST_KEYS, BACKEND_BITS, KeySet


class ThreadState:
    """Keys that every call gains, and a mask that drops others."""

    __slots__ = ("allowed", "included", "redispatch_flags", "tracer")

    def __init__(self) -> None:
        self.included: int = KeySet.of("BackendSelect", "ADInplaceOrView")
        self.allowed: int = ~KeySet.of(*AUTOCAST_KEYS)
        self.redispatch_flags = 0  # see tracing.py
        self.tracer: Any = None


class _Local(threading.local):
    def __init__(self) -> None:
        self.state = ThreadState()


local = _Local()


@block
def include_keys(*keys: str) -> Iterator[None]:
    """Add `keys` to every call that this thread makes inside the block. Exclusion still wins."""
    state, added = local.state, KeySet.of(*keys)
    added_here = added & ~state.included
    state.included |= added_here
    try:
        yield
    finally:
        state.included &= ~added_here


@block
def exclude_keys(*keys: str) -> Iterator[None]:
    """Take `keys` out of every call that this thread makes inside the block.

    As in PyTorch, this drops a functionality: excluding AutogradCPU excludes AutogradCUDA too.
    """
    with masked_keys(KeySet.of(*keys) & ~BACKEND_BITS, allow=False):
        yield


@contextmanager
def masked_keys(bits: int, allow: bool) -> Iterator[None]:
    """Allow or exclude functionality bits, and put just those back afterwards."""
    state = local.state
    before = state.allowed & bits
    state.allowed = state.allowed | bits if allow else state.allowed & ~bits
    try:
        yield
    finally:
        state.allowed = state.allowed & ~bits | before
