"""The aten operators, one family a folder. Importing this package registers them all."""

import importlib
import pkgutil

from opkit.dispatch.library import BuiltinLibrary
from opkit.dispatch.lookup import ops

library = BuiltinLibrary("aten")
aten = ops.aten  # for gradients and composites, which are written over other operators

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
