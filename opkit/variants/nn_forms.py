"""The signatures of `torch.nn.functional`, where they differ from the operator's of that name.

A call comes here only if no overload takes it, so `ok.dropout` serves as `torch.dropout` and as
`F.dropout`.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from opkit.core.dims import Dim
from opkit.core.errors import InvalidValueError
from opkit.core.tensor import Tensor
from opkit.dispatch.lookup import ops

Form: TypeAlias = Callable[..., object]

REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}
# The options of each activation that takes `inplace`, with their defaults.
ACTIVATIONS: dict[str, dict[str, float]] = {
    **{name: {} for name in ("relu", "relu6", "selu", "silu", "mish", "hardswish", "hardsigmoid")},
    **{name: {"alpha": 1.0} for name in ("elu", "celu")},
    "leaky_relu": {"negative_slope": 0.01},
    "hardtanh": {"min_val": -1.0, "max_val": 1.0},
}


def _call(name: str, inplace: bool, *args: object) -> Tensor:
    result: Tensor = getattr(ops.aten, f"{name}_" if inplace else name)(*args)
    return result


def _activation(name: str) -> tuple[inspect.Signature, Form]:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    defaults = {"input": inspect.Parameter.empty, **ACTIVATIONS[name], "inplace": False}
    parameters = [inspect.Parameter(each, kind, default=defaults[each]) for each in defaults]
    return inspect.Signature(parameters), lambda *args: _call(name, args[-1], *args[:-1])


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return _call("dropout", inplace, input, p, training)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    tensors = input, weight, bias, running_mean, running_var
    return _call("batch_norm", False, *tensors, training, momentum, eps, False)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    tensors = input, weight, bias, running_mean, running_var
    return _call("instance_norm", False, *tensors, use_input_stats, momentum, eps, False)


def max_pool2d(
    input: Tensor,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    name = "max_pool2d_with_indices" if return_indices else "max_pool2d"
    window = kernel_size, [] if stride is None else stride, padding, dilation
    return _call(name, False, input, *window, ceil_mode)


def adaptive_avg_pool2d(input: Tensor, output_size: Sequence[Dim | None]) -> Tensor:
    """None keeps an axis's length."""
    if isinstance(input, Tensor) and isinstance(output_size, list | tuple):
        kept = dict(enumerate(input.shape[-2:]))
        output_size = [kept.get(axis) if n is None else n for axis, n in enumerate(output_size)]
    return _call("adaptive_avg_pool2d", False, input, output_size)


def kl_div(input: Tensor, target: Tensor, *, reduction: str, log_target: bool = False) -> Tensor:
    """The operator has every reduction but "batchmean"."""
    if reduction not in (names := [*REDUCTIONS, "batchmean"]):
        raise InvalidValueError(f"kl_div: 'reduction' must be one of {names}, found {reduction!r}.")
    code = REDUCTIONS.get(reduction, REDUCTIONS["sum"])
    loss: Tensor = ops.aten.kl_div(input, target, code, log_target=log_target)
    return loss / input.shape[0] if reduction == "batchmean" and input.ndim else loss


WRITTEN: dict[str, Form] = {
    form.__name__: form
    for form in (dropout, batch_norm, instance_norm, max_pool2d, adaptive_avg_pool2d, kl_div)
}


def bound(name: str, args: Sequence[object], kwargs: dict[str, object]) -> Form | None:
    """The call of the form of that name, if there is one and the arguments fit it."""
    if name in ACTIVATIONS:
        signature, form = _activation(name)
    elif name in WRITTEN:
        signature, form = inspect.signature(WRITTEN[name]), WRITTEN[name]
    else:
        return None
    try:
        given = signature.bind(*args, **kwargs)
    except TypeError:
        return None
    given.apply_defaults()
    flags = (each.name for each in signature.parameters.values() if type(each.default) is bool)
    if not all(type(given.arguments[flag]) is bool for flag in flags):
        return None
    return partial(form, *given.args, **given.kwargs)
