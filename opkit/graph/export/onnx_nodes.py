"""Writing a node of the ONNX dialect back, at the model's opset."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx
from onnx import defs, helper, numpy_helper, version_converter

from opkit.core.creation import tensor
from opkit.core.dtypes import DType, float32, int64
from opkit.core.errors import UnsupportedError
from opkit.graph.export.builder import builder
from opkit.graph.export.terms import Term, emit, term
from opkit.graph.ir.nodes import ONNX, Constant, Node, constant_of
from opkit.graph.onnx.narrow_types import MOVERS, READERS
from opkit.graph.onnx.schemas import schema_of, standard_form
from opkit.graph.onnx.table import CustomOp, OnnxOp, bodies_of

_ONLY_GAIN_TYPES = ("If", "Loop", "Scan")
# What the exceptions of ONNX's C++ converter become in Python.
_CONVERTER_ERRORS = (
    RuntimeError,
    version_converter.ConvertError,
    onnx.shape_inference.InferenceError,
)


def all_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, and those in their subgraphs and functions. A shared body comes once."""
    waiting, seen = list(nodes), set()
    while waiting:
        node = waiting.pop()
        yield node
        for body in (each for each in bodies_of(node) if each not in seen):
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
    if not isinstance(op, OnnxOp) or op.name in _ONLY_GAIN_TYPES or op.opset == opsets[""]:
        return True
    return schema_of(op).since_version == defs.get_schema(op.name, opsets[""]).since_version


def narrow_inputs(node: Node, narrow: Mapping[str, DType]) -> dict[int, DType | None]:
    """The type of 4 or 2 bits that each input must have, by its place. Others must have none.

    A pass may have put a byte in the place of such a value, or the other way round.
    """
    if isinstance(node.op, CustomOp):
        return dict(enumerate(node.op.narrow))
    given, made = (narrow.get(vs[0].name) if vs else None for vs in (node.inputs, node.outputs))
    if node.op_name == "QuantizeLinear":
        return {2: made}
    if node.op_name in MOVERS:
        return {0: made, 2: made}
    return {0: given, 2: given} if node.op_name in (*READERS, "CastLike") else {}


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
    kind = onnx.AttributeProto.INTS if formal is None else formal.type.value  # type: ignore[attr-defined]
    return helper.make_attribute(name, value, attr_type=kind)


def add_upgraded(proto: onnx.NodeProto, opset: int, inputs: Sequence[onnx.ValueInfoProto]) -> None:
    """Add the nodes into which ONNX's converter turns a node of an older opset."""
    model = builder()
    is_nearest = all(each.s == b"nearest" for each in proto.attribute)
    if (proto.op_type, opset) == ("Resize", 10) and is_nearest:
        _add_nearest_resize(proto)
        return
    if proto.op_type == "Dropout" and opset < 12:
        _add_dropout(proto, opset)
        return
    outputs = [onnx.ValueInfoProto(name=name) for name in proto.output]
    alone = helper.make_graph([proto], "node", inputs, outputs)
    old = helper.make_model(alone, opset_imports=[helper.make_opsetid("", opset)])
    try:
        new = version_converter.convert_version(old, model.opsets[""]).graph
    except _CONVERTER_ERRORS as error:
        raise UnsupportedError(
            f"other nodes need opset {model.opsets['']}, and ONNX cannot convert this one from "
            f"opset {opset}: {str(error).splitlines()[0]}"
        ) from None
    names = {name: name for name in ("", *proto.input, *proto.output)}
    for each in new.initializer:
        weight = constant_of(tensor(numpy_helper.to_array(each)))
        names[each.name] = model.weight(weight, f"{model.source}/weight")
    names |= {old.name: name for old, name in zip(new.output, proto.output, strict=True)}
    for each in new.node:
        made = (name for name in each.output if name not in names)
        names |= {name: model.unused(f"{model.source}/{each.op_type}") for name in made}
        each.input[:], each.output[:] = ([names[n] for n in ns] for ns in (each.input, each.output))
        model.add(each)


def _add_nearest_resize(proto: onnx.NodeProto) -> None:
    """Opset 10 rounds up on an axis that shrinks and down on others, which the converter misses."""
    x, scales = (Term(name, float32) for name in proto.input)
    for limit, rounding in (("Min", "ceil"), ("Max", "floor")):
        (factors,) = emit(limit, [scales, term(1, float32)], [float32])
        options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        (x,) = emit("Resize", [x, None, factors], [float32], **options)
    builder().identity(x.name, proto.output[0])


def _add_dropout(proto: onnx.NodeProto, opset: int) -> None:
    """It changes nothing. Its mask is all zeros, and before opset 10 has the input's dtype."""
    x = Term(proto.input[0], float32)
    builder().identity(x.name, proto.output[0])
    for name in proto.output[1:]:
        zero = emit("CastLike", [term(False), x], [x.dtype])[0] if opset < 10 else term(False)
        (mask,) = emit("Expand", [zero, *emit("Shape", [x], [int64])], [zero.dtype])
        builder().identity(mask.name, name)
