"""The translations of aten's operators into ONNX. `table.translates` says how to write one.

Only operators with kernels of their own need one. They keep to what ONNX Runtime can run.
"""

from opkit.graph.export.aten import (  # noqa: F401
    factories,
    functions,
    fused,
    images,
    indexing,
    layers,
    pointwise,
    reductions,
    shapes,
)
