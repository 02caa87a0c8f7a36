"""ONNX's operators, one family a file. Each is a short function over aten operators."""

import importlib
import pkgutil

from opkit.graph.onnx.ops.table import OnnxOp, function_of

__all__ = ["OnnxOp", "function_of"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
