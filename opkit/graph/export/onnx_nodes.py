"""Writing a node of the ONNX dialect back, at the model's opset."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx
from onnx import defs, helper, numpy_helper

from opkit.core.errors import UnsupportedError
from opkit.graph.ir.graph import subgraphs_of
from opkit.graph.ir.nodes import ONNX, Constant, Node
from opkit.graph.onnx.schemas import schema_of, standard_form
from opkit.graph.onnx.table import CustomOp, LocalFunction, OnnxOp


def all_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, and those in their subgraphs and functions. A shared body comes once."""
    waiting, seen = list(nodes), set()
    while waiting:
        node = waiting.pop()
        yield node
        bodies = [node.op.body] if isinstance(node.op, LocalFunction) else subgraphs_of(node)
        for body in (each for each in bodies if each not in seen):
            seen.add(body)
            waiting += body.nodes


def operator_of(node: Node) -> OnnxOp | CustomOp | None:
    """ONNX Runtime's additions to ONNX's own domain become the standard operators."""
    if node.dialect != ONNX or not isinstance(node.op, OnnxOp | CustomOp):
        return None
    return standard_form(node.op) or node.op


def domain_of(op: OnnxOp | CustomOp) -> str:
    return op.name.rpartition(".")[0]


def is_current(op: OnnxOp | CustomOp, opsets: Mapping[str, int]) -> bool:
    """Whether the operator is the same at the model's opset as at its own."""
    if not isinstance(op, OnnxOp):
        return True
    return schema_of(op).since_version == defs.get_schema(op.name, opsets[""]).since_version


def node_proto(
    op: OnnxOp | CustomOp,
    inputs: Sequence[str],
    outputs: Sequence[str],
    attributes: Mapping[str, object],
) -> onnx.NodeProto:
    domain, _, op_type = op.name.rpartition(".")
    if isinstance(op, CustomOp) and not domain:
        raise UnsupportedError(f"ONNX has no operator {op.name} in opset {op.opset}.")
    omitted = op.omitted if isinstance(op, CustomOp) else ()
    given = ["" if place in omitted else name for place, name in enumerate(outputs)]
    proto = helper.make_node(op_type, inputs, given, domain=domain or None)
    proto.attribute.extend(_attribute(op, *item) for item in attributes.items())
    return proto


def _attribute(op: OnnxOp | CustomOp, name: str, value: object) -> onnx.AttributeProto:
    if isinstance(value, Constant):
        value = numpy_helper.from_array(value.read().numpy())
    if value != []:
        return helper.make_attribute(name, value)
    formal = schema_of(op).attributes.get(name) if isinstance(op, OnnxOp) else None
    kind = onnx.AttributeProto.INTS if formal is None else formal.type.value
    return helper.make_attribute(name, value, attr_type=kind)
