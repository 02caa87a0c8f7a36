"""Normalisation."""

import numpy as np

from opkit.core import dtypes
from opkit.core.conditions import require, require_equal
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape
from opkit.core.dtypes import FLOATS, Array
from opkit.core.errors import DTypeError
from opkit.kernels import general, same
from opkit.kernels.aten import library
from opkit.kernels.patterns.ordering import image_order


def _require_per_channel(input: TensorDescriptor, **parameters: TensorDescriptor | None) -> None:
    require(len(input.lens) >= 2, f"'input' needs the axes N and C, found shape {input.lens}.")
    allowed = tuple(dict.fromkeys((input.dtype, dtypes.widened(input.dtype))))
    for name, parameter in parameters.items():
        if parameter is None:
            continue
        what = f"the length of '{name}' and the channels of 'input' {input.lens}"
        require_equal(parameter.numel, input.lens[1], what)
        if parameter.dtype not in allowed:
            raise DTypeError(f"'{name}' must be {dtypes.names(allowed)}, found {parameter.dtype}.")
        allowed = (parameter.dtype,)


def _inference_shapes(
    input: TensorDescriptor,
    weight: TensorDescriptor | None,
    bias: TensorDescriptor | None,
    running_mean: TensorDescriptor,
    running_var: TensorDescriptor,
) -> list[Shape]:
    _require_per_channel(
        input, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var
    )
    return [input.lens, (0,), (0,)]  # the batch's own statistics, which only training computes


@general(
    library,
    "_native_batch_norm_legit_no_training(Tensor input, Tensor? weight, Tensor? bias,"
    " Tensor running_mean, Tensor running_var, float momentum, float eps)"
    " -> (Tensor, Tensor, Tensor)",
    same(FLOATS, operands=("input",)),
    _inference_shapes,
    order=lambda input: image_order(input),
)
def batch_norm_inference(
    input: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array,
    running_var: Array,
    eps: float,
) -> tuple[Array, Array, Array]:
    # Folded into one scale and one shift for each channel, so the large array is read only twice.
    channels = (input.shape[1], *[1] * (input.ndim - 2))
    scale = 1 / np.sqrt(running_var.reshape(channels) + eps)
    scale = scale if weight is None else scale * weight.reshape(channels)
    out = input * scale
    out += (0 if bias is None else bias.reshape(channels)) - running_mean.reshape(channels) * scale
    return out, np.empty(0), np.empty(0)
