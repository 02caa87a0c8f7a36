"""`with` blocks for a notebook, where one may be shown, or kept and entered again."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ContextDecorator, contextmanager
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class Block(ContextDecorator, Generic[T]):
    """What `contextmanager` gives serves once and shows an address. This starts anew each time."""

    def __init__(self, start: functools.partial[AbstractContextManager[T]]) -> None:
        self._start = start
        self._entered: dict[int, list[AbstractContextManager[T]]] = {}  # by thread, innermost last

    def __enter__(self) -> T:
        manager = self._start()
        value = manager.__enter__()
        self._entered.setdefault(threading.get_ident(), []).append(manager)
        return value

    def __exit__(self, *exception: Any) -> None:
        self._entered[threading.get_ident()].pop().__exit__(*exception)

    def __repr__(self) -> str:
        shown = ", ".join(map(repr, (*self._start.args, *self._start.keywords.values())))
        return f"<{self._start.func.__name__}({shown}), which acts only in a `with` block>"


def block(steps: Callable[P, Iterator[T]]) -> Callable[P, Block[T]]:
    """Use it as `contextlib.contextmanager`, on a generator that swallows no error."""
    manager: Callable[..., AbstractContextManager[T]] = contextmanager(steps)

    @functools.wraps(steps)
    def make(*args: P.args, **kwargs: P.kwargs) -> Block[T]:
        steps(*args, **kwargs)  # runs nothing, but refuses wrong arguments before any `with`
        return Block(functools.partial(manager, *args, **kwargs))

    return make
