"""What a graph is compared with: the values of another graph, ONNX Runtime or PyTorch."""

import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from opkit.core.dtypes import Array, DType
from opkit.core.errors import GraphError, OpkitError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.graph.comparison import recording
from opkit.graph.comparison.recording import Recording, Region, Store, array_of, stacked
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.nodes import CONSTANT, Node, Value, is_a
from opkit.graph.ir.shapes import NUMBER
from opkit.graph.onnx.table import bodies_of

if TYPE_CHECKING:
    from torch.export import ExportedProgram

Weights = set[tuple[str, tuple[object, ...], DType | str]]


class Reference(NamedTuple):
    """`outputs` has each output's own name and that of its value. `run` is there for a graph.

    `weights` has the name, the shape and the dtype of each constant.
    """

    title: str
    values: Store
    outputs: list[tuple[str, str]]
    weights: Weights
    run: Recording | None = None


def constants_in(nodes: list[Node]) -> Iterator[Node]:
    """Those in subgraphs and functions too."""
    for node in nodes:
        if is_a(node, CONSTANT):
            yield node
        for body in bodies_of(node):
            yield from constants_in(body.nodes)


def weight_key(node: Node) -> tuple[str, tuple[object, ...], str]:
    shape = node.attributes["value"].shape
    return node.name, tuple(shape.dims), shape.dtype.name


def weights_of(graph: Graph) -> Weights:
    return {weight_key(node) for node in constants_in(graph.nodes)}


def _outputs_of(graph: Graph) -> list[tuple[str, str]]:
    return [(push.name, push.inputs[0].name) for push in graph._all_pushes]


def of_graph(graph: Graph, inputs: Mapping[str, Tensor], stack: ExitStack) -> Reference:
    try:
        run = Recording(graph, inputs, stack)
    except OpkitError as error:
        raise error.within("the reference") from None
    for node, failure in run.errors.items():
        raise GraphError(f"the reference cannot run: {node.label}: {failure}")
    for push in graph._all_pushes:
        if push.inputs[0].name not in run.values:
            run.values.add(push.inputs[0].name, run.array(push.inputs[0]))
    return Reference("the reference", run.values, _outputs_of(graph), weights_of(graph), run)


def of_program(program: "ExportedProgram", run: Recording, stack: ExitStack) -> Reference:
    from opkit.graph.dialects.torch_export.eager import record_values  # it imports PyTorch

    graph, values = run.graph, Store(stack)
    inputs = {pull.name: run.given[pull] for pull in graph.pulls}
    state = {name: run.given[pull] for pull, name in graph._state_pulls.items()}
    outputs, weights = record_values(program, inputs, state, values.add)
    return Reference("PyTorch", values, outputs, set(weights))


def of_onnxruntime(run: Recording, stack: ExitStack) -> Reference:
    """It runs the graph piece by piece, since it holds all the values that a piece gives out."""
    values, known = Store(stack), set[Value]()
    for node, tensor in run.given.items():
        values.add(node.outputs[0].name, array_of(tensor))
    for piece in _pieces(run):
        region = Region(run, piece, known)
        part = region.as_graph({value: values[value.name] for value in region.inputs})
        for value, result in zip(piece, _run_in_onnxruntime(part), strict=True):
            dtype = run.entry(value).dtype
            values.add(value.name, stacked(result, dtype) if isinstance(result, list) else result)
        known.update(piece)
    for value in (push.inputs[0] for push in run.graph._all_pushes):
        if value.name not in values and run.reached(value):
            values.add(value.name, run.array(value))
    return Reference("ONNX Runtime", values, _outputs_of(run.graph), weights_of(run.graph))


def require_onnxruntime() -> None:
    if importlib.util.find_spec("onnxruntime") is None:
        raise UnsupportedError(
            "ONNX Runtime is not installed.\n"
            "Install it with `pip install onnxruntime`, or compare with another graph."
        )


def _pieces(run: Recording) -> Iterator[list[Value]]:
    """Consecutive values that, with the weights that they need, about fill the memory budget."""
    piece: list[Value] = []
    size = 0
    for node in filter(run.is_computed, run.nodes):
        if node.op_name.startswith(("fused::pack_", "fused::winograd_filters")):
            continue  # a layout of opkit's own. What reads it is written with the plain weight
        made = [v for v in node.outputs if v.name in run.values and v.domain != NUMBER]
        weights = [v for v in node.inputs if made and is_a(v.node, CONSTANT)]
        size += sum(run.values.entries[value.name].nbytes for value in made)
        size += sum(run.array(value).nbytes for value in weights)
        piece += made
        if piece and size > recording.MEMORY_BUDGET:
            yield piece
            piece, size = [], 0
    if piece:
        yield piece


def _run_in_onnxruntime(part: Graph) -> list[Array | list[Array]]:
    import onnxruntime

    from opkit.graph.comparison import exact_runtime  # these load onnx
    from opkit.graph.export import model, saving

    proto, weights = model.build(part, may_be_faulty=True)
    saving.embed(proto, weights)
    exact_runtime.remove_shortcuts(proto)
    # The stored shapes are opkit's, which are under test.
    del proto.graph.value_info[:], proto.graph.input[:]
    for output in proto.graph.output:
        output.ClearField("type")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena, options.log_severity_level = False, 4
    options.intra_op_num_threads = exact_runtime.most_threads(proto)
    state = onnxruntime.capi.onnxruntime_pybind11_state
    own = [x for x in vars(state).values() if isinstance(x, type) and issubclass(x, Exception)]
    errors: tuple[type[Exception], ...] = RuntimeError, *own
    try:
        session = onnxruntime.InferenceSession(
            proto.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        return [x if isinstance(x, list) else np.asarray(x) for x in session.run(None, {})]
    except errors as error:
        raise GraphError(f"ONNX Runtime cannot run the graph: {error}") from None
