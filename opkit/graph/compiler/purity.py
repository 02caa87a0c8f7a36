"""Which operators the compiler may look into, and which always give the same result.

Both answers are "no" unless opkit can vouch for the code. A user's kernel is any Python: it may
draw from NumPy's generator, or count its calls.
"""

from pathlib import Path
from typing import Any

from opkit.dispatch.operator import Operator
from opkit.dispatch.table import ALIAS_KEYS
from opkit.graph.aten_dialect import NUMBER_OPS
from opkit.graph.checks import is_check
from opkit.graph.compiler.rewriting import is_a, subgraphs_of
from opkit.graph.nodes import ATEN, CANONICAL, ONNX, PULL, PUSH, Node
from opkit.graph.onnx_dialect.bodies import LocalFunction
from opkit.graph.onnx_dialect.registered import registered
from opkit.graph.onnx_dialect.table import FUNCTIONS, CustomOp, OnnxOp
from opkit.kernels import aten
from opkit.kernels.patterns.pointwise import Pointwise
from opkit.kernels.patterns.view import View

_CPU_PATH = {"CPU", "BackendSelect", "ADInplaceOrView", "AutogradCPU", *ALIAS_KEYS}
_OWN_MODULES = ("opkit.kernels.", "opkit.transforms.", "opkit.dispatch.")
_ATEN_FOLDER = Path(aten.__file__).parent
# The only files that draw from the generator. A test holds them to that.
_ATEN_RANDOM, _ONNX_RANDOM = "sampling.py", "opkit.graph.onnx_dialect.randomness"


def is_stock(op: Operator) -> bool:
    """Whether every kernel that a CPU call passes is opkit's own, or derived by a pattern."""
    kernels = [kernel.function for kernel in op.kernels if kernel.key in _CPU_PATH]
    modules = [str(getattr(kernel, "__module__", None)) for kernel in kernels]
    return bool(modules) and all(module.startswith(_OWN_MODULES) for module in modules)


def definition_of(op: object) -> Any:
    """The definition that a CPU call would run, or None."""
    is_derived = isinstance(op, Operator) and is_stock(op)
    return getattr(op.definition, "definition", None) if is_derived else None  # type: ignore[attr-defined]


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
    if body := getattr(op, "body", None):  # a fused node
        return all(map(is_pure, body.nodes))
    if not is_stock(op) or op.declaration is None or op.schema.is_mutable:
        return False
    definition = definition_of(op)
    if isinstance(definition, View) or (isinstance(definition, Pointwise) and definition.c):
        return True
    file = Path((definition or op.declaration).site.file)
    is_repeatable = file.name != _ATEN_RANDOM and not op.name.startswith("aten::empty")
    return file.parent == _ATEN_FOLDER and is_repeatable


def is_random(op: Operator) -> bool:
    """Whether it is one of opkit's own that draw from the generator."""
    declared = definition_of(op) or op.declaration
    return declared is not None and Path(declared.site.file) == _ATEN_FOLDER / _ATEN_RANDOM


def _is_pure_onnx(op: object) -> bool:
    if not isinstance(op, OnnxOp):
        return isinstance(op, LocalFunction)
    modules = {getattr(each, "__module__", None) for each in FUNCTIONS.get(op.name, {}).values()}
    return _ONNX_RANDOM not in modules and not registered(op.name, op.opset)


def onnx_operators(node: Node) -> set[tuple[str, int]]:
    """The name and opset of its ONNX operator, and of each inside it."""
    is_onnx = node.dialect == ONNX and isinstance(node.op, OnnxOp | CustomOp)
    own = {(node.op.name, node.op.opset)} if is_onnx else set()
    return own.union(*map(onnx_operators, _inner_nodes(node)))


def _inner_nodes(node: Node) -> list[Node]:
    graphs = subgraphs_of(node) + ([node.op.body] if isinstance(node.op, LocalFunction) else [])
    return [each for graph in graphs for each in graph.nodes if not is_a(each, PULL, PUSH)]
