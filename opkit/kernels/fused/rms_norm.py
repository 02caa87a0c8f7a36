"""RMS norm over the last axis, in one launch. `aten::rms_norm` is a composite of six calls."""

from pathlib import Path

import numpy as np

from opkit.backends.launch import Buffer, Schedule
from opkit.core.conditions import require, require_same_shape
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape
from opkit.core.dtypes import Array, float32
from opkit.kernels import elementwise, general, same
from opkit.kernels.cpu import launch as cpu
from opkit.kernels.fused import library


def _shape(input: TensorDescriptor, weight: TensorDescriptor | None) -> Shape:
    require(len(input.lens) > 0, "'input' needs an axis to normalize.")
    if weight is not None:
        problem = f"'weight' must have shape {input.lens[-1:]}, found {weight.lens}."
        require_same_shape(weight.lens, input.lens[-1:], problem)
    return input.lens


def _on_cpu(
    schedule: Schedule, input: Buffer, weight: Buffer | None, eps: float, out: Buffer
) -> None:
    rows, weight = (x and elementwise.dense(schedule, x) for x in (input, weight))
    kernel, length = cpu.kernel(Path(__file__).with_suffix(".cpp"), "rms_norm"), input.lens[-1]
    cpu.launch(schedule, kernel, input.numel // length, rows, weight, out, length, float(eps))


@general(
    library,
    "rms_norm(Tensor input, Tensor? weight, float eps) -> Tensor",
    same((float32,)),
    _shape,
    optimized=_on_cpu,
)
def rms_norm(input: Array, weight: Array | None, eps: float) -> Array:
    mean = np.square(input).sum(-1, np.float64, keepdims=True) / input.shape[-1]
    unit: Array = input / np.sqrt(mean.astype(float32) + eps)
    return unit if weight is None else unit * weight
