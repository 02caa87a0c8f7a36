"""Batch norm at inference, as two generated loops: one over the channels, one over the input."""

from collections.abc import Callable
from typing import Any

from opkit.backends.cpu.codegen import Loop, Parameter, Step
from opkit.backends.cpu.loops import Launcher
from opkit.core.descriptor import TensorDescriptor
from opkit.core.devices import CPU
from opkit.core.dtypes import DType, float64, widened
from opkit.core.tensor import Tensor, new_tensor


def _step(expression: str, dtype: DType, **values: int) -> Step:
    parameters = (Parameter(name, value, (dtype,)) for name, value in values.items())
    return Step(expression, tuple(parameters), dtype, dtype)


def _steps(descriptor: TensorDescriptor) -> list[Any]:
    return [stride * descriptor.dtype.itemsize for stride in descriptor.strides]


def _folding(given: list[TensorDescriptor | None], folded: TensorDescriptor) -> Launcher:
    """From the weight, bias, mean, variance and eps to a scale and a shift. None is a number."""
    dtype = folded.dtype
    steps = (
        _step("1 / ok::sqrt(var + eps) * weight", dtype, weight=0, var=3, eps=4),
        _step("bias - mean * scale", dtype, bias=1, mean=2, scale=5),
    )
    inputs = tuple(each.dtype if each else float64 for each in given)
    strides = [_steps(each) if each else [0] for each in (*given, folded, folded)]
    numbers = [place for place, each in enumerate(given) if each is None]
    shape: Any = folded.lens
    return Launcher(Loop(inputs, steps, ((5, dtype), (6, dtype))), shape, strides, numbers)


def _scaling(source: TensorDescriptor, out: TensorDescriptor, dtype: DType) -> Launcher:
    step = _step("x * scale + shift", dtype, x=0, scale=1, shift=2)
    loop = Loop((source.dtype, dtype, dtype), (step,), ((3, out.dtype),))
    shape: Any = source.lens
    by_channel = [dtype.itemsize if axis == 1 else 0 for axis in range(len(shape))]
    return Launcher(loop, shape, [_steps(source), by_channel, by_channel, _steps(out)])


def fit_batch_norm(
    source: TensorDescriptor,
    weight: TensorDescriptor | None,
    bias: TensorDescriptor | None,
    mean: TensorDescriptor,
    variance: TensorDescriptor,
    eps: float,
    out: TensorDescriptor,
) -> Callable[..., None] | None:
    given = [weight, bias, mean, variance]
    if any(each and len(each.lens) != 1 for each in given):
        return None
    folded = TensorDescriptor(widened(source.dtype), mean.lens)
    fold, apply = _folding([*given, None], folded), _scaling(source, out, folded.dtype)

    def run(x: Tensor, *others: Tensor) -> None:
        tensors = iter(others)
        gain, offset = next(tensors) if weight else 1.0, next(tensors) if bias else 0.0
        scale, shift = new_tensor(folded, CPU), new_tensor(folded, CPU)
        fold(gain, offset, next(tensors), next(tensors), float(eps), scale, shift)
        apply(x, scale, shift, next(tensors))

    return run
