"""Lowering: each node is traced, and the aten calls that it makes take its place.

So there is no table of translations. A node that cannot be traced, such as one that reads an
input's elements, is copied as it is: it is a fallback node. Where not even its shapes are known,
lowering stops at a cut, and goes on from there once a run has given them.

A sequence whose tensors are known one by one vanishes. Any other is opaque: it passes between
fallback nodes, and is never measured.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Condition, Dim, SymDim, identity, simplified, symbol
from opkit.core.dtypes import DType
from opkit.core.errors import OpkitError
from opkit.core.progress import slow
from opkit.core.shape_env import ShapeEnv, current, local, recording
from opkit.dispatch.operator import Operator
from opkit.graph.compiler.specialize import NEEDS_NUMBERS, Fallback
from opkit.graph.compiler.tracer import Tracer, reads_storage, tell_apart_from_0_and_1
from opkit.graph.dialects.aten import has_known_kernels
from opkit.graph.execution import default_dispatch_state
from opkit.graph.inference.meta_rule import on_shapes
from opkit.graph.inference.rules import shape_get
from opkit.graph.ir.fake_tensor import (
    DataDependent,
    FakeTensor,
    constant_shape,
    shape_of,
)
from opkit.graph.ir.graph import Graph, identifier, running_order
from opkit.graph.ir.interpreter import NODE_ERRORS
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
    blame,
    constant_of,
    is_a,
)
from opkit.graph.ir.rewriter import Rewriter, with_lengths
from opkit.graph.ir.sequences import SequenceShape, TensorSequence
from opkit.graph.ir.shapes import NUMBER, TensorShape, dense_descriptor
from opkit.graph.onnx.dialect import is_registered, onnx_operators
from opkit.graph.onnx.ops.sequences import construction


class Cut(NamedTuple):
    """A place between two nodes, and what is known about the values that cross it."""

    place: int  # in `Source.nodes`
    # A run gives these their shapes. With each is what the graph says of its lengths.
    unmeasured: Mapping[Value, Sequence[Dim | None] | None]
    # For the others: a descriptor, or the value itself if constants or lengths alone decide it.
    known: Mapping[Value, TensorDescriptor | Constant | FakeTensor | SequenceShape]
    dead: Sequence[Value] = ()  # those that crossed the cut before, and do not cross this one


class Source:
    """The graph to be lowered. `nodes` are in running order, for the same random numbers."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = [node for node in running_order(graph) if not is_a(node, PULL, PUSH)]
        self.strides_matter = any(reads_storage(node.op) for node in self.nodes)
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
        measured: Mapping[Value, TensorDescriptor | SequenceShape],
        splits: bool = True,
    ) -> None:
        self._source, self._before = source, {**cut.known, **measured}
        self._is_start = cut is source.start
        self._rewriter = Rewriter(source.graph)
        self._rewriter.graph._signature = source.graph._signature.without_defaults()
        self._tracer = Tracer(self._rewriter, may_decompose=not source.strides_matter)
        self._fakes: dict[Value, FakeTensor] = {}  # for each value whose shape is known
        self._unknown: dict[Value, Sequence[Dim | None] | None] = {}  # and what is of the others'
        self._sequences: dict[Value, TensorSequence] = {}  # of fake tensors
        self.inputs: dict[Value, TensorDescriptor | None] = {}  # None for a sequence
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
        is_symbolic = any(_is_symbolic(self._traced(value)) for value in node.inputs)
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
            for value, result in zip(node.outputs, results, strict=True):
                (self._fakes if isinstance(result, FakeTensor) else self._sequences)[value] = result
            made = [each.value if isinstance(each, FakeTensor) else None for each in results]
            self._rewriter.take_names(node, start, made)

    def _add_constant(self, value: Value, constant: Constant) -> None:
        self._rewriter.replace_by_constant(value, constant)
        self._fakes[value] = self._tracer.track(self._rewriter.new[value], constant.tensor, True)

    def _bring_in(self, value: Value) -> None:
        """Give the new graph a value from before the cut, when it is first read."""
        if value in self._fakes or (before := self._before.get(value)) is None:
            return
        if isinstance(before, SequenceShape):
            if value not in self.inputs:
                self.inputs[value] = None
                self._add_pull(value).attributes["shape"] = before
        elif isinstance(before, Constant):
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
        if value in self._sequences and value not in self._rewriter.new:
            sequence = self._sequences[value]
            items = [self._tracer.tracked(item).value for item in sequence.items or ()]
            op, attributes = construction(sequence)
            self._rewriter.replace([value], ONNX, op, items, attributes, value.node.name)
            self._rewriter.new[value].shape = None
            self.fallbacks[value.name] = "it gathers tensors into a sequence"
        elif value not in self._rewriter.new:
            start = len(self._rewriter.graph.nodes)
            made = self._tracer.tracked(self._fakes[value]).value
            results = [made if each is value else None for each in value.node.outputs]
            self._rewriter.take_names(value.node, start, results)

    def _trace(self, node: Node) -> list[FakeTensor]:
        if any(value in self._unknown for value in node.inputs):
            raise Fallback("the shape of an input is not known until the graph runs")
        if any(isinstance(self._before.get(value), SequenceShape) for value in node.inputs):
            raise Fallback("it reads a sequence that is not known until the graph runs")
        if is_registered(operators := onnx_operators(node)):
            raise Fallback("it calls a function from register_onnx")
        self.onnx_operators |= operators
        return self._tracer.trace(node, self._traced)

    def _traced(self, value: Value) -> FakeTensor | TensorSequence | None:
        return self._sequences[value] if value in self._sequences else self._fakes.get(value)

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
            value.shape = None
            shape = None if shape is None or isinstance(shape, SequenceShape) else _of_inputs(shape)
            if (descriptor := dense_descriptor(shape)) is None:
                self._unknown[old] = None if shape is None else shape.dims
            else:
                self._fakes[old] = self._tracer.track(value, FakeTensor.on_cpu(descriptor))

    def _infer(self, node: Node, copy: Node) -> list[TensorShape]:
        """The shapes of a fallback node's outputs, or none if inference cannot tell them."""
        if any(v.shape is None or isinstance(v.shape, SequenceShape) for v in copy.inputs):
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
        crossing = list(filter(self._crosses, [*made, *self._unknown, *self._sequences]))
        for value in crossing:
            self._materialize(value)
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
        held = (
            v
            for v, each in self._before.items()
            if isinstance(each, TensorDescriptor | SequenceShape)
        )
        return Cut(self._end, unmeasured, {**known, **planned}, [v for v in held if v not in known])


def opaque(value: Value, dtype: DType) -> SequenceShape:
    """The shape of a sequence that a run brings."""
    declared = value.node.attributes["shape"] if is_a(value.node, PULL) else None
    return declared or SequenceShape(identifier(value.name), dtype, None)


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


def _is_symbolic(fake: object) -> bool:
    if isinstance(fake, TensorSequence):
        return any(map(_is_symbolic, fake.items or ()))
    return isinstance(fake, FakeTensor) and (
        fake.descriptor.is_symbolic or fake.contents is not None
    )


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
    tell_apart_from_0_and_1(dims)
    return TensorShape(dims, shape.dtype)


def _shape(value: Value) -> TensorShape:
    if is_a(value.node, CONSTANT):
        return constant_shape(value.node.attributes["value"])
    return shape_get(value)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")
