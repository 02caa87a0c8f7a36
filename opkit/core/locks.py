"""Locks that survive a fork. Every lock of opkit's comes from here.

A forked child has one thread. Whatever another thread held at that moment, nobody will release.
So a fork first waits for the short jobs that must not be cut in half, and the child then frees
each lock that is still held.
"""

from __future__ import annotations  # threading.RLock is a function, and no type at run time

import _imp
import functools
import logging  # noqa: F401 - its fork hook must run after ours: it blocks imports that we wait for
import os
import sys
import threading
import time
import traceback
import weakref
from contextlib import ExitStack
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

T = TypeVar("T")

_LONGEST_WAIT = 60.0  # seconds: the job may itself be waiting for the thread that forks
_POLL = 0.01

_freed: weakref.WeakSet[Any] = weakref.WeakSet()  # Python gives locks no public type in common
_awaited: list[threading.RLock] = []


def freed_in_child(lock: T) -> T:
    """Register another library's lock, as `new_lock` does its own."""
    _freed.add(lock)
    return lock


def new_lock() -> threading.RLock:
    """For state that can be used after its holder has stopped at any point, as on an interrupt."""
    return freed_in_child(threading.RLock())


def awaited_lock() -> threading.RLock:
    """For global state that is whole only between holders. A fork waits, so hold it briefly."""
    _awaited.append(lock := new_lock())
    return lock


class cached_property(functools.cached_property[T]):
    """As in Python 3.12. In 3.11, all instances of a class share a lock while one computes."""

    if not TYPE_CHECKING:  # the base class has the precise types

        def __get__(self, instance, owner=None):
            if instance is None:
                return self
            value = self.func(instance)
            object.__setattr__(instance, self.attrname, value)  # a frozen class may have one too
            return value


class _Fork(threading.local):
    def __init__(self) -> None:
        self.held = ExitStack()


_fork = _Fork()


def _before_fork() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT
    while not _hold_others_still() and time.monotonic() < deadline:
        _fork.held.close()  # all or nothing, since one job may need another's lock
        time.sleep(_POLL)


def _hold_others_still() -> bool:
    """Keep other threads from starting a job that a fork would spoil. False if one is under way."""
    _imp.acquire_lock()
    _fork.held.callback(_imp.release_lock)
    for lock in _awaited:
        if not lock.acquire(timeout=_POLL):
            return False
        _fork.held.callback(lock.release)
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return not any(map(_is_loading, frames.values()))


def _is_loading(innermost: FrameType) -> bool:
    """Whether a thread is importing opkit, or is importing or starting a program for opkit.

    The child could never import that module. And it would keep the program's pipes open, so that
    the parent would wait for their end for as long as the child lived.
    """
    has_begun = False
    for frame, _ in traceback.walk_stack(innermost):
        function, module = frame.f_code.co_qualname, frame.f_globals.get("__name__")
        if function == "_find_and_load":  # of importlib
            module = frame.f_locals.get("name")
        has_begun |= function in ("_find_and_load", "Popen.__init__")
        if has_begun and str(module).partition(".")[0] == "opkit":
            return True
    return False


def _in_parent() -> None:
    _fork.held.close()


def _in_child() -> None:
    _fork.held.close()
    for lock in _freed:
        if lock.acquire(blocking=False):  # it is free, or this thread's own
            lock.release()
        else:
            lock._at_fork_reinit()  # as `threading` and `logging` do with theirs


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
