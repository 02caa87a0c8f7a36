"""What is left to know about an ONNX node whose function cannot be run, for want of a rank."""

import functools
from typing import Any

from opkit.core import dtypes
from opkit.core.conditions import fresh_dim, known
from opkit.core.dims import Dim, select
from opkit.core.errors import OpkitError
from opkit.graph.nodes import Node
from opkit.graph.onnx.ops import OnnxOp
from opkit.graph.onnx.ops.common import dtype_of
from opkit.graph.onnx.ops.table import types_of
from opkit.graph.shapes import TensorShape

_FIXED = {"tensor(int64)": dtypes.int64, "tensor(bool)": dtypes.bool_}


def remains(node: Node) -> list[TensorShape | None]:
    """For each output: its dtype, and its lengths where the input's do not matter."""
    found: list[Any] = [None] * len(node.outputs)
    if isinstance(node.op, OnnxOp) and all(value.shape is not None for value in node.inputs):
        found = [_dtype(node, place) for place in range(len(node.outputs))]
    dims = _dims(node) if isinstance(node.op, OnnxOp) else None
    return [None if dims is None and t is None else TensorShape(dims, t) for t in found]


def _dims(node: Node) -> list[Dim] | None:
    if node.op_name in ("Size", "Shape") and node.inputs[0].shape is not None:
        return [] if node.op_name == "Size" else [fresh_dim("its input's rank is not known.")]
    operand: Any = node.inputs[-1].shape if node.op_name == "Reshape" else None
    if operand is None or operand.contents is None or len(operand.dims) != 1:
        return None
    least = 0 if node.attributes.get("allowzero") else 1
    return [_given(length, least) for length in operand.contents]


def _given(length: Any, least: int) -> Dim:
    if length is not None and known(length >= least):
        return length  # type: ignore[no-any-return]
    unknown = fresh_dim("a length depends on those of its input, which are not known.")
    return unknown if length is None else select(length >= least, length, unknown)


@functools.cache
def _schema(op: OnnxOp) -> Any:
    from onnx import defs

    return defs.get_schema(op.name, op.opset)


def _dtype(node: Node, place: int) -> Any:
    """By ONNX's schema: the only one allowed, or that of an input with the same type variable."""
    if node.op_name == "Cast":
        try:
            return dtype_of(node.attributes["to"])
        except OpkitError:
            return None
    inputs, outputs = _schema(node.op).inputs, _schema(node.op).outputs
    result = outputs[min(place, len(outputs) - 1)]
    if len(allowed := types_of(result, _schema(node.op))) == 1:
        return _FIXED.get(min(allowed))
    for index, value in enumerate(node.arguments if result.is_homogeneous else ()):
        is_alike = inputs[min(index, len(inputs) - 1)].type_str == result.type_str
        if is_alike and value is not None and value.shape.dtype is not None:
            return value.shape.dtype
    return None


def operands(node: Node) -> dict[str, Any]:
    """Its inputs, by the names that ONNX gives them."""
    if not isinstance(node.op, OnnxOp):
        return {}
    pairs = zip(_schema(node.op).inputs, node.arguments, strict=False)
    return {formal.name: value for formal, value in pairs if value is not None}
