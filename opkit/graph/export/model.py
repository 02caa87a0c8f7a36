"""The walk over a graph that makes an ONNX model of it, as yet without the weights' elements."""

from collections.abc import Mapping, Sequence

import onnx
from onnx import helper

from opkit.core.dims import simplified
from opkit.core.errors import GraphError, UnsupportedError
from opkit.core.progress import slow
from opkit.core.shape_env import ShapeEnv, recording
from opkit.graph.execution import default_dispatch_state
from opkit.graph.export.builder import Builder, value_info
from opkit.graph.export.onnx_nodes import all_nodes, domain_of, node_proto, operator_of
from opkit.graph.inference.driver import infer_body
from opkit.graph.ir.graph import Graph, running_order
from opkit.graph.ir.nodes import CONSTANT, FORWARD, PULL, PUSH, Constant, Node, Value, blame, is_a
from opkit.graph.ir.rewriter import copied, has_default
from opkit.graph.ir.shapes import TensorShape
from opkit.graph.onnx.table import LocalFunction

OPSET = 21
_OLDEST_IR = 4  # before it, every weight had to be listed as an input


def build(graph: Graph) -> tuple[onnx.ModelProto, dict[str, Constant]]:
    """The model without initializers, and the constants that are to become them."""
    if not graph._all_pushes:
        raise GraphError("the graph has no output.\nAdd one with g.push.")
    graph = copied(graph, _live_nodes(graph))
    with default_dispatch_state(), recording(ShapeEnv(dict.fromkeys(sorted(graph.symbols())))):
        infer_body(graph, {})
        writer = _Writer(graph)
        proto = writer.main_graph()
    imports = [helper.make_opsetid(*item) for item in writer.builder.opsets.items()]
    version = max(helper.find_min_ir_version_for(imports, ignore_unknown=True), _OLDEST_IR)
    model = helper.make_model(proto, opset_imports=imports, ir_version=version)
    model.producer_name = "opkit"
    return model, writer.builder.weights


def _live_nodes(graph: Graph) -> list[Node]:
    live = {*running_order(graph), *graph._all_pulls}
    return [node for node in graph.nodes if node in live or has_default(node, graph)]


def _opsets(graph: Graph) -> dict[str, int]:
    """For each domain, the newest that a node needs."""
    opsets: dict[str, int] = {}
    for node in all_nodes(graph.nodes):
        if (op := operator_of(node)) is not None:
            opsets[domain_of(op)] = max(opsets.get(domain_of(op), 1), op.opset)
    return {"": OPSET} | opsets


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.builder = Builder(_opsets(graph), [*graph.values, *(p.name for p in graph.pushes)])

    def main_graph(self) -> onnx.GraphProto:
        graph, builder = self.graph, self.builder
        outputs = self._outputs()
        # Where a value and an output of another value share a name, the output keeps it.
        names = {
            value: name if outputs.get(name, value) is value else builder.unused(name)
            for name, value in graph.values.items()
        }
        with slow("writing the graph as ONNX", len(graph.nodes)) as advance:
            for node in graph.nodes:
                self._write(node, names)
                advance()
        for name, value in outputs.items():
            if names[value] != name:
                builder.identity(names[value], name)
        inputs = [(pull, pull.attributes["shape"]) for pull in graph._all_pulls]
        inputs += [(graph[name].node, shape) for name, shape in graph._signature.defaults.items()]
        made = {name for node in builder.nodes for name in node.output} - outputs.keys()
        inner = (self._info(name, value) for value, name in names.items() if name in made)
        return helper.make_graph(
            builder.nodes,
            "main",
            [_whole(value_info(n.name, shape.dtype, shape.dims), n) for n, shape in inputs],
            [_whole(self._info(p.name, p.inputs[0]), p.inputs[0].node) for p in graph._all_pushes],
            value_info=[info for info in inner if info.HasField("type")],
        )

    def _outputs(self) -> dict[str, Value]:
        outputs: dict[str, Value] = {}
        inputs = {*(pull.name for pull in self.graph._all_pulls), *self.graph._signature.defaults}
        for push in self.graph._all_pushes:
            name, (value,) = push.name, push.inputs
            if outputs.setdefault(name, value) is not value or (
                name in inputs and value.name != name
            ):
                raise UnsupportedError(
                    f"{push.label}: in ONNX, an output cannot have the name of an input or of "
                    "another output.\nPush it under another name."
                )
        return outputs

    def _info(self, name: str, value: Value) -> onnx.ValueInfoProto:
        """What inference found, or else what the imported file said."""
        dtype, dims = self.graph._signature.declared.get(value.name, (None, None))
        shape = value.shape or TensorShape(None)
        found = dims if shape.dims is None else [simplified(dim) for dim in shape.dims]
        return value_info(name, dtype if shape.dtype is None else shape.dtype, found)

    def _write(self, node: Node, names: dict[Value, str]) -> None:
        """`names` has the ONNX name of each of its inputs, and may have those of its outputs."""
        if is_a(node, PULL, PUSH):
            return
        for value in node.outputs:
            names[value] = names.get(value) or self.builder.unused(value.name)
        outputs = [names[value] for value in node.outputs]
        with blame(node):
            if is_a(node, CONSTANT):
                self.builder.weights[outputs[0]] = node.attributes["value"]
            elif is_a(node, FORWARD):
                self.builder.identity(names[node.inputs[0]], outputs[0])
            elif isinstance(node.op, LocalFunction):
                self._inline(node.op.body, [names[value] for value in node.inputs], outputs)
            elif operator_of(node) is not None:
                self._write_onnx(node, names, outputs)
            else:
                raise UnsupportedError("it cannot be written as ONNX.")

    def _write_onnx(self, node: Node, names: Mapping[Value, str], outputs: Sequence[str]) -> None:
        """Its last inputs are what its subgraphs read from outside, which ONNX does not list."""
        bodies = {key: each for key, each in node.attributes.items() if isinstance(each, Graph)}
        captured = {p.name for g in bodies.values() for p in g.pulls if "captured" in p.attributes}
        own = len(node.arguments) - len(captured)
        outer = {value.name: names[value] for value in node.arguments[own:]}
        attributes = node.attributes | {k: self._subgraph(k, g, outer) for k, g in bodies.items()}
        inputs = ["" if value is None else names[value] for value in node.arguments[:own]]
        self.builder.add(node_proto(operator_of(node), inputs, outputs, attributes), node.name)

    def _inline(self, body: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """The body is bound to one call's attributes, so it is no function that others can call."""
        names = {pull.outputs[0]: name for pull, name in zip(body.pulls, inputs, strict=True)}
        for node in _live_nodes(body):
            self._write(node, names)
        for push, name in zip(body.pushes, outputs, strict=True):
            self.builder.identity(names[push.inputs[0]], name)

    def _subgraph(self, label: str, body: Graph, outer: Mapping[str, str]) -> onnx.GraphProto:
        builder, inputs, sources = self.builder, [], []
        for pull in body.pulls:
            if "captured" in pull.attributes:
                sources.append(outer[pull.name])
                continue
            shape = pull.attributes["shape"]
            sources.append(builder.unused(pull.name))
            # A length may change from one trip to the next, so it gets no name.
            dims = shape.dims and [dim if isinstance(dim, int) else None for dim in shape.dims]
            inputs.append(value_info(sources[-1], shape.dtype, dims))
        outputs = [builder.unused(push.name) for push in body.pushes]
        around, builder.nodes = builder.nodes, []
        self._inline(body, sources, outputs)
        nodes, builder.nodes = builder.nodes, around
        return helper.make_graph(nodes, label, inputs, [value_info(n, None, None) for n in outputs])


def _whole(info: onnx.ValueInfoProto, node: Node) -> onnx.ValueInfoProto:
    if not info.type.tensor_type.HasField("shape"):
        raise UnsupportedError(
            f"{node.label}: ONNX needs the dtype and the rank of each input and output, and those "
            f"of {info.name!r} are not known.\ngraph.infer(g) says why."
        )
    return info
