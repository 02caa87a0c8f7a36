"""Batch normalisation: one mean and one variance for each channel.

Training takes them from the batch, and returns that mean and rstd. Inference takes the running
statistics, and returns two empty tensors in their place.
"""

from collections.abc import Callable, Sequence

import numpy as np

from opkit.backends.iterator import coordinate
from opkit.backends.launch import Buffer, Schedule
from opkit.core.conditions import require, require_equal
from opkit.core.descriptor import TensorDescriptor
from opkit.core.dims import Shape
from opkit.core.dtypes import Array, widened
from opkit.core.errors import InvalidValueError, OpkitError
from opkit.core.keys import KeySet
from opkit.core.tensor import Tensor
from opkit.dispatch.binding import Stack
from opkit.dispatch.operator import Operator
from opkit.dispatch.table import EXPLICIT
from opkit.kernels import elementwise, general
from opkit.kernels.aten import library
from opkit.kernels.aten.normalization.normalization import (
    norm_dtypes,
    scale_and_shift,
    standardize_backward,
    standardized,
)
from opkit.kernels.aten.reduce.variance import Moments, moments
from opkit.kernels.patterns.composite import store
from opkit.kernels.patterns.gradients import wide
from opkit.kernels.patterns.ordering import image_order
from opkit.kernels.typed import aten


def _shapes(
    input: TensorDescriptor,
    weight: TensorDescriptor | None,
    bias: TensorDescriptor | None,
    running_mean: TensorDescriptor | None = None,
    running_var: TensorDescriptor | None = None,
    training: bool = False,
) -> list[Shape]:
    require(len(input.lens) >= 2, f"'input' needs the axes N and C, found shape {input.lens}.")
    names = ("weight", "bias", "running_mean", "running_var")
    for name, tensor in zip(names, (weight, bias, running_mean, running_var), strict=True):
        if tensor is not None:
            what = f"the length of '{name}' and the channels of 'input' {input.lens}"
            require_equal(tensor.numel, input.lens[1], what)
            if training and name.startswith("running"):
                require(len(tensor.lens) == 1, f"'{name}' must have 1 axis, found {tensor.lens}.")
    if training:
        require(input.numel != 0, f"'input' {input.lens} is empty, so it has no statistics.")
    elif running_mean is None:
        raise InvalidValueError("'training' must be True where there are no running statistics.")
    statistics = (input.lens[1] if training else 0,)
    return [input.lens, statistics, statistics]


def _other_axes(input: Array | Tensor) -> tuple[int, ...]:
    return (0, *range(2, input.ndim))


def _channel_shape(input: Array | Tensor) -> Shape:
    """The shape in which one value for each channel broadcasts against the input."""
    return (input.shape[1], *[1] * (input.ndim - 2))


def _input_gradient(
    grad: Sequence[Tensor],
    input: Tensor,
    weight: Tensor | None,
    eps: float,
    running_var: Tensor | None = None,
    training: bool = False,
) -> Tensor:
    scaled = grad[0] if weight is None else grad[0] * weight.reshape(_channel_shape(input))
    if not training:
        assert running_var is not None  # the shape rule requires it
        return scaled * aten.rsqrt(running_var + eps).reshape(_channel_shape(input))
    axes = _other_axes(input)
    return standardize_backward(scaled, *standardized(input, axes, eps), axes)


def _weight_gradient(
    grad: Sequence[Tensor],
    input: Tensor,
    weight_shape: Shape,
    eps: float,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    training: bool = False,
) -> Tensor:
    if training:
        unit = standardized(input, _other_axes(input), eps)[0]
    else:
        assert running_mean is not None and running_var is not None  # the shape rule requires them
        mean, variance = (x.reshape(_channel_shape(input)) for x in (running_mean, running_var))
        unit = (input - mean) * aten.rsqrt(variance + eps)
    return aten.sum(grad[0] * unit, _other_axes(input)).reshape(weight_shape)


def _bias_gradient(grad: Sequence[Tensor], bias_shape: Shape) -> Tensor:
    return aten.sum(wide(grad[0]), _other_axes(grad[0])).reshape(bias_shape)


def _define(
    schema: str,
    out: str | None,
    shape: Callable[..., list[Shape]] = _shapes,
    specialize: Callable[..., None] | None = None,
) -> Callable[[Callable[..., object]], object]:
    return general(
        library,
        schema,
        norm_dtypes,
        shape,
        order=lambda input: image_order(input),
        out=out,
        grad={"input": _input_gradient, "weight": _weight_gradient, "bias": _bias_gradient},
        constant_results=(1, 2, 3, 4),
        cuda=specialize,
        optimized=specialize,
    )


_NAME = "_native_batch_norm_legit"
_INPUTS = "Tensor input, Tensor? weight, Tensor? bias"
_RUNNING = "Tensor running_mean, Tensor running_var"
_OPTIONS = "bool training, float momentum, float eps"
_RESULTS = "Tensor, Tensor, Tensor"


def _outs(a: str, b: str, c: str) -> str:
    """The end of an `out=` schema, with these alias marks."""
    arguments = f"Tensor({a}!) out, Tensor({b}!) save_mean, Tensor({c}!) save_invstd"
    return f"*, {arguments}) -> (Tensor({a}!), Tensor({b}!), Tensor({c}!))"


def inference(
    input: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array,
    running_var: Array,
    eps: float,
) -> tuple[Array, Array, Array]:
    # One scale and one shift for each channel are computed first, so the input takes only two
    # passes.
    channels = _channel_shape(input)
    scale = 1 / np.sqrt(running_var.reshape(channels) + eps)
    scale = scale if weight is None else scale * weight.reshape(channels)
    out = input * scale
    out += (0 if bias is None else bias.reshape(channels)) - running_mean.reshape(channels) * scale
    return out, np.empty(0), np.empty(0)


def _specialize_inference(
    schedule: Schedule,
    input: Buffer,
    weight: Buffer | None,
    bias: Buffer | None,
    running_mean: Buffer,
    running_var: Buffer,
    eps: float,
    out: tuple[Buffer, Buffer, Buffer],
) -> None:
    """Compute the scale and shift, and apply them, as generated loops on the CPU or on CUDA."""
    dtype = widened(input.dtype)

    def per_channel(expression: str, **inputs: Buffer | float) -> Buffer:
        vectors = {
            name: elementwise.flattened(schedule, x, x.ndim) if isinstance(x, Buffer) else x
            for name, x in inputs.items()
        }
        found = schedule.scratch(dtype, (input.lens[1],))
        elementwise.evaluate(schedule, found, expression, dtype, **vectors)
        return found

    scale = per_channel(
        "1 / ok::sqrt(var + eps) * gain", var=running_var, eps=eps, gain=weight or 1
    )
    shift = per_channel("bias - mean * scale", bias=bias or 0, mean=running_mean, scale=scale)
    scale, shift = (x.view(input.lens, coordinate(1, input.ndim)) for x in (scale, shift))
    terms = {"x": input, "scale": scale, "shift": shift}
    elementwise.evaluate(schedule, out[0], "x * scale + shift", dtype, **terms)


def _train(
    batch: Moments, weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, Array, Array]:
    # If the variance and eps are both 0, PyTorch gives 0 for the channel, and not NaN.
    rstd = np.where((batch.variance == 0) & (eps == 0), 0, batch.rstd(eps))
    out = batch.centred
    out *= rstd.astype(out.dtype)
    out = scale_and_shift(out, weight, bias, _channel_shape(out))
    return out, batch.mean.ravel(), (rstd * batch.scale).ravel()


def no_stats(
    input: Array, weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, Array, Array]:
    return _train(moments(input, _other_axes(input)), weight, bias, eps)


def functional(
    input: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array,
    running_var: Array,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Array, ...]:
    if not training:
        results = inference(input, weight, bias, running_mean, running_var, eps)
        return *results, running_mean, running_var
    batch = moments(input, _other_axes(input))
    # The batch is normalized by its biased variance, but the running variance is the unbiased one.
    new_mean = (1 - momentum) * running_mean + momentum * batch.mean.ravel()
    new_var = (1 - momentum) * running_var + momentum * batch.corrected(1).ravel()
    return *_train(batch, weight, bias, eps), new_mean, new_var


_define(
    f"{_NAME}_no_training({_INPUTS}, {_RUNNING}, float momentum, float eps) -> ({_RESULTS})",
    "out",
    specialize=_specialize_inference,
)(inference)
_define(
    f"{_NAME}.no_stats({_INPUTS}, {_OPTIONS}) -> ({_RESULTS})",
    f"{_NAME}.no_stats_out({_INPUTS}, {_OPTIONS}, {_outs('a', 'b', 'c')}",
)(no_stats)
_define(
    f"{_NAME}_functional({_INPUTS}, {_RUNNING}, {_OPTIONS})"
    f" -> ({_RESULTS}, Tensor running_mean_out, Tensor running_var_out)",
    None,
    lambda input, weight, bias, running_mean, running_var, training: [
        *_shapes(input, weight, bias, running_mean, running_var, training),
        running_mean.lens,
        running_var.lens,
    ],
)(functional)


def _update_running_stats(op: Operator, keys: KeySet, stack: Stack) -> tuple[Tensor, ...]:
    """Call the functional form and then store its results, so that an error changes no tensor."""
    input, weight, bias, running_mean, running_var, training, momentum, eps, *outs = stack
    # Autograd saves copies, since the originals are about to change, and does not see that change.
    before = aten.clone(running_mean), aten.clone(running_var)
    targets = {"running_mean": aten.detach(running_mean), "running_var": aten.detach(running_var)}
    targets |= zip(("out", "save_mean", "save_invstd"), outs, strict=False)
    try:
        found = aten._native_batch_norm_legit_functional(
            input, weight, bias, *before, training, momentum, eps
        )
        after = found[3:] if training else (None, None)
        store([*after, *found[: len(outs)]], targets)
    except OpkitError as error:
        raise error.within(op.name) from None
    return tuple(outs or found[:3])


_UPDATING = f"{_INPUTS}, Tensor(a!) running_mean, Tensor(b!) running_var, {_OPTIONS}"
library.define(f"{_NAME}({_UPDATING}) -> ({_RESULTS})")
library.impl(_NAME, _update_running_stats, boxed=True)
library.define(f"{_NAME}.out({_UPDATING}, {_outs('d', 'e', 'f')}")
library.impl(f"{_NAME}.out", _update_running_stats, EXPLICIT, boxed=True)
