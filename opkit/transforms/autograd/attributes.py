"""What autograd adds to a tensor. `opkit.variants` attaches these."""

import copy
import warnings

from opkit.core.dtypes import FLOATS
from opkit.core.dynamism import has_shape
from opkit.core.errors import ArgumentError, DTypeError, InvalidValueError
from opkit.core.keys import KeySet
from opkit.core.tensor import Tensor
from opkit.dispatch.local import local
from opkit.dispatch.tracing import summary
from opkit.transforms.autograd.grad_mode import recording
from opkit.transforms.autograd.nodes import (
    AccumulateGrad,
    AutogradError,
    Node,
    autograd_meta,
    edge_to,
)
from opkit.transforms.autograd.views import gradient_edge

_AUTOGRAD = KeySet.of("Autograd")


def requires_grad(self: Tensor) -> bool:
    """Whether operators record a gradient for this tensor."""
    return gradient_edge(self) is not None


def requires_grad_(self: Tensor, requires_grad: bool = True) -> Tensor:
    """Make this a leaf whose gradient is wanted, or no longer wanted. It returns the tensor."""
    if not isinstance(requires_grad, bool):
        raise ArgumentError(f"requires_grad must be a bool, found {type(requires_grad).__name__}.")
    if (node := grad_fn(self)) is not None:
        if not requires_grad:
            raise AutogradError(
                f"only a leaf can stop requiring a gradient, but this tensor comes from {node}.\n"
                "Use .detach()."
            )
    elif requires_grad and self.dtype not in FLOATS:
        raise DTypeError(
            f"only floating tensors can require a gradient, found {self.dtype}.\n"
            "Convert it with .to('float32')."
        )
    elif requires_grad != (gradient_edge(self) is not None):
        history, leaf = autograd_meta(self), _accumulator(self)
        leaf.is_open = requires_grad
        history.edge = edge_to(leaf, 0, self) if requires_grad else None
        history.base, history.follows_base = None, False  # a leaf has no history but its own
    return self


def set_requires_grad(self: Tensor, value: bool) -> None:
    requires_grad_(self, value)


def grad_fn(self: Tensor) -> Node | None:
    """The node that made this tensor; None for a leaf."""
    edge = gradient_edge(self)
    return None if edge is None or edge.node is self.autograd.accumulator else edge.node


def is_leaf(self: Tensor) -> bool:
    """Whether no recorded call made this tensor. Only leaves get a `.grad`."""
    return grad_fn(self) is None


def get_grad(self: Tensor) -> Tensor | None:
    """The sum of the gradients that `backward` has found for this leaf, or None."""
    leaf = self.autograd and self.autograd.accumulator
    found: Tensor | None = leaf and leaf.grad
    if found is None and not is_leaf(self):
        warnings.warn(
            f"this tensor comes from {grad_fn(self)}, and only leaves get a .grad. "
            "Use ok.grad(output, tensor) for its gradient.",
            stacklevel=2,
        )
    return found


def set_grad(self: Tensor, grad: Tensor | None) -> None:
    if not isinstance(grad, Tensor | None):
        raise ArgumentError(f".grad must be a Tensor or None, found {type(grad).__name__}.")
    if grad is self:
        raise InvalidValueError("a tensor cannot be its own .grad; assign a .clone() of it.")
    if grad is not None and not (
        has_shape(grad, self.descriptor) and (grad.dtype, grad.device) == (self.dtype, self.device)
    ):
        raise InvalidValueError(f".grad must be {summary(self)}, found {summary(grad)}.")
    _accumulator(self).grad = grad


def shallow_copy(self: Tensor) -> Tensor:
    """A new leaf that shares the storage and has no `.grad` yet, as in PyTorch."""
    twin = Tensor(self.descriptor, self.storage, self.offset, self.dynamism)
    twin.bound = self.bound
    return requires_grad_(twin, requires_grad(self))


def deep_copy(self: Tensor, memo: dict[int, object]) -> Tensor:
    """A leaf with its own copy of the storage and of `.grad`."""
    if (node := grad_fn(self)) is not None:
        raise AutogradError(
            f"only leaves can be deep-copied, but this tensor comes from {node}.\n"
            "Use .clone() to stay in the graph, or .detach().clone() to leave it."
        )
    memo[id(self)] = twin = shallow_copy(self)
    twin.storage = copy.deepcopy(self.storage, memo)
    if (grad := get_grad(self)) is not None:
        _accumulator(twin).grad = copy.deepcopy(grad, memo)
    return twin


def _accumulator(tensor: Tensor) -> AccumulateGrad:
    history = autograd_meta(tensor)
    history.accumulator = history.accumulator or AccumulateGrad()
    return history.accumulator


def check_exportable(tensor: Tensor) -> None:
    """Refuse to hand a tensor to NumPy, where its gradient would be lost without notice.

    Kernels below autograd may take the array, since their operator is recorded as a whole.
    """
    if recording.enabled and local.state.allowed & _AUTOGRAD and gradient_edge(tensor):
        raise AutogradError(
            "this tensor requires a gradient, which cannot flow through a NumPy array.\n"
            "Use .detach().numpy() for the values. If this is a catch-all kernel, write it over "
            "operators, or give it a formula with ok.register_gradient."
        )


def repr_facts(tensor: Tensor) -> list[str]:
    """What a tensor's repr says of its gradient."""
    if (node := grad_fn(tensor)) is not None:
        return [f"grad_fn={node}"]
    return ["requires_grad=True"] if requires_grad(tensor) else []
