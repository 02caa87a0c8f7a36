"""Dialects. Each gives a set of operators their meaning, and registers itself here.

The graph, the interpreter and inference ask a node's dialect about it, and so import none of them.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from opkit.core.errors import GraphError, UnsupportedError
from opkit.graph.ir.nodes import Node, Value
from opkit.graph.ir.shapes import AXES, TENSOR, TensorShape


class Problem(NamedTuple):
    """What `verify` found wrong with a node."""

    node: str
    why: str


class NodeFunction(Protocol):
    """A node's work: it takes the node's arguments and attributes, with tensors for values.

    It returns one tensor for each output. On "meta", a TensorShape stands for one of unknown rank.
    """

    def __call__(self, *args: Any, device: str, **attributes: Any) -> Sequence[Any]: ...


class Dialect:
    """The answers here are those for a user's dialect, about which opkit knows nothing."""

    def function(self, node: Node) -> NodeFunction:
        """The function over aten operators that the node stands for."""
        raise UnsupportedError(
            f"opkit knows no operator {node.op_name} in dialect {node.dialect!r}."
        )

    def domain(self, node: Node) -> str | None:
        """The domain of the node's outputs, or None if it may be any."""
        return None

    def problems(self, node: Node) -> Iterator[str]:
        """Each reason why the node is malformed, as far as that shows without shapes."""
        return iter(())

    def is_pure(self, node: Node) -> bool:
        """Whether the same inputs always give the same outputs, and nothing else happens."""
        return False

    def count_outputs(self, call: Node) -> int:
        """How many results a call gives, where its operator returns a list."""
        raise NotImplementedError

    # The rest serves shape inference.

    def op_key(self, node: Node) -> Hashable:
        """A key that is equal for two nodes whose operators infer alike."""
        return node.op  # type: ignore[no-any-return]

    def why_unsupported(self, node: Node) -> str | None:
        """Why no input shapes would let this node be inferred, if that is so."""
        return None

    def partial_shapes(self, node: Node) -> list[TensorShape | None]:
        """What is still known of each output when the node's function cannot be run."""
        return [None] * len(node.outputs)

    def operands(self, node: Node) -> dict[str, Value]:
        """The node's inputs, by the names that its function's messages use."""
        return {}

    def shape_depends_on_floats(self, node: Node) -> bool:
        """Whether the elements of a floating-point input may decide a length."""
        return False


class TensorDialect(Dialect):
    """A dialect whose operators take and give plain tensors, as aten's and ONNX's do."""

    def domain(self, node: Node) -> str | None:
        return TENSOR

    def problems(self, node: Node) -> Iterator[str]:
        for value in node.inputs:
            if value.domain in AXES:
                yield f"{value.name!r} is a {value.domain}, which has no layout: decode it first."


dialects: dict[str, Dialect] = {}  # by name
_UNKNOWN = Dialect()


def dialect_of(node: Node) -> Dialect:
    return dialects.get(node.dialect, _UNKNOWN)


def is_pure(node: Node) -> bool:
    """False unless opkit can vouch for the code: a user's kernel may count its calls."""
    return dialect_of(node).is_pure(node)


def require_well_formed(node: Node) -> None:
    for why in dialect_of(node).problems(node):
        raise GraphError(why)


def function_of(node: Node) -> NodeFunction:
    """The function that a well-formed node stands for."""
    require_well_formed(node)
    return dialect_of(node).function(node)
