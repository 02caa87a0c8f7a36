"""What rewrites share: finding a pattern among a graph's nodes, and putting calls in its place."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from opkit.core.conditions import known
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape
from opkit.core.tensor import Tensor
from opkit.dispatch.lookup import Overloads, resolve
from opkit.dispatch.operator import Operator
from opkit.graph.compiler.simplify import remove_dead_pure
from opkit.graph.compiler.specialize import fake_results
from opkit.graph.dialects.aten import has_known_kernels
from opkit.graph.ir.fake_tensor import FakeTensor
from opkit.graph.ir.graph import Graph, numbered_names
from opkit.graph.ir.nodes import (
    ATEN,
    CONSTANT,
    Node,
    Value,
    constant_of,
    is_a,
    is_described,
    short_name,
    substituted,
)
from opkit.graph.ir.rewriter import Rewriter, has_default
from opkit.graph.ir.shapes import TensorShape


class Matcher:
    """Questions about a graph's nodes. Operators are named as in "mm" or "add.Tensor"."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.users: dict[Value, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for value in dict.fromkeys(node.inputs):
                self.users[value].append(node)

    def calls(self, *names: str) -> list[Node]:
        """The nodes that call one of these operators, in order."""
        return [node for node in self.graph.nodes if is_call(node, *names)]

    def only_user(self, value: Value, *names: str) -> Node | None:
        """The one node that reads the value, if there is just one and it calls one of these."""
        users = self.users[value]
        return users[0] if len(users) == 1 and is_call(users[0], *names) else None

    def is_constant(self, item: object) -> bool:
        """Whether it is a value whose elements no run can change."""
        node = item.node if isinstance(item, Value) else None
        return node is not None and is_a(node, CONSTANT) and not has_default(node, self.graph)

    def number(self, item: object) -> float | None:
        """The number that an argument is, or that a constant of one element holds."""
        if isinstance(item, Value) and self.is_constant(item):
            constant = item.node.attributes["value"]
            return constant.tensor.item() if set(constant.shape.dims) <= {1} else None
        return item if isinstance(item, int | float) else None


def is_call(node: Node, *names: str) -> bool:
    """Whether it calls opkit's own kernel of one of these operators, and its shapes are known."""
    if node.dialect != ATEN or not isinstance(node.op, Operator):
        return False
    is_named = node.op.name.removeprefix("aten::") in names
    values = (*node.inputs, *node.outputs)
    return is_named and has_known_kernels(node.op) and all(map(is_described, values))


def made_by(item: object, *names: str) -> Node | None:
    """The node that makes a value, if it calls one of these operators."""
    return item.node if isinstance(item, Value) and is_call(item.node, *names) else None


def arguments(node: Node) -> dict[str, Any]:
    """A call's arguments by their names in the schema, with the defaults."""
    schema = node.op.schema.arguments
    given = dict(zip((each.name for each in schema), node.arguments, strict=False))
    return {each.name: each.default for each in schema} | given | node.attributes


def other_operand(node: Node, value: Value) -> object:
    """What a product or a plain sum joins with the value. None for a sum with an `alpha`."""
    first, second = node.arguments[:2]
    return None if arguments(node).get("alpha", 1) != 1 else second if first is value else first


def described(value: Value) -> TensorDescriptor:
    """The dtype and lengths of a value that `is_described`, with contiguous strides."""
    assert value.shape is not None and value.shape.dims is not None
    lens: Any = value.shape.dims
    return TensorDescriptor(value.shape.dtype, lens)


def are_equal(a: Shape, b: Shape) -> bool:
    """Whether two lists of lengths, or of strides, are equal at every size."""
    return len(a) == len(b) and all(known(m == n) for m, n in zip(a, b, strict=True))


def is_like(a: Value, b: Value) -> bool:
    """Whether two values have one dtype, and one shape at every size."""
    first, second = described(a), described(b)
    return first.dtype == second.dtype and are_equal(first.lens, second.lens)


class Builder:
    """Adds the nodes of one replacement. It takes values of the old graph and of the new alike."""

    def __init__(self, rewriter: Rewriter, name: str) -> None:
        self._rewriter, self._name = rewriter, name

    def call(self, op: Operator | Overloads, *args: object, **kwargs: object) -> Value:
        """The first result of an operator that has a definition, so not of a composite."""
        rewriter = self._rewriter
        args, kwargs = substituted((args, kwargs), Value, lambda v: rewriter.new.get(v, v))
        fakes = substituted((args, kwargs), Value, lambda v: FakeTensor.on_cpu(described(v)))
        op = resolve(op, *fakes)[0]
        results = fake_results(op, *fakes)
        outputs = list(map(rewriter.unused, numbered_names(short_name(op), len(results))))
        node = rewriter.graph.add(
            ATEN, op, args, attributes=kwargs, outputs=outputs, name=self._name
        )
        for value, result in zip(node.outputs, results, strict=True):
            value.shape = TensorShape(result.shape, result.dtype)
        return node.outputs[0]

    def constant(self, tensor: Tensor) -> Value:
        graph = self._rewriter.graph
        (value,) = graph.constant(constant_of(tensor), self._rewriter.unused("constant")).outputs
        value.shape = TensorShape(tensor.shape, tensor.dtype)
        return value


Replacement: TypeAlias = Callable[[Builder], Value | Sequence[Value]]


def replaced(graph: Graph, replacements: Mapping[Node, Replacement]) -> Graph:
    """The graph with what each function builds in place of its node, less what is then unused.

    The node is the last of its pattern. Its results keep their names, and must keep their strides:
    a later `view` counts on them.
    """
    if not replacements:
        return graph
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        if node not in replacements:
            rewriter.copy(node)
            continue
        start = len(rewriter.graph.nodes)
        built = replacements[node](Builder(rewriter, node.name))
        rewriter.take_names(node, start, [built] if isinstance(built, Value) else built)
    return remove_dead_pure(rewriter.graph)
