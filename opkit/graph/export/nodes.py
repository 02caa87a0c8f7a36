"""Writing the nodes of one graph, subgraph or function, each in the way that its kind needs."""

from collections.abc import Mapping, Sequence
from typing import cast

import onnx
from onnx import helper

from opkit.core.conditions import supposing
from opkit.core.dims import Shape, negated, simplified
from opkit.core.dtypes import DType, bool_, int8
from opkit.core.errors import UnsupportedError
from opkit.core.tensor import Tensor
from opkit.graph.compiler.tracer import reads_storage
from opkit.graph.dialects.aten import COND
from opkit.graph.export import numbers
from opkit.graph.export.builder import builder, info_of, pruned, rename, value_info
from opkit.graph.export.onnx_nodes import (
    add_upgraded,
    is_current,
    narrow_inputs,
    node_proto,
    operator_of,
)
from opkit.graph.export.terms import Term, Traced, note_lengths, term, traced
from opkit.graph.export.translator import Translator
from opkit.graph.inference.driver import infer_body
from opkit.graph.inference.subgraphs import condition_of
from opkit.graph.ir.dialect import function_of
from opkit.graph.ir.fake_tensor import FakeTensor, shape_of
from opkit.graph.ir.graph import Graph, running_order
from opkit.graph.ir.nodes import (
    ATEN,
    CONSTANT,
    FORWARD,
    PULL,
    PUSH,
    Node,
    Value,
    blame,
    is_a,
    is_check,
)
from opkit.graph.ir.rewriter import copied, has_default
from opkit.graph.ir.shapes import NUMBER, SEQUENCE, TensorShape
from opkit.graph.onnx.narrow_types import held_in
from opkit.graph.onnx.table import CustomOp, LocalFunction, OnnxOp


def live_nodes(graph: Graph) -> list[Node]:
    """Those that a run needs, and the inputs."""
    live = {*running_order(graph), *graph._all_pulls}
    return [node for node in graph.nodes if node in live or has_default(node, graph)]


class Scope:
    """`names` has the ONNX name of each value. A value that is not in it yet gets a new one.

    `read` has the names of the values that some node of the graph reads.
    """

    def __init__(self, graph: Graph, names: dict[Value, str], has_shapes: bool = True) -> None:
        self.graph, self.names = graph, names
        self._has_shapes = has_shapes  # an ONNX subgraph is inferred many times over, or never
        self._narrow = graph._signature.narrow
        self.read: set[str] = set()
        self._tensors: dict[Value, Tensor] = {}
        self._translator = Translator()
        self._strides_matter = any(reads_storage(node.op) for node in graph.nodes)

    def write(self, node: Node) -> None:
        if is_a(node, PULL, PUSH):
            return
        model = builder()
        for value in node.outputs:
            self.names[value] = self.names.get(value) or model.unused(value.name)
        outputs, model.source = [self.names[value] for value in node.outputs], node.name
        self.read.update(self.names[v] for v in node.inputs if not is_a(v.node, CONSTANT))
        with blame(node):
            if is_a(node, CONSTANT):
                model.weights[outputs[0]] = node.attributes["value"]
                if node.outputs[0].name in self._narrow:
                    model.narrow[outputs[0]] = self._narrow[node.outputs[0].name]
            elif is_a(node, FORWARD):
                model.identity(
                    self._name(node.inputs[0], self._own_type(node.outputs[0])), outputs[0]
                )
            elif isinstance(node.op, LocalFunction):
                # Its body is bound to this call's attributes, so no other call could share it.
                _inline(node.op.body, [self._name(value) for value in node.inputs], outputs)
            elif (op := operator_of(node)) is not None:
                self._write_onnx(node, op, outputs)
            elif node.dialect == ATEN and node.op == COND:
                self._write_cond(node, outputs)
            else:
                self._translate(node, outputs)
        for value, name in zip(node.outputs, outputs, strict=True):
            if value.domain == NUMBER:
                numbers.note_number(name, value.shape)
            elif self._has_shapes and not _is_packed(self._tensors.get(value)):
                shape = value.shape or TensorShape(None)
                note_lengths(name, () if shape.domain == SEQUENCE else shape.dims or ())

    def finish(self, outputs: Mapping[str, Value]) -> None:
        """Give the outputs their names. The first that a node computes waits for the checks."""
        model = builder()
        for name, value in outputs.items():
            with blame(value.node):
                source = self._name(value)
            if source == name and model.checks and not is_a(value.node, PULL, CONSTANT):
                source = self.names[value] = _renamed(model.nodes, name, model.unused(name))
            if source != name:
                model.identity(numbers.after_checks(source), name)

    def _own_type(self, value: Value) -> DType | None:
        return self._narrow.get(value.name)

    def _name(self, value: Value, narrow: DType | None = None) -> str:
        """The name of the value in that type of 4 or 2 bits, or else in opkit's dtype for it."""
        if _is_packed(self._tensors.get(value)):
            raise UnsupportedError(f"{value.name!r} is a packed weight, which ONNX has no form of.")
        if (own := self._own_type(value)) is None:
            found = Term(self.names[value], int8)  # or uint8, which makes no difference to a Cast
        else:
            found = Term(self.names[value], own)
        wanted = narrow if narrow is not None else found.dtype if own is None else held_in(own)
        return found.to(wanted).name

    def _tensor(self, value: Value) -> Tensor:
        """The meta tensor that stands for a value, with its inferred shape."""
        if value not in self._tensors:
            shape = value.shape
            if shape is None or shape.dims is None or shape.dtype is None:
                raise UnsupportedError(
                    f"the shape of its input {value.name!r} is not known.\ngraph.infer(g) says why."
                )
            dims = cast(Shape, tuple(map(simplified, shape.dims)))
            contents = shape.contents and tuple(map(simplified, shape.contents))
            like = FakeTensor(dims, shape.dtype, contents)
            tensor = self._tensors[value] = traced(Term(self._name(value), shape.dtype), like)
            if is_a(value.node, CONSTANT) and not has_default(value.node, self.graph):
                tensor.weight = value.node.attributes["value"]
            if self._strides_matter and self._is_dense(value, tensor):
                self._translator.bases[tensor.storage] = tensor
        return self._tensors[value]

    def _is_dense(self, value: Value, tensor: Traced) -> bool:
        """Whether it is an input or a constant that fills its storage in row-major order."""
        if tensor.weight is not None:
            real = tensor.weight.read()
            return real.is_contiguous() and real.storage.nbytes == real.descriptor.nbytes
        strides = self.graph._signature.strides.get(value.name, tensor.strides)
        return is_a(value.node, PULL) and strides == tensor.strides

    def _translate(self, node: Node, outputs: Sequence[str]) -> None:
        function_of(node)  # which refuses what opkit cannot run
        model = builder()
        start = len(model.nodes)
        results: list[Term | Tensor]
        if is_check(node):
            results = [numbers.check(node, self._tensor)]
        elif node.outputs[0].domain == NUMBER:
            dtype = (node.outputs[0].shape or TensorShape(None)).dtype
            results = [term(numbers.arithmetic(node, self._tensor), dtype)]
        else:
            results = [*self._translator.trace(node, self._tensor)]
        own = {name for each in model.nodes[start:] for name in each.output}
        for value, result, name in zip(node.outputs, results, outputs, strict=True):
            if _is_packed(result):
                self._tensors[value] = cast(Tensor, result)
                continue
            found = term(result, self._own_type(value))
            if found.name in own and found.name not in model.checks:
                own.remove(found.name)
                found.name = _renamed(model.nodes[start:], found.name, name)
            else:
                model.identity(found.name, name)
            if self._strides_matter and isinstance(result, Tensor) and found.dtype == result.dtype:
                self._tensors[value] = traced(Term(name, result.dtype), result)

    def _write_onnx(self, node: Node, op: OnnxOp | CustomOp, outputs: Sequence[str]) -> None:
        """Its last inputs are what its subgraphs read from outside, which ONNX does not list."""
        bodies = {key: each for key, each in node.attributes.items() if isinstance(each, Graph)}
        captured = {p.name for g in bodies.values() for p in g.pulls if "captured" in p.attributes}
        own = len(node.arguments) - len(captured)
        outer = {v.name: self._name(v, self._own_type(v)) for v in node.arguments[own:]}
        attributes = node.attributes | {k: _subgraph(k, g, outer) for k, g in bodies.items()}
        types, given = narrow_inputs(node, self._narrow), enumerate(node.arguments[:own])
        inputs = ["" if value is None else self._name(value, types.get(i)) for i, value in given]
        proto = node_proto(op, inputs, outputs, attributes)
        if is_current(op, builder().opsets):
            builder().add(proto)
            return
        pairs = zip(inputs, node.arguments, strict=False)
        shapes = {name: self._has_shapes and value.shape for name, value in pairs if name}
        add_upgraded(
            proto, op.opset, [info_of(k, s or TensorShape(None)) for k, s in shapes.items()]
        )

    def _write_cond(self, node: Node, outputs: Sequence[str]) -> None:
        function_of(node)
        test, *operands = map(self._tensor, node.inputs)
        when, model = condition_of(test, "cond"), builder()
        if isinstance(when, bool):
            _branch(node.attributes["then_branch" if when else "else_branch"], operands, outputs)
            return
        branches = {}
        for key, holds in (
            ("then_branch", when),
            ("else_branch", None if when is None else negated(when)),
        ):
            names = [model.unused(name) for name in outputs]
            with supposing(holds), model.subgraph() as nodes:
                _branch(node.attributes[key], operands, names)
            kept = pruned(nodes, set(names))
            branches[key] = helper.make_graph(kept, key, [], list(map(value_info, names)))
        model.add(helper.make_node("If", [term(test, bool_).name], outputs, **branches))


def _is_packed(result: object) -> bool:
    return isinstance(result, Traced) and result.term is None


def _renamed(nodes: Sequence[onnx.NodeProto], old: str, new: str) -> str:
    """Rename a value in these nodes, and wherever the builder remembers it."""
    rename(nodes, {old: new})
    model = builder()
    model.axes |= {text: (new, axis) for text, (name, axis) in model.axes.items() if name == old}
    model.lengths |= {text: new for text, name in model.lengths.items() if name == old}
    return new


def _write_all(scope: Scope, outputs: Sequence[str]) -> None:
    model = builder()
    source = model.source
    ends = {name: push.inputs[0] for name, push in zip(outputs, scope.graph.pushes, strict=True)}
    for name, value in ends.items():
        if not is_a(value.node, CONSTANT):  # which lies in the main graph
            scope.names.setdefault(value, name)
    for node in live_nodes(scope.graph):
        scope.write(node)
    scope.finish(ends)
    model.source = source


def _branch(body: Graph, operands: Sequence[Tensor], outputs: Sequence[str]) -> None:
    body = copied(body)
    given = dict(zip(body.pulls, operands, strict=True))
    infer_body(body, {pull: shape_of(tensor) for pull, tensor in given.items()})
    _write_all(Scope(body, {pull.outputs[0]: term(x).name for pull, x in given.items()}), outputs)


def _inline(body: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    names = {pull.outputs[0]: name for pull, name in zip(body.pulls, inputs, strict=True)}
    _write_all(Scope(body, names, has_shapes=False), outputs)


def _subgraph(label: str, body: Graph, outer: Mapping[str, str]) -> onnx.GraphProto:
    model, inputs, sources = builder(), [], []
    for pull in body.pulls:
        if "captured" in pull.attributes:
            sources.append(outer[pull.name])
            continue
        shape = pull.attributes["shape"]
        sources.append(model.unused(pull.name))
        # A length may change from one trip to the next, so it gets no name.
        dims = shape.dims and [dim if isinstance(dim, int) else None for dim in shape.dims]
        inputs.append(value_info(sources[-1], shape.dtype, dims))
    # An input that is passed on needs no Identity, which takes no sequence before opset 14.
    known = {info.name: info for info in inputs}
    passed = {p: name for p, name in zip(body.pulls, sources, strict=True) if name in known}
    outputs = [passed.pop(p.inputs[0].node, "") or model.unused(p.name) for p in body.pushes]
    with model.subgraph() as nodes:
        _inline(body, sources, outputs)
    declared = body._signature.declared
    dtypes = (declared[p.name].dtype if p.name in declared else None for p in body.pushes)
    ends = [known.get(n) or value_info(n, dtype) for n, dtype in zip(outputs, dtypes, strict=True)]
    return helper.make_graph(nodes, label, inputs, ends)
