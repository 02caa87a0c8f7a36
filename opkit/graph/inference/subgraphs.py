"""Subgraphs, such as the branches of If and cond. Calling one runs it, or on "meta" infers it."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from opkit.core.conditions import fresh_dim, known, require, supposing
from opkit.core.devices import META
from opkit.core.dims import Dim, SymDim, Truth, negated, select
from opkit.core.dtypes import FLOATS, DType
from opkit.core.errors import (
    GraphError,
    IndexingError,
    OpkitError,
    ShapeError,
    UndecidedError,
    ZeroDivisorError,
)
from opkit.core.tensor import Tensor
from opkit.graph.inference.driver import infer_body
from opkit.graph.ir.fake_tensor import (
    FakeTensor,
    Uncountable,
    is_small,
    shape_of,
    truth,
    wants_only_shapes,
)
from opkit.graph.ir.graph import Graph
from opkit.graph.ir.interpreter import Executor
from opkit.graph.ir.nodes import Node
from opkit.graph.ir.sequences import (
    SequenceShape,
    TensorSequence,
    as_fake,
    described,
    either,
    require_same_type,
)
from opkit.graph.ir.shapes import Contents, Element, TensorShape


class Body:
    """A subgraph, with the values that it reads from outside bound already."""

    def __init__(self, graph: Graph, captured: Mapping[str, Tensor], device: str) -> None:
        self.graph = graph
        self.device = device
        self.pulls = [pull for pull in graph.pulls if not _is_captured(pull)]
        self.captured = {pull: captured[pull.name] for pull in graph.pulls if _is_captured(pull)}

    def inferring(self) -> "Body":
        """The same subgraph on "meta", for the shapes of a body that never runs."""
        captured = {pull.name: as_fake(described(tensor)) for pull, tensor in self.captured.items()}
        return Body(self.graph, captured, META.name)

    def __call__(self, *inputs: Tensor, when: Truth | None = True) -> list[Tensor]:
        """Its outputs. `when` tells inference at which sizes it runs; None if data decides.

        Its conditions then bind only at those sizes. An output of unknown rank raises
        UndecidedError, and shapes that cannot fit raise as they would outside.
        """

        if len(inputs) != len(self.pulls):
            raise GraphError(f"its subgraph takes {len(self.pulls)} inputs, not {len(inputs)}.")
        given = dict(zip(self.pulls, inputs, strict=True)) | self.captured
        if self.device != META.name:
            return Executor(given, self.device).outputs(self.graph)
        if not wants_only_shapes(self.device):
            return self._counted(given, when)
        with supposing(when):
            shapes = {pull: described(tensor) for pull, tensor in given.items()}
            unknowns = infer_body(self.graph, shapes)
        found: list[Any] = [push.outputs[0].shape for push in self.graph.pushes]
        if any(shape is None or shape.dims is None or shape.dtype is None for shape in found):
            node, why = unknowns[0]
            raise UndecidedError(f"in its subgraph, node {node!r} is unknown: {why}")
        return list(map(as_fake, found))

    def output_dtypes(self) -> list[DType]:
        """As its model declares them, for a subgraph that has nothing to run on."""
        declared = self.graph._signature.declared
        found = [declared[p.name].dtype for p in self.graph.pushes if p.name in declared]
        if len(dtypes := [each for each in found if each is not None]) < len(self.graph.pushes):
            raise UndecidedError("its subgraph does not run, and declares no dtype for an output.")
        return dtypes

    def _counted(self, given: Mapping[Node, Tensor], when: Truth | None) -> list[Tensor]:
        """Inference would skip the nodes that repeat others, and take both branches of an If."""
        if when is True:
            with suppress(UndecidedError):
                return _OnTheSameTensors(given, self.device).outputs(self.graph)
        raise Uncountable


class _OnTheSameTensors(Executor):
    """It makes no new fakes of its inputs, so that whoever counts can see them being read."""

    def _source(self, node: Node) -> Tensor:
        if node not in self._given:
            return super()._source(node)
        self._borrowed.add(self._given[node].storage)
        return self._given[node]


def _is_captured(pull: Node) -> bool:
    """Import declares what a subgraph reads from outside as an input with this mark."""
    return "captured" in pull.attributes


def with_bodies(
    node: Node, args: Sequence[Any], attributes: dict[str, Any], device: str
) -> tuple[Sequence[Any], dict[str, Any]]:
    """The node's own inputs, and its attributes with a Body for each subgraph."""
    graphs = {key: value for key, value in attributes.items() if isinstance(value, Graph)}
    names = {pull.name for graph in graphs.values() for pull in graph.pulls if _is_captured(pull)}
    own = len(args) - len(names)
    captured = {v.name: tensor for v, tensor in zip(node.arguments[own:], args[own:], strict=True)}
    if captured.keys() != names:
        raise GraphError(f"its subgraphs read {sorted(names)}, which must be its last inputs.")
    return args[:own], attributes | {
        k: Body(graph, captured, device) for k, graph in graphs.items()
    }


def branch(
    cond: Tensor, then_branch: Body, else_branch: Body, *inputs: Tensor
) -> Sequence[Tensor | TensorShape]:
    """The outputs of the branch that `cond` picks. On "meta", what holds for both."""
    when = condition_of(cond, "cond")
    if isinstance(when, bool):
        return then_branch(*inputs) if when else else_branch(*inputs)
    first = try_body(then_branch, *inputs, when=when)
    if isinstance(first, OpkitError):
        return else_branch(*inputs)
    second = try_body(else_branch, *inputs, when=None if when is None else negated(when))
    if isinstance(second, OpkitError):
        return then_branch(*inputs)  # the only one that can run, so its conditions are the model's
    why = "its branches give different lengths, and data decides between them."
    return [_merged(when, a, b, why) for a, b in zip(first, second, strict=True)]


def try_body(body: Body, *inputs: Tensor, when: Truth | None) -> list[Tensor] | OpkitError:
    """The outputs of a subgraph that may not run, or the error if its shapes can never fit.

    After such an error, the model works only at the sizes at which the subgraph does not run.
    """
    try:
        return body(*inputs, when=when)
    except UndecidedError:
        raise
    except (ShapeError, IndexingError, ZeroDivisorError) as error:
        if when is True:
            raise
        if when is not None:
            require(negated(when), str(error))
        return error


def names_of(item: Element) -> frozenset[str]:
    return item.symbols if isinstance(item, SymDim) else frozenset()


def symbols_in(values: Iterable[Tensor | TensorSequence]) -> set[str]:
    """The names in these values' lengths and known elements."""
    items: list[Element] = []
    for shape in map(described, values):
        items += [*(shape.dims or ()), *(shape.contents or ())]
        items += shape.common or () if isinstance(shape, SequenceShape) else ()
    return {name for item in items for name in names_of(item)}


def only_element(tensor: Tensor, name: str) -> Tensor:
    require(tensor.descriptor.numel == 1, f"{name!r} must hold one element, found {tensor.shape}.")
    return tensor


def condition_of(tensor: Tensor, name: str) -> Truth | None:
    """A bool operand, or None if data decides."""
    return truth(tensor, name) if is_small(only_element(tensor, name).shape) else None


def _are_same(a: Element, b: Element) -> bool:
    """Whether two lengths or elements are known to be equal."""
    return a is not None and b is not None and type(a) is type(b) and known(a == b)


def _merged(when: Truth | None, a: Tensor, b: Tensor, why: str) -> Tensor | TensorShape:
    """`a` if `when` holds, else `b`. If data decides, only what they have in common is known."""
    require_same_type(a, b, "an output must have one dtype, found {} and {}.")
    if isinstance(when, bool):
        return a if when else b

    def length(first: Dim, second: Dim) -> Dim:
        if known(first == second):
            return first
        return fresh_dim(why) if when is None else select(when, first, second)

    if isinstance(a, TensorSequence) and isinstance(b, TensorSequence):
        if a.items is not None and b.items is not None and a.length == b.length:
            items = [_merged(when, *pair, why) for pair in zip(a.items, b.items, strict=True)]
            if all(isinstance(item, Tensor) for item in items):
                return TensorSequence.of(items, a.dtype)
        return either(a, b, length(a.length, b.length))
    if a.ndim != b.ndim:
        return TensorShape(None, a.dtype)
    return FakeTensor(tuple(map(length, a.shape, b.shape)), a.dtype, shared_contents(a, b, when))


def shared_contents(a: Tensor, b: Tensor, when: Truth | None = None) -> Contents | None:
    """The elements that are known of a value that is either `a` or `b`."""
    first, second = shape_of(a).contents, shape_of(b).contents
    if first is None or second is None or a.shape != b.shape:
        return None

    def element(one: Element, other: Element) -> Element:
        if _are_same(one, other):
            return one
        if when is None or a.dtype in FLOATS:
            return None
        if isinstance(one, int | SymDim) and isinstance(other, int | SymDim):
            return select(when, one, other)
        return None

    return tuple(map(element, first, second))
