"""The backward pass: a loop over the nodes, newest first."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, TypeVar

from opkit.core.conditions import known, require
from opkit.core.dynamism import has_shape
from opkit.core.errors import ArgumentError, InvalidValueError, ShapeError
from opkit.core.locks import new_lock
from opkit.core.tensor import Tensor
from opkit.kernels.patterns.gradients import wide
from opkit.kernels.typed import aten
from opkit.transforms.autograd.grad_mode import GradMode
from opkit.transforms.autograd.nodes import AccumulateGrad, AutogradError, Edge, Node
from opkit.transforms.autograd.views import gradient_edge

Item = TypeVar("Item")

_accumulating = new_lock()  # threads may share parameters


def backward(self: Tensor, gradient: Tensor | None = None, *, retain_graph: bool = False) -> None:
    """Add this tensor's gradient to `.grad` of each leaf. If it fails, nothing has changed."""
    with GradMode(False):
        seed = _seed(self, gradient, "backward: the tensor")
        nodes = reachable([seed[0].node])
        edges = [seed[0], *(edge for node in nodes for edge in node.edges if edge)]
        leaves = {
            edge.node: edge
            for edge in edges
            if isinstance(edge.node, AccumulateGrad) and edge.node.is_open
        }
        found, used = _run(nodes, [seed], leaves)
        with _accumulating:
            # A gradient may be another leaf's .grad, so copy them all before adding to any.
            own = {leaf: _own_copy(found[leaf][0], edge) for leaf, edge in leaves.items()}
            for leaf, new in own.items():
                _accumulate(leaf, new)
    _release(used, retain_graph)


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Tensor | Sequence[Tensor | None] | None = None,
    *,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    allow_unused: bool = False,
) -> tuple[Tensor | None, ...]:
    """The gradient of the summed `outputs` for each of `inputs`. No `.grad` is touched.

    `create_graph` records the backward pass, so that it can be differentiated in turn.
    """
    roots = _listed(outputs, "outputs")
    given = [None] * len(roots) if grad_outputs is None else _listed(grad_outputs, "grad_outputs")
    if len(given) != len(roots):
        raise InvalidValueError(f"grad: {len(roots)} outputs, but {len(given)} 'grad_outputs'.")
    targets = [_edge(x, f"grad: input {i}") for i, x in enumerate(_listed(inputs, "inputs"))]
    with GradMode(create_graph):
        seeds = [_seed(root, given[i], f"grad: output {i}") for i, root in enumerate(roots)]
        nodes = reachable(edge.node for edge, _ in seeds)
        found, used = _run(nodes, seeds, {edge.node for edge in targets})
        grads = [found.get(edge.node, {}).get(edge.output) for edge in targets]
        for place, each in enumerate(grads):
            if each is None and not allow_unused:
                raise AutogradError(
                    f"grad: the outputs do not depend on input {place}.\n"
                    "Pass allow_unused=True to get None for it."
                )
        if not create_graph:
            grads = [None if each is None else aten.detach(each) for each in grads]
    _release(used, create_graph if retain_graph is None else retain_graph)
    return tuple(grads)


class _Sum(NamedTuple):
    """The sum of an edge's gradients. It is kept in float32: in float16, 2048 + 1 is 2048."""

    total: Tensor
    edge: Edge

    def plus(self, new: Tensor) -> "_Sum":
        return _Sum(aten.add(wide(self.total), new), self.edge)

    def rounded(self) -> Tensor:
        return self.total.to(self.edge.descriptor.dtype)


def _run(
    nodes: list[Node], seeds: list[tuple[Edge, Tensor]], targets: Collection[Node]
) -> tuple[dict[Node, dict[int, Tensor]], list[Node]]:
    """Run the nodes that lead to `targets`. Returns the targets' gradients, and those nodes."""
    needed = set(targets)
    for node in reversed(nodes):
        if any(edge and edge.node in needed for edge in node.edges):
            needed.add(node)
    arrived: dict[Node, dict[int, _Sum]] = {}
    found: dict[Node, dict[int, Tensor]] = {}

    def send(edge: Edge, new: Tensor) -> None:
        sums = arrived.setdefault(edge.node, {})
        sums[edge.output] = sums[edge.output].plus(new) if edge.output in sums else _Sum(new, edge)

    for seed in seeds:
        send(*seed)
    used = []
    for node in nodes:  # every user of a node is newer than it, so its gradient is complete
        wanted = [edge is not None and edge.node in needed for edge in node.edges]
        grads = {output: each.rounded() for output, each in arrived.pop(node, {}).items()}
        if node in targets:
            found[node] = grads
        if any(wanted):
            for edge, new in zip(node.edges, node.backward(grads, wanted), strict=True):
                if edge is not None and new is not None and edge.node in needed:
                    send(edge, new)
            used.append(node)
    return found, used


def reachable(roots: Iterable[Node]) -> list[Node]:
    """The roots and every node that they lead to, newest first."""
    seen = set(roots)
    unvisited = list(seen)
    while unvisited:
        for edge in unvisited.pop().edges:
            if edge is not None and edge.node not in seen:
                seen.add(edge.node)
                unvisited.append(edge.node)
    return sorted(seen, key=lambda node: node.sequence_nr, reverse=True)


def validate_gradient(gradient: object, edge: Edge) -> Tensor:
    """A gradient in its tensor's shape, dtype and device. What was broadcast is summed."""
    if not isinstance(gradient, Tensor):
        raise ArgumentError(f"it must be a Tensor or None, found {type(gradient).__name__}.")
    shape, dtype = edge.descriptor.lens, edge.descriptor.dtype
    if gradient.descriptor.is_symbolic or edge.descriptor.is_symbolic or gradient.shape != shape:
        problem = f"it has shape {gradient.shape}, which does not sum to the tensor's {shape}."
        added = gradient.ndim - len(shape)
        require(added >= 0, problem)
        axes = list(range(added))
        for axis, length in enumerate(shape, added):
            if not known(length == 1):
                require(gradient.shape[axis] == length, problem)
            elif not known(gradient.shape[axis] == 1):
                axes.append(axis)
        if axes:
            gradient = aten.reshape(aten.sum(gradient, axes, True), shape)
    if gradient.dtype == dtype and gradient.device == edge.device:
        return gradient
    return aten._to_copy(gradient, dtype=dtype, device=edge.device)


def _own_copy(gradient: Tensor, edge: Edge) -> Tensor:
    """A copy with the leaf's axis order. `.grad` is added to in place, so it shares no memory."""
    if edge.descriptor.is_contiguous or edge.descriptor.overlaps_itself:
        return aten.clone(gradient, memory_format="contiguous")
    order = edge.descriptor.dim_order
    packed = aten.clone(aten.permute(gradient, order), memory_format="contiguous")
    return aten.detach(aten.permute(packed, [order.index(axis) for axis in range(len(order))]))


def _accumulate(leaf: AccumulateGrad, new: Tensor) -> None:
    old = leaf.grad
    if old is None:
        leaf.grad = new
    elif old.storage.writable and not old.descriptor.overlaps_itself:
        aten.add_(old, new)
    else:
        leaf.grad = aten.add_(new, old)


def _release(nodes: list[Node], retain_graph: bool) -> None:
    for node in () if retain_graph else nodes:
        node.release()


def _seed(output: Tensor, gradient: Tensor | None, subject: str) -> tuple[Edge, Tensor]:
    edge = _edge(output, subject)
    if gradient is None:
        if not known(output.descriptor.numel == 1):
            raise AutogradError(
                f"{subject} has shape {output.shape}, but only a single element has an implied "
                "gradient.\nReduce it with .sum() first, or pass a gradient of that shape."
            )
        return edge, aten.ones(output.shape, dtype=output.dtype, device=output.device)
    if not isinstance(gradient, Tensor):
        raise ArgumentError(
            f"{subject} needs a Tensor as gradient, found {type(gradient).__name__}."
        )
    if not has_shape(gradient, output.descriptor):
        raise ShapeError(f"{subject} has shape {output.shape}, but its gradient {gradient.shape}.")
    return edge, validate_gradient(gradient, edge)


def _edge(tensor: object, subject: str) -> Edge:
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"{subject} must be a Tensor, found {type(tensor).__name__}.")
    edge = gradient_edge(tensor)
    if edge is None:
        raise AutogradError(
            f"{subject} does not require a gradient.\n"
            "Call .requires_grad_() on the inputs first, and compute outside no_grad."
        )
    return edge


def _listed(value: Tensor | Sequence[Item], name: str) -> list[Tensor | Item]:
    if isinstance(value, Tensor):
        return [value]
    if not isinstance(value, list | tuple):
        found = type(value).__name__
        raise ArgumentError(f"grad: '{name}' must be a Tensor or a list of them, found {found}.")
    return list(value)
