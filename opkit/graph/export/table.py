"""The tables from aten operators to the functions that write them in ONNX.

Both go by an operator's name without its overload, unless a name has one.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from opkit.graph.export.terms import Term

Function = TypeVar("Function", bound=Callable[..., object])


class Translation(NamedTuple):
    function: Callable[..., object]
    keywords: frozenset[str]
    widens: bool


TRANSLATIONS: dict[str, Translation] = {}
# For pointwise operators. A formula gets the arguments in order, with terms for the operands.
FORMULAS: dict[str, Callable[..., Term]] = {}


def _qualified(name: str) -> str:
    return name if "::" in name else f"aten::{name}"


def translates(names: str, widens: bool = False) -> Callable[[Function], Function]:
    """Decorate the function for these operators. It names the arguments that it wants.

    `x` is `self` or `input`, `arguments` has them all, and `result` has the meta tensors that the
    call gives. If it `widens`, it gets 16-bit floats as float32. It may add nodes and call aten
    operators, and returns terms or tensors, which are then cast to the results' dtypes.
    """

    def register(function: Function) -> Function:
        keywords = frozenset(inspect.signature(function).parameters)
        for name in names.split():
            TRANSLATIONS[_qualified(name)] = Translation(function, keywords, widens)
        return function

    return register


def formula(names: str) -> Callable[[Callable[..., Term]], Callable[..., Term]]:
    def register(function: Callable[..., Term]) -> Callable[..., Term]:
        FORMULAS.update(dict.fromkeys(map(_qualified, names.split()), function))
        return function

    return register
