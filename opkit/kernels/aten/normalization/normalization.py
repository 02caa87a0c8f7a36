"""Layer and group normalisation, and what they share with batch normalisation.

Each computes `(input - mean) * rstd * weight + bias`, where `rstd = 1 / sqrt(variance + eps)`.
They differ in the axes over which they take the statistics.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from opkit.backends import sources
from opkit.backends.iterator import Ints, coalesce_axes, linear_index
from opkit.backends.launch import Buffer, Declined, Schedule
from opkit.core import dtypes
from opkit.core.conditions import require, require_equal, require_same_shape
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Dim, Shape, typical
from opkit.core.dtypes import FLOATS, Array
from opkit.core.errors import DTypeError, InvalidValueError
from opkit.core.tensor import Tensor
from opkit.kernels import DtypeRule, general, same
from opkit.kernels.aten import library
from opkit.kernels.aten.reduce.reductions import mean_gradient
from opkit.kernels.aten.reduce.variance import moments
from opkit.kernels.cpu import launch as cpu
from opkit.kernels.cpu import rows
from opkit.kernels.cuda import launch as cuda
from opkit.kernels.cuda.reduce import configure
from opkit.kernels.patterns.gradients import wide
from opkit.kernels.patterns.ordering import image_order
from opkit.kernels.typed import aten

_CPP, _CU = Path(__file__).with_suffix(".cpp"), Path(__file__).with_suffix(".cu")
_MOST_ROWS = sources.constant(_CPP, "most_rows")
_TILE_SIZE = 4096  # elements that stay in the first-level cache from pass to pass


def norm_dtypes(
    input: TensorDescriptor,
    weight: TensorDescriptor | None,
    bias: TensorDescriptor | None,
    running_mean: TensorDescriptor | None = None,
    running_var: TensorDescriptor | None = None,
) -> DtypeRule:
    """The parameters of a 16-bit input may all be float32, and then so are its statistics."""
    names = ("weight", "bias", "running_mean", "running_var")
    allowed = tuple(dict.fromkeys((input.dtype, dtypes.widened(input.dtype))))
    like = "input"
    for name, parameter in zip(names, (weight, bias, running_mean, running_var), strict=True):
        if parameter is None or input.dtype not in FLOATS:
            continue
        if parameter.dtype not in allowed:
            raise DTypeError(
                f"'{name}' must be {dtypes.names(allowed)}, to go with '{like}'; found "
                f"{parameter.dtype}.\nConvert with .to(dtype)."
            )
        allowed, like = (parameter.dtype,), name
    return same(FLOATS, operands=("input",), results=(None, *allowed[:1] * 4))


def scale_and_shift(array: Array, weight: Array | None, bias: Array | None, shape: Shape) -> Array:
    """Apply the weight and the bias in place, each reshaped to `shape`."""
    if weight is not None:
        array *= weight.reshape(shape)
    if bias is not None:
        array += bias.reshape(shape)
    return array


def _standardize(array: Array, axes: tuple[int, ...], eps: float) -> tuple[Array, Array, Array]:
    found = moments(array.astype(dtypes.float64, copy=False), axes)
    unit, rstd = found.centred, found.rstd(eps)
    unit *= rstd
    # PyTorch gives 0 as the mean of an empty row.
    mean = found.mean if found.size else np.zeros_like(found.mean)
    return unit, mean, rstd * found.scale


def standardized(input: Tensor, axes: Sequence[int], eps: float) -> tuple[Tensor, Tensor]:
    """The input at mean 0 and variance 1, and rstd.

    They are computed again from the input: saved statistics would be constants to a second
    derivative, and might have been rounded to 16 bits.
    """
    centred = input - aten.mean(input, axes, True)
    rstd = aten.rsqrt(aten.mean(centred * centred, axes, True) + eps)
    return centred * rstd, rstd


def standardize_backward(grad: Tensor, unit: Tensor, rstd: Tensor, axes: Sequence[int]) -> Tensor:
    """The gradient of `standardized` for its input.

    `unit` always has mean 0 and variance 1, so the parts of `grad` that would shift or scale it are
    subtracted.
    """
    return rstd * (grad - aten.mean(grad, axes, True) - unit * aten.mean(grad * unit, axes, True))


def layer_shapes(
    input: TensorDescriptor,
    normalized_shape: list[Dim],
    weight: TensorDescriptor | None,
    bias: TensorDescriptor | None,
) -> list[Shape]:
    wanted, count = tuple(normalized_shape), len(normalized_shape)
    require(count > 0, "'normalized_shape' needs at least one length.")
    for name, tensor in (("input", input), ("weight", weight), ("bias", bias)):
        if tensor is None:
            continue
        found, verb = (input.lens[-count:], "end in") if name == "input" else (tensor.lens, "have")
        problem = f"'{name}' must {verb} 'normalized_shape' {wanted}, found shape {tensor.lens}."
        require_same_shape(found, wanted, problem)
    statistics = (*input.lens[:-count], *[1] * count)
    return [input.lens, statistics, statistics]


def last_axes(normalized_shape: Sequence[Dim]) -> tuple[int, ...]:
    return tuple(range(-len(normalized_shape), 0))


def _layer_input_gradient(
    grad: Sequence[Tensor],
    input: Tensor,
    normalized_shape: list[Dim],
    weight: Tensor | None,
    eps: float,
) -> Tensor:
    axes, scaled = last_axes(normalized_shape), grad[0]
    scaled = scaled if weight is None else scaled * weight
    return standardize_backward(scaled, *standardized(input, axes, eps), axes)


def _normalize_on_cpu(
    schedule: Schedule,
    operands: tuple[Buffer, Buffer | None, Buffer | None, Buffer, Buffer, Buffer],
    lens: Ints,
    rank: int,
    strides: Sequence[Ints],
    eps: float,
) -> None:
    """The first `rank` axes of `lens` tell the rows apart.

    `operands` are the input, weight, bias and three results. `strides` are those of the input,
    output, weight and bias, when seen in the shape `lens`.
    """
    source, mean = operands[0], operands[4]
    across = rows.iterator(lens, range(rank), *strides, linear_index(lens, range(rank)))
    along = rows.iterator(lens, range(rank, len(lens)), *strides)
    most = min(rows.rows_within(_TILE_SIZE, typical(along.axes[0].length)), _MOST_ROWS)
    count, width = rows.tiles(across, most)
    kernel = cpu.kernel(_CPP, "normalize", dtypes.widened(source.dtype))
    codes = rows.dtype_code(source.dtype), rows.dtype_code(mean.dtype)
    settings = *codes, rows.as_fields(across), rows.as_fields(along), width, float(eps)
    cpu.launch(schedule, kernel, count, *operands, *settings, cost=2)


def _layer_norm_on_cpu(
    schedule: Schedule,
    input: Buffer,
    weight: Buffer | None,
    bias: Buffer | None,
    normalized_shape: list[int],
    eps: float,
    out: tuple[Buffer, Buffer, Buffer],
) -> None:
    count = len(normalized_shape)
    rank = input.ndim - count
    shared = [(0,) * rank + (p.strides if p else (0,) * count) for p in (weight, bias)]
    strides = input.strides, out[0].strides, *shared
    _normalize_on_cpu(schedule, (input, weight, bias, *out), input.lens, rank, strides, eps)


def _layer_norm_on_cuda(
    schedule: Schedule,
    input: Buffer,
    weight: Buffer | None,
    bias: Buffer | None,
    normalized_shape: list[int],
    eps: float,
    out: tuple[Buffer, Buffer, Buffer],
) -> None:
    (output, mean, rstd), rank = out, input.ndim
    first = rank - len(normalized_shape)
    operands = input, output, weight, bias
    strides = [x.broadcast_strides(rank) if x else (0,) * rank for x in operands]
    across = coalesce_axes(input.lens, range(first), *strides[:2], mean.strides)
    along = coalesce_axes(input.lens, range(first, rank), *strides)
    config = configure(across, along, {k: x for k, x in enumerate(operands) if x})
    cuda.launch(
        *(schedule, _CU, "layer_norm", config.grid, config.block),
        *(input, weight, bias, output, mean, rstd, across, along, config.along_x, eps),
        T=input.dtype,
        Wide=dtypes.widened(input.dtype),
        Parameter=mean.dtype,
        width=config.width,
    )


@general(
    library,
    "native_layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight, Tensor? bias,"
    " float eps) -> (Tensor, Tensor, Tensor)",
    norm_dtypes,
    layer_shapes,
    constant_results=(1, 2),
    grad={
        "input": _layer_input_gradient,
        # Autograd sums these two over the leading axes, as it does for any broadcast.
        "weight": lambda grad, input, normalized_shape, eps: (
            grad[0] * standardized(input, last_axes(normalized_shape), eps)[0]
        ),
        "bias": lambda grad: wide(grad[0]),
    },
    cuda=_layer_norm_on_cuda,
    optimized=_layer_norm_on_cpu,
)
def layer_norm(
    input: Array, normalized_shape: list[int], weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, Array, Array]:
    axes = last_axes(normalized_shape)
    unit, mean, rstd = _standardize(input, axes, eps)
    return scale_and_shift(unit, weight, bias, input.shape[axes[0] :]), mean, rstd


def _group_shapes(
    input: TensorDescriptor,
    weight: TensorDescriptor | None,
    bias: TensorDescriptor | None,
    N: Dim,
    C: Dim,
    HxW: Dim,
    group: int,
) -> list[Shape]:
    if group <= 0:
        raise InvalidValueError(f"'group' must be at least 1, found {group}.")
    require((N >= 0) & (C >= 0) & (HxW >= 0), f"'N', 'C' and 'HxW' are lengths, not {N, C, HxW}.")
    require(C % group == 0, f"the {C} channels in 'C' do not divide into {group} groups.")
    require_equal(input.numel, N * C * HxW, f"the elements of 'input' {input.lens} and N * C * HxW")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None:
            problem = f"'{name}' must have shape ({C},), one for each channel; found {tensor.lens}."
            require(len(tensor.lens) == 1 and tensor.lens[0] == C, problem)
    return [input.lens, (N, group), (N, group)]


def _group_input_gradient(
    grad: Sequence[Tensor | None],
    input: Tensor,
    weight: Tensor | None,
    N: Dim,
    C: Dim,
    HxW: Dim,
    group: int,
    eps: float,
) -> Tensor:
    """Unlike its other norms, PyTorch's group norm is differentiable in `mean` and `rstd` too."""
    of_output, of_mean, of_rstd = grad
    shape = (N, group, C // group * HxW)
    unit, rstd = standardized(input.reshape(shape), [2], eps)
    parts = []
    if of_output is not None:
        scaled = of_output if weight is None else of_output.reshape(N, C, HxW) * weight[:, None]
        parts.append(standardize_backward(scaled.reshape(shape), unit, rstd, [2]))
    if of_mean is not None:
        parts.append(mean_gradient(of_mean, shape, [2]))
    if of_rstd is not None:
        parts.append(mean_gradient(of_rstd, shape, [2]) * -(rstd * rstd) * unit)
    return sum(parts[1:], parts[0]).reshape(input.shape)


def _group_bias_gradient(grad: Sequence[Tensor | None], N: Dim, C: Dim, HxW: Dim) -> Tensor | None:
    return None if grad[0] is None else aten.sum(wide(grad[0]).reshape(N, C, HxW), [0, 2])


def _group_weight_gradient(
    grad: Sequence[Tensor | None], input: Tensor, N: Dim, C: Dim, HxW: Dim, group: int, eps: float
) -> Tensor | None:
    if grad[0] is None:
        return None
    unit = standardized(input.reshape(N, group, C // group * HxW), [2], eps)[0]
    return aten.sum(grad[0].reshape(N, C, HxW) * unit.reshape(N, C, HxW), [0, 2])


def _group_norm_on_cpu(
    schedule: Schedule,
    input: Buffer,
    weight: Buffer | None,
    bias: Buffer | None,
    N: int,
    C: int,
    group: int,
    eps: float,
    out: tuple[Buffer, Buffer, Buffer],
) -> None:
    """The channels, which are axis 1, become two axes: the groups, and the channels in one."""
    if input.lens[:2] != (N, C):
        raise Declined("the optimized kernel takes only an input whose first lengths are N and C")
    source, output = input.unflatten(1, group), out[0].unflatten(1, group)
    steps = [p.strides[0] if p else 0 for p in (weight, bias)]
    shared = [(0, step * C // group, step, *[0] * (input.ndim - 2)) for step in steps]
    strides = source.strides, output.strides, *shared
    _normalize_on_cpu(schedule, (input, weight, bias, *out), source.lens, 2, strides, eps)


@general(
    library,
    "native_group_norm(Tensor input, Tensor? weight, Tensor? bias, SymInt N, SymInt C, SymInt HxW,"
    " int group, float eps) -> (Tensor, Tensor, Tensor)",
    norm_dtypes,
    _group_shapes,
    order=lambda input: image_order(input),
    grad={
        "input": _group_input_gradient,
        "weight": _group_weight_gradient,
        "bias": _group_bias_gradient,
    },
    optimized=_group_norm_on_cpu,
)
def group_norm(
    input: Array,
    weight: Array | None,
    bias: Array | None,
    N: int,
    C: int,
    HxW: int,
    group: int,
    eps: float,
) -> tuple[Array, Array, Array]:
    unit, mean, rstd = _standardize(input.reshape(N, group, C // group, HxW), (2, 3), eps)
    output = scale_and_shift(unit, weight, bias, (group, C // group, 1))
    return output.reshape(input.shape), mean.reshape(N, group), rstd.reshape(N, group)
