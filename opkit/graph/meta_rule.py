"""The rule for the aten and onnx dialects. It holds no formulas: a node is run on meta tensors."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

from opkit.core import dtypes
from opkit.core.conditions import TOO_LONG, fresh_dim
from opkit.core.dims import SymDim, identity, is_too_long, simplified
from opkit.core.errors import DeviceError, DTypeError, UndecidedError, UnsupportedError
from opkit.core.shape_env import ShapeEnv, local
from opkit.core.tensor import Tensor
from opkit.graph.assumptions import collecting
from opkit.graph.budget import visiting
from opkit.graph.constants import Constant
from opkit.graph.contents import StandIn, constant_shape, is_complete, shape_of
from opkit.graph.evaluation import evaluate
from opkit.graph.ir import Graph
from opkit.graph.nodes import ATEN, ONNX, Node, Value
from opkit.graph.onnx.ops import OnnxOp
from opkit.graph.onnx.ops.bodies import LocalFunction
from opkit.graph.rules import Answer, shape_get
from opkit.graph.shapes import NoShape, Ratio, TensorShape


class MetaRule:
    """Asks the operators' own Meta kernels, so inference cannot disagree with running."""

    def recognize(self, dialect: str) -> bool:
        return dialect in (ATEN, ONNX)

    def infer(self, node: Node) -> Answer:
        try:
            return _remembered(node, local.shape_env)
        except (UndecidedError, UnsupportedError, DeviceError) as error:  # the last: it read data
            return NoShape(str(error).partition("\n")[0])


def _remembered(node: Node, shape_env: ShapeEnv | None) -> list[TensorShape]:
    """Models repeat themselves, and a repeat adds no condition that is not recorded already."""
    key = call_key(node)
    if shape_env is None or key is None:
        return _inferred(node)
    if key in shape_env.answers:
        return shape_env.answers[key]  # type: ignore[no-any-return]
    # A length that depends on data is the same again only for the same data.
    same_data = key, *(value for value in node.inputs if not is_complete(shape_get(value)))
    if same_data in shape_env.lasting:
        return shape_env.lasting[same_data]  # type: ignore[no-any-return]
    named_before = len(shape_env.fresh)
    shapes = _inferred(node)
    if len(shape_env.fresh) == named_before:
        shape_env.answers[key] = shapes
    elif isinstance(node.op, OnnxOp) or node.op_name.startswith("aten::"):  # others may be random
        shape_env.lasting[same_data] = shapes
    return shapes


def call_key(node: Node) -> Hashable | None:
    """Everything that the node's shapes can depend on, or None if that cannot be told."""
    op = node.op.body if isinstance(node.op, LocalFunction) else node.op  # alike calls share it
    try:
        return op, len(node.outputs), _key(node.arguments), _key(node.attributes)
    except TypeError:
        return None


def _key(item: Any) -> Any:
    if isinstance(item, Value):
        shape = shape_get(item)
        is_whole = shape.dims is not None and all(dim is not None for dim in shape.dims)
        return (shape.key, item.domain) if is_whole else item
    if type(item) in (int, float, str):
        return type(item), item  # with the type, since 1 and 1.0 are equal
    if isinstance(item, list | tuple):
        return tuple([_key(part) for part in item])
    if isinstance(item, dict):
        return tuple([(name, _key(part)) for name, part in item.items()])
    if isinstance(item, Constant) and is_complete(constant_shape(item)):
        return constant_shape(item).key
    if isinstance(item, Graph | Tensor):
        raise TypeError
    hash(item)
    return type(item), identity(item)


def _inferred(node: Node) -> list[TensorShape]:
    inputs = {value: _with_names(value) for value in node.inputs}
    untyped = [value for value, shape in inputs.items() if shape.dtype is None]
    if not untyped:
        return on_shapes(node, inputs)
    # Lengths do not depend on a dtype, so any that the operator takes will do.
    trials = []
    for dtype in dtypes.REAL:
        with suppress(DTypeError):
            typed = {value: TensorShape(inputs[value].dims, dtype) for value in untyped}
            trials.append(on_shapes(node, inputs | typed))
    if not trials:
        raise UndecidedError(f"the dtype of its input {untyped[0].name!r} is not known.")
    shapes = []
    for first, *rest in zip(*trials, strict=True):
        is_sure = len(untyped) == 1 and all(other.dtype == first.dtype for other in rest)
        shapes.append(first if is_sure else TensorShape(first.dims))
    return shapes


def _with_names(value: Value) -> TensorShape:
    """Its shape, with a symbol for each length that a rule left unknown."""
    shape = shape_get(value)
    if shape.dims is None:
        raise UndecidedError(f"the rank of its input {value.name!r} is not known.")
    return named(value) if any(dim is None for dim in shape.dims) else shape


def named(value: Value) -> TensorShape:
    """All users of the value get the same symbols, so that they still know the lengths equal."""
    shape, lasting = shape_get(value), local.shape_env.lasting if local.shape_env else {}
    if value not in lasting:
        why = "its rule leaves a length unknown."
        dims = [fresh_dim(why) if dim is None else dim for dim in shape.dims or ()]
        lasting[value] = TensorShape(dims, shape.dtype)
    return lasting[value]  # type: ignore[no-any-return]


def on_shapes(node: Node, inputs: Mapping[Value, Any]) -> list[TensorShape]:
    """The shapes of the node's outputs if its inputs had these."""

    # With symbolic lengths, working out a tensor's strides costs more than most rules do.
    made: dict[Hashable, Tensor] = local.shape_env.answers if local.shape_env else {}

    def stand_in(value: Value) -> Tensor:
        shape = inputs[value]
        if (tensor := made.get(shape.key)) is None:
            contents = shape.contents and tuple(map(simplified, shape.contents))
            dims = tuple(map(simplified, shape.dims))
            tensor = made[shape.key] = StandIn(dims, shape.dtype, contents, shape.ends)
        return tensor

    with visiting(node), collecting() as assumed:
        results = evaluate(node, stand_in, "meta")
    shapes = [_tidied(shape_of(each)) if isinstance(each, Tensor) else each for each in results]
    for shape in shapes if assumed else ():
        shape._assumes = tuple(assumed)
    return shapes


def _tidied(shape: TensorShape) -> TensorShape:
    dims = [fresh_dim(TOO_LONG) if _is_long(d) else d for d in map(simplified, shape.dims or ())]
    contents = shape.contents and tuple(None if _is_long(e) else e for e in shape.contents)
    tidied = TensorShape(dims, shape.dtype, contents=contents)
    tidied.ends = None if any(map(_is_long, shape.ends or ())) else shape.ends
    return tidied


def _is_long(element: Any) -> bool:
    dim = element.top if isinstance(element, Ratio) else element
    return isinstance(dim, SymDim) and is_too_long(dim)
