"""Planning matrix products: for NumPy's BLAS, or for aten/matmul.cpp if they are many and small."""

import math
from typing import Any

import numpy as np

from opkit.backends.cpu.codegen import Loop, Parameter, Step
from opkit.core import dtypes
from opkit.core.descriptor import TensorDescriptor
from opkit.core.tensor import Tensor
from opkit.kernels import interruptible
from opkit.kernels.cpu import moving
from opkit.kernels.cpu.programs import kernel
from opkit.kernels.cpu.regions import Launch, Region, Steps

_MOST_INNER = 512  # as in matmul.cpp
_MOST_LEFT_BYTES = 1 << 17  # the left matrix is read once for each panel, from the second cache
PANEL_BYTES = 64


def _for_blas(steps: Steps, name: str, matrices: Region) -> Region:
    """BLAS takes dense rows or dense columns as they lie. Anything else needs a copy."""
    (rows, columns), (down, across) = matrices.lens[-2:], matrices.strides[-2:]
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        return matrices
    if (down == 1 or rows == 1) and (across >= rows or columns == 1):
        return matrices
    return moving.packed(steps, name, matrices)


def _are_many_and_small(left: Region, out: Region) -> bool:
    rows, inner = left.lens[-2:]
    fits = inner <= _MOST_INNER and rows * inner * left.dtype.itemsize <= _MOST_LEFT_BYTES
    # With a row or two, copying the right matrix into panels would be most of the work.
    return fits and math.prod(out.lens[:-2]) > 1 and rows > 3 and out.lens[-1] > 3


def _multiply_small(steps: Steps, left: Region, right: Region, out: Region) -> None:
    outer, batch, rows, columns = (1, *out.lens)[-4:]
    inner, regions = left.lens[-1], (left, right, out)
    strides = [x.expand((outer, batch, *x.lens[-2:])).strides for x in regions]
    launch = kernel("aten/matmul.cpp", "small_products", out.dtype).fit(
        outer * batch * math.ceil(columns * out.dtype.itemsize / PANEL_BYTES),
        *[region.descriptor for region in regions],
        sum(strides, ()),
        *(batch, rows, inner, columns),
        cost=1 + min(rows, inner, columns) / 4,
    )
    steps.add_over(launch, *regions)


def multiply(steps: Steps, left: Region, right: Region, out: Region) -> None:
    """Matrices of float32 or float64, with up to two batch axes. `out` has dense rows."""
    if _are_many_and_small(left, out):
        return _multiply_small(steps, left, right, out)
    regions = _for_blas(steps, "left", left), _for_blas(steps, "right", right), out
    first, second, result = (region.array_in() for region in regions)

    @np.errstate(all="ignore")  # overflow is a result, not a warning
    def launch(a: Tensor, b: Tensor, c: Tensor) -> None:
        interruptible.matmul(first(a), second(b), result(c))

    return steps.add(launch, *regions)


def add_scaled(steps: Steps, x: Region, y: Region, out: Region, factors: Any = (1, 1)) -> None:
    """`out = x * factors[0] + y * factors[1]`. It may be `x` itself."""
    wide, names = x.dtype, ("x", "y", "alpha", "beta")
    regions = [x, y, *(steps.constant(np.asarray(factor, wide)) for factor in factors)]
    parameters = tuple(Parameter(name, i, (wide,)) for i, name in enumerate(names))
    inputs = tuple(region.dtype for region in regions)
    loop = Loop(
        inputs, (Step("x * alpha + y * beta", parameters, wide, wide),), ((len(inputs), out.dtype),)
    )
    moving.run_loop(steps, loop, *regions, out)


def wide_result(steps: Steps, out: Region) -> Region:
    """Where sums go: into `out`, unless it holds 16-bit floats."""
    wide = dtypes.widened(out.dtype)
    return out if wide == out.dtype else steps.scratch("sums", wide, out.lens, out.order)


def fit(*descriptors: TensorDescriptor, alpha: Any = 1, beta: Any = None) -> Launch:
    """`alpha * left @ right + beta * addend`, for `([addend,] left, right, out)`."""
    steps = Steps(*descriptors)
    *addend, left, right, out = steps.arguments
    left, right = moving.widened(steps, "a", left), moving.widened(steps, "b", right)
    sums = wide_result(steps, out)
    multiply(steps, left, right, sums)
    if beta is not None:
        add_scaled(steps, sums, addend[0], out, (alpha, beta))
    elif alpha != 1:  # the addend must not be read, and adding -0 changes no number
        add_scaled(steps, sums, steps.constant(np.asarray(-0.0, out.dtype)), out, (alpha, 1))
    elif sums is not out:
        moving.copy(steps, sums, out)
    return steps.finished()
