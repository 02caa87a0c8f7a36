"""A node's FLOPs and bytes, from the calls that it makes on real or on fake tensors.

Its FLOPs are the sum of its calls'. Its bytes are the least that it must move: what it reads of
its inputs, once, and its outputs. The values between its calls are left out, as are the caches.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from opkit.core.conditions import known, require
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import META
from opkit.core.dims import Dim, Shape, SymDim, identity, replaced, simplified, symbol, total
from opkit.core.dtypes import FLOATS
from opkit.core.progress import slow
from opkit.core.shape_env import ShapeEnv, recording
from opkit.core.storage import Storage
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import tensors_in
from opkit.dispatch.operator import Operator
from opkit.graph.compiler.specialize import NEEDS_NUMBERS
from opkit.graph.inference.data_propagation import data_propagation
from opkit.graph.inference.driver import infer
from opkit.graph.inference.meta_rule import call_key
from opkit.graph.ir.fake_tensor import FakeTensor, Uncountable, counting_work
from opkit.graph.ir.graph import Graph, running_order, subgraphs_of
from opkit.graph.ir.interpreter import NODE_ERRORS, evaluate
from opkit.graph.ir.nodes import CONSTANT, PULL, PUSH, Node, Value, is_a, short_name
from opkit.graph.ir.rewriter import copied
from opkit.graph.ir.sequences import flattened
from opkit.graph.ir.shapes import TensorShape, dense_descriptor, symbols
from opkit.graph.profiling.results import Profile, Row
from opkit.transforms import costs
from opkit.transforms.modes import DispatchMode

_READ_NO_ELEMENTS = {"Shape", "Size", "sym_size", "sym_numel", "assert_shape"}


class Counts(NamedTuple):
    """None where a count cannot be told. `no_formula` names the operators that counted as 0."""

    flops: Dim | None
    nbytes: Dim | None
    no_formula: tuple[str, ...] = ()

    def row(self, node: Node, seconds: float | None) -> Row:
        return Row(node.name, node.op_name, seconds, self.flops, self.nbytes, (node.name,))


def computes(node: Node) -> bool:
    return not is_a(node, PULL, PUSH, CONSTANT)


def reads_elements(node: Node) -> bool:
    """False for a node that looks only at its input's shape."""
    name = short_name(node.op)
    return name not in _READ_NO_ELEMENTS and not name.endswith(("Like", "_like"))


class Meter(DispatchMode):
    """Counts the calls of one node, which has these inputs."""

    def __init__(self, node: Node, inputs: Sequence[Tensor]) -> None:
        self._node, self._flops = node, list[Dim]()
        self.has_floats = any(each.dtype in FLOATS for each in inputs)
        self._no_formula: dict[str, None] = {}
        # By storage, the bytes of each view of it: those that the node is given, and those read.
        self._given: dict[Storage, dict[Hashable, Dim]] = defaultdict(dict)
        self._read: dict[Storage, dict[Hashable, Dim]] = defaultdict(dict)
        self._picked: list[Dim] = []  # by lookups, which may read a row more than once
        for tensor in flattened(inputs):
            self._given[tensor.storage][_view(tensor)] = costs.footprint(tensor)

    def dispatch(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op(*args, **kwargs)
        given, results = costs.arguments_of(op, args, kwargs), tensors_in(result)
        if not costs.has_formula(op):
            self._no_formula[op.name] = None
        self._flops.append(costs.flops(op, given, results))
        for tensor, nbytes in costs.reads(op, given, results):
            if tensor.storage not in self._given:
                continue
            if known(nbytes == costs.footprint(tensor)):
                self._read[tensor.storage][_view(tensor)] = nbytes
            else:
                self._picked.append(nbytes)
        return result

    def counts(self, outputs: Sequence[Tensor]) -> Counts:
        outputs = flattened(outputs)
        made = {x.storage: costs.footprint(x) for x in outputs if x.storage not in self._given}
        read = [_at_most(views, self._given[storage]) for storage, views in self._read.items()]
        no_formula = tuple(self._no_formula)
        if self.is_opaque(outputs):
            read = [nbytes for views in self._given.values() for nbytes in views.values()]
            no_formula += (self._node.op_name,) * self.has_floats
        return Counts(total(self._flops), total([*read, *self._picked, *made.values()]), no_formula)

    def is_opaque(self, outputs: Sequence[Tensor]) -> bool:
        """Whether it made its outputs from its inputs with no call, as NumPy code does."""
        is_view = all(each.storage in self._given for each in outputs)
        is_seen = bool(self._read or self._picked)
        return not is_view and not is_seen and reads_elements(self._node)


def _view(tensor: Tensor) -> Hashable:
    return tuple(map(identity, (tensor.offset, *tensor.shape, *tensor.strides)))


def _at_most(read: dict[Hashable, Dim], given: dict[Hashable, Dim]) -> Dim:
    """Views may overlap, as the windows of a pooling do."""
    found, whole = total([*read.values()]), total([*given.values()])
    return whole if read.keys() >= given.keys() or known(found >= whole) else found


def notes_on(counts: Sequence[Counts]) -> list[str]:
    names = dict.fromkeys(name for each in counts for name in each.no_formula)
    return [f"opkit has no formula for {name}, so its FLOPs count as 0" for name in names]


def count_graph(graph: Graph) -> Profile:
    """The counts from shapes alone, over the named lengths."""
    graph = copied(graph)  # inference writes on the values
    report = infer(graph)
    names = dict.fromkeys(name for shape in report.values.values() for name in symbols(shape))
    nodes = list(filter(computes, running_order(graph)))
    counter, found = _ShapeCounter(), []
    with recording(ShapeEnv(names)), slow("counting", len(nodes)) as advance:
        for name in names:  # or operators would take the detours that empty tensors need
            require(symbol(name) >= 1, f"{name} cannot be 1 or more.")
        for node in nodes:
            found.append(counter.count(node))
            advance()
        rows = [
            Counts(_over(names, each.flops), _over(names, each.nbytes)).row(node, None)
            for node, each in zip(nodes, found, strict=True)
        ]
    notes = notes_on(found)
    for name in report._taken_on_trust:
        notes.append(f"the counts after {name!r} rest on its stored shape, which is taken on trust")
    if fresh := _fresh_symbols(rows, graph):
        what = "is a length that is" if len(fresh) == 1 else "are lengths that are"
        notes.append(f"{', '.join(fresh)} {what} not known until the graph runs")
    if lacking := [row for row in rows if row.flops is None or row.nbytes is None]:
        first, more = lacking[0], f" and {len(lacking) - 1:,} more" * (len(lacking) > 1)
        notes.append(
            f"only a run can count node {first.node!r} ({first.op}){more}: the totals are too low"
        )
    return Profile(rows, "counts", notes)


def _over(names: dict[str, None], count: Dim | None) -> Dim | None:
    """None for a count with a length that is internal to its node, and depends on data."""
    count = simplified(count)
    return None if isinstance(count, SymDim) and not count.symbols <= names.keys() else count


def _fresh_symbols(rows: Sequence[Row], graph: Graph) -> list[str]:
    counts = (n for row in rows for n in (row.flops, row.nbytes) if isinstance(n, SymDim))
    return sorted({name for count in counts for name in count.symbols} - graph.symbols())


class _ShapeCounter:
    """Runs each node on fake tensors. They keep their strides, which decide if a reshape copies."""

    def __init__(self) -> None:
        self._strides: dict[Value, Shape] = {}
        self._seen: dict[Hashable, tuple[Counts, list[Shape | None]]] = {}

    def count(self, node: Node) -> Counts:
        shapes = [value.shape for value in (*node.inputs, *node.outputs)]
        if not all(map(dense_descriptor, shapes)):
            return Counts(None, None)
        layouts = (tuple(map(identity, self._strides.get(value, ()))) for value in node.inputs)
        call = call_key(node) or node  # models repeat themselves
        key = call, *layouts, *(shape.key for shape in shapes if shape), _repeats(node)
        if key not in self._seen:
            self._seen[key] = self._counted(node)
        counts, strides = self._seen[key]
        self._strides |= {v: each for v, each in zip(node.outputs, strides, strict=True) if each}
        return counts

    def _counted(self, node: Node) -> tuple[Counts, list[Shape | None]]:
        """If its work cannot be followed on these lengths, its shape rule still gives the bytes."""
        inputs = {value: _fake(value.shape, self._strides.get(value)) for value in node.inputs}
        for follows_work in (True,) if subgraphs_of(node) else (True, False):
            meter = Meter(node, [*inputs.values()])
            with suppress(Uncountable, *NODE_ERRORS, *NEEDS_NUMBERS):
                with counting_work() if follows_work else nullcontext(), data_propagation(), meter:
                    results = evaluate(node, inputs.__getitem__, META.name)
                outputs = [_as_inferred(*pair) for pair in zip(results, node.outputs, strict=True)]
                counts = meter.counts(outputs)
                if not follows_work or (meter.has_floats and meter.is_opaque(outputs)):
                    counts = Counts(_flops_otherwise(node, inputs), counts.nbytes)
                return counts, [each.strides for each in outputs]
        return Counts(None, None), [None] * len(node.outputs)


def _flops_otherwise(node: Node, inputs: dict[Value, Tensor]) -> Dim | None:
    """For common ONNX operators whose functions need their lengths as numbers."""
    if node.op_name in ("MaxPool", "AveragePool") and (
        y := dense_descriptor(node.outputs[0].shape)
    ):
        return y.numel * math.prod(node.attributes["kernel_shape"])
    if node.op_name in ("Resize", "Upsample"):
        return 0 if node.attributes.get("mode", "nearest") == "nearest" else None
    if node.op_name not in ("RNN", "GRU", "LSTM"):
        return None
    # Every step costs the same, also for a sequence that has ended. So one step is counted.
    x, axis = inputs[node.arguments[0]], node.attributes.get("layout", 0)
    one_step: dict[Value, Any] = {**inputs, **dict.fromkeys(node.arguments[4:5])}
    one_step[node.arguments[0]] = FakeTensor(replaced(x.shape, axis, 1), x.dtype)
    with counting_work(), data_propagation(), Meter(node, []) as meter:
        evaluate(node, one_step.__getitem__, META.name)
    flops = meter.counts([]).flops
    return None if flops is None else flops * x.shape[axis]


def _repeats(node: Node) -> tuple[int, ...]:
    """Which inputs are the same value, as in `x * x`."""
    first: dict[Value, int] = {}
    return tuple(first.setdefault(value, len(first)) for value in node.inputs)


def _fake(shape: TensorShape | None, strides: Shape | None) -> Tensor:
    descriptor = dense_descriptor(shape)
    assert shape is not None and descriptor is not None
    dense = FakeTensor(descriptor.lens, shape.dtype, shape.contents, shape.ends)
    if strides is None:
        return dense
    strided = TensorDescriptor(shape.dtype, descriptor.lens, strides=strides)
    return FakeTensor.like(Tensor(strided, dense.storage, 0, "static"), shape.contents, shape.ends)


def _as_inferred(result: Tensor | TensorShape, value: Value) -> Tensor:
    """A length that depends on data must have the symbol that inference gave it."""
    descriptor = dense_descriptor(value.shape)
    if descriptor is None or not isinstance(result, Tensor):
        raise Uncountable
    if all(known(a == b) for a, b in zip(result.shape, descriptor.lens, strict=True)):
        return result
    return Tensor(descriptor, result.storage, 0, "static")
