"""What the built-in gradient formulas share, and the dtype in which they work.

A kernel computes 16-bit floats in float32 and rounds once. A formula is several calls, and would
round after each: a sum of 128 gradients of 1024 is already too large for float16. So autograd gives
float32 to each aten formula that reads a saved float, and rounds what it returns.
"""

from collections.abc import Callable
from functools import partial

from opkit.core.dims import Shape
from opkit.core.dtypes import widened
from opkit.core.tensor import Tensor
from opkit.kernels.patterns.definition import Gradients
from opkit.kernels.typed import aten


def wide(tensor: Tensor) -> Tensor:
    """A 16-bit float tensor in float32, and any other as it is."""
    return tensor.to(widened(tensor.dtype))


def zeros(shape: Shape, like: Tensor) -> Tensor:
    """Zeros with the dtype and device of `like`, into which a gradient can be scattered."""
    return aten.zeros(shape, dtype=like.dtype, device=like.device)


class AsStored(partial[object]):
    """A formula that gets 16-bit tensors as they are."""


def as_stored(**formulas: Callable[..., object]) -> Gradients:
    """For formulas that only select from `grad`, or are one call of a kernel that rounds once."""
    return {name: AsStored(formula) for name, formula in formulas.items()}
