"""Which operators the compiler may look into, and which always give the same result.

Both answers are "no" unless opkit can vouch for the code. A user's kernel is any Python: it may
draw from NumPy's generator, or count its calls.
"""

from opkit.dispatch.definition import Tag
from opkit.dispatch.operator import Operator
from opkit.dispatch.table import ALIAS_KEYS
from opkit.graph.aten_dialect import NUMBER_OPS
from opkit.graph.checks import is_check
from opkit.graph.compiler.rewriting import is_a, subgraphs_of
from opkit.graph.nodes import ATEN, CANONICAL, ONNX, PULL, PUSH, Node
from opkit.graph.onnx.ops.bodies import LocalFunction
from opkit.graph.onnx.ops.registered import registered
from opkit.graph.onnx.ops.table import TAGS, CustomOp, OnnxOp
from opkit.kernels.patterns.definition import Definition, Plan, definition_of

_CPU_PATH = {"CPU", "BackendSelect", "ADInplaceOrView", "AutogradCPU", *ALIAS_KEYS}


def is_stock(op: Operator) -> bool:
    """Whether every kernel that a CPU call passes is opkit's own, or derived by a pattern."""
    kernels = [kernel for kernel in op.kernels if kernel.key in _CPU_PATH]
    return bool(kernels) and all(kernel.is_own for kernel in kernels)


def stock_definition(op: Operator) -> Definition[Plan] | None:
    """The definition that a CPU call would run, or None."""
    return definition_of(op) if is_stock(op) else None


def is_pure(node: Node) -> bool:
    """Whether the same inputs always give the same outputs, and nothing else happens."""
    if is_check(node):
        return True  # it passes or fails alike each time
    if node.dialect == ATEN:
        return is_pure_op(node.op) if isinstance(node.op, Operator) else node.op in NUMBER_OPS
    if node.dialect == ONNX:
        return _is_pure_onnx(node.op) and all(map(is_pure, _inner_nodes(node)))
    return node.dialect == CANONICAL


def is_pure_op(op: Operator) -> bool:
    """Its tag holds only as long as nobody overrides one of its kernels."""
    return Tag.pure in op.tags and all(k.is_own for k in op.kernels if k.key in _CPU_PATH)


def _is_pure_onnx(op: object) -> bool:
    if not isinstance(op, OnnxOp):
        return isinstance(op, LocalFunction)
    is_random = Tag.nondeterministic_seeded in TAGS.get(op.name, ())
    return not is_random and not registered(op.name, op.opset)


def onnx_operators(node: Node) -> set[tuple[str, int]]:
    """The name and opset of its ONNX operator, and of each inside it."""
    is_onnx = node.dialect == ONNX and isinstance(node.op, OnnxOp | CustomOp)
    own = {(node.op.name, node.op.opset)} if is_onnx else set()
    return own.union(*map(onnx_operators, _inner_nodes(node)))


def _inner_nodes(node: Node) -> list[Node]:
    graphs = subgraphs_of(node) + ([node.op.body] if isinstance(node.op, LocalFunction) else [])
    return [each for graph in graphs for each in graph.nodes if not is_a(each, PULL, PUSH)]
