"""The passes of `graph.compile`, in its order. Each leaves its argument as it is."""

from collections.abc import Mapping, Sequence
from typing import Any

from opkit.core.creation import empty
from opkit.core.descriptor import TensorDescriptor
from opkit.core.errors import ArgumentError, UndecidedError
from opkit.core.progress import slow
from opkit.core.tensor import Tensor
from opkit.graph.compiler.formulas import Evaluation, Formulas
from opkit.graph.compiler.fuse import fuse
from opkit.graph.compiler.lower import Lowering, Source
from opkit.graph.compiler.memory import MemoryPlan, plan_arena
from opkit.graph.compiler.rewrites import (
    attention,
    batch_norm,
    convolution,
    layout,
    linear,
    norms,
    quantized,
)
from opkit.graph.compiler.rewrites.weight_quantization import quantize_weights
from opkit.graph.compiler.schedule import GraphSchedule
from opkit.graph.compiler.simplify import FoldCache, fold, merge, remove_dead
from opkit.graph.execution import check_runnable, checked_inputs
from opkit.graph.inference.driver import infer
from opkit.graph.ir.graph import Graph, check_graph
from opkit.graph.ir.nodes import Node
from opkit.graph.ir.rewriter import copied, with_defaults_as_inputs
from opkit.graph.ir.sequences import SequenceShape

__all__ = [
    "MemoryPlan",
    "choose_layout",
    "fold_batch_norm",
    "fold_constants",
    "fuse_attention",
    "fuse_convolution",
    "fuse_linear",
    "fuse_norms",
    "fuse_pointwise",
    "fuse_quantized_linear",
    "lower",
    "merge_repeated_nodes",
    "plan_memory",
    "quantize_weights",
    "remove_dead_nodes",
]


def lower(graph: Graph, input_shapes: Mapping[str, Sequence[int]] | None = None) -> Graph:
    """The graph as aten calls, for inputs of these shapes. Those of fixed shape may be left out.

    A node that needs elements which only a run can know stays as it is, as a fallback node.
    """
    check_runnable(graph)
    if isinstance(input_shapes, Mapping) and (
        fed := input_shapes.keys() & graph._signature.defaults
    ):
        graph = with_defaults_as_inputs(graph, fed)
    source = Source(graph)
    found = _descriptors(graph, input_shapes)
    inputs = {p.outputs[0]: found.get(p) or p.attributes["shape"] for p in graph._all_pulls}
    return Lowering(source, source.start, inputs, splits=False).graph


def fold_constants(graph: Graph) -> Graph:
    """Nodes that depend on no input become constants, unless they may be random or they fail."""
    check_graph(graph)
    with slow("folding constants", len(graph.nodes)) as advance:
        return fold(graph, FoldCache(graph), advance)


def remove_dead_nodes(graph: Graph) -> Graph:
    """Without the nodes that no output needs. All inputs stay."""
    check_graph(graph)
    return remove_dead(graph)


def merge_repeated_nodes(graph: Graph) -> Graph:
    """Nodes with one operator and the same arguments become one, unless they may be random."""
    return merge(graph)


def fuse_norms(graph: Graph) -> Graph:
    """In a lowered graph, each spelled-out layer norm or RMS norm of float32 becomes one node.

    It takes norms over the last axis whose result is contiguous, with their weight and bias.
    """
    return norms.fuse_norms(_inferred(graph))


def fuse_attention(graph: Graph) -> Graph:
    """In a lowered graph, `softmax(query @ key.T * scale + mask) @ value` becomes one node.

    It takes in one mask, copies of keys and values for grouped heads, a `cat` with a KV cache,
    and the copy that joins the heads. It leaves alone attention that is not in float32, has heads
    wider than 512, a second mask or a cap on the scores, or whose scores have another reader.
    """
    return attention.fuse_attention(_inferred(graph))


def fuse_quantized_linear(graph: Graph) -> Graph:
    """Each quantized product takes in its cast and scale, and then what `fuse_linear` takes in.

    The graph must be lowered, and its constants folded.
    """
    return quantized.fuse_quantized_linear(_inferred(graph))


def fold_batch_norm(graph: Graph) -> Graph:
    """A scale and a shift of each channel move into the weights of the convolution before them.

    The graph must be lowered, and its constants folded. It leaves alone weights that are inputs,
    a value with a second reader, and a scale or shift that is not finite.
    """
    return batch_norm.fold_batch_norm(_inferred(graph))


def fuse_convolution(graph: Graph) -> Graph:
    """In a lowered graph, a convolution, its residual and its activation become one node.

    Its result is channels-last, so a `reorder` after it restores the strides. It leaves alone
    16-bit floats, integers, and groups of under 8 filters that are not depthwise.
    """
    return convolution.fuse_convolution(_inferred(graph))


def choose_layout(graph: Graph) -> Graph:
    """Images stay channels-last: a `reorder` is kept only where a node counts on the strides.

    It leaves alone a graph that reads a storage, as `as_strided` does.
    """
    return layout.choose_layout(_inferred(graph))


def fuse_linear(graph: Graph) -> Graph:
    """Each product by a constant matrix becomes one call on a packed weight.

    The call takes in a bias, a residual, an activation and a gate, where they follow in that order.
    The graph must be lowered. It leaves alone a value with a second reader, an operand other than
    a bias that broadcasts, `alpha` or `beta` other than 1, 16-bit floats, and a long weight of up
    to 4 columns.
    """
    return linear.fuse_linear(_inferred(graph))


def fuse_pointwise(graph: Graph) -> Graph:
    """Connected pointwise aten nodes of one shape become one node, which runs as one loop.

    Lengths may be names. Nodes of other dialects must be lowered first. A loop has at most 16
    input tensors. Integer division stays apart, since it must check for 0.
    """
    return fuse(_inferred(graph))


def plan_memory(
    graph: Graph, input_shapes: Mapping[str, Sequence[int]] | None = None
) -> MemoryPlan:
    """An offset in one arena for each intermediate value of `lower(graph, input_shapes)`."""
    lowered = lower(graph, input_shapes)
    inputs = {pull.name: each for pull, each in _descriptors(lowered, None).items()}
    formulas = Formulas()
    return plan_arena(GraphSchedule(lowered, inputs), formulas).plan(
        Evaluation(formulas, {}).number
    )


def _inferred(graph: Graph) -> Graph:
    inferred = copied(graph)
    infer(inferred)
    return inferred


def _descriptors(graph: Graph, shapes: Mapping[str, Any] | None) -> dict[Node, TensorDescriptor]:
    if not isinstance(shapes, Mapping | None):
        raise ArgumentError(f"'input_shapes' must be a dict, found {type(shapes).__name__}.")
    inputs = dict(shapes or {})
    for pull in graph.pulls:
        declared = pull.attributes["shape"]
        if isinstance(declared, SequenceShape):
            inputs[pull.name] = []
            continue
        dims = inputs.get(pull.name, declared.dims)
        tensor = (
            None if dims is None or declared.dtype is None else empty(dims, declared.dtype, "meta")
        )
        if tensor is None or tensor.descriptor.is_symbolic:
            raise UndecidedError(
                f"input {pull.name!r} is {declared}, but lowering needs a dtype and lengths that "
                f"are numbers.\nPass input_shapes={{{pull.name!r}: (...)}}."
            )
        inputs[pull.name] = tensor
    given = checked_inputs(graph, inputs).items()
    return {pull: tensor.descriptor for pull, tensor in given if isinstance(tensor, Tensor)}
