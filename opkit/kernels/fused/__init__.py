"""The operators that the graph compiler's rewrites put in place of several aten calls.

They are `ok.ops.fused`. PyTorch keeps such operators in `mkldnn`, and ExecuTorch in `llama`.
"""

import importlib
import pkgutil

from opkit.dispatch.library import BuiltinLibrary

library = BuiltinLibrary("fused")

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
