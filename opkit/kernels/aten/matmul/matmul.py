"""Matrix products. The portable kernels are NumPy's, and cpu.py launches the optimized ones."""

from pathlib import Path

from opkit.backends.launch import Buffer, Schedule
from opkit.core.conditions import broadcast, require, require_equal
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.dims import Shape, product
from opkit.core.dtypes import NUMBERS, Array, widened
from opkit.core.errors import OpkitError
from opkit.core.tensor import Tensor
from opkit.kernels import general, interruptible, same
from opkit.kernels.aten import library
from opkit.kernels.aten.copy.copy import require_broadcasts_to, scalar_array
from opkit.kernels.aten.matmul import cpu
from opkit.kernels.cuda.launch import launch_tiles
from opkit.kernels.patterns.gradients import as_stored, wide
from opkit.kernels.typed import aten


def _product_shape(left: Shape, right: Shape, rank: int, names: tuple[str, str]) -> Shape:
    for name, shape in zip(names, (left, right), strict=True):
        require(len(shape) == rank, f"'{name}' must have {rank} axes, found shape {shape}.")
    both = f"'{names[0]}' {left} and '{names[1]}' {right}"
    require_equal(left[-1], right[-2], f"the inner lengths of {both}")
    batch = [require_equal(left[0], right[0], f"the batch lengths of {both}")] if rank == 3 else []
    return (*batch, left[-2], right[-1])


def _transposed(matrices: Tensor) -> Tensor:
    return aten.transpose(matrices, -1, -2)


def _add_product(
    schedule: Schedule,
    left: Buffer,
    right: Buffer,
    out: Buffer,
    addend: Buffer | None = None,
    alpha: float = 1,
    beta: float = 0,
) -> None:
    """The launches of `out = alpha * left @ right + beta * addend`."""
    if schedule.device is CPU:
        return cpu.product(schedule, left, right, out, addend, alpha, beta)
    batch, rows, columns = (1, *out.lens)[-3:]
    strides = [x.broadcast_strides(3) if x else (0, 0, 0) for x in (left, right, addend)]
    values = out, left, right, addend, *strides, rows, left.lens[-1], columns, alpha, beta
    file = Path(__file__).with_suffix(".cu")
    return launch_tiles(schedule, file, (batch, rows, columns), out.dtype, *values)


def _specialize(schedule: Schedule, self: Buffer, mat2: Buffer, out: Buffer) -> None:
    _add_product(schedule, self, mat2, out)


for _name, _rank in (("mm", 2), ("bmm", 3)):
    general(
        library,
        f"{_name}(Tensor self, Tensor mat2) -> Tensor",
        same(NUMBERS),
        lambda self, mat2, rank=_rank: _product_shape(self.lens, mat2.lens, rank, ("self", "mat2")),
        grad=as_stored(
            self=lambda grad, mat2: grad @ _transposed(mat2),
            mat2=lambda grad, self: _transposed(self) @ grad,
        ),
        cuda=_specialize,
        optimized=_specialize,
    )(lambda self, mat2: interruptible.matmul(self, mat2))


def _addmm_shape(self: TensorDescriptor, mat1: TensorDescriptor, mat2: TensorDescriptor) -> Shape:
    shape = _product_shape(mat1.lens, mat2.lens, 2, ("mat1", "mat2"))
    require_broadcasts_to(self.lens, shape, "self")
    return shape


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else wide(tensor) * factor


def _scaled_product(left: Tensor, right: Tensor, alpha: float) -> Tensor:
    """With a small `alpha`, the product alone may be too large for 16 bits."""
    return left @ right if alpha == 1 else (wide(left) @ wide(right)) * alpha


def _specialize_addmm(
    schedule: Schedule,
    self: Buffer,
    mat1: Buffer,
    mat2: Buffer,
    beta: float,
    alpha: float,
    out: Buffer,
) -> None:
    dtype = widened(out.dtype)
    factors = scalar_array(alpha, dtype, "alpha").item(), scalar_array(beta, dtype, "beta").item()
    _add_product(schedule, mat1, mat2, out, None if beta == 0 else self, *factors)


@general(
    library,
    "addmm(Tensor self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1) -> Tensor",
    same(NUMBERS),
    _addmm_shape,
    in_place=True,
    grad=as_stored(
        self=lambda grad, beta: _scaled(grad, beta),
        mat1=lambda grad, mat2, alpha: _scaled_product(grad, _transposed(mat2), alpha),
        mat2=lambda grad, mat1, alpha: _scaled_product(_transposed(mat1), grad, alpha),
    ),
    cuda=_specialize_addmm,
    optimized=_specialize_addmm,
)
def addmm(self: Array, mat1: Array, mat2: Array, beta: float, alpha: float) -> Array:
    result = interruptible.matmul(mat1, mat2) * scalar_array(alpha, self.dtype, "alpha")
    # With beta 0, `self` is not read at all: a NaN in it must not reach the result.
    return result if beta == 0 else result + self * scalar_array(beta, self.dtype, "beta")


def matmul(self: Tensor, other: Tensor) -> Tensor:
    """NumPy's `@`, as `mm` or `bmm` between views."""
    try:
        require(self.ndim > 0 and other.ndim > 0, "both operands need an axis; use mul for 0-dim.")
        left = self if self.ndim > 1 else aten.unsqueeze(self, 0)
        right = other if other.ndim > 1 else aten.unsqueeze(other, 1)
        what = f"the inner lengths of 'self' {self.shape} and 'other' {other.shape}"
        require_equal(left.shape[-1], right.shape[-2], what)
        batch = broadcast(left.shape[:-2], right.shape[:-2])
    except OpkitError as error:
        raise error.within("aten::matmul") from None
    if self.ndim == other.ndim == 2:
        return aten.mm(self, other)
    if right.ndim == 2:  # one tall product is faster than many small ones
        result = aten.mm(aten.reshape(left, [product(left.shape[:-1]), left.shape[-1]]), right)
    else:
        result = aten.bmm(_stacked(left, batch), _stacked(right, batch))
    rows, columns = self.shape[-2:-1], other.shape[-1:] if other.ndim > 1 else ()
    return aten.view(result, (*batch, *rows, *columns))


def _stacked(matrices: Tensor, batch: Shape) -> Tensor:
    size = matrices.shape[-2:]
    return aten.reshape(aten.expand(matrices, (*batch, *size)), (product(batch), *size))


library.op("matmul(Tensor self, Tensor other) -> Tensor", matmul)
