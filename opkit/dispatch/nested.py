"""Mapping over the lists, tuples and dicts that arguments and results are made of."""

from collections.abc import Callable
from typing import Any

from opkit.core.tensor import Tensor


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
