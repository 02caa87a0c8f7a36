"""Matrix products. The portable kernels are NumPy's, and cpu.py launches the optimized ones."""

from pathlib import Path

from opkit.backends.launch import Buffer, Schedule
from opkit.core.conditions import broadcast, require, require_equal
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.dims import Shape, product
from opkit.core.dtypes import NUMBERS, Array, widened
from opkit.core.tensor import Tensor
from opkit.kernels import composite, general, interruptible, same
from opkit.kernels.aten import library
from opkit.kernels.aten.copy.copy import require_broadcasts_to, scalar_array
from opkit.kernels.aten.matmul import cpu
from opkit.kernels.cuda.launch import launch_tiles
from opkit.kernels.patterns.dtype_rules import require_dtype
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


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else wide(tensor) * factor


def _scaled_product(left: Tensor, right: Tensor, alpha: float) -> Tensor:
    """With a small `alpha`, the product alone may be too large for 16 bits."""
    return left @ right if alpha == 1 else (wide(left) @ wide(right)) * alpha


def _factors(alpha: float, beta: float, out: Buffer) -> tuple[float, float]:
    dtype = widened(out.dtype)
    return scalar_array(alpha, dtype, "alpha").item(), scalar_array(beta, dtype, "beta").item()


def _with_addend(shape: Shape, self: TensorDescriptor) -> Shape:
    require_broadcasts_to(self.lens, shape, "self")
    return shape


def _specialize_added(
    schedule: Schedule,
    self: Buffer,
    left: Buffer,
    right: Buffer,
    beta: float,
    alpha: float,
    out: Buffer,
) -> None:
    addend = None if beta == 0 else self
    _add_product(schedule, left, right, out, addend, *_factors(alpha, beta, out))


def _added(self: Array, left: Array, right: Array, beta: float, alpha: float) -> Array:
    result = interruptible.matmul(left, right) * scalar_array(alpha, self.dtype, "alpha")
    # With beta 0, `self` is not read at all: a NaN in it must not reach the result.
    return result if beta == 0 else result + self * scalar_array(beta, self.dtype, "beta")


def _specialize_addmm(
    schedule: Schedule,
    self: Buffer,
    mat1: Buffer,
    mat2: Buffer,
    beta: float,
    alpha: float,
    out: Buffer,
) -> None:
    _specialize_added(schedule, self, mat1, mat2, beta, alpha, out)


_FACTORS = "*, Scalar beta=1, Scalar alpha=1"


@general(
    library,
    f"addmm(Tensor self, Tensor mat1, Tensor mat2, {_FACTORS}) -> Tensor",
    same(NUMBERS),
    lambda self, mat1, mat2: _with_addend(
        _product_shape(mat1.lens, mat2.lens, 2, ("mat1", "mat2")), self
    ),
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
    return _added(self, mat1, mat2, beta, alpha)


def _specialize_baddbmm(
    schedule: Schedule,
    self: Buffer,
    batch1: Buffer,
    batch2: Buffer,
    beta: float,
    alpha: float,
    out: Buffer,
) -> None:
    _specialize_added(schedule, self, batch1, batch2, beta, alpha, out)


@general(
    library,
    f"baddbmm(Tensor self, Tensor batch1, Tensor batch2, {_FACTORS}) -> Tensor",
    same(NUMBERS),
    lambda self, batch1, batch2: _with_addend(
        _product_shape(batch1.lens, batch2.lens, 3, ("batch1", "batch2")), self
    ),
    in_place=True,
    grad=as_stored(
        self=lambda grad, beta: _scaled(grad, beta),
        batch1=lambda grad, batch2, alpha: _scaled_product(grad, _transposed(batch2), alpha),
        batch2=lambda grad, batch1, alpha: _scaled_product(_transposed(batch1), grad, alpha),
    ),
    cuda=_specialize_baddbmm,
    optimized=_specialize_baddbmm,
)
def baddbmm(self: Array, batch1: Array, batch2: Array, beta: float, alpha: float) -> Array:
    return _added(self, batch1, batch2, beta, alpha)


# The products with a vector run the same launches, on a matrix of one column. They are not
# composites, because autocast and the FLOP counter would then take them for `mm`.


def _vector_shape(left: Shape, vector: Shape, rank: int, names: tuple[str, str]) -> Shape:
    axes = "2 axes" if rank == 2 else "one axis"
    require(len(left) == rank, f"'{names[0]}' must have {axes}, found shape {left}.")
    require(len(vector) == 1, f"'{names[1]}' must have one axis, found shape {vector}.")
    both = f"'{names[0]}' {left} and '{names[1]}' {vector}"
    require_equal(left[-1], vector[0], f"the last lengths of {both}")
    return left[:-1]


def _column(vector: Buffer) -> Buffer:
    return vector.view((vector.numel, 1), (*(vector.strides or (1,)), 1))


def _specialize_dot(schedule: Schedule, self: Buffer, tensor: Buffer, out: Buffer) -> None:
    _add_product(schedule, _column(self).permute(1, 0), _column(tensor), _column(out))


@general(
    library,
    "dot(Tensor self, Tensor tensor) -> Tensor",
    same(NUMBERS),
    lambda self, tensor: _vector_shape(self.lens, tensor.lens, 1, ("self", "tensor")),
    grad=as_stored(self=lambda grad, tensor: grad * tensor, tensor=lambda grad, self: grad * self),
    cuda=_specialize_dot,
    optimized=_specialize_dot,
)
def dot(self: Array, tensor: Array) -> Array:
    return self @ tensor


def _specialize_mv(schedule: Schedule, self: Buffer, vec: Buffer, out: Buffer) -> None:
    _add_product(schedule, self, _column(vec), _column(out))


@general(
    library,
    "mv(Tensor self, Tensor vec) -> Tensor",
    same(NUMBERS),
    lambda self, vec: _vector_shape(self.lens, vec.lens, 2, ("self", "vec")),
    grad=as_stored(
        self=lambda grad, vec: aten.outer(grad, vec),
        vec=lambda grad, self: aten.mv(aten.t(self), grad),
    ),
    cuda=_specialize_mv,
    optimized=_specialize_mv,
)
def mv(self: Array, vec: Array) -> Array:
    return self @ vec


def _specialize_addmv(
    schedule: Schedule,
    self: Buffer,
    mat: Buffer,
    vec: Buffer,
    beta: float,
    alpha: float,
    out: Buffer,
) -> None:
    _specialize_added(schedule, _column(self), mat, _column(vec), beta, alpha, _column(out))


@general(
    library,
    f"addmv(Tensor self, Tensor mat, Tensor vec, {_FACTORS}) -> Tensor",
    same(NUMBERS),
    lambda self, mat, vec: _with_addend(_vector_shape(mat.lens, vec.lens, 2, ("mat", "vec")), self),
    in_place=True,
    grad={
        "self": lambda grad, beta: _scaled(grad, beta),
        "mat": lambda grad, vec, alpha: aten.outer(_scaled(grad, alpha), vec),
        "vec": lambda grad, mat, alpha: _scaled(aten.mv(aten.t(mat), grad), alpha),
    },
    cuda=_specialize_addmv,
    optimized=_specialize_addmv,
)
def addmv(self: Array, mat: Array, vec: Array, beta: float, alpha: float) -> Array:
    return _added(self[..., None], mat, vec[:, None], beta, alpha)[:, 0]


@composite(library, "matmul(Tensor self, Tensor other) -> Tensor")
def matmul(self: Tensor, other: Tensor) -> Tensor:
    """NumPy's `@`, as `mm` or `bmm` between views."""
    require(self.ndim > 0 and other.ndim > 0, "both operands need an axis; use mul for 0-dim.")
    left = self if self.ndim > 1 else aten.unsqueeze(self, 0)
    right = other if other.ndim > 1 else aten.unsqueeze(other, 1)
    what = f"the inner lengths of 'self' {self.shape} and 'other' {other.shape}"
    require_equal(left.shape[-1], right.shape[-2], what)
    batch = broadcast(left.shape[:-2], right.shape[:-2])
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


@composite(library, "linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`input @ weight.T + bias`. Each row of `weight` makes one feature of the result."""
    require(input.ndim > 0, "'input' needs an axis of features, found a 0-dim tensor.")
    require(weight.ndim in (1, 2), f"'weight' must have 1 or 2 axes, found shape {weight.shape}.")
    what = f"the last lengths of 'input' {input.shape} and 'weight' {weight.shape}"
    width = require_equal(input.shape[-1], weight.shape[-1], what)
    require_dtype(NUMBERS, input=input, weight=weight)
    if bias is None:
        return matmul(input, aten.t(weight))
    require_dtype(NUMBERS, input=input, bias=bias)
    shape = (*input.shape[:-1], *weight.shape[:-1])
    require_broadcasts_to(bias.shape, shape, "bias")
    if weight.ndim == 1 or bias.ndim > 1:
        return matmul(input, aten.t(weight)) + bias
    if input.ndim == 2:
        return aten.addmm(bias, input, aten.t(weight))
    rows = aten.reshape(input, [product(input.shape[:-1]), width])
    return aten.view(aten.addmm(bias, rows, aten.t(weight)), shape)
