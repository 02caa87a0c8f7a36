"""The ONNX dialect: what the interpreter, inference and the compiler ask about an ONNX node."""

from collections.abc import Hashable, Iterable

from opkit.core import dtypes
from opkit.core.conditions import fresh_dim, known
from opkit.core.dims import Dim, SymDim, select
from opkit.core.errors import OpkitError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.graph.inference.rules import shape_get
from opkit.graph.inference.subgraphs import with_bodies
from opkit.graph.ir.dialect import (
    NodeFunction,
    TensorDialect,
    dialects,
    is_pure,
    require_well_formed,
)
from opkit.graph.ir.nodes import ONNX, PULL, PUSH, Node, Value, is_a
from opkit.graph.ir.sequences import SequenceShape
from opkit.graph.ir.shapes import TensorShape
from opkit.graph.onnx.calls import function_of
from opkit.graph.onnx.schemas import dtype_of, schema_of, types_of
from opkit.graph.onnx.table import (
    TAGS,
    CustomOp,
    LocalFunction,
    OnnxOp,
    Output,
    bodies_of,
    is_vendors,
    registered,
)

_FIXED = {"tensor(int64)": dtypes.int64, "tensor(bool)": dtypes.bool_}
_FROM_SEQUENCES = ("SequenceAt", "ConcatFromSequence")
_SHAPED_BY_FLOATS = ("Resize", "Upsample", "Range", "OneHot", "If", "Loop")


class Onnx(TensorDialect):
    """A node's `op` is an OnnxOp, a CustomOp or a LocalFunction."""

    def function(self, node: Node) -> NodeFunction:
        function = function_of(node)

        def call(*args: Tensor | None, device: str, **attributes: object) -> list[Output]:
            inputs, options = with_bodies(node, args, attributes, device)
            return list(function(*inputs, **options, device=device))

        return call

    def is_pure(self, node: Node) -> bool:
        op = node.op
        if is_vendors(op):
            return not registered(op.name, op.opset)
        if isinstance(op, OnnxOp):
            is_random = Tag.nondeterministic_seeded in TAGS.get(op.name, ())
            if is_random or registered(op.name, op.opset):
                return False
        return isinstance(op, OnnxOp | LocalFunction) and all(map(is_pure, _inner_nodes(node)))

    def op_key(self, node: Node) -> Hashable:
        """Calls of a function that are alike share its body."""
        return node.op.body if isinstance(node.op, LocalFunction) else super().op_key(node)

    def why_unsupported(self, node: Node) -> str | None:
        try:
            require_well_formed(node)
            function_of(node)
        except UnsupportedError as error:
            return str(error).partition("\n")[0]
        return None

    def partial_shapes(self, node: Node) -> list[TensorShape | None]:
        return _partial_shapes(node)

    def operands(self, node: Node) -> dict[str, Value]:
        if not isinstance(node.op, OnnxOp):
            return {}
        pairs = zip(schema_of(node.op).inputs, node.arguments, strict=False)
        return {formal.name: value for formal, value in pairs if value is not None}

    def shape_depends_on_floats(self, node: Node) -> bool:
        return node.op_name in _SHAPED_BY_FLOATS


dialects[ONNX] = Onnx()


def onnx_operators(node: Node) -> set[tuple[str, int]]:
    """The name and opset of its ONNX operator, and of each inside it."""
    is_onnx = node.dialect == ONNX and isinstance(node.op, OnnxOp | CustomOp)
    own = {(node.op.name, node.op.opset)} if is_onnx else set()
    return own.union(*map(onnx_operators, _inner_nodes(node)))


def _inner_nodes(node: Node) -> list[Node]:
    nodes = (each for graph in bodies_of(node) for each in graph.nodes)
    return [each for each in nodes if not is_a(each, PULL, PUSH)]


def is_registered(operators: Iterable[tuple[str, int]]) -> bool:
    """Whether `register_onnx` has given any of these a function of the user's."""
    return any(registered(*op) for op in operators)


def _partial_shapes(node: Node) -> list[TensorShape | None]:
    """For each output: its dtype, and its lengths where the input's do not matter."""
    found: list[dtypes.DType | None] = [None] * len(node.outputs)
    if isinstance(node.op, OnnxOp) and all(value.shape is not None for value in node.inputs):
        found = [_dtype(node, place) for place in range(len(node.outputs))]
    dims = _dims(node) if isinstance(node.op, OnnxOp) else None
    return [None if dims is None and t is None else TensorShape(dims, t) for t in found]


def _dims(node: Node) -> list[Dim] | None:
    if node.op_name in ("Size", "Shape") and node.inputs[0].shape is not None:
        return [] if node.op_name == "Size" else [fresh_dim("its input's rank is not known.")]
    operand = node.inputs[-1].shape if node.op_name == "Reshape" else None
    if operand is None or operand.contents is None or len(operand.dims or ()) != 1:
        return None
    least = 0 if node.attributes.get("allowzero") else 1
    return [_given(n if isinstance(n, int | SymDim) else None, least) for n in operand.contents]


def _given(length: Dim | None, least: int) -> Dim:
    """A length in Reshape's 'shape'. One below `least` refers to the input's unknown lengths."""
    if length is not None and known(length >= least):
        return length
    unknown = fresh_dim("a length depends on those of its input, which are not known.")
    return unknown if length is None else select(length >= least, length, unknown)


def _dtype(node: Node, place: int) -> dtypes.DType | None:
    """By ONNX's schema: the only one allowed, or that of an input with the same type variable."""
    if node.op_name == "Cast":
        try:
            return dtype_of(node.attributes["to"])
        except OpkitError:
            return None
    inputs, outputs = schema_of(node.op).inputs, schema_of(node.op).outputs
    result = outputs[min(place, len(outputs) - 1)]
    if any(isinstance(value.shape, SequenceShape) for value in node.inputs):
        return shape_get(node.inputs[0]).dtype if node.op_name in _FROM_SEQUENCES else None
    if len(allowed := types_of(result, schema_of(node.op))) == 1:
        return _FIXED.get(min(allowed))
    for index, value in enumerate(node.arguments if result.is_homogeneous else ()):
        is_alike = inputs[min(index, len(inputs) - 1)].type_str == result.type_str
        if is_alike and value is not None and value.shape.dtype is not None:
            return dtypes.tensor_dtype(value.shape.dtype)
    return None
