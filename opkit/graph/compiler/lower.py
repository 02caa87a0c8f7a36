"""Lowering: each node is run on placeholders, and the aten calls that it makes take its place.

So there is no table of translations. A node that asks for elements which only a run can know stays
as it is.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from opkit.core.conditions import recording
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.dtypes import Array, float32, float64
from opkit.core.errors import OpkitError
from opkit.core.keys import KeySet
from opkit.core.progress import slow
from opkit.core.shape_env import ShapeEnv
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import tensors_in
from opkit.dispatch.definition import Tag
from opkit.dispatch.local import exclude_keys
from opkit.dispatch.lookup import ops
from opkit.dispatch.operator import Operator
from opkit.graph.compiler.calls import Fallback, placeholder, results_of, stock_definition
from opkit.graph.compiler.fuse import Fused, without_device
from opkit.graph.dialects.aten import is_pure_op, is_stock, without_defaults
from opkit.graph.execution import default_dispatch_state
from opkit.graph.inference.meta_rule import on_shapes
from opkit.graph.ir.dialect import is_pure
from opkit.graph.ir.fake_tensor import constant_shape
from opkit.graph.ir.graph import Graph, running_order
from opkit.graph.ir.interpreter import evaluate
from opkit.graph.ir.nodes import (
    ATEN,
    CONSTANT,
    PULL,
    PUSH,
    Node,
    Value,
    constant_of,
    is_a,
    substituted,
)
from opkit.graph.ir.rewriter import Rewriter
from opkit.graph.ir.shapes import NUMBER, TensorShape
from opkit.graph.onnx.dialect import is_registered, onnx_operators
from opkit.kernels.patterns.composite import Composite
from opkit.transforms.modes import DispatchMode

_MOST_CALLS = 2000  # for one node: a longer loop is not unrolled
_ON_CPU = KeySet.of("CPU")


def _reads_storage(op: object) -> bool:
    return isinstance(op, Operator) and Tag.reads_storage in op.tags


class _Traced(Tensor):
    """A placeholder for a value of the new graph. Only one made of constants can be read."""

    __slots__ = ("data", "is_constant", "lowering", "value")

    def __init__(self, like: Tensor, value: Value, is_constant: bool, lowering: "Lowering") -> None:
        super().__init__(like.descriptor, like.storage, like.offset, like.dynamism)
        self.value, self.is_constant, self.lowering = value, is_constant, lowering
        self.data: Tensor | None = None
        value.shape = TensorShape(like.shape, like.dtype)

    def numpy(self) -> Array:
        return self.lowering.computed(self).numpy()


class Lowering(DispatchMode):
    """Makes `graph`. `kept` says, by the name of its first output, why a node stayed as it was."""

    def __init__(self, old: Graph, inputs: Mapping[Node, TensorDescriptor]) -> None:
        self.rewriter = Rewriter(old)
        self.graph = self.rewriter.graph
        self.graph._signature = old._signature.without_defaults()
        self.kept: dict[str, str] = {}
        self.operators: set[Operator] = set()  # all on whose registrations the result depends
        self.onnx_operators: set[tuple[str, int]] = set()
        self._traced: dict[Value, _Traced] = {}  # the new values whose descriptors are known
        self._name, self._start = "", 0  # of the node in hand
        self._may_hold_tensors = False
        steps = running_order(old)  # for the same random numbers as under run
        self._strides_matter = any(_reads_storage(node.op) for node in steps)
        with default_dispatch_state(), slow("lowering the graph", len(steps)) as advance:
            for pull in old.pulls:
                self._pull(pull, inputs[pull])
            for node in steps:
                if is_a(node, CONSTANT):
                    self._constant(node)
                elif not is_a(node, PULL, PUSH):
                    self._lower(node)
                advance()
        for push in old.pushes:
            self.rewriter.copy(push).outputs[0].shape = self.rewriter.new[push.inputs[0]].shape

    def _pull(self, pull: Node, descriptor: TensorDescriptor) -> None:
        twin = self.rewriter.copy(pull)
        twin.attributes["shape"] = TensorShape(descriptor.lens, descriptor.dtype)
        self._trace(twin.outputs[0], placeholder(descriptor), False)

    def _constant(self, node: Node) -> None:
        try:
            tensor = node.attributes["value"].tensor
        except OpkitError as error:
            raise node.blame(error) from None
        self._trace(self.rewriter.copy(node).outputs[0], tensor, True).data = tensor

    def _trace(self, value: Value, like: Tensor, is_constant: bool) -> _Traced:
        traced = self._traced[value] = _Traced(like, value, is_constant, self)
        return traced

    def _lower(self, node: Node) -> None:
        self._name, self._start = node.name, len(self.graph.nodes)
        self._may_hold_tensors = node.dialect == ATEN and not is_pure(node)  # a user's composite
        try:
            results = self._results(node)
        except Exception as error:  # if it is the node's own, running the node raises it again
            for dropped in self.graph.nodes[self._start :]:
                for value in dropped.outputs:
                    del self.graph.values[value.name], self._traced[value]
            del self.graph.nodes[self._start :]
            self._keep(node, error)
            return
        unnamed = {value for made in self.graph.nodes[self._start :] for value in made.outputs}
        for old, new in zip(node.outputs, results, strict=True):
            self.rewriter.new[old] = new
            if new in unnamed:
                unnamed.remove(new)
                del self.graph.values[new.name]
                new.name, self.graph.values[old.name] = old.name, new
                new.domain = NUMBER if old.domain == NUMBER else new.domain

    def _results(self, node: Node) -> list[Value]:
        new = self.rewriter.new
        if any(new[value] not in self._traced for value in node.inputs):
            raise Fallback("the shape of an input is not known until the graph runs")
        if is_registered(onnx_operators(node)):
            raise Fallback("it calls a function from register_onnx")
        self.onnx_operators |= onnx_operators(node)
        if isinstance(node.op, Fused):
            self.operators.update(call.op for call in node.op.calls)
            found = self._record(node.op, [self._traced[new[v]] for v in node.inputs], {})
        else:
            # Without the Autograd keys, a catch-all kernel comes here before its body runs.
            with exclude_keys("Autograd"), self:
                found = evaluate(node, lambda value: self._traced[new[value]], CPU.name)
        return [self._operand(each).value for each in found]

    def dispatch(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.operators.add(op)
        if len(self.graph.nodes) - self._start > _MOST_CALLS:
            raise Fallback(f"it makes over {_MOST_CALLS:,} calls")
        definition, stack = stock_definition(op), [*args, *kwargs.values()]
        if is_stock(op) and not op.schema.is_mutable:
            if definition is None or isinstance(definition, Composite):
                with self:
                    return op.redispatch(_ON_CPU, stack)
            args, kwargs = substituted((args, kwargs), Tensor, self._operand)
            if not self._strides_matter:
                with self:
                    if (result := decomposed(op, args, self._elements)) is not None:
                        return result
        results = self._record(op, args, without_defaults(op, kwargs))
        if op.schema.returns[0].type.kind == "List":
            return results
        return results[0] if len(results) == 1 else tuple(results)

    def _record(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        inputs: list[Any] = tensors_in([*args, *kwargs.values()])
        is_constant = all(getattr(each, "is_constant", False) for each in inputs) and is_pure_op(op)
        try:
            results = results_of(op, args, kwargs)
        except Fallback:
            if not is_constant or _reads_storage(op):
                raise
            real = substituted((args, kwargs), _Traced, self.computed)  # nonzero of a constant
            return list(map(self._operand, tensors_in(op(*real[0], **real[1]))))
        if not results:
            return []
        kwargs = without_device(op, kwargs)
        arguments, attributes = substituted((args, kwargs), _Traced, lambda traced: traced.value)
        stem = op.name.rpartition("::")[2].partition(".")[0]
        suffixes = [""] if len(results) == 1 else [f".{place}" for place in range(len(results))]
        outputs = [self.rewriter.unused(stem + suffix) for suffix in suffixes]
        node = self.graph.add(
            ATEN, op, arguments, attributes=attributes, outputs=outputs, name=self._name
        )
        return [self._trace(*pair, is_constant) for pair in zip(node.outputs, results, strict=True)]

    def _operand(self, tensor: Tensor) -> _Traced:
        """A tensor that no call made, such as a shape, becomes a constant."""
        if isinstance(tensor, _Traced):
            return tensor
        if self._may_hold_tensors:  # a weight may change between calls, or want a gradient
            raise Fallback("it reads a tensor that is not among its inputs")
        if tensor.storage.device is not CPU:
            raise Fallback("it infers shapes as it runs")
        if tensor.storage.buffer is None:
            raise Fallback("it reads a storage as another dtype")
        node = self.graph.constant(constant_of(tensor), self.rewriter.unused("constant"))
        traced = self._trace(node.outputs[0], tensor, True)
        traced.data = tensor
        return traced

    def _elements(self, tensor: Any) -> Array | None:
        return tensor.numpy() if getattr(tensor, "is_constant", False) else None

    def computed(self, traced: _Traced) -> Tensor:
        """The real tensor. It is worked out when first asked for, as most never are."""
        if not traced.is_constant:
            raise Fallback("it reads elements that are not known until the graph runs")
        waiting = [traced]
        with default_dispatch_state():
            while waiting:
                top = waiting.pop()
                node = top.value.node
                if top.data is not None:
                    continue
                if missing := [t for v in node.inputs if (t := self._traced[v]).data is None]:
                    waiting += [top, *missing]
                    continue
                results = evaluate(node, self._data, CPU.name)
                for value, result in zip(node.outputs, results, strict=True):
                    self._traced[value].data = result
        return self._data(traced.value)

    def _data(self, value: Value) -> Tensor:
        return self._traced[value].data  # type: ignore[return-value]

    def _keep(self, node: Node, error: Exception) -> None:
        twin = self.rewriter.copy(node)
        why, is_sound = str(error).partition("\n")[0].rstrip("."), isinstance(error, Fallback)
        self.kept[twin.outputs[0].name] = why if is_sound else f"it fails: {why}"
        forget_domains(twin)
        known = descriptors(twin) if is_sound and not self._strides_matter else {}
        for value in twin.outputs:
            value.shape = None
            if value in known:
                self._trace(value, placeholder(known[value]), False)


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


aten = ops.aten

Elements: TypeAlias = Callable[[Any], Array | None]  # those of a constant; None for anything else


def _batch_norm(args: Sequence[Any], elements: Elements) -> Any:
    """The kernel's own steps. Scale and shift fold, and the rest joins the activation's loop."""
    x, weight, bias, mean, variance, _, eps = args
    given = [each for each in (x, weight, bias, mean, variance) if each is not None]
    if x.dtype not in (float32, float64) or any(each.dtype != x.dtype for each in given):
        return None
    if x.ndim < 2 or any(each.shape != (x.shape[1],) for each in given[1:]):
        return None

    def channels(vector: Tensor) -> Any:
        return aten.view(vector, [x.shape[1], *[1] * (x.ndim - 2)])

    scale = aten.reciprocal(aten.sqrt(variance + eps))
    scale = scale if weight is None else scale * weight
    shift = (0 if bias is None else bias) - mean * scale
    nothing = [aten.zeros([0], dtype=x.dtype) for _ in range(2)]
    return x * channels(scale) + channels(shift), *nothing


def _power(args: Sequence[Any], elements: Elements) -> Any:
    """ONNX has no square, so every exported layer norm raises to a constant 2."""
    base, exponent = args
    if not (isinstance(base, Tensor) and isinstance(exponent, Tensor)) or exponent.ndim:
        return None
    is_square = base.dtype == exponent.dtype == float32 and elements(exponent) == 2
    return base * base if is_square else None


_DECOMPOSITIONS = {
    "aten::_native_batch_norm_legit_no_training": _batch_norm,
    "aten::pow.Tensor_Tensor": _power,
}


def decomposed(op: Operator, args: Sequence[Any], elements: Elements) -> Any:
    """The result by way of other calls, or None if the call is to stay."""
    rule = _DECOMPOSITIONS.get(op.name)
    return rule(args, elements) if rule else None
