"""`graph.to_onnx`: from a graph of any dialect to an ONNX model.

`model` and `nodes` walk the graph, and `builder` collects what they write. `onnx_nodes` writes an
ONNX node back. `translator` traces any other node, down to the calls that have a translation in
`aten/`. Those are written over `terms`. `numbers` has sizes and checks, and `saving` the files.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from opkit.core.errors import ArgumentError
from opkit.graph.ir.graph import Graph, check_graph

if TYPE_CHECKING:
    from onnx import ModelProto


def to_onnx(
    graph: Graph, path: str | os.PathLike[str] | None = None, *, external_above: int = 64 << 20
) -> "ModelProto":
    """The graph as an ONNX model, with its values' names, named lengths and inferred shapes.

    With a `path` it is also written there, whole or not at all. Weights of more than
    `external_above` bytes in all then go into a file beside it, to which the model refers.
    """
    from opkit.graph.export import model, saving  # they load onnx

    check_graph(graph)
    if not isinstance(path, str | os.PathLike | None):
        raise ArgumentError(f"'path' must be a path, found {type(path).__name__}.")
    if not isinstance(external_above, int) or external_above < 0:
        raise ArgumentError(f"'external_above' is a number of bytes, found {external_above!r}.")
    proto, weights = model.build(graph)
    if path is None:
        saving.embed(proto, weights)
    else:
        saving.save(proto, weights, Path(path), external_above, graph)
    return proto
