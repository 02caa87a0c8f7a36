"""The reduction pattern: operators that reduce the axes in `dim`, and keep them if `keepdim`."""

import inspect
from collections.abc import Callable, Sequence

from opkit.backends.launch import Buffer, Schedule
from opkit.core import dtypes
from opkit.core.conditions import require, wrap_axes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape
from opkit.core.dtypes import Array
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.dispatch.library import Library
from opkit.kernels.patterns.definition import Gradients
from opkit.kernels.patterns.dtype_rules import DtypeRule
from opkit.kernels.patterns.general import general
from opkit.kernels.patterns.outputs import OutDtype


def reduced_axes(dim: Sequence[int] | int | None, rank: int) -> tuple[int, ...]:
    """The axes that `dim` names. None and the empty list mean all, as in PyTorch."""
    axes = wrap_axes([dim] if isinstance(dim, int) else dim or (), rank)
    return axes if axes and rank else tuple(range(rank))


def reduced_shape(
    shape: Shape, axes: Sequence[int], keepdim: bool, needs_elements: bool = False
) -> Shape:
    """What is left of `shape`. With `needs_elements`, none of `axes` may be empty."""
    for axis in axes if needs_elements else ():
        require(shape[axis] != 0, f"axis {axis} of 'self' {shape} has nothing to reduce.")
    return tuple(
        1 if axis in axes else length
        for axis, length in enumerate(shape)
        if keepdim or axis not in axes
    )


def reduction(
    library: Library,
    schema: str,
    dtype: DtypeRule,
    numpy: Callable[[Array, tuple[int, ...]], Array],
    *,
    needs_elements: bool = False,
    grad: Gradients | None = None,
    out: str | None = "out",
    out_dtype: OutDtype = "exact",
    optimized: Callable[..., object] | None = None,
    cuda: Callable[..., object] | None = None,
) -> None:
    """Define a reduction of `self`. `numpy(array, axes)` gets the array in its compute dtype.

    With `needs_elements`, reducing an empty axis is refused: a maximum has no neutral value.
    `cuda(self, axes, out, dtype)` fills `out` on the device, converting each element to `dtype`.
    `optimized` gets the same with descriptors, and returns a function of the two tensors, or None.
    """

    def shape(self: TensorDescriptor, dim: list[int] | None = None, keepdim: bool = False) -> Shape:
        return reduced_shape(self.lens, reduced_axes(dim, len(self.lens)), keepdim, needs_elements)

    def kernel(self: Array, result: TensorDescriptor, dim: list[int] | None = None) -> Array:
        # An index does not have the dtype of the values that it was chosen by.
        common = self.dtype if dtype.results else result.dtype
        array = dtypes.cast(dtypes.cast(self, common), dtypes.widened(common))
        return numpy(array, reduced_axes(dim, self.ndim)).reshape(result.lens)

    def adapted(fast: Callable[..., object]) -> Callable[..., object]:
        """A fast kernel of a reduction as `general` takes it, with or without a schedule."""

        def call(self: Buffer, out: Buffer, dim: list[int] | None, *schedule: Schedule) -> object:
            axes = reduced_axes(dim, len(self.shape if isinstance(self, Tensor) else self.lens))
            return fast(*schedule, self, axes, out, self.dtype if dtype.results else out.dtype)

        if "schedule" in inspect.signature(fast).parameters:
            return lambda schedule, self, out, dim=None: call(self, out, dim, schedule)
        return lambda self, out, dim=None: call(self, out, dim)

    general(
        library,
        schema,
        dtype,
        shape,
        grad=grad,
        out=out,
        out_dtype=out_dtype,
        widens=False,
        tags=[Tag.reduction],
        optimized=optimized and adapted(optimized),
        cuda=cuda and adapted(cuda),
    )(kernel)
