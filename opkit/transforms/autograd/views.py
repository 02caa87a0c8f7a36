"""Keeping histories right when tensors share memory and one of them is written.

A write through a view becomes part of the base's history. Every view of that base then has a stale
edge, and gets a new one from the base when it is next used.
"""

from opkit.core.tensor import Tensor
from opkit.transforms.autograd.nodes import AutogradError, Edge, History, edge_to, history_of
from opkit.transforms.autograd.strided import AsStridedBackward, CopySlices


def edge_of(tensor: Tensor) -> Edge | None:
    """Where the tensor's gradient goes, or None if it requires none."""
    history: History | None = tensor.autograd
    if history is None:
        return None
    if history.follows_base and (base := history.base) is not None:
        latest = base.autograd and base.autograd.edge
        if latest is not history.base_edge:
            history.edge = latest and edge_to(AsStridedBackward([latest], base, tensor), 0, tensor)
            history.base_edge = latest
    elif history.edge is not None and history.edge.descriptor is not tensor.descriptor:
        history.edge = history.edge._replace(descriptor=tensor.descriptor)  # resized as an `out`
    return history.edge


def owner_of(tensor: Tensor) -> Tensor:
    """The base of a view, or else the tensor itself."""
    base: Tensor | None = tensor.autograd and tensor.autograd.base
    return tensor if base is None else base


def check_writable(tensor: Tensor, place: str) -> None:
    """Refuse a write that the graph has no way to record. `place` names operator and argument."""
    owner = owner_of(tensor)
    edge = edge_of(owner)
    if edge is not None and edge.node is owner.autograd.accumulator:
        what = "a leaf" if owner is tensor else "a view of a leaf"
        raise AutogradError(
            f"{place} is {what} that requires a gradient, so it cannot be changed in place.\n"
            "To update a parameter, use `with ok.no_grad():`. Otherwise change a .clone() of it."
        )
    if owner is not tensor and (not tensor.autograd.follows_base or (edge and not edge_of(tensor))):
        raise AutogradError(
            f"{place} is a view that was made while gradients were off, and is now changed in "
            "place while they are on.\nMake the view and change it both inside no_grad, or both "
            "outside."
        )


def record_write(tensor: Tensor, edge: Edge) -> None:
    """The tensor now holds the values that `edge` stands for."""
    owner = owner_of(tensor)
    if owner is not tensor:
        edge = edge_to(CopySlices([edge_of(owner), edge], owner, tensor), 0, owner)
    history_of(owner).edge = edge
