"""Nodes, values and constants. An operator has no class of its own: it is data on a node."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

from opkit.core.dims import Shape, SymDim
from opkit.core.errors import ArgumentError, OpkitError
from opkit.core.tensor import Tensor
from opkit.graph.ir.shapes import NUMBER, NoShape, TensorShape

# A dialect is a name for a set of operators. These are built in; any other string is a user's.
CANONICAL, ATEN, ONNX = "canonical", "aten", "onnx"
PULL, PUSH, CONSTANT = "Pull", "Push", "ConstGen"  # loco's names for inputs, outputs and constants
FORWARD = "Forward"  # loco's identity
_CHECKS = ASSERT, ASSERT_EQUAL, ASSERT_SHAPE = "assert", "assert_equal", "assert_shape"


class Value:
    """One output of a node. `shape` is None until a rule gives it one.

    `strides` are those that lowering traced it with. A lowered graph counts on its inputs' strides.
    """

    __slots__ = ("domain", "name", "node", "shape", "strides")

    def __init__(self, node: "Node", name: str) -> None:
        self.node = node
        self.name = name
        self.domain: str | None = None  # follows from the nodes alone, so the graph sets it at once
        self.shape: TensorShape | None = None
        self.strides: Shape | None = None

    def __repr__(self) -> str:
        return f"%{self.name}"


class Node:
    """A call of `op`. Where `arguments` or `attributes` hold values, those are its `inputs`.

    An attribute may be a subgraph. What that reads from outside is passed in as further inputs.
    """

    __slots__ = ("arguments", "attributes", "dialect", "inputs", "name", "op", "outputs", "problem")

    def __init__(
        self,
        name: str,
        dialect: str,
        op: Any,
        arguments: Sequence[Any],
        attributes: Mapping[str, Any],
        output_names: Iterable[str],
    ) -> None:
        self.name = name
        self.dialect = dialect
        self.op = op
        self.arguments = tuple(arguments)
        self.attributes = dict(attributes)
        self.inputs = tuple(_values_in((*self.arguments, *self.attributes.values())))
        self.outputs = tuple([Value(self, output_name) for output_name in output_names])
        self.problem: OpkitError | NoShape | None = None  # why a rule last gave it no shape

    @property
    def op_name(self) -> str:
        """Such as "Conv" or "aten::exp"."""
        return str(getattr(self.op, "name", self.op))

    @property
    def label(self) -> str:
        """How errors refer to it."""
        return f"node {self.name!r} ({self.op_name})"

    def blame(self, error: OpkitError) -> OpkitError:
        """Put the label in front of an error, which then need not name the operator again."""
        error.args = (str(error).removeprefix(f"{self.op_name}: "),)
        return error.within(self.label)

    def __repr__(self) -> str:
        given = [*map(repr, self.arguments), *(f"{k}={v!r}" for k, v in self.attributes.items())]
        return f"{', '.join(map(repr, self.outputs))} = {self.op_name}({', '.join(given)})"


def as_value(item: object) -> Value:
    """A node with one output stands for that value."""
    if isinstance(item, Value):
        return item
    if not isinstance(item, Node):
        raise ArgumentError(f"expected a node or a value of a graph, found {type(item).__name__}.")
    if len(item.outputs) != 1:
        raise ArgumentError(
            f"{item.label} has {len(item.outputs)} outputs; choose one from its .outputs."
        )
    return item.outputs[0]


_OPTIONS = frozenset({int, bool, type(None)})


def substituted(item: Any, kind: Any, replace: Callable[[Any], Any]) -> Any:
    """A copy of nested arguments, with everything of type `kind` replaced. Ints stay."""
    if isinstance(item, kind):
        return replace(item)
    own = type(item)
    if own is list or own is tuple:
        parts = [*item]
        for place, part in enumerate(item):  # most are values or options, which need no recursion
            if type(part) is kind:
                parts[place] = replace(part)
            elif type(part) not in _OPTIONS:
                parts[place] = substituted(part, kind, replace)
        return own(parts)
    if own is dict:
        return {k: substituted(part, kind, replace) for k, part in item.items()} if item else {}
    return item


def _values_in(items: Iterable[Any]) -> list[Value]:
    found: list[Value] = []
    for item in items:
        if isinstance(item, Value):
            found.append(item)
        elif type(item) in (list, tuple, dict):
            found += _values_in(item.values() if type(item) is dict else item)
    return found


def post_order(
    roots: Sequence[Node], is_done: Callable[[Value], bool] = lambda _: False
) -> Iterator[Node]:
    """Each node that feeds a root, once, after its inputs. As in loco, the last root goes first.

    The search stops at values that are done. It keeps its own stack, since Python's would overflow
    on a chain of a thousand nodes.
    """
    seen: set[Node] = set()
    for root in reversed(roots):
        stack = [] if root in seen else [(root, iter(root.inputs))]
        seen.add(root)
        while stack:
            node, inputs = stack[-1]
            waiting = next((v.node for v in inputs if v.node not in seen and not is_done(v)), None)
            if waiting is None:
                stack.pop()
                yield node
            else:
                seen.add(waiting)
                stack.append((waiting, iter(waiting.inputs)))


def short_name(op: object) -> str:
    """The name without namespace and overload, which is the default name of a node's value."""
    return str(getattr(op, "name", op)).rpartition("::")[2].partition(".")[0]


def is_a(node: Node, *kinds: str) -> bool:
    """Whether it is one of these canonical nodes."""
    return node.dialect == CANONICAL and node.op in kinds


def has_symbols(node: Node) -> bool:
    """Whether a length among its arguments is an expression, as it may be while compiling."""
    found: list[SymDim] = []
    substituted((node.arguments, node.attributes), SymDim, found.append)
    return bool(found)


def is_described(value: Value) -> bool:
    """Whether it is a tensor with a known dtype, and a number or an expression for each length."""
    shape = value.shape
    if shape is None or shape.dims is None or shape.dtype is None or value.domain == NUMBER:
        return False
    return all(dim is not None for dim in shape.dims)


def is_check(node: Node) -> bool:
    """Whether it is an assertion, which runs although no output needs it."""
    return node.dialect == ATEN and isinstance(node.op, str) and node.op in _CHECKS


@contextmanager
def blame(node: Node) -> Iterator[None]:
    """Put the node's label in front of any opkit error that the block raises."""
    try:
        yield
    except OpkitError as error:
        raise node.blame(error) from None


class Constant:
    """A constant node's data. The elements load on first use, so inference reads no weights."""

    def __init__(
        self,
        shape: TensorShape,
        load: Callable[[], Tensor],
        check: Callable[[], None] | None = None,
    ) -> None:
        self.shape = shape
        self.check = check  # raises if the elements are mapped from a file that has changed
        self._load = load
        self._tensor: Tensor | None = None

    @property
    def tensor(self) -> Tensor:
        self._tensor = self.read()
        return self._tensor

    def read(self) -> Tensor:
        """The elements, for one who needs them once. If they are loaded now, they are not kept."""
        if self.check is not None:
            self.check()
        return self._load() if self._tensor is None else self._tensor

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle holds the elements, as the file that they come from may not be there later."""
        return constant_of, (self.tensor,)

    def __deepcopy__(self, memo: object) -> Self:
        return self  # it never changes

    def __repr__(self) -> str:
        return repr(self.shape)


def constant_of(tensor: Tensor) -> Constant:
    """It shares the tensor's memory and keeps its strides."""
    return Constant(TensorShape(tensor.shape, tensor.dtype), lambda: tensor)
