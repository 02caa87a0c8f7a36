"""Lowering: each node is run on fake tensors, and the aten calls that it makes take its place.

So there is no table of translations. PyTorch's `make_fx` traces in the same way. Lengths may be
symbolic, and a shape that the graph computes as a tensor is followed by data propagation. A node
that cannot be traced, such as one that reads an input's elements, is copied as it is: it is a
fallback node.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

from opkit.core.conditions import TOO_LONG, known
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.dims import Condition, Dim, SymDim, identity, is_too_long, simplified, symbol
from opkit.core.dtypes import bool_, float32, float64
from opkit.core.errors import OpkitError, UndecidedError
from opkit.core.keys import KeySet
from opkit.core.progress import slow
from opkit.core.shape_env import ShapeEnv, current, local, recording
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import tensors_in
from opkit.dispatch.definition import Tag
from opkit.dispatch.local import exclude_keys
from opkit.dispatch.lookup import ops
from opkit.dispatch.operator import Operator
from opkit.graph.compiler.fuse import Fused, results_of, without_device
from opkit.graph.compiler.specialize import NEEDS_NUMBERS, Fallback
from opkit.graph.dialects.aten import has_known_kernels, is_pure_op, without_defaults
from opkit.graph.execution import default_dispatch_state
from opkit.graph.inference.data_propagation import result_elements
from opkit.graph.inference.meta_rule import on_shapes
from opkit.graph.inference.rules import shape_get
from opkit.graph.ir.dialect import is_pure
from opkit.graph.ir.fake_tensor import (
    DataDependent,
    FakeTensor,
    constant_shape,
    contents_of,
    has_memory,
    is_small,
    shape_of,
    tensor_of,
)
from opkit.graph.ir.graph import Graph, numbered_names, running_order
from opkit.graph.ir.interpreter import NODE_ERRORS, Interpreter, evaluate
from opkit.graph.ir.nodes import (
    ATEN,
    CANONICAL,
    CONSTANT,
    PULL,
    PUSH,
    Constant,
    Node,
    Value,
    blame,
    constant_of,
    is_a,
    post_order,
    short_name,
    substituted,
)
from opkit.graph.ir.rewriter import Rewriter, with_lengths
from opkit.graph.ir.shapes import NUMBER, TensorShape, dense_descriptor
from opkit.graph.onnx.dialect import is_registered, onnx_operators
from opkit.kernels.patterns.composite import Composite
from opkit.kernels.patterns.definition import definition_of
from opkit.kernels.patterns.ordering import is_laid_out_as
from opkit.kernels.typed import aten
from opkit.transforms.modes import DispatchMode

_MOST_CALLS = 2000  # for one node: a longer loop is not unrolled
_ON_CPU = KeySet.of("CPU")


class Cut(NamedTuple):
    """A place between two nodes, and what is known about the values that cross it."""

    place: int  # in `Source.nodes`
    # A run gives these their shapes. With each is what the graph says of its lengths.
    unmeasured: Mapping[Value, Sequence[Dim | None] | None]
    # For the others: a descriptor, or the value itself if constants or lengths alone decide it.
    known: Mapping[Value, TensorDescriptor | Constant | FakeTensor]
    dead: Sequence[Value] = ()  # those that crossed the cut before, and do not cross this one


class Source:
    """The graph to be lowered. `nodes` are in running order, for the same random numbers."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = [node for node in running_order(graph) if not is_a(node, PULL, PUSH)]
        self.strides_matter = any(_reads_storage(node.op) for node in self.nodes)
        readers = enumerate((*self.nodes, *graph._all_pushes))
        self.last_use = {value: place for place, node in readers for value in node.inputs}
        declared = {pull.outputs[0]: pull.attributes["shape"].dims for pull in graph._all_pulls}
        self.start = Cut(0, declared, {})


class Lowering:
    """Makes `graph` from the source's nodes after `cut`, whose unmeasured values are `measured`.

    If it `splits`, it stops before a node that reads a value of unknown shape. `inputs` and
    `outputs` are the source's values that the new graph's pulls and pushes stand for. `fallbacks`
    has the reason for each fallback node, by the name of its first output.
    """

    def __init__(
        self,
        source: Source,
        cut: Cut,
        measured: Mapping[Value, TensorDescriptor],
        splits: bool = True,
    ) -> None:
        self._source, self._before = source, {**cut.known, **measured}
        self._is_start = cut is source.start
        self._rewriter = Rewriter(source.graph)
        self._rewriter.graph._signature = source.graph._signature.without_defaults()
        self._tracer = _Tracer(self._rewriter, may_decompose=not source.strides_matter)
        self._fakes: dict[Value, FakeTensor] = {}  # for each value whose shape is known
        self._unknown: dict[Value, Sequence[Dim | None] | None] = {}  # and what is of the others'
        self.inputs: dict[Value, TensorDescriptor] = {}
        self.fallbacks: dict[str, str] = {}
        self.onnx_operators: set[tuple[str, int]] = set()  # the name and opset of each traced one
        with default_dispatch_state():
            for value in measured if self._is_start else ():
                self._bring_in(value)
            self._end = self._lower_from(cut.place, splits)
            self.is_whole = self._end == len(source.nodes)
            self.outputs = self._add_outputs() if self.is_whole else self._add_crossing_values()
        self.graph = self._rewriter.graph
        if any(map(_is_replaced, current().hints or ())):
            self.graph = with_lengths(self.graph, simplified)

    @property
    def operators(self) -> set[Operator]:
        """Those that were called. The result is out of date once one gets another kernel."""
        return self._tracer.operators

    def _lower_from(self, start: int, splits: bool) -> int:
        nodes = self._source.nodes
        with slow("lowering the graph", len(nodes)) as advance:
            for place in range(start, len(nodes)):
                if splits and not self._unknown.keys().isdisjoint(nodes[place].inputs):
                    return place
                self._lower(nodes[place])
                advance()
        return len(nodes)

    def _lower(self, node: Node) -> None:
        if is_a(node, CONSTANT):
            with blame(node):
                self._add_constant(node.outputs[0], node.attributes["value"])
            return
        for value in node.inputs:
            self._bring_in(value)
        start = len(self._rewriter.graph.nodes)
        is_symbolic = any(_is_symbolic(self._fakes.get(value)) for value in node.inputs)
        errors = (*NODE_ERRORS, *NEEDS_NUMBERS) if is_symbolic else NODE_ERRORS
        try:
            results = self._trace(node)
        except Fallback as decision:
            self._fall_back(node, start, str(decision))
        except DataDependent:
            why = "it reads elements that are not known until the graph runs"
            self._fall_back(node, start, why)
        except errors as error:
            # It must fail in its turn, as under `run`, since an earlier node may fail first.
            verb = "fails on symbolic lengths" if is_symbolic else "fails"
            self._fall_back(node, start, f"it {verb}: {_first_line(error)}", not is_symbolic)
        else:
            self._fakes.update(zip(node.outputs, results, strict=True))
            self._rewriter.take_names(node, start, [each.value for each in results])

    def _add_constant(self, value: Value, constant: Constant) -> None:
        self._rewriter.replace_by_constant(value, constant)
        self._fakes[value] = self._tracer.track(self._rewriter.new[value], constant.tensor, True)

    def _bring_in(self, value: Value) -> None:
        """Give the new graph a value from before the cut, when it is first read."""
        if value in self._fakes or (before := self._before.get(value)) is None:
            return
        if isinstance(before, Constant):
            self._add_constant(value, before)
        elif isinstance(before, FakeTensor):
            self._fakes[value] = before
        else:
            self.inputs[value] = before
            pull = self._add_pull(value)
            pull.attributes["shape"] = TensorShape(before.lens, before.dtype)
            self._fakes[value] = self._tracer.track(pull.outputs[0], FakeTensor.on_cpu(before))

    def _add_pull(self, value: Value) -> Node:
        rewriter = self._rewriter
        if self._is_start:
            return rewriter.copy(value.node)
        pull = rewriter.replace([value], CANONICAL, PULL, [], {"shape": None}, value.name)
        rewriter.graph.pulls.append(pull)
        return pull

    def _materialize(self, value: Value) -> None:
        """Give a value that is known as expressions the nodes that compute it."""
        self._bring_in(value)
        if value not in self._rewriter.new:
            start = len(self._rewriter.graph.nodes)
            made = self._tracer.tracked(self._fakes[value]).value
            results = [made if each is value else None for each in value.node.outputs]
            self._rewriter.take_names(value.node, start, results)

    def _trace(self, node: Node) -> list[FakeTensor]:
        if any(value in self._unknown for value in node.inputs):
            raise Fallback("the shape of an input is not known until the graph runs")
        if is_registered(operators := onnx_operators(node)):
            raise Fallback("it calls a function from register_onnx")
        self.onnx_operators |= operators
        return self._tracer.trace(node, self._fakes.__getitem__)

    def _fall_back(self, node: Node, start: int, why: str, fails: bool = False) -> None:
        """Drop the calls traced since `start`, and copy the node instead.

        Where inference gives an output's shape, the nodes that read it can be lowered.
        """
        self._rewriter.graph._truncate(start)
        for value in node.inputs:
            self._materialize(value)
        copy = self._rewriter.copy(node)
        self.fallbacks[copy.outputs[0].name] = why
        # A lowered value is not a feature map or filter, so a canonical node must not ask for one.
        for value in (*copy.inputs, *copy.outputs):
            if value.domain != NUMBER and node.dialect != ATEN:
                value.domain = None
        shapes = [] if fails or self._source.strides_matter else self._infer(node, copy)
        for old, value, shape in itertools.zip_longest(node.outputs, copy.outputs, shapes):
            value.shape, shape = None, shape and _of_inputs(shape)
            if (descriptor := dense_descriptor(shape)) is None:
                self._unknown[old] = shape and shape.dims
            else:
                self._fakes[old] = self._tracer.track(value, FakeTensor.on_cpu(descriptor))

    def _infer(self, node: Node, copy: Node) -> list[TensorShape]:
        """The shapes of a fallback node's outputs, or none if inference cannot tell them."""
        if any(value.shape is None for value in copy.inputs):
            return []
        has_users_kernel = isinstance(node.op, Operator) and not has_known_kernels(node.op)
        if has_users_kernel and node.op.table()["Meta"].source != "Meta":
            return []  # a catch-all kernel would be called once more than under `run`
        # `run` never gives meta tensors to a user's code, which may refuse them in any way.
        is_users = has_users_kernel or is_registered(onnx_operators(node))
        refusals = Exception if is_users else (*NODE_ERRORS, *NEEDS_NUMBERS)
        shapes = {value: _shape(value) for value in copy.inputs}
        for value in node.inputs:
            if (fake := self._fakes[value]).contents is not None:
                shapes[self._rewriter.new[value]] = shape_of(fake)
        try:
            with recording(ShapeEnv(parent=local.shape_env)) as shape_env:
                found = on_shapes(copy, shapes)
        except refusals as error:
            if not isinstance(error, OpkitError):
                self.fallbacks[copy.outputs[0].name] += f", and on meta tensors it raises {error!r}"
            return []
        # The shapes hold where the node's conditions do, so those become guards.
        holds = all(each for each in shape_env.conditions if _has_hint(each))
        return found if holds and not any(shape._assumes for shape in found) else []

    def _add_outputs(self) -> list[Value]:
        pushes = self._source.graph._all_pushes
        for push in pushes:
            self._materialize(push.inputs[0])
        for push in pushes:
            self._rewriter.copy(push).outputs[0].shape = self._rewriter.new[push.inputs[0]].shape
        return [push.inputs[0] for push in pushes]

    def _crosses(self, value: Value) -> bool:
        return self._source.last_use.get(value, -1) >= self._end

    def _add_crossing_values(self) -> list[Value]:
        """Push each value that this segment computes and a later one reads."""
        made = [
            v for v, fake in self._fakes.items() if v not in self._before and _needs_a_run(fake)
        ]
        crossing = list(filter(self._crosses, [*made, *self._unknown]))
        for value in crossing:
            new = self._rewriter.new[value]
            self._rewriter.graph.push(value.name, new).outputs[0].shape = new.shape
        return crossing

    def rest(self, planned: Mapping[Value, TensorDescriptor]) -> Cut:
        """The cut that it stopped at. `planned` has what is known of its outputs once compiled."""
        known = {value: each for value, each in self._before.items() if self._crosses(value)}
        for value, fake in self._fakes.items():
            if value not in known and self._crosses(value) and not _needs_a_run(fake):
                known[value] = _as_known(value, fake)
        unmeasured = {v: self._unknown.get(v) for v in self.outputs if v not in planned}
        held = (v for v, each in self._before.items() if isinstance(each, TensorDescriptor))
        return Cut(self._end, unmeasured, known | planned, [v for v in held if v not in known])


def _needs_a_run(fake: FakeTensor) -> bool:
    return fake.constant is None and fake.contents is None


def _as_known(value: Value, fake: FakeTensor) -> Constant | FakeTensor:
    if fake.constant is None:
        return fake
    constant: Constant = (
        value.node.attributes["value"]
        if is_a(value.node, CONSTANT)
        else constant_of(fake.constant())
    )
    return constant


def _is_symbolic(fake: FakeTensor | None) -> bool:
    return fake is not None and (fake.descriptor.is_symbolic or fake.contents is not None)


def _is_replaced(name: str) -> bool:
    """Whether a guard says that this symbol equals a number, or an expression over the others."""
    return bool(identity(simplified(symbol(name))) != identity(symbol(name)))


def _has_hint(item: SymDim | Condition) -> bool:
    return item.symbols <= (current().hints or {}).keys()


def _of_inputs(shape: TensorShape) -> TensorShape:
    """With None for each length that does not follow from the inputs' lengths."""
    if shape.dims is None:
        return shape
    dims = [None if isinstance(n, SymDim) and not _has_hint(n) else n for n in shape.dims]
    _tell_apart_from_0_and_1(dims)
    return TensorShape(dims, shape.dtype)


def _tell_apart_from_0_and_1(lens: Iterable[Dim | None]) -> None:
    """Add guards, so that each length is known to be 0, or 1, or more. symbols.py says why."""
    for length in lens:
        if isinstance(length, SymDim):
            if is_too_long(length):
                raise UndecidedError(TOO_LONG)
            _ = length > 1 or length == 1 or bool(length == 0)


class _Tracer(DispatchMode):
    """Adds each call to the new graph as a node, and returns fake tensors for its results."""

    def __init__(self, rewriter: Rewriter, may_decompose: bool) -> None:
        self.operators: set[Operator] = set()
        self._rewriter, self._graph = rewriter, rewriter.graph
        self._may_decompose = may_decompose
        self._constants = _Constants()
        self._name, self._start = "", 0  # of the node being traced, and of its first call
        self._is_users_composite = False

    def trace(self, node: Node, fake_of: Callable[[Value], Tensor]) -> list[FakeTensor]:
        self._name, self._start = node.name, len(self._graph.nodes)
        self._is_users_composite = node.dialect == ATEN and not is_pure(node)
        if isinstance(node.op, Fused):
            self.operators.update(call.op for call in node.op.calls)
            return self._record(node.op, [self.tracked(fake_of(v)) for v in node.inputs], {})
        # Without the Autograd keys, a catch-all kernel comes here before its body runs.
        with exclude_keys("Autograd"), self:
            results = evaluate(node, fake_of, CPU.name)
        return [each if _is_of_lengths(each) else self.tracked(each) for each in results]

    def track(self, value: Value, like: Tensor, is_constant: bool = False) -> FakeTensor:
        """The fake tensor that stands for a value of the new graph."""
        fake = FakeTensor.like(like)
        fake.value, value.shape = value, TensorShape(like.shape, like.dtype)
        if is_constant:
            fake.constant = functools.partial(self._constants.compute, value)
        return fake

    def dispatch(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.operators.add(op)
        if len(self._graph.nodes) - self._start > _MOST_CALLS:
            raise Fallback(f"it makes over {_MOST_CALLS:,} calls")
        if has_known_kernels(op) and not op.schema.is_mutable:
            if isinstance(definition_of(op), Composite | None):  # its body's calls are traced
                with self:
                    return op.redispatch(_ON_CPU, [*args, *kwargs.values()])
            if (propagated := _propagated(op, args, kwargs)) is not None:
                return _as_returned(op, propagated)
            args, kwargs = substituted((args, kwargs), Tensor, self.tracked)
            if self._may_decompose and (decomposition := _DECOMPOSITIONS.get(op.name)):
                with self:
                    if (result := decomposition(*args)) is not None:
                        return result
        return _as_returned(op, self._record(op, args, without_defaults(op, kwargs)))

    def _record(
        self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> list[FakeTensor]:
        inputs = tensors_in([*args, *kwargs.values()])
        lengths: list[SymDim] = []
        substituted((args, kwargs), SymDim, lengths.append)
        is_constant = all(map(_is_constant, inputs)) and is_pure_op(op) and not lengths
        try:
            results = results_of(op, args, kwargs)
        except Fallback:
            if not is_constant or _reads_storage(op):
                raise
            # Such as `nonzero` of a constant: its results are computed now, and become constants.
            args, kwargs = substituted((args, kwargs), FakeTensor, lambda fake: fake.constant())
            return list(map(self.tracked, tensors_in(op(*args, **kwargs))))
        if not results:
            return []
        _tell_apart_from_0_and_1(length for result in results for length in result.shape)
        arguments, attributes = substituted((args, without_device(op, kwargs)), FakeTensor, _value)
        outputs = list(map(self._rewriter.unused, numbered_names(short_name(op), len(results))))
        node = self._graph.add(
            ATEN, op, arguments, attributes=attributes, outputs=outputs, name=self._name
        )
        return [self.track(*pair, is_constant) for pair in zip(node.outputs, results, strict=True)]

    def tracked(self, tensor: Tensor) -> FakeTensor:
        """A tensor that no call made, such as a shape, becomes a constant of the new graph."""
        if isinstance(tensor, FakeTensor) and tensor.value is not None:
            return tensor
        if _is_of_lengths(tensor):
            return self._computed(tensor)
        if self._is_users_composite:  # a weight may change between calls, or want a gradient
            raise Fallback("it reads a tensor that is not among its inputs")
        if tensor.storage.device is not CPU:
            raise Fallback("it infers shapes as it runs")
        if not has_memory(tensor):
            raise Fallback("it reads a storage as another dtype")
        node = self._graph.constant(constant_of(tensor), self._rewriter.unused("constant"))
        return self.track(node.outputs[0], tensor, True)

    def _computed(self, tensor: FakeTensor) -> FakeTensor:
        """The nodes that make a tensor of expressions, for a kernel that reads it."""
        record, options = self._record, {"dtype": tensor.dtype}
        numbers = [
            record(ops.aten.scalar_tensor.default, [n], options)[0] for n in contents_of(tensor)
        ]
        if not tensor.ndim:
            return numbers[0]
        (row,) = record(ops.aten.stack.default, [numbers], {})
        return record(ops.aten.view.default, [row, list(tensor.shape)], {})[0]


def _is_of_lengths(tensor: Tensor) -> TypeGuard[FakeTensor]:
    """Whether it is a small tensor whose elements are expressions, such as a shape."""
    return isinstance(tensor, FakeTensor) and tensor.is_cpu and tensor.contents is not None


def _propagated(op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor] | None:
    """The results of arithmetic on shapes, by data propagation. They need no nodes."""
    inputs = tensors_in([*args, *kwargs.values()])
    if not any(map(_is_of_lengths, inputs)) or not is_pure_op(op):
        return None
    are_known = (_is_of_lengths(x) or _is_constant(x) or _is_plain(x) for x in inputs)
    if not (all(are_known) and all(x.is_cpu and is_small(x.shape) for x in inputs)):
        return None
    results = results_of(op, args, kwargs)
    if not all(is_small(each.shape) and not each.is_floating_point() for each in results):
        return None
    given = dict(zip((each.name for each in op.schema.arguments), args, strict=False)) | kwargs
    found = result_elements(op, given, results)
    if found is None or not all(isinstance(n, int | SymDim) for each in found for n in each):
        return None
    pairs = zip(found, results, strict=True)
    return [tensor_of(each, like.shape, like.dtype, CPU.name) for each, like in pairs]


def _as_returned(op: Operator, results: Sequence[Tensor]) -> object:
    if op.schema.returns[0].type.kind == "List":
        return results
    return results[0] if len(results) == 1 else tuple(results)


class _Constants(Interpreter):
    """Computes a value that depends on constants alone, when a node first reads its elements."""

    frees_values = False

    def compute(self, value: Value) -> Tensor:
        if value not in self.env:
            with default_dispatch_state():
                self.run(list(post_order([value.node], self.env.__contains__)))
        return self.env[value]


def _value(fake: FakeTensor) -> Value:
    assert fake.value is not None
    return fake.value


def _is_constant(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor) and tensor.constant is not None


def _is_plain(tensor: Tensor) -> bool:
    """Whether it is a real tensor that no call made, such as a number of an operator's own."""
    return not isinstance(tensor, FakeTensor) and has_memory(tensor)


def _reads_storage(op: object) -> bool:
    return isinstance(op, Operator) and Tag.reads_storage in op.tags


def _shape(value: Value) -> TensorShape:
    if is_a(value.node, CONSTANT):
        return constant_shape(value.node.attributes["value"])
    return shape_get(value)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")


# Decompositions: calls that are written as other calls, because those can be folded or fused.
# Each returns None where the call is to stay as it is.


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...] | None:
    """The kernel's own steps. The scale and shift fold, and the rest fuses with the activation."""
    given = [each for each in (x, weight, bias, mean, variance) if each is not None]
    if x.dtype not in (float32, float64) or any(each.dtype != x.dtype for each in given):
        return None
    if x.ndim < 2 or any(each.shape != (x.shape[1],) for each in given[1:]):
        return None

    def channels(vector: Tensor) -> Tensor:
        return aten.view(vector, [x.shape[1], *[1] * (x.ndim - 2)])

    scale = aten.reciprocal(aten.sqrt(variance + eps))
    scale = scale if weight is None else scale * weight
    shift = (0 if bias is None else bias) - mean * scale
    nothing = [aten.zeros([0], dtype=x.dtype) for _ in range(2)]
    return x * channels(scale) + channels(shift), *nothing


def _power(base: Tensor | float, exponent: Tensor | float) -> Tensor | None:
    """ONNX has no Square, so every exported layer norm raises to the constant power 2."""
    if not (isinstance(base, Tensor) and isinstance(exponent, Tensor)) or exponent.ndim:
        return None
    is_known = base.dtype == exponent.dtype == float32 and _is_constant(exponent)
    return base * base if is_known and exponent.item() == 2 else None


def _cat(tensors: list[Tensor], dim: int = 0) -> Tensor | None:
    """Without its empty parts. A KV cache starts as one, and may be joined to it in every call."""
    parts = [each for each in tensors if not known(each.numel() == 0)]
    if not parts or len(parts) == len(tensors):
        return None
    joined = aten.alias(parts[0]) if len(parts) == 1 else aten.cat(parts, dim)
    return _if_like(joined, ops.aten.cat.default, tensors, dim)


def _index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor | None:
    """One slice, as a static KV cache gets. All layers then share a mask, and its index's check."""
    if x.dtype == bool_ or not x.ndim or not known(index.numel() == 1):
        return None
    results_of(ops.aten.index_copy.default, (x, dim, index, source), {})  # for its checks
    along = [length if axis == dim % x.ndim else 1 for axis, length in enumerate(x.shape)]
    nowhere, here = aten.zeros(along, dtype=bool_), aten.ones([1] * x.ndim, dtype=bool_)
    updated = aten.where.self(aten.index_copy(nowhere, dim, index, here), source, x)
    return _if_like(updated, ops.aten.index_copy.default, x, dim, index, source)


def _if_like(result: Tensor, op: Operator, *args: object) -> Tensor | None:
    """The result, if it has the dtype, lengths and strides that the call would give."""
    (wanted,) = results_of(op, args, {})
    is_alike = (result.dtype, result.ndim) == (wanted.dtype, wanted.ndim)
    return result if is_alike and is_laid_out_as(result.descriptor, wanted.descriptor) else None


_DECOMPOSITIONS: dict[str, Callable[..., Tensor | tuple[Tensor, ...] | None]] = {
    "aten::_native_batch_norm_legit_no_training": _batch_norm,
    "aten::cat": _cat,
    "aten::index_copy": _index_copy,
    "aten::pow.Tensor_Tensor": _power,
}
