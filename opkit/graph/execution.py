"""`graph.run`: check the inputs, then make each node an ordinary call through the dispatcher."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, cast

import numpy as np

from opkit.core.conditions import known
from opkit.core.creation import from_dlpack, from_numpy, tensor
from opkit.core.devices import META, as_device
from opkit.core.dims import Dim, SymDim, evaluated, symbol
from opkit.core.dtypes import Array, DType
from opkit.core.errors import (
    ArgumentError,
    DTypeError,
    InvalidValueError,
    OpkitError,
    ShapeError,
    UnsupportedError,
    did_you_mean,
)
from opkit.core.tensor import Tensor, untracked
from opkit.dispatch.local import ThreadState, local
from opkit.dispatch.tracing import TRACED
from opkit.graph.inference.data_propagation import data_propagation
from opkit.graph.inference.sizes import holds_at
from opkit.graph.ir.dialect import dialect_of, function_of
from opkit.graph.ir.graph import Fixed, Graph, Guard, check_graph, running_order
from opkit.graph.ir.interpreter import Executor
from opkit.graph.ir.nodes import CANONICAL, CONSTANT, PULL, Node, blame, is_a
from opkit.graph.ir.sequences import SequenceShape, TensorSequence
from opkit.graph.ir.shapes import TensorShape
from opkit.transforms.autograd.grad_mode import recording

_PLAIN = ThreadState()


def run(graph: Graph, inputs: Mapping[str, Any], device: str = "cpu") -> list[Tensor]:
    """The outputs, in order, for arrays or tensors given by the inputs' names.

    No output shares memory with an input, a constant or another output. An ONNX sequence is a list,
    as an input and as an output.
    """
    check_graph(graph)
    as_device(device)
    check_runnable(graph)
    executor = Executor(checked_inputs(graph, inputs), device)
    with data_propagation() if device == META.name else nullcontext():
        return keep_state(graph, executor.outputs(graph))


def keep_state(graph: Graph, results: list[Tensor]) -> list[Tensor]:
    """Store the next state, which ends a run's results, and return the outputs."""
    count = len(graph.pushes)
    for name, result in zip(graph._state_pushes.values(), results[count:], strict=True):
        if result.storage.device is not META:
            graph.state[name] = untracked(result)
    return [each.copies() if isinstance(each, TensorSequence) else each for each in results[:count]]


def check_runnable(graph: Graph) -> None:
    """Refuse a malformed node or a missing operator before any node runs."""
    check_graph(graph)
    nodes = [node for node in running_order(graph) if not is_a(node, PULL, CONSTANT)]
    for place, node in enumerate(nodes):
        try:
            with blame(node):
                function_of(node)
        except UnsupportedError as error:
            error.args = ("\n".join([str(error), *_others_unsupported(nodes[place:])]),)
            raise


def _others_unsupported(nodes: Sequence[Node]) -> list[str]:
    """Each further reason why a node after the first cannot run, with a node that has it."""
    first: dict[str, Node] = {}
    for node in nodes:
        with suppress(OpkitError):  # a malformed node has its turn once the operators are there
            if why := dialect_of(node).why_unsupported(node):
                first.setdefault(why, node)
    return [f"{node.label}: {why}" for why, node in first.items() if node is not nodes[0]]


def checked_inputs(graph: Graph, inputs: Mapping[str, Any]) -> dict[Node, Tensor]:
    """A tensor for each pull node, in order, then for the state, then for overridden constants."""
    signature, wanted = graph._signature, {pull: pull.attributes["shape"] for pull in graph.pulls}
    names = [pull.name for pull in wanted]
    if not isinstance(inputs, Mapping):
        raise ArgumentError(f"'inputs' must be a dict for {names}, found {type(inputs).__name__}.")
    are_all_pulls = inputs.keys() <= set(names)
    for name in () if are_all_pulls else (name for name in inputs if name not in names):
        if name in signature.defaults:
            wanted[graph[name].node] = signature.defaults[name]
        elif name in signature.fixed:
            _check_fixed(name, inputs[name], signature.fixed[name])
        else:
            _check_representable(graph, name)
            hint = did_you_mean(name, [*names, *signature.defaults])
            raise ArgumentError(f"the graph has no input {name!r}; it takes {names}.{hint}")
    if missing := [name for name in names if name not in inputs]:
        raise ArgumentError(f"input {missing[0]!r} is missing; the graph takes {names}.")
    given = {}
    sizes: dict[str, tuple[Dim, str]] = {}
    for node, declared in wanted.items():
        try:
            if isinstance(declared, SequenceShape):
                given[node] = _as_sequence(inputs[node.name], declared)
                continue
            data = inputs[node.name]
            if node.name in signature.narrow:
                data = _in_bytes(data, signature.narrow[node.name], declared)
            given[node] = as_tensor(data, declared)
            _check_shape(given[node], declared, node.name, sizes)
            if node.name in signature.strides:
                _check_strides(given[node], signature.strides[node.name])
        except OpkitError as error:
            raise error.within(f"input {node.name!r}") from None
    by_name = {node.name: found for node, found in given.items()}
    for guard in signature.guards:
        _check_guard(guard, by_name)
    return given | checked_state(graph)


def checked_state(graph: Graph) -> dict[Node, Tensor]:
    """The user may have replaced it since the last run."""
    names = [*graph._state_pulls.values()]
    if graph.state.keys() != set(names):
        raise ArgumentError(f"'state' must hold {names}, found {[*graph.state]}.")
    found = {}
    for pull, name in graph._state_pulls.items():
        try:
            found[pull] = as_tensor(graph.state[name], pull.attributes["shape"])
            _check_shape(found[pull], pull.attributes["shape"], name, {})
        except OpkitError as error:
            raise error.within(f"state {name!r}") from None
    return found


def _check_representable(graph: Graph, name: str) -> None:
    """An ONNX input that is no tensor was imported as a node that cannot run. Raise its error."""
    node = graph[name].node if name in graph.values else None
    if node is not None and isinstance(node.op, str) and node.dialect != CANONICAL:
        try:
            function_of(node)
        except OpkitError as error:
            raise node.blame(error) from None


def _check_fixed(name: str, given: Any, fixed: Fixed) -> None:
    is_array = isinstance(given, Tensor | np.ndarray | np.generic) and given.shape == ()
    value = given.item() if is_array else given
    if type(value) is not type(fixed.value) or repr(value) != repr(fixed.value):
        raise ArgumentError(f"input {name!r} cannot be changed: {fixed.why}")


def as_tensor(data: Any, declared: TensorShape) -> Tensor:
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


def _as_sequence(data: object, declared: SequenceShape) -> Tensor:
    if not isinstance(data, list | tuple):
        raise ArgumentError(f"a sequence must be a list of tensors, found {type(data).__name__}.")
    wanted, items = TensorShape(declared.common, declared.dtype), list[Tensor]()
    for place, each in enumerate(data):
        try:
            item = as_tensor(each, wanted)
            _check_shape(item, wanted, "", {})
        except OpkitError as error:
            raise error.within(f"tensor {place}") from None
        items.append(item.to(device=items[0].device) if items else item)
    return cast(Tensor, TensorSequence.of(items, cast(DType, declared.dtype)))


def _in_bytes(data: object, narrow: DType, declared: TensorShape) -> Array | Tensor:
    if isinstance(data, Tensor) and data.is_meta:
        return data
    if not isinstance(data, np.ndarray | np.generic) or data.dtype != narrow:
        raise DTypeError(f"it must be a NumPy array of ml_dtypes.{narrow}.")
    return np.asarray(data).astype(declared.dtype)


def _check_shape(
    found: Tensor, declared: TensorShape, name: str, sizes: dict[str, tuple[Dim, str]]
) -> None:
    """`sizes` holds the length that each symbol has taken so far, and in which input."""
    if declared.dims is None:
        return

    def problem() -> str:  # made only on failure, as every call of a compiled graph is here
        return f"it must be {declared}, found shape {found.shape}"

    if found.ndim != len(declared.dims):
        raise ShapeError(f"{problem()}.")
    for dim, length in zip(declared.dims, found.shape, strict=True):
        if isinstance(dim, SymDim):
            root, factor, offset = linear_parts(dim)
            if known(length < offset) or known((length - offset) % factor != 0):
                raise ShapeError(f"{problem()}: {dim} cannot be {length}.")
            size, where = sizes.setdefault(root, ((length - offset) // factor, name))
            if factor * size + offset != length:
                raise ShapeError(f"{problem()}: {root} is {size} in {where!r}.")
        elif dim is not None and dim != length:
            raise ShapeError(f"{problem()}.")


def linear_parts(dim: SymDim) -> tuple[str, int, int]:
    """The parts of a length `factor*name + offset`. Any other expression is taken as one name."""
    if dim.name is None and len(dim.symbols) == 1:
        (name,) = dim.symbols
        with suppress(ZeroDivisionError):
            offset = evaluated(dim, {name: 0})
            factor = evaluated(dim, {name: 1}) - offset
            if factor > 0 and known(dim == factor * symbol(name) + offset):
                return name, factor, offset
    return dim.name or str(dim), 1, 0


def _check_strides(found: Tensor, strides: tuple[int, ...]) -> None:
    axes = zip(found.shape, found.strides, strides, strict=True)
    if any(length > 1 and stride != wanted for length, stride, wanted in axes):
        raise ShapeError(
            f"the graph depends on its strides, which must be {strides}; found {found.strides}."
        )


def _check_guard(guard: Guard, inputs: Mapping[str, Tensor]) -> None:
    sizes: dict[str, Any] = {}
    for name, source in guard.sources.items():
        given, axis = inputs[source.input], source.axis
        if axis is None and given.storage.device is META:
            return  # the run that brings the number checks it
        sizes[name] = given.item() if axis is None else source.size(given.shape[axis])
    if holds_at(guard.holds, sizes) is False:
        found = " and ".join(f"{name} is {size}" for name, size in sizes.items())
        raise ShapeError(
            f"input {guard.input!r}: the program was exported for {guard.holds}, but {found}.\n"
            "Export the model again, with an example of this size."
        )


def needs_dispatcher(tensors: Sequence[Tensor]) -> bool:
    """Whether autograd, autocast or a mode wants to see each call."""
    state = local.state
    if state.included & ~TRACED != _PLAIN.included or state.allowed & ~_PLAIN.allowed:
        return True
    if not recording.enabled:
        return False
    return any(
        needs_dispatcher(t.items or ())
        if isinstance(t, TensorSequence)
        else t.autograd is not None and t.requires_grad
        for t in tensors
    )


@contextmanager
def default_dispatch_state() -> Iterator[None]:
    """Hide the calls in the block from the caller's traces, modes and autocast."""
    outer, local.state = local.state, ThreadState()
    try:
        yield
    finally:
        local.state = outer
