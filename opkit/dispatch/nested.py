"""Tensors inside the lists, tuples and dicts that arguments and results are made of."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from opkit.core.tensor import Tensor

Path: TypeAlias = tuple[Any, ...]


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """The same lists, tuples and dicts, with `function` applied to what is in them."""
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [mapped(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple([mapped(function, item) for item in value])
    return function(value)


def on_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """The same value, with `function` applied to each tensor in it."""
    if isinstance(value, Tensor):
        return function(value)
    return mapped(lambda item: function(item) if isinstance(item, Tensor) else item, value)


def located(value: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """Each tensor in a value, after the indices that lead to it."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, list | tuple | dict):
        for index, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from located(item, (*path, index))


def part_at(value: Any, path: Path) -> Any:
    """What `path` leads to. None has None in every part; a LookupError says that there is none."""
    for index in path:
        if value is None:
            break
        if not isinstance(value, dict) and not (
            isinstance(value, list | tuple) and type(index) is int
        ):
            raise LookupError(index)
        value = value[index]
    return value
