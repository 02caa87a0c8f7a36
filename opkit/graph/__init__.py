"""Graphs of operator calls: build or import one, infer its shapes, and run it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

# The package comes before any of its modules. Two threads that each began with a different one
# would wait for each other's import.
import opkit.kernels.aten  # noqa: F401
from opkit.core.errors import ArgumentError, GraphError
from opkit.graph import passes
from opkit.graph.comparison.driver import compare
from opkit.graph.compiler.program import compile
from opkit.graph.dialects.capture import capture
from opkit.graph.dialects.torch_export import from_torch
from opkit.graph.execution import run
from opkit.graph.export import to_onnx
from opkit.graph.extraction import extract
from opkit.graph.inference.driver import infer
from opkit.graph.inference.meta_rule import builtin_rule
from opkit.graph.inference.report import Report
from opkit.graph.inference.rules import (
    MultiDialectRule,
    Rule,
    apply,
    shape_erase,
    shape_get,
    shape_known,
)
from opkit.graph.inference.sizes import at
from opkit.graph.ir.graph import Graph, verify
from opkit.graph.ir.nodes import Node, Value
from opkit.graph.ir.shapes import NoShape, TensorShape
from opkit.graph.onnx import dialect as _onnx_dialect  # noqa: F401  (it registers itself)
from opkit.graph.onnx.table import register_onnx
from opkit.graph.profiling import profile
from opkit.graph.pte.importer import from_pte

__all__ = [
    "Graph",
    "MultiDialectRule",
    "NoShape",
    "Node",
    "Report",
    "Rule",
    "TensorShape",
    "Value",
    "apply",
    "at",
    "builtin_rule",
    "capture",
    "compare",
    "compile",
    "extract",
    "from_onnx",
    "from_pte",
    "from_torch",
    "infer",
    "passes",
    "profile",
    "register_onnx",
    "run",
    "shape_erase",
    "shape_get",
    "shape_known",
    "to_onnx",
    "verify",
]


def from_onnx(model: Any, input_shapes: Mapping[str, Sequence[int | str]] | None = None) -> Graph:
    """The graph of an ONNX file or `ModelProto`. `input_shapes` replaces what inputs declare."""
    import onnx  # slow to load, and a graph built by hand does not need it

    from opkit.graph.onnx import files, weights
    from opkit.graph.onnx.importer import Importer

    if isinstance(model, str | os.PathLike):
        path = Path(model)
        proto, taken = weights.read_apart(path) or (files.read(path), {})
        importer = Importer(proto, path, taken)
    elif not isinstance(model, onnx.ModelProto):
        raise ArgumentError(f"expected a path or an onnx.ModelProto, found {type(model).__name__}.")
    elif not model.HasField("graph"):
        raise GraphError("the model holds no graph.")
    else:
        # Weights are read late, by when the caller may have changed theirs.
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        importer = Importer(copy, None)
    return importer.graph(input_shapes or {})
