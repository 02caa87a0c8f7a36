"""How an `out` tensor may be resized. The rule belongs to that tensor, as in ExecuTorch."""

from opkit.core.conditions import known, require, require_equal
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import identity
from opkit.core.errors import InvalidValueError, ShapeError
from opkit.core.layouts import LAYOUTS, dense_strides
from opkit.core.tensor import Bound, Tensor

DYNAMISMS = ("static", "bound", "unbound")


def set_dynamism(tensor: Tensor, dynamism: str) -> Tensor:
    """Fix the rule for a new tensor."""
    if not isinstance(dynamism, str) or dynamism not in DYNAMISMS:
        raise InvalidValueError(f"dynamism must be one of {DYNAMISMS}, found {dynamism!r}.")
    tensor.dynamism = dynamism
    if dynamism == "bound":
        first = tensor.descriptor
        order = LAYOUTS[first.layout].order if first.layout else first.dim_order
        tensor.bound = Bound(first.numel, order)
    return tensor


def has_shape(tensor: Tensor, wanted: TensorDescriptor) -> bool:
    """Whether the tensor already has the lengths of `wanted`."""
    if wanted.is_symbolic or tensor.descriptor.is_symbolic:
        return list(map(identity, tensor.shape)) == list(map(identity, wanted.lens))
    return tensor.descriptor.lens == wanted.lens


def require_same_shape(tensor: Tensor, wanted: TensorDescriptor) -> bool:
    """For a tensor that is never resized: False if it cannot have the lengths of `wanted`.

    Symbolic lengths that agree at some sizes are required to.
    """
    if has_shape(tensor, wanted):
        return True
    pairs = list(zip(tensor.shape, wanted.lens, strict=False))
    if tensor.ndim != len(wanted.lens) or any(known(a != b) for a, b in pairs):
        return False
    for axis, (a, b) in enumerate(pairs):
        require_equal(a, b, f"on axis {axis}, the lengths of the tensor written and the result")
    return True


def resized(tensor: Tensor, wanted: TensorDescriptor, name: str) -> TensorDescriptor:
    """The descriptor that lets `tensor` hold a result like `wanted`. It changes nothing yet."""
    if has_shape(tensor, wanted):
        return tensor.descriptor
    if tensor.dynamism == "unbound":
        return TensorDescriptor(tensor.dtype, wanted.lens, strides=wanted.strides)
    if tensor.bound is None:
        if require_same_shape(tensor, wanted):
            return tensor.descriptor
        why = "it is static, as all views and borrowed memory are, so it is never resized"
    elif len(wanted.lens) != tensor.ndim:
        why = f"it is bound, so it keeps its rank of {tensor.ndim}"
    elif known(wanted.numel > tensor.bound.numel):
        why = f"it is bound to {tensor.bound.numel} elements, and the result has {wanted.numel}"
    else:
        require(wanted.numel <= tensor.bound.numel, f"'{name}' is bound to too few elements.")
        strides = dense_strides(wanted.lens, tensor.bound.dim_order)
        return TensorDescriptor(tensor.dtype, wanted.lens, strides=strides)
    raise ShapeError(
        f"'{name}' must have shape {wanted.lens}, found {tensor.shape}:\n{why}.\n"
        "Pass a tensor of that shape, or an unbound one from ok.empty."
    )
