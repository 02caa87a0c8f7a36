"""The walk over a graph that makes an ONNX model of it, as yet without the weights' elements."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress

import onnx
from onnx import helper

from opkit.core.errors import GraphError, OpkitError, UnsupportedError
from opkit.core.progress import slow
from opkit.core.shape_env import ShapeEnv, recording
from opkit.graph.execution import checked_state, default_dispatch_state
from opkit.graph.export import numbers
from opkit.graph.export.builder import Builder, info_of, merged, pruned, value_info
from opkit.graph.export.nodes import Scope, live_nodes
from opkit.graph.export.onnx_nodes import all_nodes, domain_of, operator_of
from opkit.graph.export.saving import Weight
from opkit.graph.export.terms import Term, note_lengths
from opkit.graph.inference.driver import infer_body
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.nodes import (
    CONSTANT,
    FORWARD,
    PULL,
    PUSH,
    Node,
    Value,
    blame,
    constant_of,
    is_a,
)
from opkit.graph.ir.rewriter import copied
from opkit.graph.ir.shapes import SEQUENCE, TensorShape
from opkit.graph.onnx.table import LocalFunction

OPSET = 21  # that the translations are written for. They hold in the later ones too
_COPIES_SEQUENCES = 14  # the opset from which Identity does
_OLDEST_IR = 4  # before it, every weight had to be listed as an input


def build(graph: Graph, may_be_faulty: bool = False) -> tuple[onnx.ModelProto, dict[str, Weight]]:
    """The model without initializers, and the constants that are to become them.

    A graph that `may_be_faulty` is written even if its shapes clash or an output has no known rank.
    """
    if not graph._all_pushes:
        raise GraphError("the graph has no output.\nAdd one with g.push.")
    graph = copied(graph, live_nodes(graph))
    shape_env = ShapeEnv(dict.fromkeys(sorted(graph.symbols())))
    with default_dispatch_state(), recording(shape_env):
        with suppress(OpkitError) if may_be_faulty else nullcontext():
            infer_body(graph, {})
        builder = Builder(_opsets(graph), [*graph.values, *(push.name for push in graph.pushes)])
        with builder.active():
            proto, used = _main_graph(graph, builder, may_be_faulty)
    imports = [helper.make_opsetid(*item) for item in builder.opsets.items()]
    version = max(helper.find_min_ir_version_for(imports, ignore_unknown=True), _OLDEST_IR)
    model = helper.make_model(proto, opset_imports=imports, ir_version=version)
    model.producer_name = "opkit"
    weights = ((name, each) for name, each in builder.weights.items() if name in used)
    return model, {name: Weight(each, builder.narrow.get(name)) for name, each in weights}


def _opsets(graph: Graph) -> dict[str, int]:
    """For each domain, the newest that a node needs."""
    opsets = {"": OPSET} if graph._signature.guards else {}
    for node in all_nodes(graph.nodes):
        if (op := operator_of(node)) is not None:
            opsets[domain_of(op)] = max(opsets.get(domain_of(op), 1), op.opset)
        elif not (is_a(node, PULL, PUSH, CONSTANT, FORWARD) or isinstance(node.op, LocalFunction)):
            opsets[""] = max(opsets.get("", 1), OPSET)
    copies = (n for n in graph.nodes if is_a(n, PUSH, FORWARD) and n.name != n.inputs[0].name)
    if any(n.inputs[0].shape and n.inputs[0].shape.domain == SEQUENCE for n in copies):
        opsets[""] = max(opsets.get("", OPSET), _COPIES_SEQUENCES)
    return {"": OPSET} | opsets


def _main_graph(
    graph: Graph, builder: Builder, may_be_faulty: bool
) -> tuple[onnx.GraphProto, set[str]]:
    """The graph, and the names that it reads."""
    outputs = _outputs(graph, builder)
    scope = Scope(graph, _names(graph, builder, outputs))
    inputs = _add_inputs(graph, builder, scope)
    with slow("writing the graph as ONNX", len(graph.nodes)) as advance:
        for node in graph.nodes:
            scope.write(node)
            advance()
    scope.finish(dict(outputs))
    used = {
        *(name for name, _ in outputs),
        *(info.name for info in inputs),
        *scope.read,
        *builder.checks,
    }
    nodes = pruned(merged(builder.nodes, builder.own), used)
    made = {name for node in nodes for name in node.output} - dict(outputs).keys()
    named = ((value, name) for value, name in scope.names.items() if name in made)
    inner = (_narrowed(graph, value, _info(graph, name, value)) for value, name in named)
    ends = [_info(graph, name, value) for name, value in outputs]
    if not may_be_faulty:
        ends = [_whole(info, value.node) for info, (_, value) in zip(ends, outputs, strict=True)]
    typed = [info for info in inner if info.HasField("type")]
    return helper.make_graph(nodes, "main", inputs, ends, value_info=typed), used


def _outputs(graph: Graph, builder: Builder) -> list[tuple[str, Value]]:
    """The graph's own, and then the next state."""
    taken = {name: graph[name] for name in graph._signature.defaults if name in graph.values}
    taken |= {pull.name: pull.outputs[0] for pull in graph.pulls}
    for push in graph.pushes:
        if taken.setdefault(push.name, push.inputs[0]) is not push.inputs[0]:
            raise UnsupportedError(
                f"{push.label}: in ONNX, an output cannot have the name of an input or of "
                "another output.\nPush it under another name."
            )
    state = [(builder.unused(f"{k}.next"), p.inputs[0]) for p, k in graph._state_pushes.items()]
    return [*((push.name, push.inputs[0]) for push in graph.pushes), *state]


def _names(
    graph: Graph, builder: Builder, outputs: Sequence[tuple[str, Value]]
) -> dict[Value, str]:
    pushed = dict(outputs)

    def yields(name: str, value: Value) -> bool:
        """Whether an output of that name is another value, or this one's bytes."""
        return name in pushed and (pushed[name] is not value or name in graph._signature.narrow)

    names = {
        value: builder.unused(name) if yields(name, value) else name
        for name, value in graph.values.items()
    }
    state = {pull.outputs[0]: key for pull, key in graph._state_pulls.items()}
    return names | {
        value: builder.unused(key) for value, key in state.items() if key != names[value]
    }


def _add_inputs(graph: Graph, builder: Builder, scope: Scope) -> list[onnx.ValueInfoProto]:
    """A buffer of the state is an input whose default is its present value."""
    shapes = {pull.outputs[0]: pull.attributes["shape"] for pull in graph._all_pulls}
    shapes |= {
        graph[k]: shape for k, shape in graph._signature.defaults.items() if k in graph.values
    }
    infos = [
        _whole(_narrowed(graph, value, info_of(scope.names[value], shape)), value.node)
        for value, shape in shapes.items()
    ]
    for pull, tensor in checked_state(graph).items():
        builder.weights[scope.names[pull.outputs[0]]] = constant_of(tensor.to(device="cpu"))
    pulls = [pull for pull in graph.pulls if pull.attributes["shape"].domain != SEQUENCE]
    for pull in pulls:
        note_lengths(pull.name, pull.attributes["shape"].dims)
    terms = {pull.name: Term(pull.name, pull.attributes["shape"].dtype) for pull in graph.pulls}
    for pull in pulls:
        builder.source = pull.name
        with blame(pull):
            numbers.note_roots(pull.attributes["shape"])
            for guard in (each for each in graph._signature.guards if each.input == pull.name):
                numbers.guard(guard, terms)
    return infos


def _info(graph: Graph, name: str, value: Value) -> onnx.ValueInfoProto:
    """What inference found, or else what the imported file said."""
    dtype, dims = graph._signature.declared.get(value.name, (None, None))
    shape = value.shape or TensorShape(None)
    if shape.dims is not None and shape.dtype is not None:
        return info_of(name, shape)
    return value_info(name, dtype if shape.dtype is None else shape.dtype, shape.dims or dims)


def _narrowed(graph: Graph, value: Value, info: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    if (dtype := graph._signature.narrow.get(value.name)) is not None:
        info.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(dtype)
    return info


def _whole(info: onnx.ValueInfoProto, node: Node) -> onnx.ValueInfoProto:
    if not (info.type.tensor_type.HasField("shape") or info.type.HasField("sequence_type")):
        raise UnsupportedError(
            f"{node.label}: ONNX needs the dtype and the rank of each input and output, and those "
            f"of {info.name!r} are not known.\ngraph.infer(g) says why."
        )
    return info
