"""Resizing `out` from a kernel that is written by hand. The patterns do it themselves."""

from collections.abc import Sequence

from opkit.core import dynamism
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import META
from opkit.core.dims import Dim
from opkit.core.errors import ArgumentError, ShapeError
from opkit.core.tensor import MOST_AXES, Tensor, set_descriptor


def resize_out(out: Tensor, shape: Sequence[Dim]) -> None:
    """Give `out` this shape if its dynamism allows, or else raise and leave it as it was.

    An `out` that has the shape keeps its strides and values. Otherwise its values mean nothing
    and its memory may move, so call `out.numpy()` afterwards. Only the shape is checked.
    """
    if not isinstance(out, Tensor):
        raise ArgumentError(f"'out' must be a Tensor, found {type(out).__name__}.")
    wanted = TensorDescriptor(out.dtype, shape)
    if out.storage.device is not META and (wanted.is_symbolic or len(wanted.lens) > MOST_AXES):
        raise ShapeError(
            f"a tensor with data has {MOST_AXES} axes at most, and none symbolic; found shape "
            f"{wanted.lens}.\nUse device='meta'."
        )
    descriptor = dynamism.resized(out, wanted, "out")
    if descriptor is not out.descriptor:
        set_descriptor(out, descriptor)
