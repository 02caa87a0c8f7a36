"""Whether this thread records gradients. It is a flag, not a key: Autograd kernels run anyway."""

import functools
import inspect
import threading
from collections.abc import Callable, Generator
from typing import Any, TypeVar, cast, overload

from opkit.core.errors import ArgumentError

Function = TypeVar("Function", bound=Callable[..., Any])


class _Recording(threading.local):
    def __init__(self) -> None:
        self.enabled = True
        self.outer: list[bool] = []


recording = _Recording()


class GradMode:
    """A `with` block or a decorator that switches recording on or off."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled

    def __enter__(self) -> None:
        recording.outer.append(recording.enabled)
        recording.enabled = self._enabled

    def __exit__(self, *exception: object) -> None:
        recording.enabled = recording.outer.pop()

    def __call__(self, function: Function) -> Function:
        if not callable(function):
            raise ArgumentError(f"{self!r} decorates a function, found {type(function).__name__}.")

        def plain(*args: object, **kwargs: object) -> object:
            with self:
                return function(*args, **kwargs)

        def generator(*args: object, **kwargs: object) -> Generator[object, object, object]:
            return (yield from self._steps(function(*args, **kwargs)))

        is_generator = inspect.isgeneratorfunction(function)
        return cast(Function, functools.wraps(function)(generator if is_generator else plain))

    def _steps(self, body: Generator[object, object, object]) -> Generator[object, object, object]:
        """A generator's body runs after the call returns, so each of its steps needs the block."""
        resume: Callable[[Any], Any] = body.send
        value = None
        while True:
            try:
                with self:
                    item = resume(value)
            except StopIteration as stop:
                return stop.value
            try:
                resume, value = body.send, (yield item)
            except BaseException as error:
                resume, value = body.throw, error

    def __repr__(self) -> str:
        return "enable_grad()" if self._enabled else "no_grad()"


@overload
def no_grad() -> GradMode: ...
@overload
def no_grad(function: Function, /) -> Function: ...
def no_grad(function: Function | None = None, /) -> GradMode | Function:
    """Record nothing in a `with` block, or in a function that this decorates."""
    return GradMode(False) if function is None else GradMode(False)(function)


@overload
def enable_grad() -> GradMode: ...
@overload
def enable_grad(function: Function, /) -> Function: ...
def enable_grad(function: Function | None = None, /) -> GradMode | Function:
    """Record again inside `no_grad`."""
    return GradMode(True) if function is None else GradMode(True)(function)
