"""The built-in shape rules, bound to their dialects."""

from typing import Any

from opkit.graph.contents import constant_shape
from opkit.graph.domains import in_domain
from opkit.graph.meta_rule import MetaRule
from opkit.graph.nodes import ATEN, CANONICAL, CONSTANT, ONNX, PULL, PUSH, Node
from opkit.graph.rules import Answer, MultiDialectRule, shape_get
from opkit.graph.shapes import NoShape
from opkit.graph.verifier import require_well_formed


class CanonicalRule:
    """Inputs and constants declare their shapes. The other nodes run on meta tensors."""

    def recognize(self, dialect: str) -> bool:
        return dialect == CANONICAL

    def infer(self, node: Node) -> Answer:
        require_well_formed(node)
        if node.op == PULL:
            return node.attributes["shape"]  # type: ignore[no-any-return]
        if node.op == CONSTANT:
            return constant_shape(node.attributes["value"])
        if node.op == PUSH:
            return shape_get(node.inputs[0])
        answer: Any = MetaRule().infer(node)
        if answer is None or isinstance(answer, NoShape):
            return answer
        return in_domain(answer[0], node.outputs[0].domain)


def builtin_rule() -> MultiDialectRule:
    """A new rule for the canonical, aten and onnx dialects. Bind your own dialects to it."""
    meta = MetaRule()
    return MultiDialectRule().bind(CANONICAL, CanonicalRule()).bind(ATEN, meta).bind(ONNX, meta)
