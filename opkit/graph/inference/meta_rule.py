"""The built-in shape rules. They hold no formulas: a node is run on fake meta tensors.

So inference cannot disagree with running. Nodes that are alike share one answer, and the work on
one node is limited, since its subgraphs and functions may nest.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from opkit.core import dtypes
from opkit.core.conditions import TOO_LONG, fresh_dim, recording
from opkit.core.dims import SymDim, identity, is_too_long, simplified
from opkit.core.errors import DeviceError, DTypeError, UndecidedError, UnsupportedError
from opkit.core.shape_env import ShapeEnv, local
from opkit.core.tensor import Tensor
from opkit.dispatch.operator import Operator
from opkit.graph.inference.data_propagation import data_propagation
from opkit.graph.inference.rules import (
    Answer,
    MultiDialectRule,
    annotate,
    is_ready,
    shape_erase,
    shape_get,
)
from opkit.graph.ir.dialect import dialect_of, is_pure, require_well_formed
from opkit.graph.ir.fake_tensor import FakeTensor, constant_shape, is_complete, shape_of
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.interpreter import evaluate
from opkit.graph.ir.nodes import (
    ATEN,
    CANONICAL,
    CONSTANT,
    ONNX,
    PULL,
    PUSH,
    Constant,
    Node,
    Value,
    post_order,
    substituted,
)
from opkit.graph.ir.sequences import SequenceShape, TensorSequence, as_fake, described
from opkit.graph.ir.shapes import NoShape, Ratio, TensorShape, collect_assumptions, in_domain

_MOST_VISITS = 200  # to one node
_MOST_ON_AVERAGE = 8  # a large body may call one small function from many places


def builtin_rule() -> MultiDialectRule:
    """A new rule for the canonical, aten and onnx dialects. Bind your own dialects to it."""
    meta = MetaRule()
    return MultiDialectRule().bind(CANONICAL, CanonicalRule()).bind(ATEN, meta).bind(ONNX, meta)


class CanonicalRule:
    """Inputs and constants declare their shapes. The other nodes run on meta tensors."""

    def recognize(self, dialect: str) -> bool:
        return dialect == CANONICAL

    def infer(self, node: Node) -> Answer:
        require_well_formed(node)
        if node.op == PULL:
            return node.attributes["shape"]  # type: ignore[no-any-return]
        if node.op == CONSTANT:
            return constant_shape(node.attributes["value"])
        if node.op == PUSH:
            return shape_get(node.inputs[0])
        answer: Any = MetaRule().infer(node)
        if answer is None or isinstance(answer, NoShape):
            return answer
        return in_domain(answer[0], node.outputs[0].domain)


class MetaRule:
    """The rule for aten and ONNX nodes. The operators' own Meta kernels give the answers."""

    def recognize(self, dialect: str) -> bool:
        return dialect in (ATEN, ONNX)

    def infer(self, node: Node) -> Answer:
        try:
            return _cached(node, local.shape_env)
        except (
            UndecidedError,
            UnsupportedError,
            DeviceError,
        ) as error:  # DeviceError: it read data
            return NoShape(str(error).partition("\n")[0])


def _cached(node: Node, shape_env: ShapeEnv | None) -> list[TensorShape]:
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
    elif is_pure(node):
        shape_env.lasting[same_data] = shapes
    return shapes


def call_key(node: Node) -> Hashable | None:
    """Everything that the node's shapes can depend on, or None if that cannot be told."""
    op = dialect_of(node).op_key(node)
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
    inputs = {value: _input_shape(value) for value in node.inputs}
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


def _input_shape(value: Value) -> TensorShape:
    """Its shape, with a symbol for each length that a rule left unknown."""
    shape = shape_get(value)
    if shape.dims is None:
        raise UndecidedError(f"the rank of its input {value.name!r} is not known.")
    return with_fresh_symbols(value) if any(dim is None for dim in shape.dims) else shape


def with_fresh_symbols(value: Value) -> TensorShape:
    """Its shape, with a symbol for each unknown length. All its users get the same symbols."""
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

    def fake(value: Value) -> Tensor:
        shape = inputs[value]
        if isinstance(shape, SequenceShape):
            return as_fake(shape)
        if (tensor := made.get(shape.key)) is None:
            contents = shape.contents and tuple(map(simplified, shape.contents))
            dims = tuple(map(simplified, shape.dims))
            tensor = made[shape.key] = FakeTensor(dims, shape.dtype, contents, shape.ends)
        return tensor

    with count_visit(node), collect_assumptions() as assumed, data_propagation():
        results = evaluate(node, fake, "meta")
    shapes = list(map(_result_shape, results))
    for shape in shapes if assumed else ():
        shape._assumes = tuple(assumed)
    return shapes


def _result_shape(result: Tensor | TensorSequence | TensorShape) -> TensorShape:
    if isinstance(result, Tensor):
        return _simplified_shape(shape_of(result))
    return described(result) if isinstance(result, TensorSequence) else result


def _simplified_shape(shape: TensorShape) -> TensorShape:
    dims = [fresh_dim(TOO_LONG) if _is_long(d) else d for d in map(simplified, shape.dims or ())]
    contents = shape.contents and tuple(None if _is_long(e) else e for e in shape.contents)
    result = TensorShape(dims, shape.dtype, contents=contents)
    result.ends = None if any(map(_is_long, (shape.ends or ())[:2])) else shape.ends
    return result


def _is_long(element: Any) -> bool:
    dim = element.top if isinstance(element, Ratio) else element
    return isinstance(dim, SymDim) and is_too_long(dim)


class _WorkLimitReached(Exception):
    """It is not an OpkitError, so that the enclosing nodes let it pass."""


@dataclass
class _Work:
    total: int = 0
    visits: Counter[Node] = field(default_factory=Counter)


_work: ContextVar[_Work | None] = ContextVar("work", default=None)


@contextmanager
def count_visit(node: Node) -> Iterator[None]:
    """Count a visit against the outermost node. Past the limit, that node's shapes are unknown.

    A loop's body is inferred several times, and a function's once for each call, so the work can
    multiply at every level.
    """
    if (work := _work.get()) is not None:
        work.total += 1
        work.visits[node] += 1
        if work.visits[node] > _MOST_VISITS and work.total > _MOST_ON_AVERAGE * len(work.visits):
            raise _WorkLimitReached
        yield
        return
    token = _work.set(_Work())
    try:
        yield
    except _WorkLimitReached:
        raise UndecidedError(
            f"its subgraphs and functions reach the limit on work: a node in them was inferred "
            f"more than {_MOST_VISITS} times."
        ) from None
    finally:
        _work.reset(token)


def list_length(call: Node) -> int:
    """How many tensors a call such as `split` returns. The graph's shapes are left as they were."""
    op: Operator = call.op
    feeding, rule = list(post_order([value.node for value in call.inputs])), builtin_rule()
    before = [(node, node.problem, [value.shape for value in node.outputs]) for node in feeding]
    try:
        with recording(ShapeEnv()):
            for node in feeding:
                if rule.recognize(node.dialect) and is_ready(node):
                    shape_erase(node)
                    annotate(node, rule)
            args, kwargs = substituted((call.arguments, call.attributes), Value, _fake)
            return len(op(*args, **kwargs))
    except UndecidedError as error:
        raise UndecidedError(
            f"{op.name}: the number of its results is not known: {str(error).splitlines()[0]}\n"
            "Give it yourself: g.add('aten', op, arguments, outputs=n)."
        ) from None
    finally:
        for node, problem, shapes in before:
            node.problem = problem
            for value, shape in zip(node.outputs, shapes, strict=True):
                value.shape = shape


def _fake(value: Value) -> Tensor:
    shape: Any = value.shape
    if shape is None or shape.dims is None or shape.dtype is None:
        raise UndecidedError(f"{value.name!r} has no shape.")
    return FakeTensor(shape.dims, shape.dtype)
