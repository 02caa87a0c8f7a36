"""Tensors inside the lists, tuples and dicts that arguments and results are made of."""

from collections.abc import Iterator
from typing import Any, TypeAlias

from opkit.core.tensor import Tensor
from opkit.dispatch.nested import mapped as mapped
from opkit.dispatch.nested import on_tensors as on_tensors

Path: TypeAlias = tuple[Any, ...]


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
