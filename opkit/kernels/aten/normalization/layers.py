"""The norms as models call them. Most are a native norm without its statistics."""

import numpy as np

from opkit.core.conditions import known, require
from opkit.core.dims import Dim, product
from opkit.core.dtypes import FLOATS
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.dispatch.definition import Tag
from opkit.kernels import composite
from opkit.kernels.aten import library
from opkit.kernels.aten.normalization.normalization import last_axes, layer_shapes
from opkit.kernels.patterns.dtype_rules import require_dtype
from opkit.kernels.patterns.gradients import wide
from opkit.kernels.typed import aten


@composite(
    library,
    "layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, Tensor? bias=None,"
    " float eps=1.0000000000000001e-05, bool cudnn_enable=True) -> Tensor",
    out=None,
)
def layer_norm(
    input: Tensor,
    normalized_shape: list[Dim],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    return aten.native_layer_norm(input, normalized_shape, weight, bias, eps)[0]


@composite(
    library,
    "rms_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, float? eps=None)"
    " -> Tensor",
    out=None,
)
def rms_norm(
    input: Tensor, normalized_shape: list[Dim], weight: Tensor | None, eps: float | None
) -> Tensor:
    """A layer norm that does not subtract the mean. 16-bit floats are rounded once, at the end."""
    require_dtype(FLOATS, input=input)
    layer_shapes(
        input.descriptor, normalized_shape, None if weight is None else weight.descriptor, None
    )
    x = wide(input)
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    unit = x * aten.rsqrt(aten.mean(x * x, last_axes(normalized_shape), True) + eps)
    return (unit if weight is None else unit * weight).to(input.dtype)


def _require_channels(input: Tensor) -> None:
    require(input.ndim >= 2, f"'input' needs the axes N and C, found shape {input.shape}.")


@composite(
    library,
    "group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None,"
    " float eps=1.0000000000000001e-05, bool cudnn_enabled=True) -> Tensor",
    out=None,
)
def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    _require_channels(input)
    batch, channels, *image = input.shape
    lengths = batch, channels, product(image)
    return aten.native_group_norm(input, weight, bias, *lengths, num_groups, eps)[0]


# PyTorch's schemas do not say that training writes to the running statistics. The tag does.
_TENSORS = "Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, Tensor? running_var"
_NATIVE = f"{_TENSORS}, bool training, float momentum, float eps"
_WRITES = [Tag.maybe_aliasing_or_mutating]


def _running(mean: Tensor | None, variance: Tensor | None, are_needed: bool) -> list[Tensor]:
    """Both running statistics, or none."""
    given = [each for each in (mean, variance) if each is not None]
    if len(given) == 1:
        raise InvalidValueError("give both 'running_mean' and 'running_var', or neither.")
    if are_needed and not given:
        raise InvalidValueError(
            "'running_mean' and 'running_var' are needed where the input's statistics are not used."
        )
    return given


@composite(
    library,
    f"native_batch_norm({_NATIVE}) -> (Tensor, Tensor, Tensor)",
    out=f"native_batch_norm.out({_NATIVE}, *, Tensor(a!) out, Tensor(b!) save_mean,"
    " Tensor(c!) save_invstd) -> (Tensor(a!), Tensor(b!), Tensor(c!))",
    tags=_WRITES,
)
def native_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    tensors = input, weight, bias, *_running(running_mean, running_var, not training)
    if training:
        return aten._native_batch_norm_legit(*tensors, True, momentum, eps)
    return aten._native_batch_norm_legit_no_training(*tensors, momentum, eps)


@composite(library, f"batch_norm({_NATIVE}, bool cudnn_enabled) -> Tensor", out=None, tags=_WRITES)
def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    if known(input.descriptor.numel == 0):
        # There are no statistics to take. The parameters still get gradients, of zero.
        parameters = [aten.sum(each).to(input.dtype) for each in (weight, bias) if each is not None]
        return sum(parameters, aten.clone(input))
    options = training, momentum, eps
    return native_batch_norm(input, weight, bias, running_mean, running_var, *options)[0]


@composite(
    library,
    f"instance_norm({_TENSORS}, bool use_input_stats, float momentum, float eps,"
    " bool cudnn_enabled) -> Tensor",
    out=None,
    tags=_WRITES,
)
def instance_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """A batch norm of one sample, whose channels are those of all the samples."""
    _require_channels(input)
    running = _running(running_mean, running_var, not use_input_stats)
    if not use_input_stats or known(input.descriptor.numel == 0):
        return batch_norm(input, weight, bias, running_mean, running_var, False, momentum, eps)
    batch, channels, *image = input.shape

    def repeated(vector: Tensor | None, name: str) -> Tensor | None:
        if vector is None:
            return None
        problem = f"'{name}' must have shape ({channels},), one for each channel; found "
        require(vector.ndim == 1 and vector.shape[0] == channels, f"{problem}{vector.shape}.")
        return aten.repeat(vector, [batch])

    sample = aten.reshape(input, [1, batch * channels, *image])
    tensors = sample, repeated(weight, "weight"), repeated(bias, "bias")
    copies = list(map(repeated, running, ("running_mean", "running_var")))
    if not copies:
        return aten._native_batch_norm_legit(*tensors, True, momentum, eps)[0].reshape(input.shape)
    found = aten._native_batch_norm_legit_functional(*tensors, *copies, True, momentum, eps)
    for old, new in zip(running, found[3:], strict=True):
        aten.copy_(aten.detach(old), aten.mean(aten.view(new, [batch, channels]), [0]))
    return aten.reshape(found[0], input.shape)
