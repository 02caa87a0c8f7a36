"""How many outputs a call has, when its operator returns a list, as `split` does."""

from typing import Any

from opkit.core.conditions import ShapeEnv, recording
from opkit.core.errors import UndecidedError
from opkit.core.tensor import Tensor
from opkit.dispatch.operator import Operator
from opkit.graph.builtin_rules import builtin_rule
from opkit.graph.contents import StandIn
from opkit.graph.nodes import Node, Value, post_order, substituted
from opkit.graph.rules import annotate, is_ready, shape_erase


def list_length(op: Operator, args: Any, kwargs: Any) -> int:
    """Infer what feeds the call, make it on meta tensors, and put every shape back as it was."""
    call = Node("", "", op, args, kwargs, ())
    feeding, rule = list(post_order([value.node for value in call.inputs])), builtin_rule()
    before = [(node, node.problem, [value.shape for value in node.outputs]) for node in feeding]
    try:
        with recording(ShapeEnv()):
            for node in feeding:
                if rule.recognize(node.dialect) and is_ready(node):
                    shape_erase(node)
                    annotate(node, rule)
            args, kwargs = substituted((args, kwargs), Value, _stand_in)
            return len(op(*args, **kwargs))
    except UndecidedError as error:
        raise UndecidedError(
            f"{op.name}: the number of its results is not known: {str(error).splitlines()[0]}\n"
            "Give it yourself: g.add('aten', op, arguments, outputs=n)."
        ) from None
    finally:
        for node, problem, shapes in before:
            node.problem = problem
            for value, shape in zip(node.outputs, shapes, strict=True):
                value.shape = shape


def _stand_in(value: Value) -> Tensor:
    shape: Any = value.shape
    if shape is None or shape.dims is None or shape.dtype is None:
        raise UndecidedError(f"{value.name!r} has no shape.")
    return StandIn(shape.dims, shape.dtype)
