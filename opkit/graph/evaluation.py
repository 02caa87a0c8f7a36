"""What a node does to tensors. On meta tensors that is its shape rule; on real ones it runs."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from opkit.core.devices import META
from opkit.core.errors import GraphError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import tensors_in
from opkit.graph import aten_dialect, checks
from opkit.graph.following import following
from opkit.graph.nodes import ATEN, CANONICAL, ONNX, Node, Value, substituted
from opkit.graph.onnx import ops as onnx_ops
from opkit.graph.subgraphs import with_bodies
from opkit.graph.verifier import canonical_function, require_well_formed


def function_of(node: Node) -> Callable[..., Any]:
    """The function over operators that a node stands for."""
    require_well_formed(node)
    if checks.is_check(node):
        return checks.function_of(node)
    if node.dialect == ATEN:
        return aten_dialect.function_of(node)
    if node.dialect == ONNX:
        return onnx_ops.function_of(node)
    if node.dialect == CANONICAL:
        return canonical_function(node)
    raise UnsupportedError(f"opkit knows no operator {node.op_name} in dialect {node.dialect!r}.")


def evaluate(node: Node, tensor_of: Callable[[Value], Tensor], device: str) -> list[Any]:
    """One tensor for each of the node's outputs. On "meta", a TensorShape may stand for one."""
    args, kwargs = substituted((node.arguments, node.attributes), Value, tensor_of)
    function = function_of(node)
    with following() if device == META.name else nullcontext():
        if node.dialect == ONNX:
            args, kwargs = with_bodies(node, args, kwargs, device)
            results = function(*args, **kwargs, device=device)
        else:
            results = tensors_in(function(*args, **kwargs | {"device": device}))
    if len(results) != len(node.outputs):
        raise GraphError(f"it has {len(node.outputs)} outputs, but gives {len(results)} tensors.")
    return list(results)
