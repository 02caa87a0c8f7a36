"""The table from ONNX operators to the Python functions that compute them.

opkit's own functions enter it through `@operator`, in `ops/`. Users add theirs with
`register_onnx`. Both are looked up each time that a node is used, and not when it is imported.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

from opkit.core.creation import empty
from opkit.core.dtypes import DType
from opkit.core.errors import ArgumentError, InvalidValueError, UnsupportedError
from opkit.core.tensor import Tensor
from opkit.dispatch.annotations import signature_of
from opkit.dispatch.definition import Tag
from opkit.dispatch.library import Library, Registration, attach
from opkit.graph.ir.graph import Graph, subgraphs_of
from opkit.graph.ir.nodes import Constant, Node, substituted
from opkit.graph.ir.sequences import TensorSequence
from opkit.graph.ir.shapes import TensorShape
from opkit.kernels.typed import aten

# A shape stands for a result of unknown rank, on "meta".
Output: TypeAlias = Tensor | TensorSequence | TensorShape
OpFunction: TypeAlias = Callable[..., Tensor | Sequence[Output]]
Function = TypeVar("Function", bound=OpFunction)

NEWEST_OPSET = 29  # the newest that the functions have been tested against
FUNCTIONS: dict[str, dict[int, OpFunction]] = {}  # by name, then by the first opset that it serves
TAGS: dict[str, frozenset[Tag]] = {}  # by name


class OnnxOp(NamedTuple):
    """One of ONNX's operators. Its meaning depends on the model's opset as well as on its name."""

    name: str
    opset: int


class CustomOp(NamedTuple):
    """An operator for which ONNX has no schema, such as a vendor's. Its name holds its domain."""

    name: str
    opset: int
    omitted: tuple[int, ...] = ()  # the positions of the outputs that the node leaves out
    narrow: tuple[DType | None, ...] = ()  # each input's type, if any is int4 or the like


class LocalFunction:
    """One call of a model's function. No two are equal, since a body may draw random numbers."""

    def __init__(self, name: str, body: Graph) -> None:
        self.name = name
        self.body = body

    def __repr__(self) -> str:
        return self.name


def bodies_of(node: Node) -> list[Graph]:
    """The node's subgraphs, or the body of the function that it calls."""
    return subgraphs_of(node) + ([node.op.body] if isinstance(node.op, LocalFunction) else [])


def operator(name: str, since: int = 1, tags: Iterable[Tag] = ()) -> Callable[[Function], Function]:
    """Decorate the function that computes the operator `name` from opset `since` on.

    It returns all the outputs that it can give, and a node takes as many as it has.
    """

    def register(function: Function) -> Function:
        FUNCTIONS.setdefault(name, {})[since] = function
        TAGS[name] = TAGS.get(name, frozenset()).union(tags)
        return function

    return register


def is_vendors(op: object) -> bool:
    """Whether it is an operator of another domain than ONNX's, for which opkit has a function."""
    return isinstance(op, CustomOp) and "." in op.name and op.name in FUNCTIONS


@dataclass(frozen=True, eq=False)
class Registered:
    """A user's function. It has no schema, so its signature and results are checked instead."""

    name: str
    since: int
    function: Callable[..., object]
    signature: inspect.Signature | None

    def call(
        self,
        node: Node,
        inputs: Sequence[Tensor | None],
        attributes: Mapping[str, object],
        device: str,
    ) -> list[Tensor]:
        """One tensor for each of the node's outputs."""
        subject, count = f"the function registered for {self.name}", len(node.outputs)
        options = substituted(
            attributes, Constant, lambda each: aten._to_copy(each.tensor, device=device)
        )
        if self.signature is not None:
            extras = {"outputs": count, "device": device}
            options |= {k: v for k, v in extras.items() if k in self.signature.parameters}
            try:
                self.signature.bind(*inputs, **options)
            except TypeError as error:
                raise UnsupportedError(f"{subject} cannot take this node: {error}.") from None
        found = self.function(*inputs, **options)
        results = (list(found) if isinstance(found, list | tuple) else [found])[:count]
        if len(results) < count:
            raise UnsupportedError(f"{subject} gives {len(results)} of its {count} outputs.")
        omitted = node.op.omitted if isinstance(node.op, CustomOp) else ()
        tensors = []
        for place, result in enumerate(results):
            if isinstance(result, Tensor):
                tensors.append(result)
            elif result is None and place in omitted:
                tensors.append(empty((0,), device=device))
            else:
                raise ArgumentError(
                    f"{subject} must return tensors, found {type(result).__name__}."
                )
        return tensors


_registered: dict[str, list[Registered]] = {}  # oldest first


def register_onnx(
    library: Library, name: str, function: Callable[..., object], *, since: int = 1
) -> Registration:
    """Give the ONNX operator `name`, such as "acme.Refine", a meaning while `library` is open.

    `function` is written over operators, so it infers on meta tensors and runs on real ones. It
    gets the node's inputs in order, None where one is left out, and its attributes by keyword. It
    serves the versions of the operator's domain from `since` on.
    """
    if not (isinstance(library, Library) and isinstance(name, str) and callable(function)):
        found = ", ".join(type(each).__name__ for each in (library, name, function))
        raise ArgumentError(f"register_onnx takes a Library, a name and a function, found {found}.")
    if not name.rpartition(".")[2] or "::" in name:
        raise InvalidValueError(
            f"an ONNX operator's name is like 'Relu' or, with its domain, 'acme.Refine': {name!r}."
        )
    if type(since) is not int or since < 1:
        raise InvalidValueError(f"'since' is an opset version, 1 or more; found {since!r}.")
    domain, _, bare = name.rpartition(".")
    name = bare if domain in ("", "ai.onnx") else name
    entry = Registered(name, since, function, signature_of(function))

    def add() -> Callable[[], None]:
        _registered.setdefault(name, []).append(entry)
        return lambda: _registered[name].remove(entry)

    return attach(library, f"the ONNX operator {name}", add)


def registered(name: str, opset: int) -> Registered | None:
    """The user's function with the latest `since` that the opset allows. The newest wins a tie."""
    opset = max(opset, 1)  # 0 where the model does not list the domain
    allowed = [each for each in _registered.get(name, [])[::-1] if each.since <= opset]
    return max(allowed, key=lambda each: each.since, default=None)
