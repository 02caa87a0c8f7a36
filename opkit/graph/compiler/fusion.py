"""Fusion: pointwise nodes that follow one another become one loop, and their values registers.

A group stays open until a node outside it reads one of its values, and is written out just before
that node. So nothing outside can lie on a path between two members, and no cycle can form.
"""

from collections import Counter
from contextlib import suppress

from opkit.core.descriptor import TensorDescriptor
from opkit.core.errors import OpkitError
from opkit.core.tensor import Tensor
from opkit.graph.compiler.fused import fused_from, step_of
from opkit.graph.compiler.placeholders import placeholder
from opkit.graph.compiler.rewriting import Rewriter
from opkit.graph.domains import NUMBER
from opkit.graph.ir import Graph
from opkit.graph.nodes import ATEN, Node, Value, substituted

# Past these, registers spill and the C++ compiler slows down, for hardly any less memory traffic.
_MOST_NODES, _MOST_INPUTS = 64, 16


def fuse(graph: Graph) -> Graph:
    """Values need their shapes. Only nodes of equal shape join, so nothing is computed twice."""
    rewriter = Rewriter(graph)
    uses = Counter(value for node in graph.nodes for value in node.inputs)
    open_groups: dict[Node, list[Node]] = {}  # each member's, in running order

    def close(group: list[Node]) -> None:
        for member in group:
            del open_groups[member]
        _write(group, uses, rewriter)

    for node in graph.nodes:
        read = {id(group): group for v in node.inputs if (group := open_groups.get(v.node))}
        joined, fusable = [node], is_fusable(node)
        for group in read.values():
            is_alike = fusable and group[0].outputs[0].shape == node.outputs[0].shape
            if is_alike and _is_small(group + joined):
                joined = group + joined
            else:
                close(group)
        if fusable:
            open_groups.update(dict.fromkeys(joined, joined))
        else:
            rewriter.copy(node)
    while open_groups:  # dead nodes
        close(next(iter(open_groups.values())))
    return rewriter.graph


def _is_small(group: list[Node]) -> bool:
    inputs = {v for node in group for v in node.inputs} - {node.outputs[0] for node in group}
    return len(group) <= _MOST_NODES and len(inputs) <= _MOST_INPUTS


def _write(group: list[Node], uses: Counter[Value], rewriter: Rewriter) -> None:
    if len(group) == 1:
        rewriter.copy(group[0])
        return
    inside = Counter(value for node in group for value in node.inputs)
    values = [node.outputs[0] for node in group]
    outputs = [value for value in values if uses[value] > inside[value] or not uses[value]]
    op, inputs = fused_from(group, outputs)
    rewriter.replace(outputs, ATEN, op, rewriter.translated(inputs), {}, group[-1].name)


def is_fusable(node: Node) -> bool:
    """Whether it has a C expression. That depends on dtypes and options, but not on lengths."""
    if node.dialect != ATEN or len(node.outputs) != 1 or not node.inputs:
        return False
    if not all(map(_is_described, (*node.inputs, *node.outputs))):
        return False
    with suppress(OpkitError):
        given = substituted((node.arguments, node.attributes), Value, _one_element)
        return step_of(node.op, *given) is not None
    return False


def _is_described(value: Value) -> bool:
    shape = value.shape
    if shape is None or shape.dims is None or shape.dtype is None or value.domain == NUMBER:
        return False
    return all(dim is not None for dim in shape.dims)


def _one_element(value: Value) -> Tensor:
    assert value.shape is not None and value.shape.dims is not None
    return placeholder(TensorDescriptor(value.shape.dtype, (1,) * len(value.shape.dims)))
