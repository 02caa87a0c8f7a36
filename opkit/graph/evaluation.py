"""What a node does to tensors. On meta tensors that is its shape rule; on real ones it runs."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from opkit.core.devices import META
from opkit.core.errors import GraphError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import tensors_in
from opkit.dispatch.lookup import ops
from opkit.graph import onnx_dialect
from opkit.graph.following import Following
from opkit.graph.ir import PUSH
from opkit.graph.nodes import ATEN, CANONICAL, ONNX, Node, Value, substituted
from opkit.graph.subgraphs import with_bodies


def function_of(node: Node) -> Callable[..., Any]:
    """The function over operators that a node stands for."""
    if node.dialect == ATEN:
        # Values have no strides, so whether a view is possible must not matter.
        is_view = node.op_name == "aten::view"
        return _reshape if is_view else node.op
    if node.dialect == ONNX:
        return onnx_dialect.function_of(node)
    if node.dialect == CANONICAL and node.op == PUSH:
        return lambda tensor: tensor
    raise UnsupportedError(f"opkit knows no operator {node.op_name} in dialect {node.dialect!r}.")


def _reshape(self: Tensor, size: Any) -> Any:
    return ops.aten.reshape(self, size)


def evaluate(node: Node, tensor_of: Callable[[Value], Tensor], device: str) -> list[Any]:
    """One tensor for each of the node's outputs. On "meta", a TensorShape may stand for one."""
    args, kwargs = substituted((node.arguments, node.attributes), Value, tensor_of)
    if node.dialect == ATEN and any(
        argument.name == "device" and argument.kwarg_only for argument in node.op.schema.arguments
    ):
        kwargs["device"] = device  # values have no device either: a factory follows the graph
    function = function_of(node)
    with Following() if device == META.name else nullcontext():
        if node.dialect == ONNX:
            args, kwargs = with_bodies(node, args, kwargs, device)
            results = function(*args, **kwargs, device=device)
        else:
            results = tensors_in(function(*args, **kwargs))
    if len(results) != len(node.outputs):
        raise GraphError(f"it has {len(node.outputs)} outputs, but gives {len(results)} tensors.")
    return list(results)
