"""Squeezing a dynamic axis, which export traces as if the axis stayed.

Where its length is 1 the axis goes, and the model might have made other calls than the traced ones:
`y[..., 0]` is traced as a `select` of axis 1, and `y.shape[0]` as the length that went.
"""

from collections.abc import Iterator, Sequence

from opkit.dispatch.operator import Operator
from opkit.graph.dialects.aten import SQUEEZE, add_check
from opkit.graph.dialects.torch_export.aliasing import Variable, add_call
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.nodes import ASSERT, PUSH, Node, is_a, is_check
from opkit.graph.ir.shapes import NUMBER


def check_that_axes_stay(graph: Graph, x: Variable, axes: Sequence[int]) -> Iterator[Node]:
    """Add a check for each of these axes that has a dynamic length."""
    for axis in (axis for axis in axes if not isinstance(x.example.shape[axis], int)):
        length = add_call(graph, "sym_size", x.read(), axis)
        message = (
            f"axis {axis} of {x.read().name!r} must not have length 1: squeeze would drop it, "
            "but export traced the later calls with it."
        )
        add_check(graph, ASSERT, [add_call(graph, "sym_ne", length, 1)], message)
        yield graph.nodes[-1]


def is_harmless(squeeze: Node, graph: Graph) -> bool:
    """Whether no call that it leads to has an argument that the rank could have decided."""
    reached = set(squeeze.outputs)
    for node in graph.nodes:
        if not reached.isdisjoint(node.inputs):
            if not _suits_any_rank(node):
                return False
            reached.update(node.outputs)
    return True


def _suits_any_rank(node: Node) -> bool:
    if is_a(node, PUSH) or is_check(node):
        return True
    if node.op == SQUEEZE or not isinstance(node.op, Operator):
        return False
    if any(value.domain == NUMBER for value in node.inputs):
        return False
    given = [*node.arguments, *node.attributes.values()]
    lists = [each for each in given if isinstance(each, list | tuple)]
    names = [argument.name for argument in node.op.schema.arguments]
    by_name = dict(zip(names, node.arguments, strict=False)) | dict(node.attributes)
    axes = [value for name, value in by_name.items() if name.startswith("dim")]
    # Only what counts from the last axis stays the same.
    counts = [*axes, *(item for each in lists for item in each)]
    return not any(type(n) is int and n >= 0 for n in counts) and not any(None in n for n in lists)
