"""Nodes that lowering keeps as they are, among the aten calls that replace the others."""

from contextlib import suppress
from typing import Any

from opkit.core.conditions import ShapeEnv, recording
from opkit.core.descriptor import TensorDescriptor
from opkit.dispatch.operator import Operator
from opkit.graph.compiler.purity import is_stock
from opkit.graph.compiler.rewriting import is_a
from opkit.graph.contents import constant_shape
from opkit.graph.domains import NUMBER
from opkit.graph.meta_rule import on_shapes
from opkit.graph.nodes import ATEN, CONSTANT, Node, Value


def forget_domains(node: Node) -> None:
    """A lowered value is no feature map or filter, so a canonical node must not ask for one."""
    for value in (*node.inputs, *node.outputs):
        if value.domain != NUMBER and node.dialect != ATEN:
            value.domain = None


def descriptors(node: Node) -> dict[Value, TensorDescriptor]:
    """For each output whose shape inference gives as numbers. What reads it can be lowered."""
    if any(value.shape is None for value in node.inputs):
        return {}
    is_users = isinstance(node.op, Operator) and not is_stock(node.op)
    if is_users and node.op.table()["Meta"].source != "Meta":
        return {}  # a catch-all kernel would see one call more than under run
    found: list[Any] = []
    with suppress(Exception), recording(ShapeEnv()):  # whatever goes wrong, it still runs
        found = on_shapes(node, {value: _shape(value) for value in node.inputs})
    return {
        value: TensorDescriptor(shape.dtype, shape.dims)
        for value, shape in zip(node.outputs, found, strict=False)
        if shape.dtype is not None and shape.dims is not None
        if all(type(dim) is int for dim in shape.dims)
    }


def _shape(value: Value) -> Any:
    is_constant = is_a(value.node, CONSTANT)
    return constant_shape(value.node.attributes["value"]) if is_constant else value.shape
