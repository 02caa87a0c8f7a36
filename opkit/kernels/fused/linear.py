"""A product by a weight that is packed once, with the steps that follow it in a network.

The kernel is the one of `aten::mm`. PyTorch's like operator is `mkldnn::_linear_pointwise`.
"""

import numpy as np

from opkit.backends.launch import Buffer, Schedule
from opkit.core.conditions import require, require_same_shape
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape
from opkit.core.dtypes import Array, float32, float64
from opkit.kernels import elementwise, general, interruptible, same
from opkit.kernels.aten.matmul import cpu as matmul
from opkit.kernels.fused import library
from opkit.kernels.fused.epilogue import activate, activation_code

DTYPES = (float32, float64)
# The last arguments of every kind of linear operator. The quantized ones share the helpers below.
EPILOGUE = (
    "Tensor? bias=None, Tensor? residual=None, Tensor? gate=None, "
    'str activation="none", float alpha=0, float beta=0'
)


def _packed_shape(matrix: TensorDescriptor) -> Shape:
    require(len(matrix.lens) == 2, f"'matrix' must have 2 axes, found shape {matrix.lens}.")
    return matmul.packed_lens(matrix.lens[0], matrix.lens[1], matrix.dtype)


def _pack_on_cpu(schedule: Schedule, matrix: Buffer, out: Buffer) -> None:
    matmul.pack(schedule, matrix, out)


@general(
    library,
    "pack_matrix(Tensor matrix) -> Tensor",
    same(DTYPES),
    _packed_shape,
    optimized=_pack_on_cpu,
)
def pack_matrix(matrix: Array) -> Array:
    """The right matrix of a product, cut into panels of columns that are one cache line wide."""
    panels, inner, width = matmul.packed_lens(len(matrix), matrix.shape[1], matrix.dtype)
    padded = np.pad(matrix, [(0, 0), (0, panels * width - matrix.shape[1])])
    return padded.reshape(inner, panels, width).swapaxes(0, 1)


def result_shape(
    input: TensorDescriptor,
    columns: Dim,
    bias: TensorDescriptor | None,
    residual: TensorDescriptor | None,
    gate: TensorDescriptor | None,
    activation: str,
) -> Shape:
    """The shape of the result, with which the epilogue's operands must agree."""
    activation_code(activation)
    require(len(input.lens) > 0, "'input' needs an axis of features, found a 0-dim tensor.")
    require(columns >= 0, f"'columns' must be 0 or more, found {columns}.")
    shape = (*input.lens[:-1], columns)
    require_shape(bias, (columns,), "bias")
    require_shape(residual, shape, "residual")
    require_shape(gate, shape, "gate")
    return shape


def require_shape(given: TensorDescriptor | None, wanted: Shape, name: str) -> None:
    if given is not None:
        problem = f"'{name}' must have shape {wanted}, found {given.lens}."
        require_same_shape(given.lens, wanted, problem)


def as_rows(schedule: Schedule, x: Buffer) -> Buffer:
    """A matrix with dense rows, which stand for all axes but the last."""
    return matmul.with_dense_rows(schedule, elementwise.flattened(schedule, x, x.ndim - 1, 1))


def epilogue_of(
    schedule: Schedule,
    bias: Buffer | None,
    residual: Buffer | None,
    gate: Buffer | None,
    activation: str,
    alpha: float,
    beta: float,
) -> matmul.Epilogue:
    bias, residual, gate = (x and as_rows(schedule, x) for x in (bias, residual, gate))
    return matmul.Epilogue(bias, residual, gate, activation_code(activation), alpha, beta)


def finish(
    sums: Array,
    bias: Array | None,
    residual: Array | None,
    gate: Array | None,
    activation: str,
    alpha: float,
    beta: float,
) -> Array:
    """The epilogue in NumPy."""
    for addend in (bias, residual):
        sums = sums if addend is None else sums + addend
    result = activate(sums, activation, alpha, beta)
    return result if gate is None else result * gate


def _shape(
    input: TensorDescriptor,
    panels: TensorDescriptor,
    columns: int,
    bias: TensorDescriptor | None,
    residual: TensorDescriptor | None,
    gate: TensorDescriptor | None,
    activation: str,
) -> Shape:
    shape = result_shape(input, columns, bias, residual, gate, activation)
    require_shape(panels, matmul.packed_lens(input.lens[-1], columns, input.dtype), "panels")
    return shape


def _on_cpu(
    schedule: Schedule,
    input: Buffer,
    panels: Buffer,
    bias: Buffer | None,
    residual: Buffer | None,
    gate: Buffer | None,
    activation: str,
    alpha: float,
    beta: float,
    out: Buffer,
) -> None:
    epilogue = epilogue_of(schedule, bias, residual, gate, activation, alpha, beta)
    input, out = as_rows(schedule, input), as_rows(schedule, out)
    matmul.multiply_packed(schedule, input, elementwise.dense(schedule, panels), out, epilogue)


@general(
    library,
    f"linear(Tensor input, Tensor panels, int columns, {EPILOGUE}) -> Tensor",
    same(DTYPES),
    _shape,
    optimized=_on_cpu,
)
def linear(
    input: Array,
    panels: Array,
    columns: int,
    bias: Array | None,
    residual: Array | None,
    gate: Array | None,
    activation: str,
    alpha: float,
    beta: float,
) -> Array:
    """`activation(input @ matrix + bias + residual) * gate`, for `panels = pack_matrix(matrix)`."""
    count, inner, width = panels.shape
    matrix = panels.swapaxes(0, 1).reshape(inner, count * width)[:, :columns]
    sums = interruptible.matmul(input[None], matrix)[0]
    return finish(sums, bias, residual, gate, activation, alpha, beta)
