"""Running a graph: each node is an ordinary call through the dispatcher."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from opkit.core.creation import from_dlpack, from_numpy, tensor
from opkit.core.devices import META, as_device
from opkit.core.dims import Dim, SymDim
from opkit.core.errors import (
    ArgumentError,
    DTypeError,
    InvalidValueError,
    OpkitError,
    ShapeError,
    UndecidedError,
    did_you_mean,
)
from opkit.core.progress import slow
from opkit.core.storage import Storage
from opkit.core.tensor import Tensor
from opkit.graph.contents import StandIn, shape_of
from opkit.graph.evaluation import evaluate, function_of
from opkit.graph.ir import Graph
from opkit.graph.nodes import CANONICAL, CONSTANT, PULL, Node, Value, post_order
from opkit.graph.rules import check_graph
from opkit.graph.shapes import TensorShape


def run(graph: Graph, inputs: Mapping[str, Any], device: str = "cpu") -> list[Tensor]:
    """The outputs, in order, for arrays or tensors given by the inputs' names.

    No output shares memory with an input, a constant or another output.
    """
    check_graph(graph)
    as_device(device)
    check_runnable(graph)
    return run_nodes(graph, checked_inputs(graph, inputs), device)


def check_runnable(graph: Graph) -> None:
    """Refuse what is missing before time is spent."""
    check_graph(graph)
    for node in post_order(graph.pushes[::-1]):
        with blaming(node):
            _ = _is_source(node) or function_of(node)


def run_nodes(graph: Graph, given: Mapping[Node, Tensor], device: str) -> list[Tensor]:
    """`run`, with a tensor for each pull node and no checks of them."""
    steps = list(post_order(graph.pushes[::-1]))
    uses_left = Counter(value for node in steps for value in node.inputs)
    live: dict[Value, Tensor] = {}
    borrowed = set()
    with slow("running the graph", len(steps)) as advance:
        for node in steps:
            with blaming(node):
                if _is_source(node):
                    source = given[node] if node.op == PULL else node.attributes["value"].tensor
                    borrowed.add(source.storage)
                    results = [_placed(source, device)]
                else:
                    results = evaluate(node, live.__getitem__, device)
                if any(isinstance(result, TensorShape) for result in results):
                    raise UndecidedError("the rank of its result depends on data.")
            live.update(zip(node.outputs, results, strict=True))
            for value in node.inputs:
                uses_left[value] -= 1
                if not uses_left[value]:
                    del live[value]
            advance()
    return unshared([live[push.outputs[0]] for push in graph.pushes], borrowed)


def unshared(results: list[Tensor], borrowed: set[Storage]) -> list[Tensor]:
    """Copy each result whose storage is borrowed, or is that of an earlier result."""
    outputs = []
    for result in results:
        outputs.append(result.clone() if result.storage in borrowed else result)
        borrowed.add(result.storage)
    return outputs


@contextmanager
def blaming(node: Node) -> Iterator[None]:
    """Name the node in any error."""
    try:
        yield
    except OpkitError as error:
        raise node.blame(error) from None


def _is_source(node: Node) -> bool:
    return node.dialect == CANONICAL and node.op in (PULL, CONSTANT)


def _placed(source: Tensor, device: str) -> Any:
    if device == META.name:
        return StandIn(source.shape, source.dtype, shape_of(source).contents)
    return source.to(device=device)


def checked_inputs(graph: Graph, inputs: Mapping[str, Any]) -> dict[Node, Tensor]:
    """A tensor for each pull node, in order, of the dtype and shape that it declares."""
    names = [pull.name for pull in graph.pulls]
    if not isinstance(inputs, Mapping):
        raise ArgumentError(f"'inputs' must be a dict for {names}, found {type(inputs).__name__}.")
    for name in inputs:
        if name not in names:
            if name in graph.values and isinstance((node := graph[name].node).op, str):
                with blaming(node):  # it may be an input of a type that no tensor holds
                    _ = _is_source(node) or function_of(node)
            hint = did_you_mean(name, names)
            raise ArgumentError(f"the graph has no input {name!r}; it takes {names}.{hint}")
    if missing := [name for name in names if name not in inputs]:
        raise ArgumentError(f"input {missing[0]!r} is missing; the graph takes {names}.")
    given = {}
    sizes: dict[str, tuple[Dim, str]] = {}
    for pull in graph.pulls:
        declared = pull.attributes["shape"]
        try:
            given[pull] = _as_tensor(inputs[pull.name], declared)
            _check_shape(given[pull], declared, pull.name, sizes)
        except OpkitError as error:
            raise error.within(f"input {pull.name!r}") from None
    return given


def _as_tensor(data: Any, declared: TensorShape) -> Tensor:
    if isinstance(data, np.ndarray | np.generic):
        try:
            data = from_numpy(np.asarray(data))
        except InvalidValueError:  # memory that cannot be shared can still be copied
            data = tensor(data)
    elif not isinstance(data, Tensor):
        data = from_dlpack(data) if hasattr(data, "__dlpack__") else tensor(data, declared.dtype)
    if declared.dtype is not None and data.dtype != declared.dtype:
        raise DTypeError(f"it must be {declared.dtype}, found {data.dtype}.\nConvert it first.")
    return data  # type: ignore[no-any-return]


def _check_shape(
    found: Tensor, declared: TensorShape, name: str, sizes: dict[str, tuple[Dim, str]]
) -> None:
    """`sizes` holds the length that each symbol has taken so far, and in which input."""
    if declared.dims is None:
        return

    def problem() -> str:  # slow to word, and every call of a compiled graph comes through here
        return f"it must be {declared}, found shape {found.shape}"

    if found.ndim != len(declared.dims):
        raise ShapeError(f"{problem()}.")
    for dim, length in zip(declared.dims, found.shape, strict=True):
        if isinstance(dim, SymDim):
            size, where = sizes.setdefault(str(dim), (length, name))
            if size != length:
                raise ShapeError(f"{problem()}: {dim} is {size} in {where!r}.")
        elif dim != length:
            raise ShapeError(f"{problem()}.")
