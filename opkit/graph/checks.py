"""Check nodes: what export or capture assumed about values, tested each time the graph runs.

They are aten nodes that run although no output needs them. Each gives a 0-dim bool, which inference
knows to be true if the inputs' sizes settle the check.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opkit.core.conditions import require
from opkit.core.devices import META
from opkit.core.dims import Condition, Dim, Truth
from opkit.core.errors import InvalidValueError
from opkit.core.shape_env import current
from opkit.core.tensor import Tensor
from opkit.graph.contents import is_followed, partial_elements, tensor_of
from opkit.graph.ir import Graph
from opkit.graph.nodes import ATEN, Node, Value, post_order

ASSERT, ASSERT_EQUAL, ASSERT_SHAPE = "assert", "assert_equal", "assert_shape"


def _is_true(x: Tensor) -> Truth | None:
    if x.storage.device is not META:
        return bool(x.numpy().all())
    found = partial_elements(x, "it") if is_followed(x.shape) and x.dtype.kind == "b" else ()
    return found[0] != 0 if len(found) == 1 and found[0] is not None else None


def _are_equal(x: Tensor, other: Tensor) -> Truth | None:
    """Bit for bit, since Python code can tell 0.0 from -0.0, and NaN must match itself."""
    if META in (x.storage.device, other.storage.device):
        return None
    return x.shape == other.shape and np.array_equal(_bits(x), _bits(other))


def _bits(x: Tensor) -> Any:
    return x.numpy().view(f"u{x.dtype.itemsize}")


def _has_shape(x: Tensor, *, shape: Sequence[Dim]) -> Truth:
    holds: Truth = x.ndim == len(shape)
    for length, wanted in zip(x.shape, shape, strict=False):
        holds = holds & (length == wanted)
    return holds


_TESTS: dict[str, Callable[..., Truth | None]] = {
    ASSERT: _is_true,
    ASSERT_EQUAL: _are_equal,
    ASSERT_SHAPE: _has_shape,
}


def add_check(graph: Graph, op: str, values: Sequence[Value], message: str, **options: Any) -> None:
    """`message` says what is needed, as a sentence."""
    graph.add(ATEN, op, values, attributes={**options, "message": message})


def is_check(node: Node) -> bool:
    return node.dialect == ATEN and isinstance(node.op, str) and node.op in _TESTS


def function_of(node: Node) -> Callable[..., Tensor]:
    def check(*inputs: Tensor, message: str, device: str, **options: Any) -> Tensor:
        holds = _TESTS[node.op](*inputs, **options)
        if holds is False:
            raise InvalidValueError(message)
        if isinstance(holds, Condition):
            require(holds, message)
            holds = True if holds.symbols <= current().inputs.keys() else None
        return tensor_of([1 if holds else None], (), "bool", device)

    return check


def running_order(graph: Graph) -> list[Node]:
    """The nodes that a run needs. Checks come first, so nothing is built on a false one."""
    roots = [*filter(is_check, graph.nodes), *graph.pushes]
    return list(post_order(roots[::-1]))
