"""The aten operators, one family a file. Importing this package registers them all."""

import importlib
import pkgutil

from opkit.dispatch.library import BuiltinLibrary
from opkit.dispatch.lookup import ops

library = BuiltinLibrary("aten")
aten = ops.aten  # for gradients and composites, which are written over other operators

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
