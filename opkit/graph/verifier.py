"""What can be checked of a node without any shape: its arguments, attributes and domains."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from opkit.core.errors import DTypeError, GraphError, did_you_mean
from opkit.core.tensor import Tensor
from opkit.graph.canonical import ANY, SIGNATURES
from opkit.graph.domains import AXES, NUMBER, TENSOR
from opkit.graph.nodes import ATEN, CANONICAL, CONSTANT, ONNX, PULL, Node, Value


class Problem(NamedTuple):
    """What `verify` found wrong with a node."""

    node: str
    why: str


def domain_of(node: Node) -> str | None:
    """The domain of its outputs. None for a user's dialect, which may give any."""
    if node.dialect == ATEN and str(node.op).startswith("sym_"):
        return NUMBER
    if node.dialect != CANONICAL or node.op not in SIGNATURES:
        return TENSOR if node.dialect in (CANONICAL, ATEN, ONNX) else None
    gives = SIGNATURES[node.op].gives
    return next((value.domain for value in node.inputs), None) if gives == ANY else gives


def problems(node: Node) -> Iterator[str]:
    """Each reason why the node is malformed."""
    if node.dialect in (ATEN, ONNX):
        for value in node.inputs:
            if value.domain in AXES:
                yield f"{value.name!r} is a {value.domain}, which has no layout: decode it first."
    elif node.dialect == CANONICAL and node.op in SIGNATURES:
        yield from _argument_problems(node)
        yield from _attribute_problems(node)
    elif node.dialect == CANONICAL and not (node.op in (PULL, CONSTANT) and node.attributes):
        hint = did_you_mean(node.op, SIGNATURES)
        yield f"there is no canonical node {node.op!r}; for data, use g.pull or g.constant.{hint}"


def _argument_problems(node: Node) -> Iterator[str]:
    takes = SIGNATURES[node.op].takes
    if len(node.arguments) > len(takes):
        yield f"it takes {len(takes)} arguments, found {len(node.arguments)}."
    for place, wanted in enumerate(takes):
        value = node.arguments[place] if place < len(node.arguments) else None
        if not isinstance(value, Value):
            yield f"argument {place} is missing."
            continue
        domain = node.outputs[0].domain if wanted == ANY else wanted
        if None not in (domain, value.domain) and value.domain != domain:
            yield f"argument {place} must be a {domain}, but {value.name!r} is a {value.domain}."


def _attribute_problems(node: Node) -> Iterator[str]:
    required = _attributes(node.op)
    for name in node.attributes:
        if name not in required:
            yield f"it has no attribute {name!r}.{did_you_mean(name, required)}"
    for name, is_required in required.items():
        if is_required and name not in node.attributes:
            yield f"attribute {name!r} is missing."


@functools.cache
def _attributes(op: str) -> dict[str, bool]:
    parameters = inspect.signature(SIGNATURES[op].function).parameters.values()
    return {p.name: p.default is p.empty for p in parameters if p.kind is p.KEYWORD_ONLY}


def require_well_formed(node: Node) -> None:
    for why in problems(node):
        raise GraphError(why)


def canonical_function(node: Node) -> Callable[..., Any]:
    """The node's function, held to loco's type rule: one dtype goes in, and the same comes out."""

    def checked(*inputs: Tensor, device: str, **attributes: Any) -> Tensor:
        first, *others = (tensor.dtype for tensor in inputs)
        if any(dtype != first for dtype in others):
            raise DTypeError(f"its inputs must have one dtype, found {first} and {others[0]}.")
        result: Tensor = SIGNATURES[node.op].function(*inputs, **attributes)
        if result.dtype != first:
            raise DTypeError(f"its input must be floating, found {first}.")
        return result

    return checked
