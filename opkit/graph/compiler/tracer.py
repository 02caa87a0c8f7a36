"""The tracer: it runs one node on fake tensors, and adds each aten call to a new graph as a node.

PyTorch's `make_fx` traces in the same way. Lengths may be symbolic, and a shape that the graph
computes as a tensor is followed by data propagation, so that it needs no nodes.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeGuard

from opkit.core.conditions import TOO_LONG
from opkit.core.devices import CPU
from opkit.core.dims import Dim, SymDim, is_too_long
from opkit.core.errors import UndecidedError
from opkit.core.keys import KeySet
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import tensors_in
from opkit.dispatch.definition import Tag
from opkit.dispatch.local import exclude_keys
from opkit.dispatch.lookup import ops
from opkit.dispatch.operator import Operator
from opkit.graph.compiler.decompositions import DECOMPOSITIONS
from opkit.graph.compiler.fuse import Fused, results_of, without_device
from opkit.graph.compiler.specialize import Fallback
from opkit.graph.dialects.aten import has_known_kernels, is_pure_op, without_defaults
from opkit.graph.execution import default_dispatch_state
from opkit.graph.inference.data_propagation import result_elements
from opkit.graph.ir.dialect import is_pure
from opkit.graph.ir.fake_tensor import (
    FakeTensor,
    contents_of,
    has_memory,
    is_from_constants,
    is_small,
    tensor_of,
)
from opkit.graph.ir.graph import numbered_names
from opkit.graph.ir.interpreter import Interpreter, evaluate
from opkit.graph.ir.nodes import (
    ATEN,
    Node,
    Value,
    constant_of,
    post_order,
    short_name,
    substituted,
)
from opkit.graph.ir.rewriter import Rewriter
from opkit.graph.ir.sequences import TensorSequence
from opkit.graph.ir.shapes import TensorShape
from opkit.kernels.patterns.composite import Composite
from opkit.kernels.patterns.definition import definition_of
from opkit.transforms.modes import DispatchMode

_MOST_CALLS = 2000  # for one node: a longer loop is not unrolled
_ON_CPU = KeySet.of("CPU")


class Tracer(DispatchMode):
    """Adds each call to the new graph as a node, and returns fake tensors for its results."""

    def __init__(self, rewriter: Rewriter, may_decompose: bool) -> None:
        self.operators: set[Operator] = set()
        self._rewriter, self._graph = rewriter, rewriter.graph
        self._may_decompose = may_decompose
        self._constants = _Constants()
        self._name, self._start = "", 0  # of the node being traced, and of its first call
        self._is_users_composite = False

    def trace(self, node: Node, fake_of: Callable[[Value], Any]) -> list[FakeTensor]:
        self._name, self._start = node.name, len(self._graph.nodes)
        self._is_users_composite = node.dialect == ATEN and not is_pure(node)
        if isinstance(node.op, Fused):
            self.operators.update(call.op for call in node.op.calls)
            return self._record(node.op, [self.tracked(fake_of(v)) for v in node.inputs], {})
        # Without the Autograd keys, a catch-all kernel comes here before its body runs.
        with exclude_keys("Autograd"), self:
            results = evaluate(node, fake_of, CPU.name)
        return list(map(self._result, results))

    def _result(self, result: Any) -> Any:
        """A sequence needs no nodes: its readers get its tensors one by one."""
        if isinstance(result, TensorSequence):
            return TensorSequence.of(map(self._result, result.items or ()), result.dtype)
        return result if _is_of_lengths(result) else self.tracked(result)

    def track(self, value: Value, like: Tensor, is_constant: bool = False) -> FakeTensor:
        """The fake tensor that stands for a value of the new graph."""
        fake = FakeTensor.like(like)
        fake.value = value
        value.shape, value.strides = TensorShape(like.shape, like.dtype), like.strides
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
            if self._may_decompose and (decomposition := DECOMPOSITIONS.get(op.name)):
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
        is_constant = all(map(is_from_constants, inputs)) and is_pure_op(op) and not lengths
        try:
            results = results_of(op, args, kwargs)
        except Fallback:
            if not is_constant or reads_storage(op):
                raise
            # Such as `nonzero` of a constant: its results are computed now, and become constants.
            args, kwargs = substituted((args, kwargs), FakeTensor, lambda fake: fake.constant())
            return list(map(self.tracked, tensors_in(op(*args, **kwargs))))
        if not results:
            return []
        tell_apart_from_0_and_1(length for result in results for length in result.shape)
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
    are_known = (_is_of_lengths(x) or is_from_constants(x) or _is_plain(x) for x in inputs)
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


def _is_plain(tensor: Tensor) -> bool:
    """Whether it is a real tensor that no call made, such as a number of an operator's own."""
    return not isinstance(tensor, FakeTensor) and has_memory(tensor)


def reads_storage(op: object) -> bool:
    return isinstance(op, Operator) and Tag.reads_storage in op.tags


def tell_apart_from_0_and_1(lens: Iterable[Dim | None]) -> None:
    """Add guards, so that each length is known to be 0, or 1, or more. symbols.py says why."""
    for length in lens:
        if isinstance(length, SymDim):
            if is_too_long(length):
                raise UndecidedError(TOO_LONG)
            _ = length > 1 or length == 1 or bool(length == 0)
