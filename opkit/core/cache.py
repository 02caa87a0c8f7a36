"""A dictionary that cannot grow without limit."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import TypeVar

Value = TypeVar("Value")


class BoundedCache(OrderedDict[Hashable, Value]):
    """When it is full, the oldest entry goes. So a hit is a plain `get`, and needs no lock."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def add(self, key: Hashable, value: Value) -> Value:
        """Keep `value`, and return it."""
        self[key] = value
        if len(self) > self.limit:
            self.popitem(last=False)
        return value
