"""The aten operators, one family a folder. Importing this package registers them all."""

import importlib
import pkgutil
from typing import Protocol, TypeAlias

from opkit.core.dims import Dim
from opkit.core.dtypes import DType
from opkit.dispatch.library import BuiltinLibrary

library = BuiltinLibrary("aten")

Scalar: TypeAlias = float | Dim  # a schema's Scalar: a bool, an int, a float or a symbolic int


class ConcreteDescriptor(Protocol):
    """A descriptor with no symbolic lengths, such as the `result` that a NumPy kernel asks for."""

    @property
    def dtype(self) -> DType: ...
    @property
    def lens(self) -> tuple[int, ...]: ...
    @property
    def numel(self) -> int: ...


FUNCTION_ONLY: set[str] = set()


def function_only(names: str) -> None:
    """Say that these operators are no methods, as `variants: function` does in PyTorch.

    The names are separated by spaces. Any other public operator whose first argument is
    `Tensor self` is a method too.
    """
    FUNCTION_ONLY.update(names.split())


for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
importlib.import_module(f"{__name__}.aliases").define_aliases()
