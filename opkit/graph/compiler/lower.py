"""Lowering: each node is run on fake tensors, and the aten calls that it makes take its place.

So there is no table of translations. PyTorch's `make_fx` traces in the same way. A node that cannot
be traced, such as one that reads an input's elements, is copied as it is: it is a fallback node.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opkit.core.conditions import recording
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.dtypes import float32, float64
from opkit.core.errors import OpkitError
from opkit.core.keys import KeySet
from opkit.core.progress import slow
from opkit.core.shape_env import ShapeEnv
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import tensors_in
from opkit.dispatch.definition import Tag
from opkit.dispatch.local import exclude_keys
from opkit.dispatch.operator import Operator
from opkit.graph.compiler.fuse import Fused, results_of, without_device
from opkit.graph.compiler.specialize import Fallback
from opkit.graph.dialects.aten import has_known_kernels, is_pure_op, without_defaults
from opkit.graph.execution import default_dispatch_state
from opkit.graph.inference.meta_rule import on_shapes
from opkit.graph.inference.rules import shape_get
from opkit.graph.ir.dialect import is_pure
from opkit.graph.ir.fake_tensor import DataDependent, FakeTensor, constant_shape, has_memory
from opkit.graph.ir.graph import Graph, numbered_names, running_order
from opkit.graph.ir.interpreter import NODE_ERRORS, Interpreter, evaluate
from opkit.graph.ir.nodes import (
    ATEN,
    CONSTANT,
    PULL,
    PUSH,
    Node,
    Value,
    blame,
    constant_of,
    is_a,
    post_order,
    short_name,
    substituted,
)
from opkit.graph.ir.rewriter import Rewriter
from opkit.graph.ir.shapes import NUMBER, TensorShape, static_descriptor
from opkit.graph.onnx.dialect import is_registered, onnx_operators
from opkit.kernels.patterns.composite import Composite
from opkit.kernels.patterns.definition import definition_of
from opkit.kernels.typed import aten
from opkit.transforms.modes import DispatchMode

_MOST_CALLS = 2000  # for one node: a longer loop is not unrolled
_ON_CPU = KeySet.of("CPU")


class Lowering(Interpreter):
    """Makes `graph` from `old`, for inputs with these descriptors.

    `fallbacks` has the reason for each fallback node, by the name of its first output. `env` has a
    fake tensor for each old value whose shape is known.
    """

    def __init__(self, old: Graph, inputs: Mapping[Node, TensorDescriptor]) -> None:
        super().__init__()
        self._inputs = inputs
        self._rewriter = Rewriter(old)
        self.graph = self._rewriter.graph
        self.graph._signature = old._signature.without_defaults()
        self.fallbacks: dict[str, str] = {}
        self.onnx_operators: set[tuple[str, int]] = set()  # the name and opset of each traced one
        ordered = running_order(old)  # for the same random numbers as under `run`
        self._strides_matter = any(_reads_storage(node.op) for node in ordered)
        self._tracer = _Tracer(self._rewriter, may_decompose=not self._strides_matter)
        nodes = [*old._all_pulls, *(node for node in ordered if not is_a(node, PULL, PUSH))]
        with default_dispatch_state(), slow("lowering the graph", len(nodes)) as advance:
            self.run(nodes, advance)
        for push in old._all_pushes:
            self._rewriter.copy(push).outputs[0].shape = self._rewriter.new[push.inputs[0]].shape

    @property
    def operators(self) -> set[Operator]:
        """Those that were called. The result is out of date once one gets another kernel."""
        return self._tracer.operators

    def run_node(self, node: Node) -> Sequence[Tensor | None]:
        if is_a(node, PULL):
            copy, descriptor = self._rewriter.copy(node), self._inputs[node]
            copy.attributes["shape"] = TensorShape(descriptor.lens, descriptor.dtype)
            return [self._tracer.track(copy.outputs[0], FakeTensor.on_cpu(descriptor))]
        if is_a(node, CONSTANT):
            with blame(node):
                tensor = node.attributes["value"].tensor
            return [self._tracer.track(self._rewriter.copy(node).outputs[0], tensor, True)]
        start = len(self.graph.nodes)
        try:
            results = self._trace(node)
        except Fallback as decision:
            return self._fall_back(node, start, str(decision))
        except DataDependent:
            why = "it reads elements that are not known until the graph runs"
            return self._fall_back(node, start, why)
        except NODE_ERRORS as error:
            # It must fail in its turn, as under `run`, since an earlier node may fail first.
            return self._fall_back(node, start, f"it fails: {_first_line(error)}", fails=True)
        self._rewriter.take_names(node, start, [_value(each) for each in results])
        return results

    def _trace(self, node: Node) -> list[FakeTensor]:
        if any(value not in self.env for value in node.inputs):
            raise Fallback("the shape of an input is not known until the graph runs")
        if is_registered(operators := onnx_operators(node)):
            raise Fallback("it calls a function from register_onnx")
        self.onnx_operators |= operators
        return self._tracer.trace(node, self.env.__getitem__)

    def _fall_back(
        self, node: Node, start: int, why: str, fails: bool = False
    ) -> list[Tensor | None]:
        """Drop the calls traced since `start`, and copy the node instead.

        Where inference gives an output's shape as numbers, the nodes that read it can be lowered.
        """
        self.graph._truncate(start)
        copy = self._rewriter.copy(node)
        self.fallbacks[copy.outputs[0].name] = why
        # A lowered value is not a feature map or filter, so a canonical node must not ask for one.
        for value in (*copy.inputs, *copy.outputs):
            if value.domain != NUMBER and node.dialect != ATEN:
                value.domain = None
        shapes = [] if fails or self._strides_matter else self._infer(copy)
        results: list[Tensor | None] = []
        for value, shape in itertools.zip_longest(copy.outputs, shapes):
            value.shape, descriptor = None, static_descriptor(shape)
            fake = None if descriptor is None else FakeTensor.on_cpu(descriptor)
            results.append(None if fake is None else self._tracer.track(value, fake))
        return results

    def _infer(self, node: Node) -> list[TensorShape]:
        """The shapes of a fallback node's outputs, or none if inference cannot tell them."""
        if any(value.shape is None for value in node.inputs):
            return []
        has_users_kernel = isinstance(node.op, Operator) and not has_known_kernels(node.op)
        if has_users_kernel and node.op.table()["Meta"].source != "Meta":
            return []  # a catch-all kernel would be called once more than under `run`
        # `run` never gives meta tensors to a user's code, which may refuse them in any way.
        is_users = has_users_kernel or is_registered(onnx_operators(node))
        refusals = Exception if is_users else NODE_ERRORS
        try:
            with recording(ShapeEnv()):
                return on_shapes(node, {value: _shape(value) for value in node.inputs})
        except refusals as error:
            if not isinstance(error, OpkitError):
                self.fallbacks[node.outputs[0].name] += f", and on meta tensors it raises {error!r}"
            return []


class _Tracer(DispatchMode):
    """Adds each call to the new graph as a node, and returns fake tensors for its results."""

    def __init__(self, rewriter: Rewriter, may_decompose: bool) -> None:
        self.operators: set[Operator] = set()
        self._rewriter, self._graph = rewriter, rewriter.graph
        self._may_decompose = may_decompose
        self._constants = _Constants()
        self._name, self._start = "", 0  # of the node being traced, and of its first call
        self._is_users_composite = False

    def trace(self, node: Node, tensor_of: Callable[[Value], Tensor]) -> list[FakeTensor]:
        self._name, self._start = node.name, len(self._graph.nodes)
        self._is_users_composite = node.dialect == ATEN and not is_pure(node)
        if isinstance(node.op, Fused):
            self.operators.update(call.op for call in node.op.calls)
            return self._record(node.op, [*map(tensor_of, node.inputs)], {})
        # Without the Autograd keys, a catch-all kernel comes here before its body runs.
        with exclude_keys("Autograd"), self:
            results = evaluate(node, tensor_of, CPU.name)
        return list(map(self._tracked, results))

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
            args, kwargs = substituted((args, kwargs), Tensor, self._tracked)
            if self._may_decompose and (decomposition := _DECOMPOSITIONS.get(op.name)):
                with self:
                    if (result := decomposition(*args)) is not None:
                        return result
        results = self._record(op, args, without_defaults(op, kwargs))
        if op.schema.returns[0].type.kind == "List":
            return results
        return results[0] if len(results) == 1 else tuple(results)

    def _record(
        self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> list[FakeTensor]:
        inputs = tensors_in([*args, *kwargs.values()])
        is_constant = all(map(_is_constant, inputs)) and is_pure_op(op)
        try:
            results = results_of(op, args, kwargs)
        except Fallback:
            if not is_constant or _reads_storage(op):
                raise
            # Such as `nonzero` of a constant: its results are computed now, and become constants.
            args, kwargs = substituted((args, kwargs), FakeTensor, lambda fake: fake.constant())
            return list(map(self._tracked, tensors_in(op(*args, **kwargs))))
        if not results:
            return []
        arguments, attributes = substituted((args, without_device(op, kwargs)), FakeTensor, _value)
        outputs = list(map(self._rewriter.unused, numbered_names(short_name(op), len(results))))
        node = self._graph.add(
            ATEN, op, arguments, attributes=attributes, outputs=outputs, name=self._name
        )
        return [self.track(*pair, is_constant) for pair in zip(node.outputs, results, strict=True)]

    def _tracked(self, tensor: Tensor) -> FakeTensor:
        """A tensor that no call made, such as a shape, becomes a constant of the new graph."""
        if isinstance(tensor, FakeTensor) and tensor.value is not None:
            return tensor
        if self._is_users_composite:  # a weight may change between calls, or want a gradient
            raise Fallback("it reads a tensor that is not among its inputs")
        if tensor.storage.device is not CPU:
            raise Fallback("it infers shapes as it runs")
        if not has_memory(tensor):
            raise Fallback("it reads a storage as another dtype")
        node = self._graph.constant(constant_of(tensor), self._rewriter.unused("constant"))
        return self.track(node.outputs[0], tensor, True)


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


_DECOMPOSITIONS: dict[str, Callable[..., Tensor | tuple[Tensor, ...] | None]] = {
    "aten::_native_batch_norm_legit_no_training": _batch_norm,
    "aten::pow.Tensor_Tensor": _power,
}
