"""The built-in shape rules. They hold no formulas: each node is run on meta tensors."""

from typing import Any

from opkit.core.errors import DeviceError, OpkitError, UndecidedError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.graph.constants import Constant
from opkit.graph.contents import StandIn, is_followed, shape_of
from opkit.graph.evaluation import evaluate
from opkit.graph.ir import CONSTANT, PULL, PUSH
from opkit.graph.nodes import ATEN, CANONICAL, ONNX, Node, Value
from opkit.graph.rules import Answer, MultiDialectRule, shape_get
from opkit.graph.shapes import NoShape, TensorShape


class CanonicalRule:
    """Inputs and constants declare their shapes, and an output passes its own on."""

    def recognize(self, dialect: str) -> bool:
        return dialect == CANONICAL

    def infer(self, node: Node) -> Answer:
        if node.op == PULL:
            return node.attributes["shape"]  # type: ignore[no-any-return]
        if node.op == CONSTANT:
            return _constant_shape(node.attributes["value"])
        return shape_get(node.inputs[0]) if node.op == PUSH else None


class MetaRule:
    """Asks the operators' own Meta kernels, so inference cannot disagree with running."""

    def recognize(self, dialect: str) -> bool:
        return dialect in (ATEN, ONNX)

    def infer(self, node: Node) -> Answer:
        try:
            results = evaluate(node, _stand_in, "meta")
        except (UndecidedError, UnsupportedError, DeviceError) as error:  # the last: it read data
            return NoShape(str(error).partition("\n")[0])
        return [shape_of(each) if isinstance(each, Tensor) else each for each in results]


def builtin_rule() -> MultiDialectRule:
    """A new rule for the canonical, aten and onnx dialects. Bind your own dialects to it."""
    meta = MetaRule()
    return MultiDialectRule().bind(CANONICAL, CanonicalRule()).bind(ATEN, meta).bind(ONNX, meta)


def _constant_shape(constant: Constant) -> TensorShape:
    try:
        return shape_of(constant.tensor) if is_followed(constant.shape.dims) else constant.shape
    except OpkitError:  # its file is missing, which matters only to a node that needs the elements
        return constant.shape


def _stand_in(value: Value) -> Tensor:
    shape = shape_get(value)
    dims: Any = shape.dims
    if shape.dtype is None or dims is None or any(dim is None for dim in dims):
        raise UndecidedError(f"too little is known about its input {value.name!r}: {shape}.")
    return StandIn(dims, shape.dtype, shape.contents)
