"""The reduction pattern: operators that fold the axes in `dim`, and keep them if `keepdim`."""

from collections.abc import Callable, Sequence

from opkit.core import dtypes
from opkit.core.conditions import require, wrap_axes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape
from opkit.core.dtypes import Array
from opkit.core.tensor import Tensor
from opkit.dispatch.library import Library
from opkit.kernels.patterns.definition import Gradients
from opkit.kernels.patterns.dtype_rules import DtypeRule
from opkit.kernels.patterns.general import general
from opkit.kernels.patterns.outputs import OutDtype


def folded_axes(dim: Sequence[int] | int | None, rank: int) -> tuple[int, ...]:
    """The axes that `dim` names. None and the empty list mean all, as in PyTorch."""
    axes = wrap_axes([dim] if isinstance(dim, int) else dim or (), rank)
    return axes if axes and rank else tuple(range(rank))


def folded_shape(
    shape: Shape, axes: Sequence[int], keepdim: bool, needs_elements: bool = False
) -> Shape:
    """What is left of `shape`. With `needs_elements`, none of `axes` may be empty."""
    for axis in axes if needs_elements else ():
        require(shape[axis] != 0, f"axis {axis} of 'self' {shape} has nothing to fold.")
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
    optimized: Callable[..., Callable[[Tensor, Tensor], object] | None] | None = None,
    cuda: Callable[[Tensor, tuple[int, ...], Tensor, dtypes.DType], object] | None = None,
) -> None:
    """Define a reduction of `self`. `numpy(array, axes)` gets the array in its compute dtype.

    With `needs_elements`, folding an empty axis is refused: a maximum has no neutral value.
    `cuda(self, axes, out, dtype)` fills `out` on the device, converting each element to `dtype`.
    `optimized` gets the same with descriptors, and returns a function of the two tensors, or None.
    """

    def shape(self: TensorDescriptor, dim: list[int] | None = None, keepdim: bool = False) -> Shape:
        return folded_shape(self.lens, folded_axes(dim, len(self.lens)), keepdim, needs_elements)

    def kernel(self: Array, result: TensorDescriptor, dim: list[int] | None = None) -> Array:
        # An index does not have the dtype of the values that it was chosen by.
        common = self.dtype if dtype.results else result.dtype
        array = dtypes.cast(dtypes.cast(self, common), dtypes.widened(common))
        return numpy(array, folded_axes(dim, self.ndim)).reshape(result.lens)

    def fit(self: TensorDescriptor, out: TensorDescriptor, dim: list[int] | None = None) -> object:
        assert optimized is not None
        axes = folded_axes(dim, len(self.lens))
        return optimized(self, axes, out, self.dtype if dtype.results else out.dtype)

    def on_cuda(self: Tensor, out: Tensor, dim: list[int] | None = None) -> None:
        assert cuda is not None
        cuda(self, folded_axes(dim, self.ndim), out, self.dtype if dtype.results else out.dtype)

    options = {"grad": grad, "out": out, "out_dtype": out_dtype, "widens": False}
    kernels = {"optimized": optimized and fit, "cuda": cuda and on_cuda}
    general(library, schema, dtype, shape, **options, **kernels)(kernel)  # type: ignore[arg-type]
