"""The backward graph, and what a tensor knows of it.

References run one way: from a tensor to its node, and from a node to older nodes. Nothing in the
graph holds a tensor that has a history, so there are no cycles and memory is freed at once.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from opkit.core.descriptor import TensorDescriptor
from opkit.core.errors import ErrorCode, OpkitError
from opkit.core.tensor import Tensor

_sequence = itertools.count()


class AutogradError(OpkitError, RuntimeError):
    """A gradient cannot be computed, or would be wrong."""

    code = ErrorCode.InvalidState


class Edge(NamedTuple):
    """Where a tensor's gradient goes: one output of a node, and the layout to give it in."""

    node: "Node"
    output: int
    descriptor: TensorDescriptor
    device: str


class Node:
    """One step of the backward pass: a tensor's `grad_fn`. It has an edge for each tensor input."""

    def __init__(self, edges: Sequence[Edge | None] = ()) -> None:
        self.edges = edges
        self.sequence_nr = next(_sequence)  # greater than that of every node that it leads to

    def name(self) -> str:
        """Such as "MulBackward"."""
        return type(self).__name__

    @property
    def next_functions(self) -> tuple[tuple["Node | None", int], ...]:
        """For each tensor input, the node that made it and which of its outputs it is."""
        return tuple((edge.node, edge.output) if edge else (None, 0) for edge in self.edges)

    def backward(self, grads: dict[int, Tensor], wanted: list[bool]) -> Sequence[Tensor | None]:
        """From the gradients of the outputs that have one, the gradient of each wanted edge."""
        raise NotImplementedError

    def release(self) -> None:
        """Drop the tensors that were saved for `backward`."""

    def __repr__(self) -> str:
        return f"<{self.name()}>"


class AccumulateGrad(Node):
    """Where the graph ends. It holds the leaf's `.grad`, so that it need not hold the leaf."""

    grad: Tensor | None = None
    is_open = True  # False once the leaf no longer requires a gradient


class AutogradMeta:
    """What autograd keeps in `Tensor.autograd`. Read `edge` through `views.gradient_edge`."""

    __slots__ = ("accumulator", "base", "base_edge", "edge", "follows_base")

    def __init__(self, edge: Edge | None = None) -> None:
        self.edge = edge  # None: the tensor requires no gradient
        self.accumulator: AccumulateGrad | None = None
        self.base: Tensor | None = None  # of a view: the tensor that owns the memory
        self.base_edge: Edge | None = None  # the base's edge when this one was worked out
        self.follows_base = False  # whether it shares the base's history: not under no_grad

    @property
    def is_idle(self) -> bool:
        """Whether neither the tensor nor its base can require a gradient."""
        return self.edge is None and (self.base is None or self.base.autograd is None)

    def __reduce__(self) -> tuple[object, tuple[object, ...]]:
        """A pickled tensor comes back as a leaf. Stored pickles name `_leaf_history`."""
        form = self.edge and (self.edge.descriptor, self.edge.device)
        return _leaf_history, (form, self.accumulator and self.accumulator.grad)


def _leaf_history(form: tuple[TensorDescriptor, str] | None, grad: Tensor | None) -> AutogradMeta:
    history = AutogradMeta()
    history.accumulator = AccumulateGrad()
    history.accumulator.grad = grad
    history.edge = form and Edge(history.accumulator, 0, *form)
    return history


def autograd_meta(tensor: Tensor) -> AutogradMeta:
    """The tensor's `AutogradMeta`, which is made when it is first needed."""
    if tensor.autograd is None:
        tensor.autograd = AutogradMeta()
    history: AutogradMeta = tensor.autograd
    return history


def edge_to(node: Node, output: int, tensor: Tensor) -> Edge:
    return Edge(node, output, tensor.descriptor, tensor.device)
